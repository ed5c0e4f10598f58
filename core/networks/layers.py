"""The layers of a `stack`."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from twinrl.core.errors import SpecError
from twinrl.core.networks import leaves
from twinrl.core.networks.activations import ACTIVATIONS, SPELLINGS, Activation, activation_in
from twinrl.core.networks.call import Call, Forward
from twinrl.core.networks.initializers import HIDDEN, Init, Initializer
from twinrl.core.networks.scope import Scope, at
from twinrl.core.ops import Shape, Tensor
from twinrl.core.specs.options import Fraction, Number, Options, Positive, Size, as_shape
from twinrl.core.specs.registry import AsDict, Piece, Registry, check_built, chosen_by

Built = tuple[Forward, Shape]
LAYERS: Registry["Layer"] = Registry("layer", "register_layer", reserved=SPELLINGS, also_suggest=ACTIVATIONS)


class Layer(Piece):
    """A step of a `stack`. Its fields are its options in a spec."""

    registry = LAYERS
    spatial: ClassVar[bool] = False
    """Whether it needs images, which then reach it as `[N, height, width, channels]`."""

    def build(self, scope: Scope, shape: Shape) -> Built:
        """Return `forward(call, x)` for `x [N, *shape]`, and the shape that it gives."""
        raise SpecError(f"{self.__class__.__name__} has no `build` method.")

    def needs_image(self) -> bool:
        return self.spatial


LAYERS.base = Layer


def _choose_layer(value: Any) -> Any:
    """An activation's name is a layer too: `relu`, or `{type: relu}`."""
    if activation := activation_in(value):
        return Activate(activation=activation)
    return Layer.choose(value)


LayerSpec = Annotated[Layer, chosen_by(_choose_layer), AsDict]


class _Listed(Options):
    layers: tuple[LayerSpec, ...]


def read_layers(layers: Sequence[Any]) -> tuple[Layer, ...]:
    return _Listed.read({"layers": layers}).layers


def build_stack(
    scope: Scope,
    layers: Sequence[Layer],
    shape: Shape,
    places: Sequence[Sequence[Any]] | None = None,
    first: int = 0,
) -> Built:
    """`places` says where the user wrote each layer, for errors. Layers before `first` are already built."""
    steps = []
    for index, layer in enumerate(layers[first:], first):
        inner = scope.child(index)
        with at(*(places[index] if places else (index,))):
            step, shape = check_built(layer, layer.build(inner, shape), "its output's shape", as_shape)
        if inner.name not in scope.tables.leaves:
            inner.note(layer.type, shape)
        steps.append((step, f"{inner.name} (output)", shape if layer.type not in LAYERS.builtin else None))

    def forward(call: Call, x: Tensor) -> Tensor:
        for step, name, promised in steps:
            x = step(call, x)
            if promised is not None:
                x = as_promised(call, x, promised, name)
            call.record(name, x)
        return x

    return forward, shape


def as_promised(call: Call, x: Tensor, promised: Shape, name: str) -> Tensor:
    """Hold a user's piece to the shape that its `build` returned, and to the model's float type."""
    given = tuple(x.shape)[1:]
    if len(given) != len(promised) or any(
        a is not None and a != b for a, b in zip(given, promised, strict=True)
    ):
        raise SpecError(f"{name}: `build` promised rows of shape {promised}, but `forward` gave {given}.")
    return call.ops.cast(x)


def flatten(call: Call, x: Tensor, shape: Shape) -> Tensor:
    return x if len(shape) == 1 else call.ops.reshape(x, (-1, math.prod(shape)))


@LAYERS.ships("dense")
class Dense(Layer):
    """Flattens its input first."""

    units: Size
    activation: Activation = "linear"
    bias: bool = True
    init: Init = HIDDEN

    def build(self, scope: Scope, shape: Shape) -> Built:
        leaf = leaves.Dense(math.prod(shape), self.units, self.init, 0.0 if self.bias else None)
        dense, activate = scope.add(leaf, (self.units,)), ACTIVATIONS[self.activation]
        return lambda call, x: activate(call.ops, dense(call, flatten(call, x, shape))), (self.units,)


@LAYERS.ships("activation")
class Activate(Layer):
    activation: Activation

    def build(self, scope: Scope, shape: Shape) -> Built:
        activate = ACTIVATIONS[self.activation]
        return lambda call, x: activate(call.ops, x), shape


@LAYERS.ships("flatten")
class Flatten(Layer):
    """Images are flattened with their channels last."""

    def build(self, scope: Scope, shape: Shape) -> Built:
        return lambda call, x: flatten(call, x, shape), (math.prod(shape),)


@LAYERS.ships("layer_norm")
class LayerNorm(Layer):
    """Over the last axis: the features, or each pixel's channels."""

    epsilon: Positive = 1e-5

    def build(self, scope: Scope, shape: Shape) -> Built:
        return scope.add(leaves.LayerNorm(shape[-1], self.epsilon), shape), shape


@LAYERS.ships("batch_norm")
class BatchNorm(Layer):
    """`momentum` is the new batch's weight. The running variance is the biased one; padding is left out."""

    epsilon: Positive = 1e-5
    momentum: Fraction = 0.1

    def build(self, scope: Scope, shape: Shape) -> Built:
        norm = scope.add(leaves.BatchNorm(shape[-1], self.epsilon, self.momentum), shape)
        places = math.prod(shape[:-1])

        def forward(call: Call, x: Tensor) -> Tensor:
            ops, moments = call.ops, None
            if call.trains(norm.path) and not norm.frozen:
                moments, seen = _moments(call, ops.reshape(x, (-1, places, norm.size)))
                for key, value in (("mean", moments[0]), ("variance", moments[1])):
                    old = call.layers.read(norm, key)
                    call.layers.assign(norm, key, old + norm.momentum * seen * (value - old))
            return ops.reshape(norm(call, ops.reshape(x, (-1, norm.size)), moments), (-1, *shape))

        return forward, shape


def _moments(call: Call, x: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The mean and variance of `x [N, places, size]` over valid rows, and 1 if there are any, else 0."""
    ops = call.ops
    if call.valid is None:
        mean = ops.mean(x, (0, 1))
        return (mean, ops.mean((x - mean) * (x - mean), (0, 1))), 1.0
    valid = ops.cast(call.valid)
    count = ops.sum(valid)
    share = (valid / ops.maximum(count, 1.0))[:, None]
    mean = ops.sum(ops.mean(x, 1) * share, 0)
    return (mean, ops.sum(ops.mean((x - mean) * (x - mean), 1) * share, 0)), ops.minimum(count, 1.0)


@LAYERS.ships("dropout")
class Dropout(Layer):
    rate: Annotated[Number, Field(ge=0, lt=1)] = 0.5

    def build(self, scope: Scope, shape: Shape) -> Built:
        noise, path = scope.noise("keep", "uniform", shape), scope.path
        # Noise is float32, so this threshold drops the same units in every dtype.
        threshold, gain = float(np.float32(self.rate)), 1 / (1 - self.rate)

        def forward(call: Call, x: Tensor) -> Tensor:
            return call.ops.where(noise(call, x) >= threshold, x * gain, 0.0) if call.trains(path) else x

        return forward, shape


@LAYERS.ships("embedding")
class Embedding(Layer):
    """The first layer of a stack over whole numbers. The stack looks the rows up, since it knows the space."""

    size: Size
    init: Init = Initializer(type="normal")

    def build(self, scope: Scope, shape: Shape) -> Built:
        raise SpecError(
            "an embedding must be the first layer of a stack, where the values are still indices."
        )


@LAYERS.ships("residual")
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
