"""A built model is an ordinary torch module."""

import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import twinrl
from tests.models import THREE, VECTOR, build, call, normal
from tests.parity.catalogue import ENTRIES
from twinrl.parity.samples import sample_call
from twinrl.torch_backend import build as torch_build

LSTM = {
    "memory": {"type": "lstm", "size": 3},
    "encoder": {"type": "stack", "layers": ["batch_norm", "dropout"]},
}


def test_it_holds_native_layers_and_only_the_planned_parameters():
    torch.manual_seed(0)
    model = torch_build(LSTM, VECTOR, THREE)
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(0))
    for kind in (torch.nn.Linear, torch.nn.LSTM, torch.nn.BatchNorm1d):
        assert any(isinstance(module, kind) for module in model.modules())
    assert sum(p.numel() for p in model.parameters()) == sum(
        p.size for p in model.plan.parameters.values() if p.trainable
    )


def test_an_optimiser_trains_it_and_a_policy_follows():
    model = torch_build({}, VECTOR, THREE)
    policy, optimizer, x = twinrl.Policy(model), torch.optim.Adam(model.parameters(), 0.05), normal(8, 4)
    for target in (0, 2):
        for _ in range(20):
            optimizer.zero_grad()
            (-twinrl.distribution(model, model(x)).log_prob([target] * 8)).mean().backward()
            optimizer.step()
        assert policy.act(x[0], deterministic=True) == target


def test_state_dict_deepcopy_and_pickle_give_independent_equals():
    model, x = build(LSTM, backend="torch"), normal(2, 3, 4)
    expected, fresh = call(model, x)["value"], torch_build(LSTM, VECTOR, THREE, seed=1, dtype=torch.float64)
    fresh.load_state_dict(model.state_dict())
    copies = [fresh, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    twinrl.set_weights(model, {name: 0 * value + 1 for name, value in twinrl.get_weights(model).items()})
    for each in copies:
        assert_allclose(call(each, x)["value"], expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_to_changes_the_dtype_of_everything(dtype):
    model = torch_build(LSTM, VECTOR, THREE).to(dtype)
    outputs = model(normal(2, 3, 4), state=twinrl.initial_state(model, 2))
    assert outputs["value"].dtype == outputs["state"]["memory.c"].dtype == dtype
    assert THREE.contains(twinrl.Policy(model).act(np.zeros(4)))


@pytest.mark.parametrize("name", ["routed", "parametric_q", "norms", "product"])
def test_no_tensor_is_made_on_a_fixed_device(name):
    model = torch_build(*ENTRIES[name])
    arguments = sample_call(model.plan, np.random.default_rng(0), True)
    expected = call(model, **arguments)
    with torch.device("meta"):  # A tensor made without naming the model's device would land here, and fail.
        outputs = model(**arguments)
        twinrl.distribution(model, outputs).sample_and_log_prob()
    assert_allclose(
        outputs["value" if "value" in outputs else "dist_inputs"].detach(),
        expected.get("value", expected.get("dist_inputs")),
    )


def test_train_and_eval_set_the_mode_and_the_argument_wins():
    model, x = build({"head": {"type": "q", "noisy": True}}, backend="torch"), normal(2, 4)

    def varies(**mode):
        return not np.array_equal(call(model, x, **mode)["q_values"], call(model, x, **mode)["q_values"])

    assert (varies(), varies(training=True)) == (False, True)
    model.train()
    assert (varies(), varies(training=False)) == (True, False)
    assert_allclose(twinrl.predict(model, x)["q_values"], call(model, x, training=False)["q_values"])


def tensors(value):
    if isinstance(value, dict):
        return {key: tensors(item) for key, item in value.items()}
    return (
        tuple(map(tensors, value))
        if isinstance(value, tuple)
        else torch.as_tensor(value)
        if isinstance(value, np.ndarray)
        else value
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "routed",
        "lstm",
        "norms",
        "parametric_q",
        "product",
        "graph of attention",
        "scale_features",
        "rescaled actions",
    ],
)
def test_it_compiles_into_one_graph(name):
    torch._dynamo.reset()
    model = build(*ENTRIES[name], "torch")
    arguments = tensors(sample_call(model.plan, np.random.default_rng(0), True))

    def run(model):
        outputs = model(**arguments)
        return outputs[model.plan.head.scores_key], twinrl.distribution(model, outputs).entropy()

    for found, expected in zip(
        torch.compile(run, backend="eager", fullgraph=True)(model), run(model), strict=True
    ):
        assert_allclose(found.detach(), expected.detach(), atol=1e-10)


@pytest.mark.slow
def test_compiled_with_inductor_it_draws_fresh_noise_and_answers_a_wrong_tag_with_nan():
    head = {"type": "routed", "tag": {"index": 0}, "routes": [{"type": "q", "noisy": True}] * 2}
    model = build({"encoder": {"type": "mlp", "hidden": []}, "head": head}, backend="torch", dtype="float32")
    compiled, x = (
        torch.compile(model.train(), fullgraph=True),
        torch.tensor([[0.0] * 4, [2.0] * 4, [1.0] * 4]),
    )
    with torch.no_grad():
        first, second = compiled(x)["q_values"], compiled(x)["q_values"]
    assert first.isnan().all(1).tolist() == first.isnan().any(1).tolist() == [False, True, False]
    assert not torch.equal(first[0], second[0])
    assert twinrl.get_weights(compiled).keys() == model.plan.parameters.keys()


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["pools", "set max", "gtrxl", "q direct"])
def test_under_autocast_masked_places_stay_finite(name, half):
    model = build(*ENTRIES[name], "torch", "float32")
    arguments, key = sample_call(model.plan, np.random.default_rng(0), True), model.plan.head.scores_key
    with torch.autocast("cpu", half):
        found = model(**arguments)[key]
    assert not arguments["action_mask"].all()
    assert_allclose(found.detach(), model(**arguments)[key].detach(), atol=0.1)


def test_a_part_that_is_put_in_evaluation_mode_stays_there():
    head = {"type": "q", "noisy": True}
    model, x = build({"encoder": LSTM["encoder"], "head": head}, backend="torch").train(), normal(6, 4)
    before, calm = twinrl.get_weights(model), twinrl.predict(model, x)["q_values"]
    model.encoder.eval()
    assert not np.allclose(call(model, x)["q_values"], calm)
    model.head.eval()
    assert_allclose(call(model, x)["q_values"], calm)
    np.testing.assert_equal(twinrl.get_weights(model), before)


def test_a_native_piece_keeps_the_mode_that_it_was_given():
    class Dropping(twinrl.Encoder):
        def build(self, scope, space):
            return scope.native("net", space.shape, torch=torch.nn.Dropout), 4

    model, ones = torch_build({"encoder": Dropping, "head": None}, VECTOR, THREE).train(), np.ones((50, 4))
    twinrl.predict(model, ones)
    assert set(np.unique(call(model, ones)["features"])) == {0, 2}
    model.encoder.eval()
    assert set(np.unique(call(model, ones)["features"])) == {1}


def test_a_layer_that_holds_no_plain_floats_has_no_canonical_weights():
    model = torch_build({}, VECTOR, THREE)
    model.head.value.output.weight = torch.nn.Parameter(
        torch.ones(1, 64, dtype=torch.int8), requires_grad=False
    )
    with pytest.raises(twinrl.TwinRLError, match=r"head\.value\.output has been quantised"):
        twinrl.get_weights(model)
