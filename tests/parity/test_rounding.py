"""Rounding is no failure."""

import keras
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import twinrl
from tests.interop.native.networks import Function
from tests.models import RAW, THREE, VECTOR, build

VECTORS = list(np.random.default_rng(0).standard_normal((32, 4)))


def with_weights(spec, weights, backend="torch", observations=VECTOR, actions=THREE):
    model = build(spec, observations, actions, backend, "float32")
    twinrl.set_weights(model, twinrl.get_weights(model) | weights)
    return model


def cancelling():
    """Its first logit is the small difference of two large terms, and its second is zero but for rounding."""
    first = np.random.default_rng(0).standard_normal((4, 1))
    weights = {
        "encoder.layers.0.kernel": first * [1e3, 1e3 + 1, 3, 7],
        "encoder.layers.0.bias": np.zeros(4),
        "head.policy.output.kernel": np.array([[1, 0, 0], [-1, 0, 0], [0, 7, 1], [0, -3, 0]]),
        "head.policy.output.bias": np.zeros(3),
    }
    spec = {"encoder": {"type": "stack", "layers": [{"type": "dense", "units": 4}]}, "head": "policy"}
    return with_weights(spec, weights)


@pytest.mark.slow
def test_a_sum_that_cancels_holds_on_every_backend_and_in_a_file(tmp_path):
    report = twinrl.check_parity(cancelling())
    assert report.ok, str(report)
    assert twinrl.export(cancelling(), tmp_path / "p.tflite", "litert").error <= 1e-5


def test_a_sum_that_cancels_holds_between_networks_of_ones_own():
    first = Function(
        lambda self, x: ((1e4 * x[:, 0] + x[:, 1]) - 1e4 * x[:, 0], (x - x.mean(1, True)).sum(1))
    )
    second = Function(lambda self, x: ((x[:, 1] - 1e4 * x[:, 0]) + 1e4 * x[:, 0], 0 * x[:, 0]))
    report = twinrl.check_parity(first, second, observations=VECTORS)
    assert report.ok, str(report)


def test_measuring_rounding_leaves_a_users_networks_as_they_were():
    source = nn.Sequential(nn.LayerNorm(4, 1e-3), nn.Linear(4, 2))
    port = keras.Sequential([keras.Input((4,)), keras.layers.LayerNormalization(), keras.layers.Dense(2)])
    weights = [x.detach().numpy().T.copy() for x in source.parameters()]
    port.set_weights(weights)
    report = twinrl.check_parity(source, port, observations=[1000 + x for x in VECTORS])
    assert report.ok, str(report)
    np.testing.assert_equal([x.detach().numpy().T for x in source.parameters()], weights)
    np.testing.assert_equal(port.get_weights(), weights)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_gradient_that_is_zero_holds(dtype):
    """Batch norm takes the mean away, so in training the bias before it has no gradient."""
    spec = {"encoder": {"type": "stack", "layers": [{"type": "dense", "units": 5}, "batch_norm"]}}
    model = build(spec, backend="torch", dtype=dtype)
    for twin in ("tf", "numpy"):
        report = twinrl.check_parity(model, twinrl.convert(model, twin))
        assert report.ok, str(report)


@pytest.mark.slow
def test_saturated_units_hold():
    model = build({"memory": {"type": "lstm", "size": 4}}, spaces.Box(-1e4, 1e4, (4,)), dtype="float32")
    weights = twinrl.get_weights(model)
    twinrl.set_weights(model, weights | {"memory.layers.0.bias": np.linspace(-15, 15, 16)})
    report = twinrl.check_parity(model)
    assert report.ok, str(report)


def test_a_deterministic_policy_with_wide_bounds_holds():
    spec = {"head": {"type": "policy", "distribution": "squashed_deterministic"}}
    model = build(spec, VECTOR, spaces.Box(-1e6, 1e6, (3,)), "torch", "float32")
    report = twinrl.check_parity(model, twinrl.convert(model, "numpy"))
    assert (report.ok, report.notes) == (True, ()), str(report)


@pytest.mark.parametrize("scale", [1e-7, 1, 1e7])
@pytest.mark.parametrize(("gap", "holds"), [(2e-7, True), (9e-6, False)])
def test_a_near_tie_may_go_either_way_and_a_wider_gap_may_not(scale, gap, holds):
    def policy(logits):
        weights = {"head.q.output.kernel": np.zeros((4, 3)), "head.q.output.bias": scale * np.array(logits)}
        return with_weights({"encoder": RAW, "head": "q"}, weights, "numpy")

    report = twinrl.check_parity(policy([1, 1 + gap, 0]), policy([1 + gap, 1, 0]))
    assert all(each.ok for each in report.comparisons if each.quantity == "outputs")
    assert all(each.ok for each in report.comparisons if each.quantity == "actions") == holds


def test_a_near_tie_between_networks_of_ones_own_holds():
    first = Function(lambda self, x: torch.stack([x[:, 0] * 0.1 * 10, x[:, 0], x[:, 1]], 1).argmax(1))
    second = Function(lambda self, x: torch.stack([x[:, 0] * 1, x[:, 0], x[:, 1]], 1).argmax(1))
    assert not torch.equal(*(network(torch.tensor(np.array(VECTORS)).float()) for network in (first, second)))
    assert twinrl.check_parity(first, second, observations=VECTORS).ok


def test_a_model_holds_against_its_copy_in_float32():
    model = build({"encoder": {"type": "mlp", "hidden": [8, 8], "activation": "relu"}}, backend="torch")
    report = twinrl.check_parity(model, twinrl.convert(model, "torch", dtype="float32"))
    assert report.ok, str(report)
