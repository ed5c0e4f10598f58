import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

import twinrl
from tests.models import IMAGE, THREE, VECTOR, build, call, features, gradients, normal


def stack(*layers):
    return {"encoder": {"type": "stack", "layers": list(layers)}, "head": None}


def test_a_convolutional_stack_equals_plain_torch(backend):
    conv = {"type": "conv2d", "channels": 3, "kernel": 3}
    block = {"type": "residual", "layers": ["relu", {**conv, "padding": "same"}]}
    model = build(
        stack(conv, block, "max_pool", "layer_norm", {"type": "dense", "units": 2}), IMAGE, backend=backend
    )
    w = {
        name.removeprefix("encoder.layers."): torch.tensor(x) for name, x in twinrl.get_weights(model).items()
    }
    pixels = np.random.default_rng(0).integers(256, size=(2, 9, 8, 3), dtype=np.uint8)

    x = torch.tensor(pixels / 255).permute(0, 3, 1, 2)
    x = functional.conv2d(x, w["0.kernel"].permute(3, 2, 0, 1), w["0.bias"])
    x = x + functional.conv2d(
        x.relu(), w["1.layers.1.kernel"].permute(3, 2, 0, 1), w["1.layers.1.bias"], padding=1
    )
    x = functional.layer_norm(
        functional.max_pool2d(x, 2).permute(0, 2, 3, 1), (3,), w["3.scale"], w["3.offset"]
    )
    assert_allclose(call(model, pixels)["features"], x.flatten(1) @ w["4.kernel"] + w["4.bias"], atol=1e-12)


@pytest.mark.parametrize(
    ("kind", "expected"), [("max_pool", [-1, -3, -7, -9]), ("avg_pool", [-3, -4.5, -7.5, -9])]
)
def test_padding_does_not_count_in_a_pool(backend, kind, expected):
    encoder = {"type": "stack", "layers": [{"type": kind, "padding": "same"}]}
    found = features(encoder, spaces.Box(-9, 0, (3, 3, 1)), -np.arange(1, 10).reshape(1, 3, 3, 1), backend)
    assert_allclose(found, [expected])


def test_batch_norm_moves_its_statistics_in_training_only(backend):
    model = twinrl.build(stack("batch_norm"), spaces.Box(0, 9, (1,)), THREE, backend, dtype="float64")
    model([[0.0], [4.0]])
    assert twinrl.get_weights(model)["encoder.layers.0.mean"] == 0
    assert_allclose(call(model, [[0.0], [4.0]], training=True)["features"], [[-1], [1]], atol=1e-5)
    weights = twinrl.get_weights(model)
    assert_allclose([weights["encoder.layers.0.mean"], weights["encoder.layers.0.variance"]], [[0.2], [1.3]])
    assert_allclose(call(model, [[1.5]])["features"], [[1.3 / np.sqrt(1.30001)]])


def test_batch_norm_leaves_padding_out(backend):
    spec = {"encoder": {"type": "set", "max_length": 3, "element": stack("batch_norm")["encoder"]}}
    model = twinrl.build(spec, spaces.Sequence(spaces.Box(0, 9, (1,))), THREE, backend)
    model({"values": [[[2.0], [4.0], [9.0]]], "length": [2]}, training=True)
    assert_allclose(twinrl.get_weights(model)["encoder.element.layers.0.mean"], [0.3], rtol=1e-6)


def test_frozen_parts_do_not_learn_nor_move_their_statistics(framework):
    spec = {**stack({"type": "dense", "units": 3}, "batch_norm"), "head": {}, "freeze": ["encoder"]}
    model = build(spec, backend=framework)
    before = twinrl.get_weights(model)
    found = gradients(model, lambda model: model(normal(5, 4), training=True)["value"])
    assert {name.split(".")[0] for name in found} == {"head"}
    np.testing.assert_equal(twinrl.get_weights(model), before)


def test_dropout_keeps_the_mean_and_follows_its_noise(backend):
    model, ones = (
        twinrl.build(stack({"type": "dropout", "rate": 0.2}), VECTOR, THREE, backend),
        np.ones((2000, 4)),
    )
    assert_array_equal(call(model, ones)["features"], 1)
    fresh = call(model, ones, training=True)["features"]
    assert set(np.unique(fresh)) == {0, 1.25}
    assert abs(fresh.mean() - 1) < 0.04
    noise = twinrl.draw_noise(model, np.random.default_rng(1), 2000)
    seeded = call(model, ones, training=True, noise=np.random.default_rng(1))["features"]
    assert_array_equal(call(model, ones, training=True, noise=noise)["features"], seeded)


def test_norms_do_not_overflow_in_float16(backend):
    def normed(layer, space, x):
        spec = {"encoder": {"type": "stack", "layers": [layer]}, "head": None}
        model = twinrl.build(spec, space, THREE, backend, dtype="float16")
        return call(model, x, training=True)["features"]

    found = normed("layer_norm", VECTOR, [[0, 300, 600, 900]])
    assert_allclose(found, [np.array([-3, -1, 1, 3]) / 5**0.5], atol=2e-3)
    many = np.arange(80_000).reshape(-1, 1) % 2
    assert_allclose(normed("batch_norm", spaces.Box(0, 1, (1,)), many), 2 * many - 1, atol=2e-3)
