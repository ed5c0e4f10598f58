"""Initial weights, drawn in NumPy so that every backend starts from the same ones."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, PlainValidator

from twinrl.core.ops import Array, Shape
from twinrl.core.specs.options import Number, Options, canonical_word

Scheme = Literal[
    "orthogonal", "glorot_uniform", "glorot_normal", "he_uniform", "he_normal", "lecun_uniform",
    "lecun_normal", "fan_in_uniform", "normc", "normal", "uniform", "constant", "zeros",
]  # fmt: skip

# The variance of each family of schemes, from a kernel's fan-in and fan-out.
_VARIANCE: dict[str, Callable[[int, int], float]] = {
    "glorot": lambda fan_in, fan_out: 2 / (fan_in + fan_out),
    "he": lambda fan_in, _: 2 / fan_in,
    "lecun": lambda fan_in, _: 1 / fan_in,
    "fan_in": lambda fan_in, _: 1 / (3 * fan_in),
}


def _canonical_scheme(name: object) -> object:
    """torch's names for the schemes are taken too."""
    if not isinstance(name, str):
        return name
    return canonical_word(name).replace("xavier", "glorot").replace("kaiming", "he")


class Initializer(Options):
    """A scheme for initial weights, times `gain`."""

    type: Annotated[Scheme, BeforeValidator(_canonical_scheme)] = "orthogonal"
    gain: Number = 1.0

    def draw(self, rng: np.random.Generator, shape: Shape) -> Array:
        """Return float64 weights of `shape`, whose axes are `[..., in, out]`."""
        return np.asarray(self.gain * self._draw_without_gain(rng, shape))

    def _draw_without_gain(self, rng: np.random.Generator, shape: Shape) -> Array:
        fan_in = math.prod(shape[:-1])
        outputs = math.prod(shape[-1:])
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
                return _orthogonal(rng, fan_in, outputs).reshape(shape)
            case "normc":
                columns = rng.standard_normal((fan_in, outputs))
                return np.reshape(columns / np.linalg.norm(columns, axis=0), shape)

        family, _, distribution = self.type.rpartition("_")
        fan_out = math.prod(shape[:-2]) * outputs
        std = math.sqrt(_VARIANCE[family](fan_in, fan_out))
        if distribution == "normal":
            return std * rng.standard_normal(shape)
        unit_variance = math.sqrt(3) * rng.uniform(-1, 1, shape)
        return std * unit_variance


def _orthogonal(rng: np.random.Generator, rows: int, columns: int) -> Array:
    """Return a matrix with orthonormal rows or columns (Saxe et al., 2014)."""
    tall = rng.standard_normal((max(rows, columns), min(rows, columns)))
    q, r = np.linalg.qr(tall)
    # Fixing the signs makes the draw uniform, and independent of the QR routine.
    q = q * np.sign(np.diag(r))
    return np.asarray(q if rows >= columns else q.T)


def from_name(value: Any) -> Any:
    """Return `{type: name}` for a scheme's bare name, and anything else as it is."""
    return {"type": value} if isinstance(value, str) else value


Init = Annotated[Initializer, BeforeValidator(from_name)]
"""An `Initializer` in a spec: `he_normal`, or `{type: orthogonal, gain: 0.01}`."""
InitLike = Annotated[Any, PlainValidator(lambda value: Initializer.model_validate(from_name(value)))]
"""The same, as the argument of a `checked` function."""

HIDDEN = Initializer(gain=math.sqrt(2))
"""The default for hidden layers."""
UNIT = Initializer()
"""The default for a value's output and for recurrent layers."""
SMALL = Initializer(gain=0.01)
"""The default for a policy's output, so that the policy starts out nearly uniform."""
FAN_IN = Initializer(type="fan_in_uniform")
"""The default for Q heads. It is also torch's default."""
