"""Dense, activation, flatten, dropout, embedding and residual layers."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from twinrl.core.errors import SpecError
from twinrl.core.graph import primitives
from twinrl.core.graph.activations import ACTIVATIONS, Activation
from twinrl.core.graph.call import Call
from twinrl.core.graph.initializers import HIDDEN, Init, Initializer
from twinrl.core.graph.layer import LAYERS, Built, Layer, LayerSpec, flatten
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Shape, Tensor
from twinrl.core.specs.options import Number, Size


@LAYERS.register("dense")
class Dense(Layer):
    """Flattens its input first."""

    units: Size
    activation: Activation = "linear"
    bias: bool = True
    init: Init = HIDDEN

    def build(self, scope: Scope, shape: Shape) -> Built:
        primitive = primitives.Dense(math.prod(shape), self.units, self.init, 0.0 if self.bias else None)
        dense, activate = scope.add(primitive, (self.units,)), ACTIVATIONS[self.activation]
        return lambda call, x: activate(call.ops, dense(call, flatten(call, x, shape))), (self.units,)


@LAYERS.register("activation")
class Activate(Layer):
    activation: Activation

    def build(self, scope: Scope, shape: Shape) -> Built:
        activate = ACTIVATIONS[self.activation]
        return lambda call, x: activate(call.ops, x), shape


@LAYERS.register("flatten")
class Flatten(Layer):
    """Images are flattened with their channels last."""

    def build(self, scope: Scope, shape: Shape) -> Built:
        return lambda call, x: flatten(call, x, shape), (math.prod(shape),)


@LAYERS.register("dropout")
class Dropout(Layer):
    rate: Annotated[Number, Field(ge=0, lt=1)] = 0.5

    def build(self, scope: Scope, shape: Shape) -> Built:
        noise, path = scope.noise("keep", "uniform", shape), scope.path
        # Noise is float32, so this threshold drops the same units in every dtype.
        threshold, gain = float(np.float32(self.rate)), 1 / (1 - self.rate)

        def forward(call: Call, x: Tensor) -> Tensor:
            return call.ops.where(noise(call, x) >= threshold, x * gain, 0.0) if call.trains(path) else x

        return forward, shape


@LAYERS.register("embedding")
class Embedding(Layer):
    """The first layer of a stack over whole numbers. The stack looks the rows up, since it knows the space."""

    size: Size
    init: Init = Initializer(type="normal")

    def build(self, scope: Scope, shape: Shape) -> Built:
        raise SpecError(
            "an embedding must be the first layer of a stack, where the values are still indices."
        )


@LAYERS.register("residual")
class Residual(Layer):
    """`x + layers(x)`."""

    layers: Annotated[tuple[LayerSpec, ...], Field(min_length=1)]

    def needs_image(self) -> bool:
        return any(layer.needs_image() for layer in self.layers)

    def build(self, scope: Scope, shape: Shape) -> Built:
        body, after = scope.stack("layers", self.layers, shape)
        if after != shape:
            raise SpecError(
                f"the block takes the shape {shape} and gives {after}, which cannot be added. "
                "Keep the size, with padding: same and a stride of 1 in convolutions."
            )
        return lambda call, x: x + body(call, x), shape
