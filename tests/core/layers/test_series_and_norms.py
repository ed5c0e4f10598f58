"""`conv1d`, `rms_norm` and `group_norm`, against `torch.nn.functional` and by hand."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose
from torch.nn import functional

import twinrl
from tests.models import THREE, build, call, normal


def one_layer(layer, shape, backend="numpy", dtype="float64"):
    spec = {"encoder": {"type": "stack", "layers": [layer]}, "head": None}
    return build(spec, spaces.Box(-np.inf, np.inf, shape), THREE, backend, dtype)


def weights_of(model):
    return {name.rpartition(".")[2]: torch.tensor(x) for name, x in twinrl.get_weights(model).items()}


@pytest.mark.parametrize(
    ("options", "padding"),
    [({}, (0, 0)), ({"stride": 2, "padding": "same"}, (0, 1)), ({"kernel": 4, "padding": "same"}, (1, 2))],
)
def test_conv1d(backend, options, padding):
    model, x = one_layer({"type": "conv1d", "channels": 3, **options}, (8, 2), backend), normal(4, 8, 2)
    weights = weights_of(model)
    padded = functional.pad(torch.tensor(x).transpose(1, 2), padding)
    expected = functional.conv1d(
        padded, weights["kernel"].permute(2, 1, 0), weights["bias"], options.get("stride", 1)
    )
    assert_allclose(call(model, x)["features"], expected.transpose(1, 2).flatten(1), atol=1e-12)


@pytest.mark.parametrize("shape", [(6,), (5, 6), (3, 2, 6)])
def test_group_norm(backend, shape):
    model, x = (
        one_layer({"type": "group_norm", "groups": 2, "epsilon": 0.1}, shape, backend),
        normal(4, *shape),
    )
    weights = weights_of(model)
    expected = functional.group_norm(
        torch.tensor(x).movedim(-1, 1), 2, weights["scale"], weights["offset"], 0.1
    )
    assert_allclose(call(model, x)["features"], expected.movedim(1, -1).flatten(1), atol=1e-12)


def test_rms_norm_by_hand(backend):
    model = one_layer({"type": "rms_norm", "epsilon": 11}, (2,), backend)
    twinrl.set_weights(model, {"encoder.layers.0.scale": [6.0, 12.0]})
    assert_allclose(call(model, np.array([[1.0, -7.0]]))["features"], [[1, -14]])  # sqrt(25 + 11) is 6.


@pytest.mark.parametrize("layer", ["rms_norm", "group_norm"])
def test_large_values_do_not_overflow_in_float16(backend, layer):
    spec = {"encoder": {"type": "stack", "layers": [layer]}, "head": None}
    model = twinrl.build(spec, spaces.Box(-1000, 1000, (2,)), THREE, backend, dtype="float16")
    assert_allclose(call(model, np.array([[900.0, -900.0]]))["features"], [[1, -1]], atol=1e-2)


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        ({"type": "conv1d", "channels": 2}, (8,), r"needs a series \(length, channels\)"),
        (
            {"type": "conv1d", "channels": 2, "kernel": 9},
            (8, 1),
            "a kernel of 9 does not fit the series of 8",
        ),
        ({"type": "group_norm", "groups": 3}, (8,), "3 groups do not divide the 8 channels"),
        ({"type": "group_norm", "groups": 8}, (8,), "each group would hold one value"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_place(layer, shape, message):
    with pytest.raises(twinrl.SpecError, match=rf"encoder.layers\[0\]: {message}"):
        one_layer(layer, shape)
