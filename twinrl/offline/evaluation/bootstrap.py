"""Intervals from resampling whole episodes."""

from collections.abc import Iterator
from statistics import NormalDist

import numpy as np

from twinrl.core.ops import Array

_COUNTS_AT_ONCE = 1 << 22


def resample(episodes: int, resamples: int, rng: np.random.Generator) -> Iterator[Array]:
    """Blocks `[some resamples, episodes]` of how often each episode is drawn."""
    block = max(1, _COUNTS_AT_ONCE // episodes)
    for start in range(0, resamples, block):
        rows = min(block, resamples - start)
        drawn = rng.integers(episodes, size=(rows, episodes)) + episodes * np.arange(rows)[:, None]
        yield np.bincount(drawn.ravel(), minlength=rows * episodes).reshape(rows, episodes).astype(np.float64)


def interval(
    value: float, resampled: Array, confidence: float, terms: Array | None = None
) -> tuple[float, float]:
    """The percentile interval; for a mean of `terms`, Efron's (1987) correction of it for bias and skew."""
    normal = NormalDist()
    levels = [(1 - confidence) / 2, (1 + confidence) / 2]
    if terms is not None and (size := np.abs(terms - terms.mean()).max()) > 0:
        centred = (terms - terms.mean()) / size
        skew = (centred**3).sum() / (6 * (centred**2).sum() ** 1.5)
        below = (resampled < value).mean() + (resampled == value).mean() / 2
        bias = normal.inv_cdf(float(np.clip(below, 0.01, 0.99)))
        shifts = [bias + normal.inv_cdf(level) for level in levels]
        levels = [normal.cdf(bias + shift / max(1 - skew * shift, 1e-3)) for shift in shifts]
    low, high = np.quantile(resampled, levels)
    return min(float(low), value), max(float(high), value)
