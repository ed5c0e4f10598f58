"""Initial weights, drawn in NumPy so that every backend starts from the same ones."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, PlainValidator

from twinrl.core.ops import Array, Shape
from twinrl.core.specs.options import Number, Options, canonical_word


def _other_names(name: Any) -> Any:
    name = canonical_word(name)
    return name.replace("xavier", "glorot").replace("kaiming", "he") if isinstance(name, str) else name


Scheme = Literal[
    "orthogonal", "glorot_uniform", "glorot_normal", "he_uniform", "he_normal", "lecun_uniform",
    "lecun_normal", "fan_in_uniform", "normc", "normal", "uniform", "constant", "zeros",
]  # fmt: skip

_VARIANCE: dict[str, Callable[[int, int], float]] = {
    "glorot": lambda fan_in, fan_out: 2 / (fan_in + fan_out),
    "he": lambda fan_in, _: 2 / fan_in,
    "lecun": lambda fan_in, _: 1 / fan_in,
    "fan_in": lambda fan_in, _: 1 / (3 * fan_in),
}


class Initializer(Options):
    """A scheme, times `gain`. Shapes are `[..., in, out]`."""

    type: Annotated[Scheme, BeforeValidator(_other_names)] = "orthogonal"
    gain: Number = 1.0

    def draw(self, rng: np.random.Generator, shape: Shape) -> Array:
        return np.asarray(self.gain * self._unit(rng, shape))

    def _unit(self, rng: np.random.Generator, shape: Shape) -> Array:
        fan_in, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
        match self.type:
            case "zeros":
                return np.zeros(shape)
            case "constant":
                return np.ones(shape)
            case "normal":
                return rng.standard_normal(shape)
            case "uniform":
                return rng.uniform(-1, 1, shape)
            case "orthogonal":
                return _orthogonal(rng, fan_in, columns).reshape(shape)
            case "normc":
                draw = rng.standard_normal((fan_in, columns))
                return np.reshape(draw / np.linalg.norm(draw, axis=0), shape)
        family, _, law = self.type.rpartition("_")
        std = math.sqrt(_VARIANCE[family](fan_in, math.prod(shape[:-2]) * columns))
        return std * (
            rng.standard_normal(shape) if law == "normal" else math.sqrt(3) * rng.uniform(-1, 1, shape)
        )


def _orthogonal(rng: np.random.Generator, rows: int, columns: int) -> Array:
    """Saxe et al. (2014). The signs make the draw uniform, and independent of the QR routine."""
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q = q * np.sign(np.diag(r))
    return np.asarray(q if rows >= columns else q.T)


def from_name(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


Init = Annotated[Initializer, BeforeValidator(from_name)]
"""An `Initializer` in a spec: `he_normal`, or `{type: orthogonal, gain: 0.01}`."""
InitLike = Annotated[Any, PlainValidator(lambda value: Initializer.model_validate(from_name(value)))]
"""The same, as an argument."""

HIDDEN = Initializer(gain=math.sqrt(2))
UNIT = Initializer()
SMALL = Initializer(gain=0.01)
FAN_IN = Initializer(type="fan_in_uniform")
