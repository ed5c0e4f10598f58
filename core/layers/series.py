"""Convolution along a series `[N, length, channels]`, such as a lidar scan or a window of prices."""

import math
from typing import Annotated, Literal

from pydantic import PlainSerializer, PlainValidator

from twinrl.core.errors import SpecError
from twinrl.core.graph import primitives
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.call import Call
from twinrl.core.graph.initializers import HIDDEN, Init
from twinrl.core.graph.layer import LAYERS, BuiltLayer, Layer
from twinrl.core.graph.scope import Scope
from twinrl.core.layers.images import check_groups, read_margin
from twinrl.core.ops import Shape, Tensor, dilated
from twinrl.core.spaces.field import MAX_WIDTH
from twinrl.core.specs.options import Size, canonical_word


def _read_padding(value: object) -> object:
    word = canonical_word(value)
    return word if word in ("valid", "same") else read_margin(value)


SeriesPadding = Annotated[
    Literal["valid", "same"] | int | tuple[int, int],
    PlainValidator(_read_padding),
    PlainSerializer(lambda padding: padding),
]
"""Also a number of steps for both ends, or `[before, after]`."""


@LAYERS.register("conv1d")
class Conv1d(Layer):
    """A 1D convolution over `(length, channels)`, which gives `channels` output channels."""

    channels: Size
    kernel: Size = 3
    stride: Size = 1
    padding: SeriesPadding = "valid"
    dilation: Size = 1
    groups: Size = 1
    activation: Activation = "linear"
    bias: bool = True
    init: Init = HIDDEN

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        if len(shape) != 2:
            raise SpecError(
                f"needs a series (length, channels), but the shape {shape} reaches it. A Box of shape (length,) "
                "must be (length, 1), and a stack with `channels` or a layer for images reads an image."
            )
        # The primitive knows `same`. Any other padding is added before it.
        margin = self.padding if isinstance(self.padding, tuple) else (0, 0)
        padded_shape = (shape[0] + sum(margin), shape[1])
        span = dilated(self.kernel, self.dilation)
        if (padded_shape[0] + span - self.kernel) * shape[1] > MAX_WIDTH:
            raise SpecError(f"the padded series would hold over {MAX_WIDTH:,} values, which is the limit.")
        output_shape = (self._output_length(padded_shape[0], span), self.channels)
        check_groups(self.groups, shape[1], self.channels)
        same = self.padding == "same"
        stride = min(self.stride, padded_shape[0])  # Any longer one also gives one output.
        primitive = primitives.Conv1d(
            padded_shape,
            self.channels,
            self.kernel,
            stride,
            same,
            self.init,
            self.bias,
            self.dilation,
            self.groups,
        )
        conv = scope.add(primitive, output_shape)
        activate = scope.activation(self.activation)

        def forward(call: Call, x: Tensor) -> Tensor:
            ops = call.ops
            if any(margin):
                image = ops.pad_image(ops.reshape(x, (-1, 1, *shape)), (0, 0), margin)
                x = ops.reshape(image, (-1, *padded_shape))
            return activate(ops, conv(call, x))

        return forward, output_shape

    def _output_length(self, length: int, span: int) -> int:
        if self.padding == "same":
            return math.ceil(length / self.stride)
        if span > length:
            raise SpecError(
                f"a kernel of {span} does not fit the series of {length} that reaches it. "
                "Use padding: same, or a smaller stride in the layers before."
            )
        return (length - span) // self.stride + 1
