"""Infer each feature's kind and scale from its values."""

from collections.abc import Sequence

import numpy as np

from twinrl.core.ops import Array
from twinrl.core.preprocessors.scale_features import MISSING, Column
from twinrl.records.log_schema import Feature

MAX_CATEGORIES = 512
"""Rarer categories than the commonest of this many look to a model like ones it has never seen."""
_MAX_LEVELS = 100
_SAMPLE = 100_000
_HEAVY_TAILS = 20.0


def infer_columns(features: Sequence[Feature], matrix: Array) -> list[Column]:
    """How to scale each column of `matrix`, in which NaN is a missing value."""
    sample = matrix
    if len(matrix) > _SAMPLE:
        sample = matrix[np.sort(np.random.default_rng(0).choice(len(matrix), _SAMPLE, replace=False))]
    return [_infer(feature, sample[:, index].astype(np.float64)) for index, feature in enumerate(features)]


def _infer(feature: Feature, column: Array) -> Column:
    values = np.sort(column[column > MISSING])
    missing = len(values) < len(column)
    if feature.categories is not None:
        return Column(
            kind="category", codes=min(len(feature.categories), MAX_CATEGORIES), flag_missing=missing
        )
    distinct = np.unique(values)
    if len(distinct) <= 2:  # Standardising a rare flag would make it outweigh every other feature.
        low, high = (distinct[0], distinct[-1]) if len(distinct) else (0.0, 0.0)
        return Column(center=low, scale=high - low or max(abs(low), 1.0), flag_missing=missing)
    whole = len(distinct) <= min(_MAX_LEVELS, len(values) // 4) and (distinct == distinct.round()).all()
    levels = tuple(distinct.tolist()) if whole else ()
    unit = max(float(np.median(np.abs(values[values != 0]))), 1e-20)
    compressed = np.sign(values) * np.log1p(np.abs(values) / unit)
    skewed = _tails(values) > _HEAVY_TAILS and _tails(compressed) < _tails(values) / 2
    values = compressed if skewed else values
    return Column(
        kind="skewed" if skewed else "number",
        center=values.mean(),
        scale=max(values.std(), 1e-30),
        unit=unit if skewed else 1.0,
        levels=levels,
        flag_missing=missing,
    )


def _tails(values: Array) -> float:
    """The kurtosis: 3 for a Gaussian, 9 for an exponential, 114 for a log-normal."""
    return float((((values - values.mean()) / max(values.std(), 1e-300)) ** 4).mean())


def describe(feature: Feature, column: Column, present: Array) -> str:
    """A feature's kind, for a person."""
    if feature.categories is not None:
        return f"category of {len(feature.categories):,}"
    if column.levels:
        return f"integer of {len(column.levels)} levels"
    distinct = len(np.unique(present))
    return {0: "empty", 1: "constant", 2: "binary"}.get(distinct, column.kind)
