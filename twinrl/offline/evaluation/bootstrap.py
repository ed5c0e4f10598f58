"""Intervals from resampling whole episodes."""

from collections.abc import Iterator
from statistics import NormalDist

import numpy as np

from twinrl.core.ops import Array

_COUNTS_AT_ONCE = 1 << 22


def resample(episodes: int, resamples: int, rng: np.random.Generator) -> Iterator[Array]:
    """Yield how often each bootstrap resample holds each episode, in blocks `[some resamples, episodes]`."""
    block_size = max(1, _COUNTS_AT_ONCE // episodes)
    for start in range(0, resamples, block_size):
        rows = min(block_size, resamples - start)
        drawn = rng.integers(episodes, size=(rows, episodes))
        # With an offset for each row, one `bincount` counts them all.
        offsets = episodes * np.arange(rows)[:, None]
        counts = np.bincount((drawn + offsets).ravel(), minlength=rows * episodes)
        yield counts.reshape(rows, episodes).astype(np.float64)


def interval(
    value: float, resampled: Array, confidence: float, terms: Array | None = None
) -> tuple[float, float]:
    """Return the ends of a bootstrap interval, widened if need be to hold `value`.

    Args:
        value: The estimate on the log itself.
        resampled: `[resamples]`: the estimate on each resample.
        confidence: Such as 0.95.
        terms: `[episodes]`, if `value` is the mean of these. The percentiles are then corrected for bias and skew.
    """
    levels = [(1 - confidence) / 2, (1 + confidence) / 2]
    if terms is not None:
        levels = _bca_levels(levels, value, resampled, terms)
    low, high = np.quantile(resampled, levels)
    return min(float(low), value), max(float(high), value)


def _bca_levels(levels: list[float], value: float, resampled: Array, terms: Array) -> list[float]:
    """Return the percentiles of the bias-corrected and accelerated interval (Efron, 1987)."""
    deviations = terms - terms.mean()
    largest = np.abs(deviations).max()
    if not largest > 0:
        return levels
    deviations = deviations / largest  # Their cubes could overflow.
    acceleration = (deviations**3).sum() / (6 * (deviations**2).sum() ** 1.5)

    normal = NormalDist()
    share_below = (resampled < value).mean() + (resampled == value).mean() / 2
    bias = normal.inv_cdf(float(np.clip(share_below, 0.01, 0.99)))
    shifts = [bias + normal.inv_cdf(level) for level in levels]
    return [normal.cdf(bias + shift / max(1 - acceleration * shift, 1e-3)) for shift in shifts]
