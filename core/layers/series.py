"""Convolution along a series `[N, length, channels]`, such as a lidar scan or a window of prices."""

import math

from twinrl.core.errors import SpecError
from twinrl.core.graph import primitives
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.initializers import HIDDEN, Init
from twinrl.core.graph.layer import LAYERS, BuiltLayer, Layer
from twinrl.core.graph.scope import Scope
from twinrl.core.layers.images import Padding
from twinrl.core.ops import Shape
from twinrl.core.specs.options import Size


@LAYERS.register("conv1d")
class Conv1d(Layer):
    """A 1D convolution over `(length, channels)`, which gives `channels` output channels."""

    channels: Size
    kernel: Size = 3
    stride: Size = 1
    padding: Padding = "valid"
    activation: Activation = "linear"
    bias: bool = True
    init: Init = HIDDEN

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        output_shape = (self._output_length(shape), self.channels)
        same = self.padding == "same"
        stride = min(self.stride, shape[0])  # Any longer one also gives one output.
        primitive = primitives.Conv1d(shape, self.channels, self.kernel, stride, same, self.init, self.bias)
        conv = scope.add(primitive, output_shape)
        activate = scope.activation(self.activation)
        return lambda call, x: activate(call.ops, conv(call, x)), output_shape

    def _output_length(self, shape: Shape) -> int:
        if len(shape) != 2:
            raise SpecError(
                f"needs a series (length, channels), but the shape {shape} reaches it. A Box of shape (length,) "
                "must be (length, 1), and a stack with `channels` or a layer for images reads an image."
            )
        length = shape[0]
        if self.padding == "same":
            return math.ceil(length / self.stride)
        if self.kernel > length:
            raise SpecError(
                f"a kernel of {self.kernel} does not fit the series of {length} that reaches it. "
                "Use padding: same, or a smaller stride in the layers before."
            )
        return (length - self.kernel) // self.stride + 1
