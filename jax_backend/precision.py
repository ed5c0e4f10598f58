"""Compute in the model's own types. JAX has 64-bit ones only where they are turned on."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from twinrl.core.errors import UnsupportedError
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array

_TURN_ON = "Turn them on with jax.config.update('jax_enable_x64', True)"


def has_64_bits() -> bool:
    """Return whether 64-bit types are on, here and now."""
    return bool(jax.config.jax_enable_x64)


def types_for(dtype: str) -> contextlib.AbstractContextManager[object]:
    """Return a context in which JAX has the float type `dtype`."""
    context: contextlib.AbstractContextManager[object]
    context = jax.enable_x64(True) if dtype == "float64" else contextlib.nullcontext()
    return context


@contextlib.contextmanager
def full_precision(dtype: str) -> Iterator[None]:
    """Compute in `dtype`, with no TF32 or bfloat16 inside float32 products. NumPy's rules of broadcasting hold."""
    with types_for(dtype), jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        yield


def narrowed(x: Array) -> Array:
    """Return `x` in a type that JAX has now. Wide integers become floats: wrapped around, they might pass for right."""
    if x.itemsize < 8 or has_64_bits():
        return x
    return x.astype(f"{x.dtype.kind}4" if x.dtype.kind == "f" or _fits_32_bits(x) else "float32")


def _fits_32_bits(x: Array) -> bool:
    """Return whether JAX keeps the values of the integers `x`, when it narrows their type."""
    limits = np.iinfo(np.uint32 if x.dtype.kind == "u" else np.int32)
    return bool(not x.size or (limits.min <= x.min() and x.max() <= limits.max))


def refuse_wide_spaces(plan: Plan, dtype: str) -> None:
    """Refuse a space of integers that JAX would wrap around."""
    if dtype == "float64" or has_64_bits():
        return
    for layout in (plan.observations, plan.actions, *plan.extra_inputs.values()):
        for field in layout.fields:
            if field.low.dtype.kind in "iu" and not (_fits_32_bits(field.low) and _fits_32_bits(field.high)):
                raise UnsupportedError(
                    f"{field.name}: its integers run from {field.low.min()} to {field.high.max()}, which needs "
                    f"more than 32 bits, and JAX's 64-bit types are off. {_TURN_ON}, or narrow the space's bounds."
                )


def rounded_by_transform() -> UnsupportedError:
    """Return the error for a float64 model inside a transform that has only 32-bit types."""
    return UnsupportedError(
        "this model is in float64, and JAX's 64-bit types are off, so a transform such as jit or grad would round "
        f"it to float32. {_TURN_ON}."
    )
