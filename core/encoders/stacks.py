"""The `stack` encoder, and its shorthands `mlp` and `cnn`."""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple, Self

from twinrl.core.encoders.stack_inputs import (
    float_input,
    image_input,
    indexed_input,
    only_field,
    reads_indices,
)
from twinrl.core.errors import SpecError
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.call import Call
from twinrl.core.graph.encoder import ENCODERS, BuiltEncoder, Encoder
from twinrl.core.graph.initializers import HIDDEN, Init
from twinrl.core.graph.layer import Layer, LayerSpec, build_stack, flatten, layer_keys
from twinrl.core.graph.scope import Scope
from twinrl.core.layers.basic import Activate, Dense
from twinrl.core.layers.images import Conv, Padding, Window
from twinrl.core.layers.norms import LayerNorm
from twinrl.core.ops import Nest, Shape, Tensor
from twinrl.core.spaces.images import ChannelsAt, guess_channels, to_channels_last
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import AnyCase, Size, Sizes
from twinrl.core.specs.places import Place, at

Channels = Annotated[ChannelsAt, AnyCase]
_NATURE_MIN_SIDE = 36
_MAX_FINAL_PIXELS = 144


@ENCODERS.register("stack")
class Stack(Encoder):
    """Runs `layers` in order, and flattens the result."""

    layers: tuple[LayerSpec, ...]
    channels: Channels | None = None
    """Where an image has its channels. Left out, it is guessed from the shape."""
    scale_images: bool = True
    """Whether a `uint8` image is scaled from its bounds to [0, 1]."""

    def resolve(self, space: Space) -> Self:
        field = only_field(space)
        if self.channels or field is None or not any(layer.needs_image() for layer in self.layers):
            return self
        return self.replace(channels=guess_channels(field.shape))

    def build(self, scope: Scope, space: Space) -> BuiltEncoder:
        return self.build_at(scope, space, [("layers", index) for index in range(len(self.layers))])

    def build_at(self, scope: Scope, space: Space, places: Sequence[Place]) -> BuiltEncoder:
        """As `build`. An error in a layer names its entry of `places`: where the user wrote it."""
        scope = scope.child("layers")
        first_unbuilt = 0
        if self.layers and reads_indices(self.layers[0]) and self.layers[0].input is None:
            first_scope = scope.child(layer_keys(self.layers)[0])
            with at(*places[0]):
                read, input_shape = indexed_input(first_scope, self.layers[0], space, self.channels)
            first_unbuilt = 1
        elif self.channels is not None:
            read, input_shape = image_input(space, self.scale_images, self.channels)
        else:
            read, input_shape = float_input(space, self.scale_images)
        layers, output_shape = build_stack(scope, self.layers, input_shape, places, first_unbuilt)

        def forward(call: Call, obs: Nest) -> Tensor:
            return flatten(call, layers(call, read(call, obs)), output_shape)

        return forward, math.prod(output_shape)


class PlacedLayer(NamedTuple):
    """A layer that a shorthand stands for, and the shorthand's option that it comes from."""

    layer: Layer
    place: Place


class _Shorthand(Encoder):
    """An encoder that is short for a `stack`, and has the same weights."""

    activation: Activation = "tanh"
    layer_norm: bool = False
    """Between each hidden dense layer and its activation."""
    init: Init = HIDDEN
    scale_images: bool = True

    def dense_layers(self, hidden: Sequence[int]) -> list[PlacedLayer]:
        """Return the layers of a stack that a `hidden:` list stands for."""
        placed = []
        for index, units in enumerate(hidden):
            block: list[Layer]
            if self.layer_norm:
                block = [
                    Dense(units=units, init=self.init),
                    LayerNorm(),
                    Activate(activation=self.activation),
                ]
            else:
                block = [Dense(units=units, activation=self.activation, init=self.init)]
            placed += [PlacedLayer(layer, ("hidden", index)) for layer in block]
        return placed

    def _build_stack(
        self, scope: Scope, space: Space, placed: Sequence[PlacedLayer], channels: ChannelsAt | None = None
    ) -> BuiltEncoder:
        layers = tuple(entry.layer for entry in placed)
        stack = Stack(layers=layers, channels=channels, scale_images=self.scale_images)
        return stack.build_at(scope, space, [entry.place for entry in placed])


@ENCODERS.register("mlp")
class Mlp(_Shorthand):
    """Dense layers over the whole observation, flattened."""

    hidden: Sizes = (64, 64)

    def build(self, scope: Scope, space: Space) -> BuiltEncoder:
        return self._build_stack(scope, space, self.dense_layers(self.hidden))


@ENCODERS.register("cnn")
class Cnn(_Shorthand):
    """Convolutions, each given as `[channels, kernel, stride]`, and then dense layers."""

    activation: Activation = "relu"
    filters: tuple[tuple[Size, Window, Window], ...] | None = None
    """Left out, the filters follow from the image's size, and so do `padding` and `hidden` unless they are given."""
    padding: Padding | None = None
    channels: Channels | None = None
    hidden: Sizes | None = None

    def resolve(self, space: Space) -> Self:
        field = only_field(space)
        if field is None or field.discrete or not 2 <= len(field.shape) <= 4:
            raise SpecError(
                f"a cnn needs one image, but the space is {space!s:.200}. "
                "For an image among other leaves, use multi_input."
            )
        channels = self.channels or guess_channels(field.shape)
        if self.filters is None:
            default = _default_cnn(to_channels_last(field.shape, channels).shape)
        else:
            default = _CnnDefaults(filters=[], padding="valid", hidden=())
        return self.replace(
            filters=default.filters if self.filters is None else self.filters,
            padding=self.padding or default.padding,
            channels=channels,
            hidden=default.hidden if self.hidden is None else self.hidden,
        )

    def build(self, scope: Scope, space: Space) -> BuiltEncoder:
        assert self.filters is not None and self.padding is not None and self.hidden is not None
        placed = []
        for index, (channels, kernel, stride) in enumerate(self.filters):
            conv = Conv(
                channels=channels,
                kernel=kernel,
                stride=stride,
                padding=self.padding,
                activation=self.activation,
                init=self.init,
            )
            placed.append(PlacedLayer(conv, ("filters", index)))
        placed += self.dense_layers(self.hidden)
        return self._build_stack(scope, space, placed, self.channels)


class _CnnDefaults(NamedTuple):
    filters: list[tuple[int, int, int]]
    padding: Padding
    hidden: tuple[int, ...]


def _default_cnn(image: Shape) -> _CnnDefaults:
    """Return the network for an image `(height, width, channels)`."""
    short_side, long_side = sorted(image[:2])
    if short_side >= _NATURE_MIN_SIDE:
        return _nature_cnn(short_side, long_side)
    return _small_cnn(long_side)


def _nature_cnn(short_side: int, long_side: int) -> _CnnDefaults:
    """The network of Mnih et al. (2015), with further strided layers while a large image is left."""
    filters = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    sides = [short_side, long_side]
    for _, kernel, stride in filters:
        sides = [(side - kernel) // stride + 1 for side in sides]
    while min(sides) >= 3 and math.prod(sides) > _MAX_FINAL_PIXELS:
        filters.append((64, 3, 2))
        sides = [(side - 3) // 2 + 1 for side in sides]
    return _CnnDefaults(filters, "valid", (512,))


def _small_cnn(long_side: int) -> _CnnDefaults:
    """At least two 3x3 convolutions, which halve the image until no side is over 4."""
    channels = 16
    stride = 1 if long_side <= 8 else 2
    filters = [(channels, 3, stride)]
    side = math.ceil(long_side / stride)
    while side > 4 or len(filters) < 2:
        channels = min(2 * channels, 64)
        stride = 2 if side > 4 else 1
        filters.append((channels, 3, stride))
        side = math.ceil(side / stride)
    return _CnnDefaults(filters, "same", (128,))
