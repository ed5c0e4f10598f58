"""The one rule by which two sets of numbers are judged equal. Every check uses it, that of an import too.

A value's *error* is its difference from the expected value, as a share of its *scale*. The scale comes from the
value's own component, so the error does not depend on the units of that component or of any other. Where rounding
alone moves a value by more than the tolerance allows, its scale is widened to match.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from twinrl.core.errors import UnsupportedError
from twinrl.core.ops import Array

Arrays: TypeAlias = dict[str, Array]
Scales: TypeAlias = Callable[[Array], Array]
"""From the sizes of some values to the scale of each, or to an array that broadcasts to that."""

VALUE_TOLERANCE = {"float32": 1e-5, "float64": 1e-10}
GRADIENT_TOLERANCE = {"float32": 1e-4, "float64": 1e-9}
_GAP = 10.0
_ODDS_AGAINST_A_CHANCE_GAP = 1000.0


def check_float_type(dtype: str) -> None:
    """Refuse a model that computes in `dtype`, if there is no tolerance for that."""
    if dtype not in VALUE_TOLERANCE:
        raise UnsupportedError(f"parity is defined in float32 and float64, not {dtype}. Convert the model.")


def component_scales(sizes: Array) -> Array:
    """Return, for each of `sizes [rows, ...]`, the median size of its component over the rows.

    One component may hold values of very different kinds, such as logits and a mask's fill of -1e9, or the outputs of
    two routes. So its sorted sizes are split into groups at each wide gap, and each group has its own median.
    """
    rows = len(sizes)
    by_component = np.ascontiguousarray(sizes.reshape(rows, -1).T)
    order = by_component.argsort()
    ascending = np.take_along_axis(by_component, order, 1)
    # By chance alone, the k smallest values lie a factor g below the rest one time in g ** k.
    widest_by_chance = _ODDS_AGAINST_A_CHANCE_GAP ** (1 / np.arange(1, rows))
    starts_a_group = np.ones(ascending.shape, bool)
    starts_a_group[:, 1:] = ascending[:, 1:] / np.maximum(widest_by_chance, _GAP) > ascending[:, :-1]

    starts = np.flatnonzero(starts_a_group)
    lengths = np.diff(starts, append=ascending.size)
    medians = ascending.ravel()[starts + (lengths - 1) // 2]
    scales = np.empty_like(by_component)
    np.put_along_axis(scales, order, np.repeat(medians, lengths).reshape(scales.shape), 1)
    return scales.T.reshape(sizes.shape)


def weight_scales(sizes: Array) -> Array:
    """Return the scales for an array in the shape of a weight, such as a gradient. It has no axis of rows.

    A kernel's inputs and its outputs each have their own units. So an entry takes the mean size of its input's
    entries or that of its output's, whichever is less.
    """
    if sizes.ndim < 2:
        return np.asarray(np.median(sizes))
    matrix = sizes.reshape(-1, sizes.shape[-1])
    return np.asarray(np.minimum(matrix.mean(1, keepdims=True), matrix.mean(0))).reshape(sizes.shape)


def largest_of_component(sizes: Array) -> Array:
    """Return the largest of each component of `sizes [rows, ...]`: a coarse scale, for a figure that is no verdict."""
    return np.asarray(sizes.max(axis=0, initial=0))


def scales_in_nats(sizes: Array) -> Array:
    """Return 1. A log-probability has no units, and its difference is the relative error of the probability."""
    return np.ones(())


def is_masked(x: Array) -> Array:
    """Return booleans: true where `x` holds the lowest float or minus infinity, which stand for a masked choice.

    So does the highest finite float, which is the logit of a bit that must be 1.
    """
    if x.dtype.kind != "f":
        return np.zeros(x.shape, bool)
    return np.asarray((np.abs(x) >= np.finfo(x.dtype).max / 2) & (x != np.inf))


def scale_of(x: Array, scales: Scales = component_scales) -> Array:
    """Return the scale of each value of `x`, in float64. It is never below the value's own size."""
    sizes = np.abs(np.where(is_masked(x) | ~np.isfinite(x), 0, x), dtype=np.float64)
    return np.asarray(np.maximum(sizes, scales(np.atleast_1d(sizes)))).reshape(x.shape)


class Verdict(NamedTuple):
    """What `compare` found.

    Attributes:
        errors: By name, the error of each value. It is infinite for a NaN, or where only one side is masked. For
            whole numbers it is 0 or 1.
        tolerance: The largest error that passes.
    """

    errors: Arrays
    tolerance: float

    def error_of(self, name: str) -> float:
        return float(self.errors[name].max(initial=0))

    @property
    def error(self) -> float:
        return max(map(self.error_of, self.errors), default=0.0)

    @property
    def wrong(self) -> list[str]:
        """The names of the arrays that differ."""
        return [name for name in self.errors if self.error_of(name) > self.tolerance]

    @property
    def ok(self) -> bool:
        """Whether something was compared, and all of it agrees."""
        return any(x.size for x in self.errors.values()) and not self.wrong


def compare(
    expected: Mapping[str, Array],
    found: Mapping[str, Array],
    tolerance: float,
    rounding: Iterable[Mapping[str, Array]] = (),
    scales: Scales = component_scales,
) -> Verdict:
    """Judge each of the arrays `found` against the `expected` one of its name.

    Args:
        expected: Arrays by name. One that `found` lacks, or holds in another shape, fails.
        found: The other side's. One that `expected` lacks fails too.
        tolerance: The largest error that passes.
        rounding: Ever wider estimates of the difference that rounding explains in each value. They cost runs of a
            model, so they are drawn only while some value misses the tolerance.
        scales: How a value's scale follows from the values around it.
    """
    gaps = {name: _Gap.between(expected.get(name), found.get(name), scales) for name in {**expected, **found}}
    verdict = Verdict({name: gap.errors() for name, gap in gaps.items()}, tolerance)
    estimates: Iterator[Mapping[str, Array]] = iter(rounding)
    while missing := [name for name in verdict.wrong if gaps[name].may_be_rounding()]:
        explained = next(estimates, None)
        if explained is None:
            break
        for name in missing:
            verdict.errors[name] = gaps[name].errors(least_scale=explained.get(name, 0) / tolerance)
    return verdict


def error(expected: Array, found: Array, scales: Scales = component_scales) -> float:
    """Return the largest error between two arrays, with no allowance for rounding."""
    return float(_Gap.between(expected, found, scales).errors().max(initial=0))


def allowed_difference(expected: Array, tolerance: float, rounding: Array | float) -> Array:
    """Return how far `compare` lets each of the floats `expected` be off, for code that must apply the rule itself."""
    scale = np.maximum(scale_of(expected), _smallest_scale(expected.dtype))
    return np.asarray(np.maximum(tolerance * scale, rounding))


def _smallest_scale(dtype: np.dtype[Any]) -> float:
    """Some kernels flush the smallest floats to zero, so those have no digits to compare."""
    return float(np.finfo(dtype).tiny / np.finfo(dtype).eps)


class _Gap(NamedTuple):
    """How far apart two arrays are. `scale` is None where that needs no scale: for whole numbers, say."""

    distance: Array
    scale: Array | None = None

    @classmethod
    def between(cls, expected: Array | None, found: Array | None, scales: Scales) -> "_Gap":
        if expected is None or found is None or expected.shape != found.shape:
            return cls(np.array([np.inf]))
        differs = expected != found
        if expected.dtype.kind != "f" or found.dtype.kind != "f":
            return cls(np.asarray(differs, np.float64))
        if not differs.any() and not np.isposinf(expected).any():
            return cls(np.zeros(expected.shape))
        masked = is_masked(expected), is_masked(found)
        with np.errstate(all="ignore"):
            distance = np.abs(np.subtract(expected, found, dtype=np.float64))
        distance = np.where(
            masked[0] & masked[1], np.where((expected > 0) == (found > 0), 0, np.inf), distance
        )
        distance = np.where((masked[0] != masked[1]) | np.isnan(distance), np.inf, distance)
        if not distance.any():
            return cls(distance)
        smallest = _smallest_scale(min(expected.dtype, found.dtype))
        found_size = np.where(np.isfinite(distance), np.abs(found), 0)
        return cls(distance, np.maximum(np.maximum(scale_of(expected, scales), found_size), smallest))

    def errors(self, least_scale: Array | float = 0.0) -> Array:
        if self.scale is None:
            return self.distance
        return np.asarray(self.distance / np.maximum(self.scale, least_scale))

    def may_be_rounding(self) -> bool:
        return self.scale is not None and bool(np.isfinite(self.distance).all())
