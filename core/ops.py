"""The tensor operations that shared code is written against. Each backend implements them."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from numpy.typing import NDArray

Tensor: TypeAlias = Any
"""A tensor of whichever backend is running. No static type covers them all, since `core` imports no framework."""
Nest: TypeAlias = Any
"""A tensor or an array, or dicts and tuples of them, nested as a Gymnasium space is."""
Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Dim: TypeAlias = Tensor
"""The size of an axis: an int, or a scalar tensor where a graph leaves the size open."""
BatchShape: TypeAlias = tuple[Dim, ...]
"""The leading axes of a call: `(B,)`, or with memory `(B, T)`."""
Kind: TypeAlias = Literal["float", "int", "bool"]
"""A backend's own float type, its own type of int, or bool. An int has 64 bits, but in JAX it may have 32."""
Axis: TypeAlias = int | tuple[int, ...] | None
"""The axes to reduce over. None stands for all."""
Pair: TypeAlias = tuple[int, int]
Carry: TypeAlias = tuple[Tensor, ...]
"""What `Ops.scan` passes from one step to the next."""

_LOWEST = {
    "float16": -65504.0,
    "bfloat16": -3.3895313892515355e38,
    "float32": -3.4028234663852886e38,
    "float64": -1.7976931348623157e308,
}
EXACT_UP_TO = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24, "float64": 2**53}
"""Each float type holds every whole number up to this."""


class Ops(ABC):
    """One backend's tensor operations, bound to a float type and a device.

    Tensors themselves give `+ - * / ** @`, comparisons, `& | ~`, `len(x.shape)` and basic slicing, with
    `None` and `...`. Operands must be of one kind: use `cast`. A Python number goes with any tensor.

    Where frameworks disagree, the meaning stated here holds on all of them. A piece takes its randomness from
    `Scope.noise`, and an algorithm from its learner.
    """

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        """The name of the float type, such as `float32`."""
        self.lowest = _LOWEST[dtype]
        """The lowest finite float, which is the value of a masked logit."""

    # Making and reading tensors.
    # `tensor`, `tracing`, `has_values`, `on_device`, `as_one_step`, `random` and `drawing_from` are not public.

    @abstractmethod
    def tensor(self, value: object) -> Tensor:
        """Return a number, list, array or tensor as a tensor on this device, in the dtype that it has."""

    @abstractmethod
    def cast(self, x: Tensor, kind: Kind = "float") -> Tensor:
        """Return the tensor `x` as this backend's float type, as its type of int or as bool."""

    def asarray(self, value: object, kind: Kind = "float") -> Tensor:
        """Return a number, list, array or tensor as a tensor of `kind` on this device."""
        return self.cast(self.tensor(value), kind)

    @abstractmethod
    def to_numpy(self, x: Tensor) -> Array:
        """Return the values of `x` as an array, which may share memory with it."""

    @abstractmethod
    def tracing(self) -> bool:
        """Return whether a graph is being recorded, so that whatever is computed outside it becomes a constant."""

    def has_values(self) -> bool:
        """Return whether `to_numpy` works here. It does not in a graph, nor under a transform such as `vmap`."""
        return not self.tracing()

    def on_device(self) -> contextlib.AbstractContextManager[object]:
        """Return a context in which operations run on this device and in this float type, where those are defaults."""
        return contextlib.nullcontext()

    def as_one_step(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Return `function(ops, *tensors)`. A compiler that replays calls repeats this one whole, with real tensors."""
        return function(self, *tensors)

    @abstractmethod
    def shape(self, x: Tensor) -> tuple[Dim, ...]:
        """Return the size of each axis of `x`: an int, or a scalar tensor where a graph leaves it open."""

    @abstractmethod
    def zeros(self, shape: Sequence[Dim], kind: Kind = "float") -> Tensor:
        """Return a tensor of `shape` and `kind` that holds zeros."""

    @abstractmethod
    def arange(self, count: Dim) -> Tensor:
        """Return the ints `[count]` from 0 to `count - 1`."""

    @abstractmethod
    def random(self, kind: Literal["normal", "uniform"], shape: Sequence[Dim]) -> Tensor:
        """Return floats of `shape` from the framework's own generator: standard normal, or uniform in [0, 1)."""

    def drawing_from(self, generator: object) -> "Ops | None":
        """Return operations whose `random` draws from `generator`; or None, unless it is the framework's own kind."""
        return None

    @abstractmethod
    def stop_gradient(self, x: Tensor) -> Tensor:
        """Return the values of `x` as a constant, through which no gradient flows."""

    # Shapes

    @abstractmethod
    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        """Return the values of `x` in `shape`, in row-major order. One size may be -1, for whatever is left."""

    @abstractmethod
    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """Return `x` with its axes permuted: axis `i` of the result is axis `axes[i]` of `x`."""

    @abstractmethod
    def broadcast_to(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        """Return `x` repeated along its missing axes and those of size 1, so that it has `shape`."""

    @abstractmethod
    def concat(self, xs: Sequence[Tensor], axis: int = -1) -> Tensor:
        """Return `xs` joined along an existing `axis`. Their other sizes must be equal."""

    @abstractmethod
    def stack(self, xs: Sequence[Tensor], axis: int = 0) -> Tensor:
        """Return `xs`, which have one shape, joined along a new `axis`."""

    @abstractmethod
    def split(self, x: Tensor, sizes: Sequence[int], axis: int = -1) -> list[Tensor]:
        """Return the pieces of `x` along `axis`, one for each of `sizes`, which must add up to that axis's size."""

    @abstractmethod
    def take(self, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        """Return the slices of `x` at `indices` along `axis`, as `numpy.take` does.

        The axes of `indices` take the place of that axis. Every index must be in range.
        """

    def one_hot(self, indices: Tensor, count: int) -> Tensor:
        """Return floats `[..., count]` for `indices [...]`. An index out of range gives zeros."""
        return self.cast(indices[..., None] == self.arange(count))

    def pick(self, x: Tensor, indices: Tensor) -> Tensor:
        """Return `[...]`: from `x [..., N]`, the entry at each of `indices [...]`."""
        is_picked = indices[..., None] == self.arange(x.shape[-1])
        return self.sum(self.where(is_picked, x, 0.0), axis=-1)

    # Element by element. The result has the shape of the operands, broadcast.

    @abstractmethod
    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Return `a` where `condition` is true and `b` elsewhere, broadcast. One of the two may be a number."""

    @abstractmethod
    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the larger of `a` and `b`, which may be a number. At a tie each gets half of the gradient."""

    @abstractmethod
    def minimum(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the smaller of `a` and `b`, which may be a number. At a tie each gets half of the gradient."""

    def clip(self, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """Return `x` limited to the range from `low` to `high`. On a bound the gradient is 1. A NaN stays."""
        return self.where(x < low, low, self.where(x > high, high, x))

    @abstractmethod
    def abs(self, x: Tensor) -> Tensor:
        """Return `|x|`. At 0 the gradient is 0."""

    @abstractmethod
    def floor(self, x: Tensor) -> Tensor:
        """Return the largest whole number that is not above `x`, as a float."""

    @abstractmethod
    def exp(self, x: Tensor) -> Tensor:
        """Return `e ** x`."""

    @abstractmethod
    def log(self, x: Tensor) -> Tensor:
        """Return the natural logarithm of `x`."""

    @abstractmethod
    def sqrt(self, x: Tensor) -> Tensor:
        """Return the square root of `x`."""

    @abstractmethod
    def sin(self, x: Tensor) -> Tensor:
        """Return the sine of `x`, which is in radians."""

    @abstractmethod
    def cos(self, x: Tensor) -> Tensor:
        """Return the cosine of `x`, which is in radians."""

    @abstractmethod
    def tanh(self, x: Tensor) -> Tensor:
        """Return the hyperbolic tangent of `x`."""

    @abstractmethod
    def sigmoid(self, x: Tensor) -> Tensor:
        """Return `1 / (1 + exp(-x))`."""

    @abstractmethod
    def relu(self, x: Tensor) -> Tensor:
        """Return `max(x, 0)`. At 0 the gradient is 0."""

    @abstractmethod
    def softplus(self, x: Tensor) -> Tensor:
        """Return `log(1 + exp(x))`, with no overflow for any `x`."""

    @abstractmethod
    def erf(self, x: Tensor) -> Tensor:
        """Return the Gauss error function of `x`."""

    def gelu(self, x: Tensor) -> Tensor:
        """Return `x` times the standard normal distribution function of `x` (Hendrycks and Gimpel, 2016)."""
        return 0.5 * x * (1 + self.erf(x * math.sqrt(0.5)))

    @abstractmethod
    def lgamma(self, x: Tensor) -> Tensor:
        """Return the logarithm of the gamma function, for `x > 0`."""

    @abstractmethod
    def digamma(self, x: Tensor) -> Tensor:
        """Return the derivative of `lgamma`, for `x > 0`."""

    # Along axes

    @abstractmethod
    def sum(self, x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
        """Return the sum of `x` over `axis`. With `keepdims`, each reduced axis stays, with size 1."""

    @abstractmethod
    def mean(self, x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
        """Return the mean of `x` over `axis`, shaped as by `sum`."""

    @abstractmethod
    def max(self, x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
        """Return the maximum of `x` over `axis`, shaped as by `sum`. Tied entries share the gradient equally."""

    @abstractmethod
    def any(self, x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
        """Return whether any of the booleans `x` is true over `axis`, shaped as by `sum`."""

    @abstractmethod
    def argmax(self, x: Tensor, axis: int = -1) -> Tensor:
        """Return the index of the maximum along `axis`, which is dropped. Of tied entries it is the first."""

    @abstractmethod
    def cumsum(self, x: Tensor, axis: int = -1) -> Tensor:
        """Return the running sum along `axis`, in the shape of `x`. Each entry includes its own value."""

    @abstractmethod
    def softmax(self, x: Tensor) -> Tensor:
        """Return `exp(x) / sum(exp(x))` along the last axis, in the shape of `x`."""

    @abstractmethod
    def log_softmax(self, x: Tensor) -> Tensor:
        """Return the logarithm of `softmax(x)`, with no underflow."""

    def logsumexp(self, x: Tensor, axis: int = -1) -> Tensor:
        """Return `log(sum(exp(x)))` along `axis`, which is dropped, with no overflow."""
        largest = self.stop_gradient(self.max(x, axis, keepdims=True))
        total = self.sum(self.exp(x - largest), axis, keepdims=True)
        return self.sum(largest + self.log(total), axis)  # This sum only drops the axis.

    # Layers as functions. Images are `[batch, height, width, channels]`.

    @abstractmethod
    def linear(self, x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `x [..., in] @ kernel [in, out] + bias [out]`, as `[..., out]`."""

    @abstractmethod
    def solve_triangular(self, lower: Tensor, b: Tensor) -> Tensor:
        """Return the `x [..., N]` for which `lower [..., N, N] @ x` is `b [..., N]`. `lower` is lower triangular."""

    @abstractmethod
    def pad_image(self, x: Tensor, rows: Pair, columns: Pair, value: float = 0.0) -> Tensor:
        """Return the images `x` with `(before, after)` further `rows` and `columns`, which hold `value`."""

    @abstractmethod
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
        """Return the cross-correlation of images with a kernel, `[batch, new height, new width, out]`.

        Args:
            x: `[batch, height, width, in]`.
            kernel: `[kernel height, kernel width, in / groups, out]`.
            bias: `[out]`, or None.
            stride: The step along the height and along the width.
            same: Whether the images are first padded with zeros, by `same_padding`.
            dilation: How far apart the kernel's taps lie, along the height and along the width.
            groups: The channels are split into this many runs, and each run of outputs reads one run of inputs.
        """

    @abstractmethod
    def max_pool(self, x: Tensor, size: Pair, stride: Pair) -> Tensor:
        """Return the maximum of each window of `size` over the images `x`, `stride` apart, with no padding."""

    @abstractmethod
    def avg_pool(self, x: Tensor, size: Pair, stride: Pair) -> Tensor:
        """Return the mean of each window of `size` over the images `x`, `stride` apart, with no padding."""

    def layer_norm(self, x: Tensor, scale: Tensor, offset: Tensor, epsilon: float) -> Tensor:
        """Return `x [..., size]` standardised along its last axis, times `scale [size]`, plus `offset [size]`."""
        centred = x - self.mean(x, -1, keepdims=True)
        variance = self.mean(centred * centred, -1, keepdims=True)
        return centred / self.sqrt(variance + epsilon) * scale + offset

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Return `softmax(queries @ keys.T * scale) @ values`, as `[..., L, out]` (Vaswani et al., 2017).

        Args:
            queries: `[..., L, size]`.
            keys: `[..., S, size]`.
            values: `[..., S, out]`.
            scale: The factor of the scores.
        """
        *leading, rows, columns = range(len(keys.shape))
        return self.softmax((queries * scale) @ self.transpose(keys, (*leading, columns, rows))) @ values

    def scan(
        self, step: Callable[[Carry, Carry], tuple[Carry, Tensor]], carry: Carry, xs: Carry
    ) -> tuple[Carry, Tensor]:
        """Run `carry, y = step(carry, x)` along time, and return the last carry and every `y`, as `[B, T, ...]`.

        Args:
            step: Takes the carry and one step `[B, ...]` of each of `xs`. Its `y` holds floats.
            carry: The carry before the first step.
            xs: Tensors `[B, T, ...]`.
        """
        ys = []
        for time in range(xs[0].shape[1]):
            carry, y = step(carry, tuple(x[:, time] for x in xs))
            ys.append(y)
        return carry, self.stack(ys, axis=1)


def is_floating(x: Tensor) -> bool:
    """Return whether a tensor of any backend holds floats."""
    return "float" in str(x.dtype)


def is_boolean(x: Tensor) -> bool:
    """Return whether a tensor of any backend holds booleans."""
    return "bool" in str(x.dtype)


def dilated(window: int, dilation: int) -> int:
    """Return how many positions a kernel of `window` taps spans, if those lie `dilation` apart."""
    return (window - 1) * dilation + 1


def same_padding(size: int, window: int, stride: int) -> Pair:
    """Return the `(before, after)` padding of an axis that gives `ceil(size / stride)` outputs.

    An odd pixel goes at the end, as in TensorFlow.
    """
    outputs = math.ceil(size / stride)
    total = max((outputs - 1) * stride + window - size, 0)
    return total // 2, total - total // 2


F = TypeVar("F", bound=Callable[..., Any])


def no_autograph(function: F) -> F:
    """Keep a tracer from rewriting the source of `function` and of all that it calls.

    The wiring never branches on a tensor, so AutoGraph would only slow tracing down and reword errors.
    """
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function
