"""The `stack` encoder, and its shorthands `mlp` and `cnn`."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import SpecError, UnsupportedError
from twinrl.core.graph import primitives
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.call import Call
from twinrl.core.graph.encoder import ENCODERS, Encoded, Encoder
from twinrl.core.graph.initializers import HIDDEN, Init
from twinrl.core.graph.layer import Built, Layer, LayerSpec, build_stack, flatten
from twinrl.core.graph.scope import Scope
from twinrl.core.layers.basic import Activate, Dense, Embedding
from twinrl.core.layers.images import Conv, Padding, Window
from twinrl.core.layers.norms import LayerNorm
from twinrl.core.ops import EXACT_UP_TO, Shape, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.field import Field, compact, constant
from twinrl.core.spaces.images import guess_channels, to_channels_last
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import AnyCase, Size, Sizes
from twinrl.core.specs.places import at

Channels = Annotated[Literal["first", "last"], AnyCase]


def _only_leaf(space: Space) -> Field | None:
    """The one array in `space`, however it is wrapped."""
    fields = Layout(space).fields
    return fields[0] if len(fields) == 1 else None


def _entry(space: Space, scale: bool) -> Built:
    """One array keeps its shape; discrete or several are encoded side by side."""
    for path, leaf in tree.leaves(space):
        if isinstance(leaf, spaces.Sequence):
            raise SpecError(f"{tree.dotted('obs', path)} is a Sequence, which needs the set encoder.")
    layout, field = Layout(space), _only_leaf(space)
    if field is None or field.discrete or not field.shape:
        return lambda call, obs: layout.encode(call.ops, obs, scale), (layout.width,)
    if scale and field.scaled:
        return lambda call, obs: field.scale(call.ops, tree.get(obs, field.path)), field.shape
    return lambda call, obs: tree.get(obs, field.path), field.shape


def _embedded(scope: Scope, layer: Embedding, space: Space, channels: str | None) -> Built:
    """A `MultiDiscrete`'s components each have their own rows; the places of a `Box` share theirs."""
    field = _only_leaf(space)
    if field is None:
        raise SpecError(
            "an embedding needs one discrete leaf, or one Box of whole numbers. "
            "For several leaves, use multi_input, with an embedding for each."
        )
    if field.dtype.kind == "f":
        raise SpecError(
            "an embedding needs whole numbers, but floats reach it. A preprocessor such as normalize or "
            "scale_features turns whole numbers into floats: remove it, or limit it to the observation's other "
            "parts (normalize takes `keys`). For an observation that is floats itself, use a dense layer."
        )
    if field.discrete:
        count, shift = field.width, field.low - np.cumsum([0, *field.counts[:-1]]).reshape(field.shape)
    else:
        count, shift = int(field.high.max()) - int(field.low.min()) + 1, np.asarray(field.low.min(), np.int64)
    first, shape = compact(np.asarray(shift)), (*field.shape, layer.size)
    order = (0, 2, 3, 1, 4) if channels == "first" and len(shape) == 4 else None
    if len(shape) == 4:  # Each cell of a grid gets its channels' rows side by side.
        grid = shape[1:3] if order else shape[:2]
        shape = (*grid, math.prod(shape) // math.prod(grid))
    table = scope.add(primitives.Embedding(count, layer.size, layer.init), shape)
    largest = 0 if field.discrete else max(abs(int(field.low.min())), abs(int(field.high.max())))

    def forward(call: Call, obs: Any) -> Tensor:
        ops, x = call.ops, tree.get(obs, field.path)
        if largest >= EXACT_UP_TO[ops.dtype]:
            raise UnsupportedError(f"{table.name}: {ops.dtype} cannot hold this Box's indices. Use Discrete.")
        index = ops.cast(x, "int") - constant(ops, first, "int")
        if not field.discrete:
            bad = (index < 0) | (index >= count) | (ops.floor(x) != x)
            call.refuse(bad, x, table.name, "a whole number within the bounds of the Box")
            index = ops.where(bad, 0, index)
        rows = table(call, index)
        return ops.reshape(ops.transpose(rows, order) if order else rows, (-1, *shape))

    return forward, shape


@ENCODERS.register("stack")
class Stack(Encoder):
    """Layers in order. The result is flattened."""

    layers: tuple[LayerSpec, ...]
    channels: Channels | None = None
    scale_images: bool = True

    def resolve(self, space: Space) -> Self:
        field = _only_leaf(space)
        if self.channels or field is None or not any(layer.needs_image() for layer in self.layers):
            return self
        return self.replace(channels=guess_channels(field.shape))

    def build(self, scope: Scope, space: Space) -> Encoded:
        return self.build_at(scope, space, [("layers", index) for index in range(len(self.layers))])

    def build_at(self, scope: Scope, space: Space, places: Sequence[Sequence[Any]]) -> Encoded:
        scope, layers = scope.child("layers"), list(self.layers)
        if layers and isinstance(layers[0], Embedding):
            with at(*places[0]):
                entry, shape = _embedded(scope.child(0), layers[0], space, self.channels)
            body, after = build_stack(scope, layers, shape, places, first=1)
        else:
            entry, shape = self._image(*_entry(space, self.scale_images))
            body, after = build_stack(scope, layers, shape, places)
        return lambda call, obs: flatten(call, body(call, entry(call, obs)), after), math.prod(after)

    def _image(self, entry: Any, shape: Shape) -> Built:
        if self.channels is None or not 2 <= len(shape) <= 4 or (len(shape) == 3 and self.channels == "last"):
            return entry, shape
        order, image = to_channels_last(shape, self.channels)
        return lambda call, obs: call.ops.reshape(
            call.ops.transpose(entry(call, obs), order), (-1, *image)
        ), image


class _Shorthand(Encoder):
    activation: Activation = "tanh"
    layer_norm: bool = False
    """Between each hidden dense layer and its activation."""
    init: Init = HIDDEN
    scale_images: bool = True

    def dense_layers(self, hidden: Sequence[int]) -> list[tuple[Layer, tuple[str, int]]]:
        layers: list[tuple[Layer, tuple[str, int]]] = []
        for index, units in enumerate(hidden):
            block: list[Layer] = [Dense(units=units, activation=self.activation, init=self.init)]
            if self.layer_norm:
                block = [
                    Dense(units=units, init=self.init),
                    LayerNorm(),
                    Activate(activation=self.activation),
                ]
            layers += [(layer, ("hidden", index)) for layer in block]
        return layers

    def build_layers(
        self, scope: Scope, space: Space, placed: Sequence[Any], channels: Any = None
    ) -> Encoded:
        stack = Stack(
            layers=tuple(layer for layer, _ in placed), channels=channels, scale_images=self.scale_images
        )
        return stack.build_at(scope, space, [where for _, where in placed])


@ENCODERS.register("mlp")
class Mlp(_Shorthand):
    """Dense layers over the whole observation, flattened."""

    hidden: Sizes = (64, 64)

    def build(self, scope: Scope, space: Space) -> Encoded:
        return self.build_layers(scope, space, self.dense_layers(self.hidden))


@ENCODERS.register("cnn")
class Cnn(_Shorthand):
    """Convolutions `[channels, kernel, stride]`, then dense layers."""

    activation: Activation = "relu"
    filters: tuple[tuple[Size, Window, Window], ...] | None = None
    padding: Padding | None = None
    channels: Channels | None = None
    hidden: Sizes | None = None

    def resolve(self, space: Space) -> Self:
        field = _only_leaf(space)
        if field is None or field.discrete or not 2 <= len(field.shape) <= 4:
            raise SpecError(
                f"a cnn needs one image, but the space is {space!s:.200}. "
                "For an image among other leaves, use multi_input."
            )
        channels = self.channels or guess_channels(field.shape)
        filters, padding, hidden = self.filters, "valid", self.hidden
        if filters is None:
            filters, padding, hidden = _default_filters(to_channels_last(field.shape, channels)[1])
        hidden = (hidden or ()) if self.hidden is None else self.hidden
        return self.replace(
            filters=filters, padding=self.padding or padding, channels=channels, hidden=hidden
        )

    def build(self, scope: Scope, space: Space) -> Encoded:
        shared: dict[str, Any] = {"padding": self.padding, "activation": self.activation, "init": self.init}
        convolutions = [
            (Conv(channels=channels, kernel=kernel, stride=stride, **shared), ("filters", index))
            for index, (channels, kernel, stride) in enumerate(self.filters or ())
        ]
        return self.build_layers(
            scope, space, convolutions + self.dense_layers(self.hidden or ()), self.channels
        )


def _default_filters(image: Shape) -> tuple[Any, str, Any]:
    """Filters, padding and hidden sizes: the Nature network where it fits, else 3x3 kernels."""
    short, long = sorted(image[:2])
    if short >= 36:
        filters = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
        short, long = ((((side - 8) // 4 + 1) - 4) // 2 - 1 for side in (short, long))
        while short >= 3 and short * long > 144:
            filters.append((64, 3, 2))
            short, long = ((side - 3) // 2 + 1 for side in (short, long))
        return filters, "valid", (512,)
    filters = [(16, 3, 1 if long <= 8 else 2)]
    long = math.ceil(long / filters[0][2])
    while long > 4 or len(filters) < 2:
        filters.append((min(2 * filters[-1][0], 64), 3, 2 if long > 4 else 1))
        long = math.ceil(long / 2)
    return filters, "same", (128,)
