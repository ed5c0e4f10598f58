"""The operations that "written once" is written against."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from numpy.typing import NDArray

Tensor: TypeAlias = Any
Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Kind: TypeAlias = Literal["float", "int", "bool"]
Axis: TypeAlias = int | tuple[int, ...] | None
Pair: TypeAlias = tuple[int, int]
Carry: TypeAlias = tuple[Tensor, ...]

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

    Where frameworks disagree, the meaning stated here holds on all of them. `tensor`, `tracing`, `has_values`,
    `on_device`, `as_one_step` and `random` are for twinrl's own use: a piece takes its randomness from `Scope.noise`.
    """

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.lowest = _LOWEST[dtype]
        """The lowest finite float: the value of a masked logit."""

    # Making and reading tensors

    @abstractmethod
    def tensor(self, value: Any) -> Tensor:
        """`value` as a tensor on this device, in the type that it has."""

    @abstractmethod
    def cast(self, x: Tensor, kind: Kind = "float") -> Tensor:
        """`x` as this backend's float type, as int64 or as bool."""

    def asarray(self, value: Any, kind: Kind = "float") -> Tensor:
        """A number, list, array or tensor as a tensor of `kind`."""
        return self.cast(self.tensor(value), kind)

    @abstractmethod
    def to_numpy(self, x: Tensor) -> Array:
        """The values of `x`. The array may share memory with it."""

    @abstractmethod
    def tracing(self) -> bool:
        """Whether a graph is being recorded, so that whatever is computed outside it becomes a constant."""

    def has_values(self) -> bool:
        """Whether `to_numpy` works here. It does not in a graph, nor under a transform such as `vmap`."""
        return not self.tracing()

    def on_device(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which operations run on this device, for a framework that has a default one."""
        return contextlib.nullcontext()

    def as_one_step(self, function: Callable[..., Any], *tensors: Any) -> Any:
        """Return `function(ops, *tensors)`. A compiler that replays calls repeats this one whole, with real tensors."""
        return function(self, *tensors)

    @abstractmethod
    def shape(self, x: Tensor) -> tuple[Any, ...]:
        """The sizes of `x`: ints, or scalars where a graph leaves a size open."""

    @abstractmethod
    def zeros(self, shape: Sequence[Any], kind: Kind = "float") -> Tensor: ...

    @abstractmethod
    def arange(self, count: Any) -> Tensor:
        """The ints from 0 to `count - 1`."""

    @abstractmethod
    def random(self, kind: Literal["normal", "uniform"], shape: Sequence[Any]) -> Tensor:
        """A fresh draw from the framework's own generator."""

    @abstractmethod
    def stop_gradient(self, x: Tensor) -> Tensor: ...

    # Shapes

    @abstractmethod
    def reshape(self, x: Tensor, shape: Sequence[Any]) -> Tensor: ...

    @abstractmethod
    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def broadcast_to(self, x: Tensor, shape: Sequence[Any]) -> Tensor: ...

    @abstractmethod
    def concat(self, xs: Sequence[Tensor], axis: int = -1) -> Tensor: ...

    @abstractmethod
    def stack(self, xs: Sequence[Tensor], axis: int = 0) -> Tensor: ...

    @abstractmethod
    def split(self, x: Tensor, sizes: Sequence[int], axis: int = -1) -> list[Tensor]: ...

    @abstractmethod
    def take(self, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        """As `numpy.take`. The indices must be in range."""

    def one_hot(self, indices: Tensor, count: int) -> Tensor:
        """Floats `[..., count]`; an index out of range gives zeros."""
        return self.cast(indices[..., None] == self.arange(count))

    def pick(self, x: Tensor, indices: Tensor) -> Tensor:
        """From `x [..., N]`, the entry at each of `indices [...]`."""
        return self.sum(self.where(indices[..., None] == self.arange(x.shape[-1]), x, 0.0), axis=-1)

    # Element by element

    @abstractmethod
    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """`a` or `b`; one of the two may be a Python number."""

    @abstractmethod
    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        """At a tie each side gets half of the gradient. `b` may be a Python number."""

    @abstractmethod
    def minimum(self, a: Tensor, b: Tensor) -> Tensor:
        """At a tie each side gets half of the gradient. `b` may be a Python number."""

    def clip(self, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """On a bound the gradient is 1. A NaN stays a NaN."""
        return self.where(x < low, low, self.where(x > high, high, x))

    @abstractmethod
    def abs(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def floor(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def exp(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def log(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def sqrt(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def sin(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def cos(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def tanh(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def sigmoid(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def relu(self, x: Tensor) -> Tensor:
        """At 0 the gradient is 0."""

    @abstractmethod
    def softplus(self, x: Tensor) -> Tensor:
        """`log(1 + exp(x))`, exact for any `x`."""

    @abstractmethod
    def erf(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def lgamma(self, x: Tensor) -> Tensor:
        """For `x > 0`."""

    @abstractmethod
    def digamma(self, x: Tensor) -> Tensor:
        """For `x > 0`."""

    # Along axes

    @abstractmethod
    def sum(self, x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor: ...

    @abstractmethod
    def mean(self, x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor: ...

    @abstractmethod
    def max(self, x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
        """Tied entries share the gradient equally."""

    @abstractmethod
    def any(self, x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor: ...

    @abstractmethod
    def argmax(self, x: Tensor, axis: int = -1) -> Tensor:
        """The first of tied entries."""

    @abstractmethod
    def cumsum(self, x: Tensor, axis: int = -1) -> Tensor: ...

    @abstractmethod
    def softmax(self, x: Tensor) -> Tensor:
        """Along the last axis."""

    @abstractmethod
    def log_softmax(self, x: Tensor) -> Tensor:
        """Along the last axis."""

    def logsumexp(self, x: Tensor, axis: int = -1) -> Tensor:
        top = self.stop_gradient(self.max(x, axis, keepdims=True))
        return self.sum(top + self.log(self.sum(self.exp(x - top), axis, keepdims=True)), axis)

    # Layers as functions. Images are `[batch, height, width, channels]`.

    @abstractmethod
    def linear(self, x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x [..., in] @ kernel [in, out] + bias`."""

    @abstractmethod
    def solve_triangular(self, lower: Tensor, b: Tensor) -> Tensor:
        """The `x [..., N]` for which `lower [..., N, N] @ x` is `b [..., N]`."""

    @abstractmethod
    def pad_image(self, x: Tensor, rows: Pair, columns: Pair, value: float = 0.0) -> Tensor:
        """Add `(before, after)` rows and columns of `value`."""

    @abstractmethod
    def conv2d(self, x: Tensor, kernel: Tensor, bias: Tensor | None, stride: Pair, same: bool) -> Tensor:
        """Correlate with `kernel [height, width, in, out]`, padded by `same_padding` if `same`."""

    @abstractmethod
    def max_pool(self, x: Tensor, size: Pair, stride: Pair) -> Tensor:
        """With no padding."""

    @abstractmethod
    def avg_pool(self, x: Tensor, size: Pair, stride: Pair) -> Tensor:
        """With no padding."""

    def layer_norm(self, x: Tensor, scale: Tensor, offset: Tensor, epsilon: float) -> Tensor:
        """Along the last axis."""
        centred = x - self.mean(x, -1, keepdims=True)
        variance = self.mean(centred * centred, -1, keepdims=True)
        return centred / self.sqrt(variance + epsilon) * scale + offset

    def scan(
        self, step: Callable[[Carry, Carry], tuple[Carry, Tensor]], carry: Carry, xs: Carry
    ) -> tuple[Carry, Tensor]:
        """Run `carry, y = step(carry, x)` along axis 1 of each of `xs`; stack the floats `y` there."""
        ys = []
        for time in range(xs[0].shape[1]):
            carry, y = step(carry, tuple(x[:, time] for x in xs))
            ys.append(y)
        return carry, self.stack(ys, axis=1)


def same_padding(size: int, window: int, stride: int) -> Pair:
    """The padding that gives `ceil(size / stride)` outputs. An odd one goes at the end, as in TensorFlow."""
    total = max((math.ceil(size / stride) - 1) * stride + window - size, 0)
    return total // 2, total - total // 2


F = TypeVar("F", bound=Callable[..., Any])


def no_autograph(function: F) -> F:
    """Keep a tracer from rewriting the source of `function` and of all that it calls.

    The wiring never branches on a tensor, so AutoGraph would only slow tracing down and reword errors.
    """
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function
