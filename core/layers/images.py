"""Convolution and pooling, on images `[N, height, width, channels]`."""

import math
from typing import Annotated, Literal, NamedTuple, TypeAlias

import numpy as np
from pydantic import BeforeValidator, PlainSerializer, PlainValidator

from twinrl.core.errors import SpecError
from twinrl.core.graph import primitives
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.call import Call
from twinrl.core.graph.initializers import HIDDEN, Init
from twinrl.core.graph.layer import LAYERS, BuiltLayer, Layer
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Array, Pair, Shape, Tensor, dilated, same_padding
from twinrl.core.spaces.field import MAX_WIDTH
from twinrl.core.specs.options import AnyCase, Size, canonical_word


def _as_pair(value: object) -> object:
    return value if isinstance(value, list | tuple) else (value, value)


Window = Annotated[tuple[Size, Size], BeforeValidator(_as_pair)]
"""`[height, width]` in a spec, or one number for both."""
Padding = Annotated[Literal["valid", "same"], AnyCase]
Margins: TypeAlias = tuple[Pair, Pair]
"""The padding `(before, after)` of the rows, and that of the columns."""
_MAX_PADDED_VALUES = 4 * MAX_WIDTH


def read_margin(value: object) -> Pair:
    """Return one axis's padding `(before, after)`, which a spec gives as those two numbers or as one for both."""
    sides = tuple(value) if isinstance(value, list | tuple) else (value, value)
    if len(sides) != 2 or not all(type(side) is int and side >= 0 for side in sides):
        raise ValueError(f"expected 'valid' or 'same', or whole numbers from 0 up, got {value!r:.80}.")
    return sides


def _read_padding(value: object) -> object:
    """One validator for every form, since a union would report each error several times."""
    if canonical_word(value) in ("valid", "same"):
        return canonical_word(value)
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    rows, columns = value if isinstance(value, list | tuple) and is_pair else (value, value)
    return read_margin(rows), read_margin(columns)


AnyPadding = Annotated[
    Literal["valid", "same"] | int | tuple[int | tuple[int, int], int | tuple[int, int]],
    PlainValidator(_read_padding),
    PlainSerializer(lambda padding: padding),
]
"""Also a number of pixels for every side, or `[rows, columns]`, each a number or `[before, after]`."""


def margins(shape: Shape, kernel: Pair, stride: Pair, padding: AnyPadding) -> Margins:
    """Return what a layer's `padding` adds around an image of `shape`."""
    if padding == "same":
        return same_padding(shape[0], kernel[0], stride[0]), same_padding(shape[1], kernel[1], stride[1])
    if isinstance(padding, tuple):
        return read_margin(padding[0]), read_margin(padding[1])
    return (0, 0), (0, 0)


def _output_size(shape: Shape, kernel: Pair, stride: Pair, padding: AnyPadding) -> Pair:
    """Return the height and the width that are left when `kernel` slides over an image of `shape`."""
    if len(shape) != 3:
        raise SpecError(f"needs an image (height, width, channels), but the shape {shape} reaches it.")
    height, width, channels = shape
    if isinstance(padding, tuple):
        rows, columns = margins(shape, kernel, stride, padding)
        height += sum(rows)
        width += sum(columns)
    padded_values = (height + kernel[0]) * (width + kernel[1]) * channels
    if padded_values > _MAX_PADDED_VALUES:
        raise SpecError(
            f"the padded image would hold {padded_values:,} values, over the limit of {_MAX_PADDED_VALUES:,}."
        )
    if padding == "same":
        return math.ceil(height / stride[0]), math.ceil(width / stride[1])
    if kernel[0] > height or kernel[1] > width:
        raise SpecError(
            f"a {kernel[0]}x{kernel[1]} kernel does not fit the {height}x{width} image that reaches it. "
            "Use padding: same, or a smaller stride in the layers before."
        )
    return (height - kernel[0]) // stride[0] + 1, (width - kernel[1]) // stride[1] + 1


def check_groups(groups: int, inputs: int, outputs: int) -> None:
    """Refuse a convolution whose `groups` do not divide the channels that it takes and those that it gives."""
    if inputs % groups or outputs % groups:
        raise SpecError(
            f"{groups} groups must divide both the {inputs} channels that reach it and its own {outputs}."
        )


@LAYERS.register("conv2d", "conv")
class Conv(Layer):
    """A 2D convolution that gives `channels` output channels."""

    spatial = True

    channels: Size
    kernel: Window = (3, 3)
    stride: Window = (1, 1)
    padding: AnyPadding = "valid"
    dilation: Window = (1, 1)
    groups: Size = 1
    """With as many groups as channels reach it, the convolution is depthwise."""
    activation: Activation = "linear"
    bias: bool = True
    init: Init = HIDDEN

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        span = dilated(self.kernel[0], self.dilation[0]), dilated(self.kernel[1], self.dilation[1])
        output_shape = (*_output_size(shape, span, self.stride, self.padding), self.channels)
        check_groups(self.groups, shape[2], self.channels)
        same = self.padding == "same"
        # The primitive knows `same`. Any other padding is added before it.
        rows, columns = margins(shape, span, self.stride, "valid" if same else self.padding)
        padded_shape = (shape[0] + sum(rows), shape[1] + sum(columns), shape[2])
        primitive = primitives.Conv(
            padded_shape,
            self.channels,
            self.kernel,
            self.stride,
            same,
            self.init,
            self.bias,
            self.dilation,
            self.groups,
        )
        conv = scope.add(primitive, output_shape)
        activate = scope.activation(self.activation)

        def forward(call: Call, x: Tensor) -> Tensor:
            if padded_shape != shape:
                x = call.ops.pad_image(x, rows, columns)
            return activate(call.ops, conv(call, x))

        return forward, output_shape


class _PoolGeometry(NamedTuple):
    """`padding` is `(before, after)` for the rows and for the columns, or None if none is needed."""

    kernel: Pair
    stride: Pair
    padding: Margins | None
    output_shape: Shape


class _Pool(Layer):
    spatial = True

    kernel: Window = (2, 2)
    stride: Window | None = None
    """Left out, it is the kernel."""
    padding: AnyPadding = "valid"

    def _geometry(self, shape: Shape) -> _PoolGeometry:
        stride = self.stride or self.kernel
        output_shape = (*_output_size(shape, self.kernel, stride, self.padding), shape[2])
        rows, columns = margins(shape, self.kernel, stride, self.padding)
        if max(rows) >= self.kernel[0] or max(columns) >= self.kernel[1]:
            raise SpecError("the padding must be smaller than the kernel, or a window would hold no pixel.")
        is_padded = any(rows + columns)
        return _PoolGeometry(self.kernel, stride, (rows, columns) if is_padded else None, output_shape)


@LAYERS.register("max_pool", "max_pool2d")
class MaxPool(_Pool):
    """The maximum of each window. Padding never counts."""

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        kernel, stride, padding, output_shape = self._geometry(shape)

        def forward(call: Call, x: Tensor) -> Tensor:
            ops = call.ops
            if padding is not None:
                x = ops.pad_image(ops.cast(x), padding[0], padding[1], ops.lowest)
            return ops.max_pool(x, kernel, stride)

        return forward, output_shape


@LAYERS.register("avg_pool", "avg_pool2d", "average_pool")
class AvgPool(_Pool):
    """The mean of each window. Padding never counts."""

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        kernel, stride, padding, output_shape = self._geometry(shape)
        if padding is None:
            return lambda call, x: call.ops.avg_pool(x, kernel, stride), output_shape

        def real_pixels(axis: int) -> Array:
            """Return how many pixels of the image each window covers along `axis`."""
            starts = np.arange(output_shape[axis]) * stride[axis] - padding[axis][0]
            ends = starts + kernel[axis]
            return np.asarray(np.minimum(ends, shape[axis]) - np.maximum(starts, 0))

        # The pool divides by a whole window, zeros of padding included.
        correction = math.prod(kernel) / np.outer(real_pixels(0), real_pixels(1))[..., None]

        def forward(call: Call, x: Tensor) -> Tensor:
            ops = call.ops
            padded = ops.pad_image(x, padding[0], padding[1])
            return ops.avg_pool(padded, kernel, stride) * ops.asarray(correction)

        return forward, output_shape
