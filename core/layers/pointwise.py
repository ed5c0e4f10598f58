"""Layers with no weights that change each value by itself."""

import math
from typing import ClassVar, Self

import numpy as np
from pydantic import model_validator

from twinrl.core.errors import SpecError
from twinrl.core.graph.activations import ACTIVATIONS
from twinrl.core.graph.call import Call
from twinrl.core.graph.layer import LAYERS, BuiltLayer, Layer
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Shape, Tensor
from twinrl.core.spaces.field import Compact, constant
from twinrl.core.specs.options import Number

Numbers = Number | tuple[Number, ...]


@LAYERS.register("rescale")
class Rescale(Layer):
    """Gives `(x - center) * factor`. Each is a number, or has one for each channel or each value of a row."""

    center: Numbers = 0.0
    factor: Numbers = 1.0

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        center = for_rows("center", self.center, shape)
        factor = for_rows("factor", self.factor, shape)
        return lambda call, x: (x - constant(call.ops, center)) * constant(call.ops, factor), shape


def for_rows(key: str, numbers: float | tuple[float, ...], shape: Shape) -> Compact:
    """Return an option of `rescale` in a form that broadcasts over rows of `shape`."""
    if not isinstance(numbers, tuple):
        return numbers
    if len(numbers) == shape[-1]:
        return np.array(numbers)
    if len(numbers) == math.prod(shape):
        return np.reshape(numbers, shape)
    raise SpecError(
        f"{key} has {len(numbers)} numbers, which does not fit the shape {shape} that reaches it."
    )


@LAYERS.register("clip")
class Clip(Layer):
    """Keeps each value from `low` to `high`. A bound that is left out does not apply."""

    low: Number | None = None
    high: Number | None = None

    @model_validator(mode="after")
    def _bounds_are_ordered(self) -> Self:
        if self.low is not None and self.high is not None and self.low >= self.high:
            raise ValueError(f"low ({self.low:g}) must be below high ({self.high:g}).")
        return self

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        def forward(call: Call, x: Tensor) -> Tensor:
            ops = call.ops
            low = ops.lowest if self.low is None else self.low
            high = -ops.lowest if self.high is None else self.high
            return ops.clip(x, low, high)

        return forward, shape


@LAYERS.register("leaky")
class Leaky(Layer):
    """A leaky ReLU whose slope below zero is `slope`."""

    slope: Number

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        return lambda call, x: call.ops.where(x > 0, x, self.slope * x), shape


class _NamedActivation(Layer):
    """The activation that has this layer's own name."""

    _function: ClassVar[str]

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        activate = ACTIVATIONS[self._function]
        return lambda call, x: activate(call.ops, x), shape


@LAYERS.register("gelu_tanh")
class GeluTanh(_NamedActivation):
    """The tanh approximation of GELU."""

    _function = "gelu_tanh"


@LAYERS.register("relu6")
class Relu6(_NamedActivation):
    """A ReLU that stops at 6."""

    _function = "relu6"


@LAYERS.register("hardsigmoid")
class HardSigmoid(_NamedActivation):
    """Gives `relu6(x + 3) / 6`."""

    _function = "hardsigmoid"


@LAYERS.register("hardswish")
class HardSwish(_NamedActivation):
    """Gives `x * hardsigmoid(x)`."""

    _function = "hardswish"


@LAYERS.register("softsign")
class Softsign(_NamedActivation):
    """Gives `x / (1 + abs(x))`."""

    _function = "softsign"
