"""A running mean and variance that one wild value cannot ruin."""

import math
from typing import NamedTuple

import numpy as np

from twinrl.core.ops import Array

FARTHEST = 20.0
"""A value that is further than this many deviations from the others counts as if it were this far."""
_FEWEST_TO_JUDGE_BY = 32
_TRIMMED_SHARE = 0.01


class Moments(NamedTuple):
    """Those of `samples` rows. `mean` and `variance` have the shape of a row."""

    mean: Array
    variance: Array
    samples: float

    def with_rows(self, rows: Array) -> "Moments":
        """Return the moments of the earlier samples and `rows [N, ...]` together (Chan et al., 1979)."""
        if not len(rows):
            return self
        rows = self._tamed(rows.reshape(len(rows), -1)).reshape(rows.shape)
        # Measured from a value of its own, a part that never changes has a variance of exactly 0.
        offsets = rows - rows[0]
        batch_mean = rows[0] + offsets.mean(axis=0)
        batch_variance = offsets.var(axis=0)

        samples = self.samples + len(rows)
        share = len(rows) / samples
        delta = batch_mean - self.mean
        mean = batch_mean - (1 - share) * delta
        variance = (1 - share) * self.variance + share * batch_variance + share * (1 - share) * delta**2
        return Moments(mean, variance, samples)

    def _tamed(self, rows: Array) -> Array:
        """Return `rows [N, columns]`, with each value drawn in that is far from both the earlier ones and the rest."""
        mean = self.mean.ravel()
        reach = FARTHEST * np.sqrt(self.variance.ravel()) * (self.samples >= _FEWEST_TO_JUDGE_BY)
        suspects = np.flatnonzero((np.abs(rows - mean) > reach).any(axis=0))
        if not len(suspects):
            return rows

        columns = rows[:, suspects]
        ranges = [(mean[suspects], reach[suspects])]
        if len(rows) >= _FEWEST_TO_JUDGE_BY:
            ranges.append(_centre_and_reach(columns))
        # A range of no width says nothing of how far the values may go.
        low = np.min([np.where(width > 0, centre - width, np.inf) for centre, width in ranges], axis=0)
        high = np.max([np.where(width > 0, centre + width, -np.inf) for centre, width in ranges], axis=0)
        tamed = rows.copy()
        tamed[:, suspects] = np.where(low < high, np.clip(columns, low, high), columns)
        return tamed


def _centre_and_reach(columns: Array) -> tuple[Array, Array]:
    """Return each column's median, and `FARTHEST` deviations of its values but the furthest few."""
    centre = np.median(columns, axis=0)
    kept = len(columns) - math.ceil(_TRIMMED_SHARE * len(columns))
    squares = np.partition((columns - centre) ** 2, kept - 1, axis=0)[:kept]
    return centre, FARTHEST * np.sqrt(squares.mean(axis=0))
