"""`Ops` in TensorFlow."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from twinrl.core.ops import Array, Axis, Carry, Kind, Ops, Pair, Tensor, dilated, same_padding


def _sizes(shape: Sequence[Any]) -> list[Any]:
    """Return a shape as TensorFlow takes it: Python ints, and int32 scalars for the sizes left open."""
    return [tf.cast(size, tf.int32) if tf.is_tensor(size) else int(size) for size in shape]


def _like(value: Any, other: Tensor) -> Tensor:
    """Return a Python number in the type of `other`. Left alone it would be rounded to float32 first."""
    return value if tf.is_tensor(value) else tf.constant(value, other.dtype)


class TfOps(Ops):
    def __init__(self, dtype: str = "float32", device: str = "/CPU:0") -> None:
        super().__init__(dtype)
        self.device = device
        self._types = {"float": tf.as_dtype(dtype), "int": tf.int64, "bool": tf.bool}

    def tensor(self, value: Any) -> Tensor:
        if isinstance(value, tf.Tensor):
            return value
        if tf.is_tensor(value) or hasattr(value, "__tf_tensor__"):
            return tf.convert_to_tensor(value)
        return tf.constant(np.asarray(value))

    def cast(self, x: Tensor, kind: Kind = "float") -> Tensor:
        dtype = self._types[kind]
        return x if x.dtype == dtype else tf.cast(x, dtype)

    def asarray(self, value: Any, kind: Kind = "float") -> Tensor:
        if isinstance(value, (np.ndarray, int, float)):  # No float64 constant gets into a float32 graph.
            return tf.constant(np.asarray(value).astype(self._types[kind].as_numpy_dtype))
        return super().asarray(value, kind)

    def to_numpy(self, x: Tensor) -> Array:
        return np.asarray(x.numpy())

    def tracing(self) -> bool:
        return not tf.executing_eagerly()

    def on_device(self) -> contextlib.AbstractContextManager[Any]:
        """Whoever traces a graph decides where it runs."""
        context: contextlib.AbstractContextManager[Any]
        context = contextlib.nullcontext() if self.tracing() else tf.device(self.device)
        return context

    def shape(self, x: Tensor) -> tuple[Any, ...]:
        if x.shape.is_fully_defined():
            return tuple(x.shape)
        open_sizes = tf.shape(x)
        return tuple(open_sizes[axis] if size is None else size for axis, size in enumerate(x.shape))

    def zeros(self, shape: Sequence[Any], kind: Kind = "float") -> Tensor:
        return tf.zeros(_sizes(shape), self._types[kind])

    def arange(self, count: Any) -> Tensor:
        if tf.is_tensor(count):
            return tf.cast(tf.range(count), tf.int64)
        return tf.constant(np.arange(count, dtype=np.int64))

    def random(self, kind: Literal["normal", "uniform"], shape: Sequence[Any]) -> Tensor:
        draw = tf.random.normal if kind == "normal" else tf.random.uniform
        return draw(_sizes(shape), dtype=self._types["float"])

    def stop_gradient(self, x: Tensor) -> Tensor:
        return tf.stop_gradient(x)

    def reshape(self, x: Tensor, shape: Sequence[Any]) -> Tensor:
        # TensorFlow would read an empty list as floats.
        return tf.reshape(x, _sizes(shape) or tf.zeros([0], tf.int32))

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return tf.transpose(x, axes)

    def broadcast_to(self, x: Tensor, shape: Sequence[Any]) -> Tensor:
        return tf.broadcast_to(x, _sizes(shape))

    def concat(self, xs: Sequence[Tensor], axis: int = -1) -> Tensor:
        return xs[0] if len(xs) == 1 else tf.concat(list(xs), axis)

    def stack(self, xs: Sequence[Tensor], axis: int = 0) -> Tensor:
        return tf.stack(list(xs), axis)

    def split(self, x: Tensor, sizes: Sequence[int], axis: int = -1) -> list[Tensor]:
        return [x] if len(sizes) == 1 else list(tf.split(x, list(sizes), axis))

    def take(self, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        return tf.gather(x, indices, axis=axis)

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return tf.where(condition, _like(a, b), _like(b, a))

    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        return self._share_ties(tf.maximum, a, _like(b, a))

    def minimum(self, a: Tensor, b: Tensor) -> Tensor:
        return self._share_ties(tf.minimum, a, _like(b, a))

    @staticmethod
    def _share_ties(choose: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
        """TensorFlow gives a tie's gradient to the first argument, so ask in both orders."""
        if not a.dtype.is_floating:
            return choose(a, b)
        return 0.5 * choose(a, b) + 0.5 * choose(b, a)

    def abs(self, x: Tensor) -> Tensor:
        return tf.abs(x)

    def floor(self, x: Tensor) -> Tensor:
        return tf.floor(x)

    def exp(self, x: Tensor) -> Tensor:
        return tf.exp(x)

    def log(self, x: Tensor) -> Tensor:
        return tf.math.log(x)

    def sqrt(self, x: Tensor) -> Tensor:
        return tf.sqrt(x)

    def sin(self, x: Tensor) -> Tensor:
        return tf.sin(x)

    def cos(self, x: Tensor) -> Tensor:
        return tf.cos(x)

    def tanh(self, x: Tensor) -> Tensor:
        return tf.tanh(x)

    def sigmoid(self, x: Tensor) -> Tensor:
        return tf.sigmoid(x)

    def relu(self, x: Tensor) -> Tensor:
        return tf.nn.relu(x)

    def softplus(self, x: Tensor) -> Tensor:
        return tf.nn.softplus(x)

    def erf(self, x: Tensor) -> Tensor:
        return tf.math.erf(x)

    def lgamma(self, x: Tensor) -> Tensor:
        return tf.math.lgamma(x)

    def digamma(self, x: Tensor) -> Tensor:
        return tf.math.digamma(x)

    def sum(self, x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
        return x if axis == () else tf.reduce_sum(x, axis, keepdims)

    def mean(self, x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
        if x.dtype == tf.float16:  # TensorFlow would count and add up in float16.
            return tf.cast(self.mean(tf.cast(x, tf.float32), axis, keepdims), x.dtype)
        return x if axis == () else tf.reduce_mean(x, axis, keepdims)

    def max(self, x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
        return x if axis == () else tf.reduce_max(x, axis, keepdims)

    def any(self, x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
        return x if axis == () else tf.reduce_any(x, axis, keepdims)

    def argmax(self, x: Tensor, axis: int = -1) -> Tensor:
        return tf.argmax(x, axis)

    def cumsum(self, x: Tensor, axis: int = -1) -> Tensor:
        return tf.cumsum(x, axis)

    def softmax(self, x: Tensor) -> Tensor:
        return tf.nn.softmax(x)

    def log_softmax(self, x: Tensor) -> Tensor:
        return tf.nn.log_softmax(x)

    def linear(self, x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(x.shape) != 2:
            rows = self.linear(tf.reshape(x, (-1, kernel.shape[0])), kernel, bias)
            return self.reshape(rows, (*self.shape(x)[:-1], kernel.shape[1]))
        y = tf.matmul(x, kernel)
        return y if bias is None else y + bias

    def solve_triangular(self, lower: Tensor, b: Tensor) -> Tensor:
        return tf.linalg.triangular_solve(lower, b[..., None], lower=True)[..., 0]

    def pad_image(self, x: Tensor, rows: Pair, columns: Pair, value: float = 0.0) -> Tensor:
        return tf.pad(x, [(0, 0), rows, columns, (0, 0)], constant_values=_like(value, x))

    def conv2d(
        self,
        x: Tensor,
        kernel: Tensor,
        bias: Tensor | None,
        stride: Pair,
        same: bool,
        dilation: Pair = (1, 1),
        groups: int = 1,
    ) -> Tensor:
        if groups == 1 and max(dilation) == 1:
            y = tf.nn.conv2d(x, kernel, stride, "SAME" if same else "VALID")
        else:
            if same:
                spans = map(dilated, kernel.shape[:2], dilation)
                rows, columns = map(same_padding, x.shape[1:3], spans, stride)
                x = self.pad_image(x, rows, columns)
            y = _grouped_conv(x, kernel, stride, dilation, groups)
        return y if bias is None else tf.nn.bias_add(y, bias)

    def max_pool(self, x: Tensor, size: Pair, stride: Pair) -> Tensor:
        return tf.nn.max_pool2d(x, size, stride, "VALID")

    def avg_pool(self, x: Tensor, size: Pair, stride: Pair) -> Tensor:
        return tf.nn.avg_pool2d(x, size, stride, "VALID")

    def layer_norm(self, x: Tensor, scale: Tensor, offset: Tensor, epsilon: float) -> Tensor:
        if x.dtype != tf.float16:
            return super().layer_norm(x, scale, offset, epsilon)
        # A square overflows from 256 on.
        x, scale, offset = (tf.cast(part, tf.float32) for part in (x, scale, offset))
        return self.cast(super().layer_norm(x, scale, offset, epsilon))

    def scan(
        self, step: Callable[[Carry, Carry], tuple[Carry, Tensor]], carry: Carry, xs: Carry
    ) -> tuple[Carry, Tensor]:
        if not self.tracing() or xs[0].shape[1] == 1:
            return super().scan(step, carry, xs)
        count = self.shape(xs[0])[1]
        slices = [tf.TensorArray(x.dtype, count).unstack(_swap_batch_and_time(x)) for x in xs]

        def body(time: Tensor, old: Carry, ys: tf.TensorArray) -> tuple[Tensor, Carry, tf.TensorArray]:
            new, y = step(old, tuple(x.read(time) for x in slices))
            new = tuple(tf.ensure_shape(after, before.shape) for before, after in zip(old, new, strict=True))
            return time + 1, new, ys.write(time, y)

        start = (0, carry, tf.TensorArray(self._types["float"], count))
        # XLA sizes the gradient's buffers by `maximum_iterations`.
        _, carry, ys = tf.while_loop(lambda time, *_: time < count, body, start, maximum_iterations=count)
        return tuple(carry), _swap_batch_and_time(ys.stack())


def _grouped_conv(x: Tensor, kernel: Tensor, stride: Pair, dilation: Pair, groups: int) -> Tensor:
    """Return a convolution with no padding, in operators that have gradients on a CPU, and that LiteRT has."""
    if max(stride) > 1 and (max(dilation) > 1 or stride[0] != stride[1]):  # Its kernels take no such strides.
        return _grouped_conv(x, kernel, (1, 1), dilation, groups)[:, :: stride[0], :: stride[1]]
    if groups > 1 and kernel.shape[2] == 1:
        by_channel = tf.reshape(kernel, (*kernel.shape[:2], groups, -1))
        return tf.nn.depthwise_conv2d(x, by_channel, (1, *stride, 1), "VALID", dilations=dilation)
    parts = zip(tf.split(x, groups, -1), tf.split(kernel, groups, -1), strict=True)
    return tf.concat([tf.nn.convolution(*part, stride, "VALID", dilations=dilation) for part in parts], -1)


def _swap_batch_and_time(x: Tensor) -> Tensor:
    return tf.transpose(x, (1, 0, *range(2, len(x.shape))))
