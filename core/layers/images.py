"""Convolution and pooling, on images `[N, height, width, channels]`."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator

from twinrl.core.errors import SpecError
from twinrl.core.graph import primitives
from twinrl.core.graph.activations import ACTIVATIONS, Activation
from twinrl.core.graph.call import Call
from twinrl.core.graph.initializers import HIDDEN, Init
from twinrl.core.graph.layer import LAYERS, Built, Layer
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Array, Pair, Shape, Tensor, same_padding
from twinrl.core.spaces.field import MAX_WIDTH
from twinrl.core.specs.options import AnyCase, Size

Window = Annotated[
    tuple[Size, Size],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else (value, value)),
]
Padding = Annotated[Literal["valid", "same"], AnyCase]


def slide(shape: Shape, size: Pair, stride: Pair, padding: str) -> Pair:
    """The height and width that a sliding window leaves."""
    if len(shape) != 3:
        raise SpecError(f"needs an image (height, width, channels), but the shape {shape} reaches it.")
    if (padded := (shape[0] + size[0]) * (shape[1] + size[1]) * shape[2]) > 4 * MAX_WIDTH:
        raise SpecError(
            f"the padded image would hold {padded:,} values, over the limit of {4 * MAX_WIDTH:,}."
        )
    if padding == "same":
        return math.ceil(shape[0] / stride[0]), math.ceil(shape[1] / stride[1])
    if size[0] > shape[0] or size[1] > shape[1]:
        raise SpecError(
            f"a {size[0]}x{size[1]} kernel does not fit the {shape[0]}x{shape[1]} image that reaches it. "
            "Use padding: same, or a smaller stride in the layers before."
        )
    return (shape[0] - size[0]) // stride[0] + 1, (shape[1] - size[1]) // stride[1] + 1


@LAYERS.register("conv2d", "conv")
class Conv(Layer):
    spatial = True

    channels: Size
    kernel: Window = (3, 3)
    stride: Window = (1, 1)
    padding: Padding = "valid"
    activation: Activation = "linear"
    bias: bool = True
    init: Init = HIDDEN

    def build(self, scope: Scope, shape: Shape) -> Built:
        after = (*slide(shape, self.kernel, self.stride, self.padding), self.channels)
        same = self.padding == "same"
        primitive = primitives.Conv(
            shape, self.channels, self.kernel, self.stride, same, self.init, self.bias
        )
        conv, activate = scope.add(primitive, after), ACTIVATIONS[self.activation]
        return lambda call, x: activate(call.ops, conv(call, x)), after


class _Pool(Layer):
    """Padding never counts: not in a maximum, and not in an average."""

    spatial = True

    kernel: Window = (2, 2)
    stride: Window | None = None
    """Left out, it is the kernel."""
    padding: Padding = "valid"

    def geometry(self, shape: Shape) -> tuple[Pair, Pair, Any, Shape]:
        """The window, the stride, the padding of rows and columns or None, and the output shape."""
        stride = self.stride or self.kernel
        after = (*slide(shape, self.kernel, stride, self.padding), shape[2])
        pads = [same_padding(shape[axis], self.kernel[axis], stride[axis]) for axis in (0, 1)]
        return self.kernel, stride, pads if self.padding == "same" and any(map(sum, pads)) else None, after


@LAYERS.register("max_pool", "max_pool2d")
class MaxPool(_Pool):
    def build(self, scope: Scope, shape: Shape) -> Built:
        size, stride, pads, after = self.geometry(shape)

        def forward(call: Call, x: Tensor) -> Tensor:
            ops = call.ops
            if pads:
                x = ops.pad_image(ops.cast(x), pads[0], pads[1], ops.lowest)
            return ops.max_pool(x, size, stride)

        return forward, after


@LAYERS.register("avg_pool", "avg_pool2d", "average_pool")
class AvgPool(_Pool):
    def build(self, scope: Scope, shape: Shape) -> Built:
        size, stride, pads, after = self.geometry(shape)
        if not pads:
            return lambda call, x: call.ops.avg_pool(x, size, stride), after

        def covered(axis: int) -> Array:
            starts = np.arange(after[axis]) * stride[axis] - pads[axis][0]
            return np.asarray(np.minimum(starts + size[axis], shape[axis]) - np.maximum(starts, 0))

        correction = math.prod(size) / np.outer(covered(0), covered(1))[..., None]

        def forward(call: Call, x: Tensor) -> Tensor:
            ops = call.ops
            return ops.avg_pool(ops.pad_image(x, pads[0], pads[1]), size, stride) * ops.asarray(correction)

        return forward, after
