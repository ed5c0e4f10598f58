"""Maxima and minima whose gradients survive compiling.

JAX's own give the gradient to the input that equals the result. XLA may work that input out a second time, and round it
otherwise. Then no input equals the result, and the gradient is lost. These choose by comparing the inputs themselves.
"""

import jax
import numpy as np
from jax import numpy as jnp

from twinrl.core.ops import Axis, Tensor, is_floating


def maximum(a: Tensor, b: Tensor) -> Tensor:
    """Return the larger of `a` and `b`, either of which may be a number. At a tie each gets half of the gradient."""
    dtype = jnp.result_type(a, b)
    if not jnp.issubdtype(dtype, jnp.floating):
        return jnp.maximum(a, b)
    return _maximum_of_floats(jnp.asarray(a, dtype), jnp.asarray(b, dtype))


def minimum(a: Tensor, b: Tensor) -> Tensor:
    """As `maximum`, for the smaller."""
    dtype = jnp.result_type(a, b)
    if not jnp.issubdtype(dtype, jnp.floating):
        return jnp.minimum(a, b)
    return -_maximum_of_floats(-jnp.asarray(a, dtype), -jnp.asarray(b, dtype))


@jax.custom_jvp
def _maximum_of_floats(a: Tensor, b: Tensor) -> Tensor:
    return jnp.maximum(a, b)


@_maximum_of_floats.defjvp
def _maximum_jvp(inputs: tuple[Tensor, Tensor], tangents: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    a, b = inputs
    tangent_a, tangent_b = tangents
    of_larger = jnp.where(a > b, tangent_a, tangent_b)
    of_tie = (tangent_a + tangent_b) / 2
    return _maximum_of_floats(a, b), jnp.where(a == b, of_tie, of_larger)


def largest(x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    """Return the maximum of `x` over `axis`. Tied entries share the gradient equally."""
    if not is_floating(x):
        return jnp.max(x, axis, keepdims=keepdims)
    axes = np.lib.array_utils.normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    # `argmax` takes a single axis, so those to reduce are moved to the end and merged.
    kept = x.ndim - len(axes)
    moved = jnp.moveaxis(x, axes, range(kept, x.ndim))
    rows = jax.lax.collapse(moved, kept)
    result = _largest_of_rows(rows)
    return jnp.expand_dims(result, axes) if keepdims else result


@jax.custom_jvp
def _largest_of_rows(x: Tensor) -> Tensor:
    """Return `[...]` for `x [..., N]`."""
    return jnp.max(x, -1)


@_largest_of_rows.defjvp
def _largest_jvp(inputs: tuple[Tensor], tangents: tuple[Tensor]) -> tuple[Tensor, Tensor]:
    (x,), (tangent,) = inputs, tangents
    result = _largest_of_rows(x)
    # `argmax` always finds a winner. The comparison only adds the entries that tie with it.
    is_winner = jnp.arange(x.shape[-1]) == jnp.argmax(x, -1, keepdims=True)
    is_largest = is_winner | (x == result[..., None])
    total = jnp.where(is_largest, tangent, 0).sum(-1)
    return result, total / is_largest.sum(-1, dtype=x.dtype)
