"""Dense, activation, flatten, reshape, dropout, embedding and residual layers."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from twinrl.core.errors import SpecError
from twinrl.core.graph import primitives
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.call import Call
from twinrl.core.graph.initializers import HIDDEN, Init, Initializer
from twinrl.core.graph.layer import LAYERS, BuiltLayer, Layer, LayerSpec, flatten
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Shape, Tensor
from twinrl.core.specs.options import Count, Number, Size


@LAYERS.register("dense")
class Dense(Layer):
    """A fully connected layer. It flattens its input first."""

    units: Size
    activation: Activation = "linear"
    bias: bool = True
    init: Init = HIDDEN

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        output_shape = (self.units,)
        primitive = primitives.Dense(math.prod(shape), self.units, self.init, bias=0.0 if self.bias else None)
        linear = scope.add(primitive, output_shape)
        activate = scope.activation(self.activation)

        def forward(call: Call, x: Tensor) -> Tensor:
            return activate(call.ops, linear(call, flatten(call, x, shape)))

        return forward, output_shape


@LAYERS.register("activation")
class Activate(Layer):
    """An activation as a layer of its own."""

    activation: Activation

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        scope.add_to_summary(self.type, shape)
        activate = scope.activation(self.activation)
        return lambda call, x: activate(call.ops, x), shape


@LAYERS.register("flatten")
class Flatten(Layer):
    """Makes each row a vector. Images are flattened with their channels last."""

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        return lambda call, x: flatten(call, x, shape), (math.prod(shape),)


@LAYERS.register("reshape")
class Reshape(Layer):
    """Gives each row the `shape`, and then puts its axes in the order `axes`."""

    shape: Annotated[tuple[Size, ...], Field(min_length=1, max_length=4)]
    axes: tuple[Count, ...] | None = None
    """Counted from 0, without the batch axis. Left out, they stay in order."""

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        if math.prod(self.shape) != math.prod(shape):
            raise SpecError(
                f"cannot reshape its input {shape} to {self.shape}: they hold different numbers of values."
            )
        axes = self.axes
        if axes is None:
            return lambda call, x: call.ops.reshape(x, (-1, *self.shape)), self.shape
        if sorted(axes) != list(range(len(self.shape))):
            raise SpecError(f"axes must list each number from 0 to {len(self.shape) - 1} once, got {axes}.")
        with_batch_axis = (0, *(axis + 1 for axis in axes))

        def forward(call: Call, x: Tensor) -> Tensor:
            return call.ops.transpose(call.ops.reshape(x, (-1, *self.shape)), with_batch_axis)

        return forward, tuple(self.shape[axis] for axis in axes)


@LAYERS.register("dropout")
class Dropout(Layer):
    """In training mode, zeroes each unit with the probability `rate`, and scales up the rest."""

    rate: Annotated[Number, Field(ge=0, lt=1)] = 0.5

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        draw_uniform = scope.noise("keep", "uniform", shape)
        path = scope.path
        # Noise is float32, so this threshold drops the same units in every dtype.
        threshold = float(np.float32(self.rate))
        gain = 1 / (1 - self.rate)

        def forward(call: Call, x: Tensor) -> Tensor:
            if not call.trains(path):
                return x
            keep = draw_uniform(call, x) >= threshold
            return call.ops.where(keep, x * gain, 0.0)

        return forward, shape


@LAYERS.register("embedding")
class Embedding(Layer):
    """A learned vector for each whole number. It must be the first layer of a stack."""

    size: Size
    init: Init = Initializer(type="normal")

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        # As a first layer it is built by the stack, which knows the space.
        raise SpecError(
            "an embedding must be the first layer of a stack, where the values are still indices."
        )


@LAYERS.register("residual")
class Residual(Layer):
    """A residual block: `x + layers(x)`."""

    layers: Annotated[tuple[LayerSpec, ...], Field(min_length=1)]

    def needs_image(self) -> bool:
        return any(layer.needs_image() for layer in self.layers)

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        body, output_shape = scope.stack("layers", self.layers, shape)
        if output_shape != shape:
            raise SpecError(
                f"the block takes the shape {shape} and gives {output_shape}, which cannot be added. "
                "Keep the size, with padding: same and a stride of 1 in convolutions."
            )
        return lambda call, x: x + body(call, x), shape
