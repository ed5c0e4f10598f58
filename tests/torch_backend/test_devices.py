"""Nothing depends on torch's default device, default float type or precision settings, nor changes them."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import twinrl
from tests.models import build, normal
from tests.parity.catalogue import ENTRIES
from tests.training.cases import case
from twinrl.parity.samples import sample_call


@pytest.fixture
def other_defaults():
    """A tensor that is made without naming a device lands on `meta`, where it has no values."""
    torch.set_default_dtype(torch.float64)
    with torch.device("meta"):
        yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm", "routed", "norms", "chained"])
def test_under_other_defaults_a_model_builds_and_agrees(name, other_defaults):
    model = build(*ENTRIES[name], "torch", "float32")
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {("cpu", torch.float32)}
    assert twinrl.check_parity(model, twinrl.convert(model, "numpy")).ok


@pytest.mark.parametrize("name", ["ppo_memory", "rainbow", "sac"])
def test_other_defaults_and_autocast_change_no_run(name, request):
    def trained():
        return twinrl.get_weights(
            twinrl.train(case(name, steps=32, act_on="backend"), "torch", progress=False)
        )

    expected = trained()
    request.getfixturevalue("other_defaults")
    with torch.autocast("cpu"):
        np.testing.assert_equal(trained(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["torch", "onnx"])
def test_under_other_defaults_it_exports(format, other_defaults, tmp_path):
    assert twinrl.export(build(*ENTRIES["gru"], dtype="float32"), tmp_path / "x", format).error < 1e-5


class Float64Watch(TorchFunctionMode):
    """Notes each call that leaves a float64 tensor off the CPU, which `mps` would refuse."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor) and result.is_meta and result.dtype == torch.float64:
            self.calls.append(function)
        return result


@pytest.mark.parametrize("name", ["routed", "lstm", "q joint", "parametric_q", "product", "scale_features"])
def test_a_model_that_is_moved_runs_there_and_is_sent_no_float64(name):
    model = build(*ENTRIES[name], "torch", "float32").to("meta")
    with Float64Watch() as watch:
        dist = twinrl.distribution(model, model(**sample_call(model.plan, np.random.default_rng(0), True)))
        assert dist.log_prob(dist.sample(np.random.default_rng(0))).is_meta
    assert watch.calls == []


PRECISION_CHECK = """
import sys, numpy as np, torch, twinrl
from gymnasium import spaces

def settings():
    levels = [("generic", "all")]
    levels += [(a, b) for a in ("cuda", "mkldnn") for b in ("all", "matmul", "conv", "rnn")]
    return [torch._C._get_fp32_precision_getter(*level) for level in levels]

def use():
    before = settings()
    assert twinrl.check_parity(model, twinrl.convert(model, "numpy")).ok
    assert np.array_equal(twinrl.predict(model, obs)["value"], exact)
    twinrl.export(model, sys.argv[1], "torch")
    assert settings() == before, (before, settings())

model = twinrl.build({"encoder": {"type": "mlp", "hidden": [256]}}, spaces.Box(-1, 1, (256,)), spaces.Discrete(2))
obs = np.random.default_rng(0).random((64, 256))
exact, untouched = twinrl.predict(model, obs)["value"], settings()
for value in ("ieee", "tf32"):
    torch.backends.fp32_precision = value
    use()
torch.backends.fp32_precision = "none"
assert settings() == untouched  # What followed the general setting still does.
torch.set_float32_matmul_precision("medium")
use()
assert torch.get_float32_matmul_precision() == "medium"
"""


@pytest.mark.slow
def test_the_users_precision_settings_change_no_result_and_stay_as_they_are(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", PRECISION_CHECK, tmp_path / "x.pt2"],
        cwd=tmp_path,
        env=os.environ | {"TWINRL_BACKEND": "torch"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


def test_predict_ignores_autocast():
    model, obs = build({}, backend="torch", dtype="float32"), normal(3, 4)
    expected = twinrl.predict(model, obs)
    with torch.autocast("cpu"):
        np.testing.assert_equal(twinrl.predict(model, obs), expected)


FLAGS_CHECK = """
import torch
from twinrl.torch_backend.precision import full_precision

def flags():
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return cudnn.allow_tf32, cuda.matmul.allow_tf32, torch.get_float32_matmul_precision()

def levels():
    return [torch._C._get_fp32_precision_getter("cuda", kernel) for kernel in ("matmul", "conv", "rnn")]

def under_the_general_level():
    torch.backends.fp32_precision = "ieee"
    found = levels()
    torch.backends.fp32_precision = "none"
    return found

for precision in (None, "high"):
    if precision:
        torch.set_float32_matmul_precision(precision)
    before = flags(), levels(), under_the_general_level()
    with full_precision("cuda"):
        assert flags() == (False, False, "highest") and levels() == ["ieee"] * 3
        with torch.backends.cudnn.flags(enabled=False):
            assert levels() == ["ieee"] * 3
    assert (flags(), levels(), under_the_general_level()) == before
"""


@pytest.mark.slow
def test_inside_full_precision_the_older_flags_can_be_read(tmp_path):
    done = subprocess.run([sys.executable, "-c", FLAGS_CHECK], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
