"""The layers that hand-written networks need, against torch's own and hand-worked values."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose
from torch.nn import functional as F

import twinrl


def build(layers, shape, backend="numpy"):
    spec = {"encoder": {"type": "stack", "layers": layers}, "head": None}
    if len(shape) == 3:
        spec["encoder"]["channels"] = "last"
    return twinrl.build(spec, spaces.Box(-9, 9, shape), spaces.Discrete(2), backend, dtype="float64")


def run(layer, x, backend):
    x = np.asarray(x, np.float64)
    model = build([layer], x.shape[1:], backend)
    return twinrl.predict(model, x)["features"], twinrl.get_weights(model)


IMAGES = np.random.default_rng(0).standard_normal((2, 6, 8, 3))
CHANNELS_FIRST = torch.tensor(IMAGES).permute(0, 3, 1, 2)


def flat(channels_first):
    return channels_first.movedim(1, -1).flatten(1)


def test_a_number_pads_a_convolution_as_in_torch(backend):
    found, weights = run({"type": "conv2d", "channels": 2, "stride": 2, "padding": [1, 2]}, IMAGES, backend)
    kernel = torch.tensor(weights["encoder.layers.0.kernel"]).permute(3, 2, 0, 1)
    assert_allclose(found, flat(F.conv2d(CHANNELS_FIRST, kernel, stride=2, padding=(1, 2))), atol=1e-12)


def test_a_series_may_be_padded_at_one_end(backend):
    found, weights = run({"type": "conv1d", "channels": 2, "padding": [2, 0]}, IMAGES[:, 0], backend)
    kernel = torch.tensor(weights["encoder.layers.0.kernel"]).permute(2, 1, 0)
    assert_allclose(found, flat(F.conv1d(F.pad(CHANNELS_FIRST[:, :, 0], (2, 0)), kernel)), atol=1e-12)


def test_a_number_pads_a_pool_as_in_torch(backend):
    window = {"kernel": 3, "stride": 2, "padding": 1}
    assert_allclose(
        run({"type": "max_pool", **window}, IMAGES, backend)[0], flat(F.max_pool2d(CHANNELS_FIRST, 3, 2, 1))
    )
    expected = F.avg_pool2d(CHANNELS_FIRST, 3, 2, 1, count_include_pad=False)
    assert_allclose(run({"type": "avg_pool", **window}, IMAGES, backend)[0], flat(expected))


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ({"type": "rescale", "center": 1, "factor": [2, -1]}, [-6, 2, 0, -2]),
        ({"type": "rescale", "center": [0, 1, 2, 3]}, [-2, -2, -1, 0]),
        ({"type": "clip", "low": -1.5}, [-1.5, -1, 1, 3]),
        ({"type": "clip", "high": 2}, [-2, -1, 1, 2]),
        ({"type": "leaky", "slope": 0.25}, [-0.5, -0.25, 1, 3]),
        ("gelu_tanh", F.gelu(torch.tensor([-2.0, -1, 1, 3]).double(), approximate="tanh").tolist()),
        ({"type": "reshape", "shape": [2, 2], "axes": [1, 0]}, [-2, 1, -1, 3]),
    ],
)
def test_values(layer, expected, backend):
    assert_allclose(run(layer, [[[-2, -1], [1, 3]]], backend)[0], [expected], atol=1e-12)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"type": "conv2d", "channels": 1, "padding": -1}, "padding: expected 'valid' or 'same', or whole"),
        ({"type": "conv2d", "channels": 1, "padding": "full"}, "padding: expected 'valid' or 'same'"),
        ({"type": "conv2d", "channels": 1, "padding": 10**9}, "over the limit"),
        ({"type": "max_pool", "padding": 2}, "smaller than the kernel"),
        ({"type": "rescale", "factor": [1, 2]}, "factor has 2 numbers"),
        ({"type": "clip", "low": 1, "high": 1}, "must be below"),
        ({"type": "reshape", "shape": [5]}, "cannot reshape its input"),
        ({"type": "reshape", "shape": [4, 12], "axes": [0, 0]}, "each number from 0 to 1 once"),
    ],
)
def test_wrong_options_are_refused(layer, message):
    with pytest.raises(twinrl.SpecError, match=message):
        build([layer], (4, 4, 3))
