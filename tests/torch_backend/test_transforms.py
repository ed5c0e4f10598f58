"""What torch does to its own modules works on a built model, or is refused."""

import copy
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import func
from torch.nn.utils import parametrizations, prune

import twinrl
from tests.models import build, call, normal
from tests.parity.catalogue import BOUNDED, ENTRIES
from twinrl.parity.samples import sample_call

KERNEL = "encoder.layers.0.kernel"


def old_style(name):
    def apply(layer):
        with warnings.catch_warnings(action="ignore"):
            getattr(torch.nn.utils, name)(layer)

    return apply


REPARAMETRISE = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "old weight_norm": old_style("weight_norm"),
    "old spectral_norm": old_style("spectral_norm"),
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


@pytest.fixture(params=REPARAMETRISE)
def reparametrised(request):
    """One step of training after its last call, so that a weight which a hook computes is stale."""
    model = build({}, backend="torch")
    REPARAMETRISE[request.param](model.get_submodule("encoder.layers.0"))
    model.eval()(normal(5, 4))["value"].sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return model


def test_a_reparametrised_layer_is_saved_as_it_computes(reparametrised, tmp_path):
    twinrl.save(reparametrised, tmp_path / "model")
    loaded = twinrl.load(tmp_path / "model", "numpy")
    assert_allclose(loaded(normal(3, 4))["value"], call(reparametrised, normal(3, 4))["value"], atol=1e-12)


def test_setting_a_reparametrised_weight_is_refused_and_changes_nothing(reparametrised):
    before = twinrl.get_weights(reparametrised.train())
    zeros = {name: 0 * x for name, x in before.items()}
    with pytest.raises(twinrl.TwinRLError, match=f"{KERNEL} is reparametrised or pruned"):
        twinrl.set_weights(reparametrised, zeros)
    np.testing.assert_equal(twinrl.get_weights(reparametrised), before)
    twinrl.set_weights(reparametrised, zeros, only="head")
    assert not call(reparametrised, normal(3, 4))["value"].any()


def test_parity_refuses_a_reparametrised_layer(reparametrised):
    with pytest.raises(twinrl.TwinRLError, match="cannot compare its gradient"):
        twinrl.check_parity(reparametrised, twinrl.convert(reparametrised, "numpy"))


def test_a_pruned_free_weight_goes_on_learning():
    model = build({}, action_space=BOUNDED, backend="torch")
    prune.identity(model.get_submodule("head.policy.log_std"), "weight")
    optimizer, before = torch.optim.SGD(model.parameters(), 1.0), call(model, normal(1, 4))["dist_inputs"]
    for _ in range(2):
        optimizer.zero_grad()
        model(normal(1, 4))["dist_inputs"][0, -1].backward()
        optimizer.step()
    assert_allclose(call(model, normal(1, 4))["dist_inputs"][0, -1], before[0, -1] - 2)


def test_a_layer_inside_an_adapter_is_not_saved_as_if_it_were_plain():
    class Adapter(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.weight, self.bias = inner.weight, inner.bias

    model = build({}, backend="torch")
    model.head.value.output = Adapter(model.head.value.output)
    with pytest.raises(twinrl.TwinRLError, match="adapted or replaced"):
        twinrl.get_weights(model)


@pytest.mark.parametrize("name", ["product", "lstm", "routed", "parametric_q", "embedding", "chained"])
def test_func_grad_of_a_log_prob_equals_backward(name):
    model = build(*ENTRIES[name], "torch")
    arguments = sample_call(model.plan, np.random.default_rng(0), True)
    actions = twinrl.distribution(model, model(**arguments)).sample(np.random.default_rng(1))
    actions = torch.utils._pytree.tree_map(torch.Tensor.detach, actions)

    class Loss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self):
            outputs = model(**arguments | {"noise": np.random.default_rng(2)})
            return twinrl.distribution(model, outputs).log_prob(actions).sum()

    loss = Loss()
    weights = dict(loss.named_parameters())
    found = func.grad(lambda given: func.functional_call(loss, given, ()))(weights)
    expected = torch.autograd.grad(loss(), list(weights.values()), materialize_grads=True)
    for gradient, wanted in zip(found.values(), expected, strict=True):
        assert_allclose(gradient.detach(), wanted.detach(), atol=1e-10)


def test_vmap_gives_each_rows_gradient():
    model = build({}, backend="torch")
    obs, actions = torch.as_tensor(normal(3, 4)), torch.tensor([2, 0, 1])
    masks = torch.tensor([[0, 1, 1], [1, 1, 0], [1, 1, 1]])

    def log_prob(weights, x, action, mask):
        outputs = func.functional_call(model, weights, (x[None],), {"action_mask": mask[None]})
        return twinrl.distribution(model, outputs).log_prob(action[None])[0]

    weights = {name: x.detach() for name, x in model.named_parameters()}
    each = func.vmap(func.grad(log_prob), (None, 0, 0, 0))(weights, obs, actions, masks)
    for row in range(3):
        for name, wanted in func.grad(log_prob)(weights, obs[row], actions[row], masks[row]).items():
            assert_allclose(each[name][row], wanted, atol=1e-12)


def test_vmap_runs_an_ensemble_over_a_model_on_meta():
    spec = {"memory": {"type": "lstm", "size": 3}}
    models = [build(spec, backend="torch", seed=seed) for seed in range(2)]
    base, obs = copy.deepcopy(models[0]).to("meta"), torch.as_tensor(normal(2, 3, 4))
    weights, _ = func.stack_module_state(models)
    values = func.vmap(lambda own: func.functional_call(base, own, (obs,))["value"])(weights)
    assert_allclose(values.detach(), [call(model, obs)["value"] for model in models], atol=1e-12)


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_on_meta_takes_a_state_dict(assign):
    model, obs = build({"memory": {"type": "lstm", "size": 3}}, backend="torch"), normal(2, 3, 4)
    empty = copy.deepcopy(model).to("meta")
    if not assign:
        for buffer in empty.to_empty(device="cpu").buffers():
            buffer.fill_(7)  # What fresh memory may hold.
    empty.load_state_dict(model.state_dict(), assign=assign)
    assert_allclose(call(empty, obs)["value"], call(model, obs)["value"])
