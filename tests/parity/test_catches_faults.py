"""The check can fail, and says where."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import twinrl
from tests.models import THREE, VECTOR, build
from twinrl import backends

SPEC = {"encoder": {"type": "mlp", "hidden": [4, 4], "layer_norm": True}}


@pytest.fixture(params=["float32", "float64"])
def pair(request):
    model = build(SPEC, backend="torch", dtype=request.param)
    return model, twinrl.convert(model, "tf")


def test_a_transposed_kernel(pair):
    name = "encoder.layers.3.kernel"
    twinrl.set_weights(pair[1], {name: twinrl.get_weights(pair[1])[name].T}, only=[name])
    report = twinrl.check_parity(*pair)
    assert not report.ok
    assert report.first_difference == "encoder.layers.3"
    assert "FAILS at encoder.layers.3" in str(report)


@pytest.mark.slow
def test_an_epsilon_changed_on_a_native_layer(pair):
    pair[1].get_layer("encoder_layers_1").epsilon = 1e-3
    assert twinrl.check_parity(*pair).first_difference == "encoder.layers.1"
    assert twinrl.check_parity(pair[1]).first_difference == "encoder.layers.1"


def spoil_gradient(model):
    """The layer's output is unchanged, and half of its gradient is lost."""
    model.get_submodule("encoder.layers.3").register_forward_hook(lambda _, __, y: 0.5 * y + 0.5 * y.detach())


@pytest.mark.slow
def test_a_wrong_gradient(pair):
    spoil_gradient(pair[0])
    report = twinrl.check_parity(*pair)
    assert {c.quantity for c in report.comparisons if not c.ok} == {"gradients"}
    assert report.first_difference == "encoder.layers.3.kernel"


FAULTS = {
    "outputs": lambda ops, y: ops.tanh(y),
    "gradients": lambda ops, y: 0.5 * y + 0.5 * ops.stop_gradient(y),
}


@pytest.mark.slow
@pytest.mark.parametrize("quantity", FAULTS)
@pytest.mark.parametrize("with_twin", [False, True])
def test_a_fault_in_only_the_form_that_training_and_export_run(monkeypatch, framework, quantity, with_twin):
    model = build(SPEC, backend=framework, dtype="float32")
    runtime_type = type(model.twinrl_runtime)
    bind = runtime_type.bind

    def bind_with_fault(runtime, ops, weights):
        layers = bind(runtime, ops, weights)
        apply = layers.apply

        def faulty(primitive, *inputs):
            y = apply(primitive, *inputs)
            return FAULTS[quantity](ops, y) if primitive.name == "encoder.layers.3" else y

        layers.apply = faulty
        return layers

    monkeypatch.setattr(runtime_type, "bind", bind_with_fault)
    report = twinrl.check_parity(model, twinrl.convert(model, framework) if with_twin else None)
    failed = [c for c in report.comparisons if not c.ok]
    assert {c.pair for c in failed} == {f"{framework} vs its functional form"}
    assert {c.mode for c in failed if c.quantity == quantity} == {"evaluation", "training"}
    assert report.first_difference.startswith("encoder.layers.3")


def test_a_part_that_the_user_took_out_of_training_mode_is_no_fault():
    spec = {"encoder": {"type": "stack", "layers": ["batch_norm"]}}
    models = [build(spec, backend="torch").train() for _ in range(2)]
    for model in models:
        model.encoder.eval()
    assert twinrl.check_parity(*models).ok


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_with_one_framework_finite_differences_check_the_gradient(monkeypatch, dtype):
    monkeypatch.setattr(backends, "installed", lambda: ["torch", "numpy"])
    model = build(SPEC, backend="torch", dtype=dtype)
    report = twinrl.check_parity(model)
    assert report.ok
    assert "torch vs finite differences" in str(report)
    spoil_gradient(model)
    assert twinrl.check_parity(model).first_difference == "encoder.layers.3.kernel"


def test_finite_differences_pass_over_a_relu_that_sits_at_zero():
    model = twinrl.build({"encoder": {"type": "mlp", "activation": "relu"}}, VECTOR, THREE, "torch")
    assert twinrl.check_parity(model, twinrl.convert(model, "numpy"), observations=[np.zeros(4)]).ok


@pytest.mark.parametrize("seed", [0, 4, 6, 8])
def test_finite_differences_never_fail_a_correct_model_near_a_kink(seed):
    layers = [{"type": "dense", "units": 4}, "relu", *["layer_norm"] * 4]
    encoder = {"type": "set", "pool": "max", "max_length": 4, "element": {"type": "stack", "layers": layers}}
    items = spaces.Sequence(spaces.Box(-1, 1, (2,)))
    model = twinrl.build({"encoder": encoder}, items, THREE, "torch", seed=seed, dtype="float64")
    assert twinrl.check_parity(model, twinrl.convert(model, "numpy"), seed=seed).ok


@pytest.mark.slow
def test_float64_decides_after_a_miss_by_rounding():
    # Large, nearly equal inputs lose most of their digits in a layer norm.
    model = build({"encoder": {"type": "stack", "layers": ["layer_norm"]}}, backend="torch", dtype="float32")
    report = twinrl.check_parity(
        model, observations=list(1000 + np.random.default_rng(0).random((8, 4), np.float32))
    )
    again = [c for c in report.comparisons if c.float64_error is not None]
    assert report.ok
    assert again
    assert all(c.error > c.tolerance and c.float64_error < 1e-9 for c in again)
    assert "in float64" in str(report)


def test_a_nan_never_passes():
    model = build(SPEC, backend="torch")
    twin = twinrl.convert(model, "torch")
    for each in (model, twin):
        with torch.no_grad():
            next(each.head.parameters())[0, 0] = torch.nan
    assert not twinrl.check_parity(model, twin).ok


def test_the_check_changes_neither_model():
    model = build({"encoder": {"type": "stack", "layers": ["batch_norm"]}}, backend="torch")
    before = twinrl.get_weights(model)
    assert twinrl.check_parity(model).ok
    np.testing.assert_equal(twinrl.get_weights(model), before)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_models_of_other_shapes_are_refused():
    with pytest.raises(twinrl.TwinRLError, match="not twins"):
        twinrl.check_parity(build({}), build(SPEC))
