"""NumPy's operations for arrays that have an entry for each row of a log, however many rows there are.

Each goes over the rows part by part, and leaves a large result in a scratch file. Only booleans are small enough
to be worked on whole. A `range` may stand for an array that is passed to a function.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from twinrl.core.ops import Array
from twinrl.logs import scratch

VALUES_AT_ONCE = 1 << 20
_SAMPLES_PER_BUCKET = 64


def slices(rows: int, width: int = 1) -> Iterator[slice]:
    """Split `rows`, of `width` values each, into parts. There is always at least one."""
    size = max(1, VALUES_AT_ONCE // max(width, 1))
    return (slice(start, min(start + size, rows)) for start in range(0, max(rows, 1), size))


def width_of(array: Array) -> int:
    """Return the number of values in each row of `array`."""
    return math.prod(array.shape[1:])


def split(*arrays: Array | range, width: int = 1) -> Iterator[list[Array]]:
    """Yield the same rows of each of `arrays`. `width` is the values that a row will take, if more than it has."""
    for array in arrays:
        if not isinstance(array, range) and array.ndim > 1:
            width = max(width, width_of(array))
    for rows in slices(len(arrays[0]), width):
        parts = [array[rows] for array in arrays]
        yield [np.arange(part.start, part.stop) if isinstance(part, range) else part for part in parts]


def chunks(array: Array, most: int) -> list[Array]:
    """Return `array` in chunks of about equal length, of `most` rows at most. An empty one has none."""
    return np.array_split(array, len(array) // most + 1) if len(array) else []


def concatenate(arrays: Iterable[Array]) -> Array:
    """Return `arrays` end to end. A single one is returned as it is."""
    arrays = iter(arrays)
    first = list(itertools.islice(arrays, 2))
    if len(first) == 1:
        return np.asarray(first[0])
    spool = scratch.Spool()
    for array in itertools.chain(first, arrays):
        spool.append(array)
    return spool.joined()


def apply(function: Callable[..., Any], *arrays: Array | range, width: int = 1) -> Array:
    """Return `function(*arrays)`, for a function that treats each row alone. It may give any number of rows."""
    return concatenate(itertools.starmap(function, split(*arrays, width=width)))


def total(function: Callable[..., Any], *arrays: Array | range, width: int = 1) -> Any:
    """Return `function(*arrays)`, for a function that gives a sum over the rows."""
    return sum(itertools.starmap(function, split(*arrays, width=width)))


def copy(array: Array | range) -> Array:
    """Return a contiguous copy."""
    return apply(np.ndarray.copy, array)


def take(array: Array, indices: Array) -> Array:
    """Return `array[indices]`."""
    return apply(array.__getitem__, indices, width=width_of(array))


def compress(array: Array | range, keep: Array) -> Array:
    """Return `array[keep]`, for booleans `keep`."""
    return apply(np.ndarray.__getitem__, array, keep)


def flatnonzero(flags: Array) -> Array:
    """Return the positions at which `flags` is true."""
    return compress(range(len(flags)), flags)


def diff(array: Array) -> Array:
    """Return the step from each entry to the next."""
    return apply(np.subtract, array[1:], array[:-1])


def bincount(values: Array, size: int) -> Array:
    """Return how often each number below `size` is among `values`. Negative ones and NaN are passed over."""
    return np.asarray(
        total(lambda part: np.bincount(part[part >= 0].astype(np.int64), minlength=size), values)
    )


def median(values: Array) -> float:
    """Return the median."""
    return float(np.median(copy(values), overwrite_input=True))


def offsets(lengths: Array) -> Array:
    """Return `[len(lengths) + 1]`: where each of these lengths starts if they lie end to end, and their sum."""

    def running_sums() -> Iterator[Array]:
        sums = np.zeros(1, np.int64)
        yield sums
        for (part,) in split(lengths):
            sums = sums[-1] + part.cumsum(dtype=np.int64)
            yield sums

    return concatenate(running_sums())


def repeat(values: Array, starts: Array) -> Array:
    """Return each of `values`, from its entry in `starts` up to the next. See `offsets`."""

    def repeated(rows: slice) -> Array:
        first = starts.searchsorted(rows.start, side="right") - 1
        end = starts.searchsorted(rows.stop)
        return np.repeat(values[first:end], np.diff(starts[first : end + 1].clip(rows.start, rows.stop)))

    return concatenate(map(repeated, slices(int(starts[-1]))))


def ranges(first: Array, lengths: Array) -> Array:
    """Return `range(start, start + length)` for each pair of `first` and `lengths`, end to end."""
    starts = offsets(lengths)
    shifts = repeat(apply(np.subtract, first, starts[:-1]), starts)
    return apply(np.add, range(len(shifts)), shifts)


def permutation(count: int, rng: np.random.Generator) -> Array:
    """Return what `rng.permutation(count)` would."""
    order = copy(range(count))
    rng.shuffle(order)
    return order


def unique(arrays: Iterable[Array]) -> tuple[Array, Array]:
    """Return the few distinct rows of `arrays` in order, and the position among them of every row."""
    found = []
    positions = scratch.Spool()
    count = 0
    for array in arrays:
        distinct, inverse = np.unique(array, axis=0, return_inverse=True)
        found.append(distinct)
        positions.append(count + inverse.ravel())
        count += len(distinct)
    distinct, merged = np.unique(np.concatenate(found), axis=0, return_inverse=True)
    return distinct, take(merged.ravel(), positions.joined())


def argsort(keys: Array, stable: bool = True) -> Array:
    """Return the positions of `keys`, none of which is NaN, in ascending order.

    Many keys are first dealt into buckets by a sample of them, so that each bucket can be sorted in memory. Each
    key that parts two buckets gets a bucket of its own, which needs no sorting however many rows have that key.
    """
    if len(keys) <= VALUES_AT_ONCE:
        return np.argsort(keys, stable=stable)
    if (keys[:-1] <= keys[1:]).all():
        return copy(range(len(keys)))
    samples = _SAMPLES_PER_BUCKET * (2 * len(keys) // VALUES_AT_ONCE)
    sample = np.sort(keys[np.random.default_rng(0).integers(len(keys), size=samples)])
    edges = np.unique(sample[::_SAMPLES_PER_BUCKET])
    count = 2 * len(edges) + 1

    def bucket_of(part: Array) -> Array:
        below = edges.searchsorted(part)
        return np.asarray(2 * below + (edges.take(below, mode="clip") == part), np.min_scalar_type(count))

    order, starts = _grouped(apply(bucket_of, keys), count)
    for start, end in zip(starts[::2], starts[1::2], strict=True):
        rows = order[start:end]
        rows[:] = rows[np.argsort(keys[rows], stable=stable)]
    return order


def _grouped(buckets: Array, count: int) -> tuple[Array, Array]:
    """Return the rows bucket by bucket, in their own order within each, and the `offsets` of the buckets."""
    starts = offsets(bincount(buckets, count))
    order = scratch.full(len(buckets), 0, np.int64)
    filled_to = starts[:-1].copy()
    for rows, part in split(range(len(buckets)), buckets):
        sizes = np.bincount(part, minlength=count)
        order[ranges(filled_to, sizes)] = rows[np.argsort(part, stable=True)]
        filled_to += sizes
    return order, starts
