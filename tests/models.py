"""Spaces, custom pieces and small tools that many test modules share."""

import numpy as np
import pytest
from gymnasium import spaces

import twinrl
from twinrl import backends
from twinrl.core.execution.runtime import map_outputs
from twinrl.parity.samples import random_weights

VECTOR = spaces.Box(-2, 2, (4,), np.float32)
IMAGE = spaces.Box(0, 255, (9, 8, 3), np.uint8)
THREE = spaces.Discrete(3)
RAW = {"type": "mlp", "hidden": []}
WITH_NATIVE_PIECES = pytest.mark.parametrize("framework", ["torch", "tf"])


def build(spec, observation_space=VECTOR, action_space=THREE, backend="numpy", dtype="float64", seed=0):
    """A model with random, non-zero weights."""
    model = twinrl.build(spec, observation_space, action_space, backend, dtype=dtype)
    twinrl.set_weights(
        model, random_weights(model.plan, twinrl.get_weights(model), np.random.default_rng(seed))
    )
    return model


def call(model, obs, **arguments):
    """The native call's outputs, as arrays."""
    return map_outputs(backends.runtime(model).ops.to_numpy, model(obs, **arguments))


def features(encoder, space, obs, backend="numpy"):
    model = twinrl.build({"encoder": encoder, "head": None}, space, THREE, backend, dtype="float64")
    return twinrl.predict(model, obs)["features"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def gradients(model, loss):
    runtime = backends.runtime(model)
    found, _ = runtime.gradients(lambda watched: (runtime.ops.sum(loss(watched)), {})) or (None, None)
    return found


class Gain(twinrl.Layer):
    start: float = 2.0

    def build(self, scope, shape):
        gain = scope.weight("gain", shape, self.start)
        return lambda call, x: call.ops.tanh(x * gain(call)), shape


class TwoPaths(twinrl.Encoder):
    width: int = 3

    def build(self, scope, space):
        inner, size = scope.encoder("inner", None, space)
        left, right = (scope.dense(name, size, self.width) for name in ("left", "right"))

        def forward(call, obs):
            x = inner(call, obs)
            return left(call, x) * call.ops.sigmoid(right(call, x))

        return forward, self.width


class Shift(twinrl.Preprocessor):
    by: float = 1.0

    def build(self, scope, space):
        return lambda call, obs: obs + self.by, space


twinrl.register_layer("gain", Gain)
twinrl.register_model("two_paths", TwoPaths)
twinrl.register_preprocessor("shift", Shift)
