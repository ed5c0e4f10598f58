"""What torch does to its own modules works on a twinrl model, or is refused. A new case is one entry of `CASES`."""

import copy
import functools
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint

import twinrl
from tests.conformance.native_models import VECTOR, Case, Subject, build, check
from tests.models import THREE

make_ours = functools.partial(build, backend="torch")


class Plain(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.encoder = {
            "norms": nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 6), nn.LayerNorm(6)),
            "conv": nn.Conv2d(2, 3, 3),
            "lstm": nn.Linear(4, 6),
        }[network]
        self.memory = nn.LSTM(6, 3, batch_first=True) if network == "lstm" else None

    def forward(self, x):
        if x.ndim == 4:
            return {"features": self.encoder(x.movedim(-1, 1)).movedim(1, -1).flatten(1)}
        return {"features": self.encoder(x) if self.memory is None else self.memory(self.encoder(x))[0]}


def make_plain(network, seed):
    plain = Plain(network).eval()
    if plain.memory is not None:
        plain.memory.bias_hh_l0.requires_grad_(False).zero_()
    names = [name for name in plain.state_dict() if "bias_hh" not in name]
    tensors = make_ours(network, seed).state_dict().values()
    plain.load_state_dict(dict(zip(names, tensors, strict=True)), strict=False)
    return plain


def first(model, kind):
    return next(module for module in model.modules() if isinstance(module, kind))


def features(s, model=None, dtype=torch.float32):
    return (s.model if model is None else model)(torch.tensor(s.x, dtype=dtype))["features"]


def run(s, model=None):
    return [features(s, model).detach()]


def after(change):
    """Return the case that runs the model after `change(model)`."""

    def do(s):
        change(s.model)
        return run(s)

    return do


def set_on(kind, **settings):
    return lambda model: [setattr(first(model, kind), name, value) for name, value in settings.items()]


def running_mean_after(change):
    def do(s):
        change(s.model)
        outputs = [features(s).detach() for _ in range(2)]
        norm = first(s.model, nn.BatchNorm1d)
        return [*outputs, norm.running_mean, norm.num_batches_tracked]

    return do


def step_after(change):
    def do(s):
        change(s.model)
        optimizer = torch.optim.SGD(s.model.parameters(), 0.1)
        features(s)[..., 0].square().mean().backward()
        optimizer.step()
        return run(s)

    return do


def through_a_state_dict(save, load):
    def do(s):
        save(s.model.state_dict(), s.folder / "weights")
        another = s.another()
        another.load_state_dict(load(s.folder / "weights"))
        return run(s, another)

    return do


def through_torch_save(s):
    torch.save(s.model, s.folder / "model.pt")
    return run(s, torch.load(s.folder / "model.pt", weights_only=False))


def through_the_meta_device(s):
    another = s.another().to("meta").to_empty(device="cpu")
    another.load_state_dict(s.model.state_dict())
    return run(s, another)


def update_bn(s):
    swa_utils.update_bn([torch.tensor(s.x + shift) for shift in (9, 10, 11, 10)], s.model)
    return [first(s.model, nn.BatchNorm1d).running_mean]


def averaged(s):
    average = swa_utils.AveragedModel(s.model)
    for model in (s.model, s.another()):
        average.update_parameters(model)
    return run(s, average)


def hooks(s):
    seen = []
    dense = first(s.model, nn.Linear)
    handles = [
        dense.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2),
        dense.register_forward_hook(lambda _, inputs, output: seen.append(output.detach())),
    ]
    outputs = run(s)
    for handle in handles:
        handle.remove()
    return outputs + seen


def recomputed_gradient(s):
    checkpoint(s.model, torch.tensor(s.x), use_reentrant=False)["features"][..., 0].sum().backward()
    return [first(s.model, nn.Linear).weight.grad]


def functional_call(s):
    weights = dict(s.another().named_parameters())
    return [torch.func.functional_call(s.model, weights, torch.tensor(s.x))["features"].detach()]


def synchronised(s):
    s.model = nn.SyncBatchNorm.convert_sync_batchnorm(s.model)
    return s.model


def exported(s):
    return run(s, torch.export.export(s.model, (torch.tensor(s.x),)).module())


def fill_bias(name):
    return lambda model: getattr(first(model, nn.LSTM), name).data[3:6].fill_(1)


def training(change):
    return lambda model: change(model.train())


CASES = {
    "a call": Case(run),
    "a call on images": Case(run, "conv"),
    "a call on sequences": Case(run, "lstm"),
    # Copies and files
    "deepcopy": Case(lambda s: run(s, copy.deepcopy(s.model)), "lstm"),
    "pickle": Case(lambda s: run(s, pickle.loads(pickle.dumps(s.model)))),
    "torch.save of the module": Case(through_torch_save, "lstm"),
    "torch.save of a state_dict": Case(through_a_state_dict(torch.save, torch.load)),
    "safetensors": Case(
        through_a_state_dict(safetensors.torch.save_file, safetensors.torch.load_file), "lstm"
    ),
    "to_empty": pytest.param(Case(through_the_meta_device, "lstm"), marks=pytest.mark.slow),
    "torch.export": pytest.param(Case(exported, "lstm"), marks=pytest.mark.slow),
    "double": Case(lambda s: [features(s, s.model.double(), torch.float64).detach()], "lstm"),
    # Learning
    "a step": Case(step_after(lambda model: None), "lstm"),
    "a step with a frozen layer": Case(
        step_after(lambda model: first(model, nn.Linear).requires_grad_(False))
    ),
    "recomputed activations": Case(recomputed_gradient, "lstm"),
    "functional_call": Case(functional_call),
    "AveragedModel": Case(averaged),
    "update_bn": Case(update_bn),
    # Modes
    "train": Case(running_mean_after(lambda model: model.train())),
    "eval on one layer": Case(
        running_mean_after(training(lambda model: first(model, nn.BatchNorm1d).eval()))
    ),
    "eval on one part": Case(running_mean_after(training(lambda model: model.encoder.eval()))),
    "train on one layer": Case(running_mean_after(lambda model: first(model, nn.BatchNorm1d).train())),
    "train on one part": Case(running_mean_after(lambda model: model.encoder.train())),
    # Settings
    "momentum": Case(running_mean_after(training(set_on(nn.BatchNorm1d, momentum=0.7)))),
    "track_running_stats": Case(
        running_mean_after(training(set_on(nn.BatchNorm1d, track_running_stats=False)))
    ),
    "no running statistics": Case(
        after(training(torch.func.replace_all_batch_norm_modules_)), refusal="lost its running statistics"
    ),
    "a batch norm's eps": Case(after(set_on(nn.BatchNorm1d, eps=0.5)), leaves_the_spec=True),
    "a layer norm's eps": Case(after(set_on(nn.LayerNorm, eps=0.5)), leaves_the_spec=True),
    "dilation and padding": Case(
        after(set_on(nn.Conv2d, dilation=(2, 2), padding=(1, 1))), "conv", leaves_the_spec=True
    ),
    "batch_first": Case(after(set_on(nn.LSTM, batch_first=False)), "lstm", refusal="always takes"),
    "no bias": Case(after(set_on(nn.Linear, bias=None)), leaves_the_spec=True),
    # Changed layers
    "a write to bias_ih_l0": Case(after(fill_bias("bias_ih_l0")), "lstm"),
    "a write to bias_hh_l0": Case(after(fill_bias("bias_hh_l0")), "lstm", refusal="Use bias_ih_l0"),
    "a new bias_hh_l0": Case(
        after(set_on(nn.LSTM, bias_hh_l0=nn.Parameter(torch.ones(12)))), "lstm", refusal="Use bias_ih_l0"
    ),
    "flatten_parameters": Case(after(lambda model: first(model, nn.LSTM).flatten_parameters()), "lstm"),
    "SyncBatchNorm": Case(lambda s: run(s, synchronised(s))),
    "SyncBatchNorm in training": Case(
        lambda s: run(s, synchronised(s).train()), refusal="by a SyncBatchNorm"
    ),
    "hooks": Case(hooks),
    "prune": Case(step_after(lambda model: prune.l1_unstructured(first(model, nn.Linear), "weight", 0.5))),
    "prune an LSTM": Case(
        step_after(lambda model: prune.l1_unstructured(first(model, nn.LSTM), "weight_hh_l0", 0.5)), "lstm"
    ),
    "weight_norm": Case(
        step_after(lambda model: parametrizations.weight_norm(first(model, nn.Conv2d))), "conv"
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_agrees_with_a_plain_module_or_is_refused(case, tmp_path):
    ours = Subject(make_ours, case.network, tmp_path / "ours")
    check(case, ours, Subject(make_plain, case.network, tmp_path / "plain"))


class ShowsItsMode(twinrl.Layer):
    def build(self, scope, shape):
        one = scope.weight("one", (1,), 1.0)
        return lambda call, x: x + one(call) * float(call.training), shape


def test_a_piece_of_ones_own_has_the_mode_of_its_own_module(own_registries):
    spec = {"encoder": {"type": "stack", "layers": [ShowsItsMode, ShowsItsMode]}, "head": None}
    model = twinrl.build(spec, VECTOR, THREE, "torch")
    second = model.get_submodule("encoder.layers.1")

    def pieces_in_training():
        return model(np.zeros((1, 4)))["features"][0, 0].item()

    assert pieces_in_training() == 0
    second.train()
    assert pieces_in_training() == 1
    model.train()
    assert pieces_in_training() == 2
    second.eval()
    assert pieces_in_training() == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_jit_trace_follows_other_episode_starts_than_its_examples():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = make_ours("lstm", 0)

        def forward(self, x, starts):
            return self.model(x, episode_start=starts)["features"]

    wrapper, x = Wrapper(), torch.ones(2, 3, 4)
    traced = torch.jit.trace(wrapper, (x, torch.zeros(2, 3, dtype=torch.bool)))
    starts = torch.tensor([[False, True, False], [False, False, True]])
    torch.testing.assert_close(traced(x, starts), wrapper(x, starts))
