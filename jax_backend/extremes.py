"""Maxima and minima whose gradients survive compiling.

JAX's own give the gradient to the input that equals the result. XLA may work that input out a second time, and round it
otherwise. Then no input equals the result, and the gradient is lost. These choose by comparing the inputs themselves.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np
from jax import numpy as jnp

from twinrl.core.ops import Axis, Tensor, is_floating

_Binary: TypeAlias = Callable[[Tensor, Tensor], Tensor]


def _choice(choose: _Binary, prefers: _Binary) -> _Binary:
    """Return `choose`, with the gradient going to `a` where `prefers(a, b)`, and half to each at a tie."""
    of_floats = jax.custom_jvp(choose)

    @of_floats.defjvp
    def derivative(inputs: tuple[Tensor, Tensor], tangents: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        (a, b), (of_a, of_b) = inputs, tangents
        return of_floats(a, b), jnp.where(a == b, (of_a + of_b) / 2, jnp.where(prefers(a, b), of_a, of_b))

    def chosen(a: Tensor, b: Tensor) -> Tensor:
        dtype = jnp.result_type(a, b)
        if not jnp.issubdtype(dtype, jnp.floating):
            return choose(a, b)
        return of_floats(jnp.asarray(a, dtype), jnp.asarray(b, dtype))

    return chosen


maximum = _choice(lambda a, b: jnp.maximum(a, b), jnp.greater)
minimum = _choice(lambda a, b: jnp.minimum(a, b), jnp.less)


def largest(x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    """Return the maximum of `x` over `axis`. Tied entries share the gradient equally."""
    if not is_floating(x):
        return jnp.max(x, axis, keepdims=keepdims)
    axes = np.lib.array_utils.normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    kept = x.ndim - len(axes)
    result = _largest_of_rows(jax.lax.collapse(jnp.moveaxis(x, axes, range(kept, x.ndim)), kept))
    return jnp.expand_dims(result, axes) if keepdims else result


@jax.custom_jvp
def _largest_of_rows(x: Tensor) -> Tensor:
    return jnp.max(x, -1)


@_largest_of_rows.defjvp
def _derivative(inputs: tuple[Tensor], tangents: tuple[Tensor]) -> tuple[Tensor, Tensor]:
    (x,), (tangent,) = inputs, tangents
    result = _largest_of_rows(x)
    is_first_largest = jnp.arange(x.shape[-1]) == jnp.argmax(x, -1, keepdims=True)
    is_largest = is_first_largest | (x == result[..., None])
    return result, jnp.where(is_largest, tangent, 0).sum(-1) / is_largest.sum(-1, dtype=x.dtype)
