"""`Ops` in JAX."""

import contextlib
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
import numpy as np
from flax import nnx
from jax import lax
from jax import numpy as jnp
from jax.extend.core import get_opaque_trace_state

from twinrl.core.errors import InputError
from twinrl.core.ops import Array, Axis, Carry, Kind, Ops, Pair, Tensor, is_floating
from twinrl.jax_backend import extremes
from twinrl.jax_backend.precision import has_64_bits, narrowed, rounded_by_transform, types_for

with jax.core.eval_context():  # This module may be imported inside a transform.
    _OUTSIDE_TRANSFORMS = get_opaque_trace_state()


class JaxOps(Ops):
    """Its `int` is int32, unless 64-bit types are on.

    Args:
        dtype: The name of the float type.
        device: Where new tensors are made. None leaves that to JAX.
        next_key: Gives the key of each random draw. With none, a draw is unseeded, and refused inside a transform.
    """

    def __init__(
        self,
        dtype: str = "float32",
        device: jax.Device | None = None,
        next_key: Callable[[], Tensor] | None = None,
    ) -> None:
        super().__init__(dtype)
        self.device = device
        self._next_key = next_key

    def _type(self, kind: Kind) -> str:
        if kind == "int":
            return "int64" if has_64_bits() else "int32"
        return self.dtype if kind == "float" else "bool"

    def tensor(self, value: Any) -> Tensor:
        if isinstance(value, jax.Array):
            return value
        array = narrowed(np.asarray(value).copy())  # JAX may read it after this call has returned.
        return jax.device_put(array) if self.has_values() else jnp.asarray(array)

    def cast(self, x: Tensor, kind: Kind = "float") -> Tensor:
        return lax.convert_element_type(x, self._type(kind))

    def asarray(self, value: Any, kind: Kind = "float") -> Tensor:
        if isinstance(value, (np.ndarray, int, float)):
            return self.tensor(np.asarray(value).astype(self._type(kind)))
        return super().asarray(value, kind)

    def to_numpy(self, x: Tensor) -> Array:
        # Under `grad` alone, a value that carries no gradient is a real array.
        return np.array(lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x)

    def tracing(self) -> bool:
        # Only a graph records an operation on constants. Under `grad` or `vmap` alone, it is simply run.
        return not self.has_values() and isinstance(lax.neg(np.float32(0)), jax.core.Tracer)

    def has_values(self) -> bool:
        return bool(get_opaque_trace_state() == _OUTSIDE_TRANSFORMS)

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        """Whoever traces a graph decides where it runs."""
        has_values = self.has_values()
        if self.dtype == "float64" and not (has_values or has_64_bits()):
            raise rounded_by_transform()
        device = jax.default_device(self.device) if has_values and self.device else contextlib.nullcontext()
        with types_for(self.dtype), device:
            yield

    def shape(self, x: Tensor) -> tuple[Any, ...]:
        return tuple(x.shape)

    def zeros(self, shape: Sequence[Any], kind: Kind = "float") -> Tensor:
        if self.has_values():  # JAX would compile a program for each shape.
            return self.tensor(np.zeros(shape, self._type(kind)))
        return jnp.zeros(tuple(shape), self._type(kind))

    def arange(self, count: Any) -> Tensor:
        return self.asarray(np.arange(count), "int")

    def random(self, kind: Literal["normal", "uniform"], shape: Sequence[Any]) -> Tensor:
        if self._next_key is None and not self.has_values():
            raise InputError(
                "JAX has no global generator, so a draw inside a transform could be the same at each call. "
                "Pass an nnx.Rngs or a key that is one of the function's arguments, as in sample(rng=rngs)."
            )
        key = self._next_key() if self._next_key else jax.random.key(secrets.randbits(31))
        draw = jax.random.normal if kind == "normal" else jax.random.uniform
        return draw(key, tuple(shape), self.dtype)

    def drawing_from(self, generator: object) -> "JaxOps | None":
        if isinstance(generator, jax.Array) and _is_key(generator):
            generator = nnx.Rngs(generator)
        if isinstance(generator, nnx.Rngs):
            generator = generator.dropout  # Flax gives the default stream, if there is none of that name.
        return JaxOps(self.dtype, self.device, generator) if isinstance(generator, nnx.RngStream) else None

    def stop_gradient(self, x: Tensor) -> Tensor:
        return lax.stop_gradient(x)

    def reshape(self, x: Tensor, shape: Sequence[Any]) -> Tensor:
        return x.reshape(tuple(shape))

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return jnp.transpose(x, axes)

    def broadcast_to(self, x: Tensor, shape: Sequence[Any]) -> Tensor:
        return jnp.broadcast_to(x, tuple(shape))

    def concat(self, xs: Sequence[Tensor], axis: int = -1) -> Tensor:
        return xs[0] if len(xs) == 1 else lax.concatenate(xs, axis % xs[0].ndim)

    def stack(self, xs: Sequence[Tensor], axis: int = 0) -> Tensor:
        return jnp.stack(xs, axis)

    def split(self, x: Tensor, sizes: Sequence[int], axis: int = -1) -> list[Tensor]:
        return [x] if len(sizes) == 1 else list(lax.split(x, sizes, axis % x.ndim))

    def take(self, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        """Where no error can be raised, an index that is out of range gives NaN."""
        count = x.shape[axis]
        if self.has_values() and indices.size:
            given = np.asarray(indices)
            if given.min() < -count or given.max() >= count:
                raise IndexError(
                    f"take: the indices run from {given.min()} to {given.max()}, in an axis of {count}."
                )
        return jnp.take(x, indices, axis, mode="fill")

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return jnp.where(condition, a, b)

    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        return extremes.maximum(a, b)

    def minimum(self, a: Tensor, b: Tensor) -> Tensor:
        return extremes.minimum(a, b)

    def clip(self, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        return _clip(x, low, high)

    def abs(self, x: Tensor) -> Tensor:
        return _abs(x) if is_floating(x) else jnp.abs(x)

    def floor(self, x: Tensor) -> Tensor:
        return jnp.floor(x)

    def exp(self, x: Tensor) -> Tensor:
        return jnp.exp(x)

    def log(self, x: Tensor) -> Tensor:
        return jnp.log(x)

    def sqrt(self, x: Tensor) -> Tensor:
        return jnp.sqrt(x)

    def sin(self, x: Tensor) -> Tensor:
        return jnp.sin(x)

    def cos(self, x: Tensor) -> Tensor:
        return jnp.cos(x)

    def tanh(self, x: Tensor) -> Tensor:
        return jnp.tanh(x)

    def sigmoid(self, x: Tensor) -> Tensor:
        return jax.nn.sigmoid(x)

    def relu(self, x: Tensor) -> Tensor:
        return jax.nn.relu(x)

    def softplus(self, x: Tensor) -> Tensor:
        return jax.nn.softplus(x)

    def erf(self, x: Tensor) -> Tensor:
        return lax.erf(x)

    def lgamma(self, x: Tensor) -> Tensor:
        return lax.lgamma(x)

    def digamma(self, x: Tensor) -> Tensor:
        return lax.digamma(x)

    def sum(self, x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
        return jnp.sum(x, axis, keepdims=keepdims)

    def mean(self, x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
        return jnp.mean(x, axis, keepdims=keepdims)

    def max(self, x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
        return extremes.largest(x, axis, keepdims)

    def any(self, x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
        return jnp.any(x, axis, keepdims=keepdims)

    def argmax(self, x: Tensor, axis: int = -1) -> Tensor:
        return jnp.argmax(x, axis)

    def cumsum(self, x: Tensor, axis: int = -1) -> Tensor:
        return jnp.cumsum(x, axis)

    def softmax(self, x: Tensor) -> Tensor:
        return jax.nn.softmax(x)

    def log_softmax(self, x: Tensor) -> Tensor:
        return jax.nn.log_softmax(x)

    def linear(self, x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
        return x @ kernel if bias is None else x @ kernel + bias

    def solve_triangular(self, lower: Tensor, b: Tensor) -> Tensor:
        return lax.linalg.triangular_solve(lower, b[..., None], left_side=True, lower=True)[..., 0]

    def pad_image(self, x: Tensor, rows: Pair, columns: Pair, value: float = 0.0) -> Tensor:
        return jnp.pad(x, ((0, 0), rows, columns, (0, 0)), constant_values=value)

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
        y = lax.conv_general_dilated(
            x,
            kernel,
            stride,
            "SAME" if same else "VALID",
            rhs_dilation=dilation,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=groups,
        )
        return y if bias is None else y + bias

    def max_pool(self, x: Tensor, size: Pair, stride: Pair) -> Tensor:
        return nnx.max_pool(x, tuple(size), tuple(stride))

    def avg_pool(self, x: Tensor, size: Pair, stride: Pair) -> Tensor:
        return nnx.avg_pool(x, tuple(size), tuple(stride))

    def layer_norm(self, x: Tensor, scale: Tensor, offset: Tensor, epsilon: float) -> Tensor:
        if self.dtype != "float16":
            return super().layer_norm(x, scale, offset, epsilon)
        # A square overflows from 256 on.
        return self.cast(super().layer_norm(x.astype("float32"), scale, offset, epsilon))

    def scan(
        self, step: Callable[[Carry, Carry], tuple[Carry, Tensor]], carry: Carry, xs: Carry
    ) -> tuple[Carry, Tensor]:
        # Outside a graph, each call would compile the loop anew.
        if xs[0].shape[1] == 1 or not self.tracing():
            return super().scan(step, carry, xs)
        carry, ys = lax.scan(step, carry, tuple(jnp.swapaxes(x, 0, 1) for x in xs))
        return carry, jnp.swapaxes(ys, 0, 1)


@jax.jit
def _clip(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """JAX's own has the gradient 0.5 on a bound."""
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


@jax.jit
def _abs(x: Tensor) -> Tensor:
    """JAX's own has the gradient 1 at 0."""
    return jnp.where(x == 0, 0, jnp.abs(x))


def _is_key(x: Tensor) -> bool:
    """Return whether `x` is from `jax.random.key`, or from the older `jax.random.PRNGKey`."""
    return bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key) or (x.dtype == np.uint32 and x.shape == (2,)))
