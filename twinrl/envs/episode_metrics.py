"""The user's own measures of an episode, which its last `info` holds."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from twinrl.core.errors import InputError

SUCCESS_KEY = "is_success"
SUCCESS_METRIC = "success_rate"


def wanted_entries(info: Mapping[str, Any], info_keys: Sequence[str]) -> dict[str, Any]:
    """Return the part of `info` that `episode_metrics` reads."""
    return {key: info[key] for key in (SUCCESS_KEY, *info_keys) if key in info}


def episode_metrics(info: Mapping[str, Any], info_keys: Sequence[str]) -> dict[str, float]:
    """Return an episode's `success_rate`, if it tells one, and `info/KEY` for each of `info_keys`.

    Args:
        info: That of the episode's last step.
        info_keys: The keys that the user has chosen. An episode that lacks one does not count towards its mean.
    """
    success = as_number(info.get(SUCCESS_KEY))
    metrics = {} if success is None else {SUCCESS_METRIC: success}
    for key in info_keys:
        if info.get(key) is None:
            warnings.warn(
                f"an episode ended with no info[{key!r}], so it is left out of that mean.", stacklevel=1
            )
        elif (value := as_number(info[key])) is None:
            raise InputError(
                f"gave {info[key]!r:.60} as info[{key!r}], and info_keys needs one finite number there"
            )
        else:
            metrics[f"info/{key}"] = value
    return metrics


def as_number(value: Any) -> float | None:
    """Return a truth value, a number or an array of one as a float; or None for all else, and if it is not finite."""
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    if array.size != 1 or array.dtype.kind not in "biuf":
        return None
    number = float(array.item())
    return number if math.isfinite(number) else None


def mean_metrics(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Return each metric's mean over the rows that have it."""
    values: dict[str, list[float]] = {}
    for metrics in rows:
        for name, value in metrics.items():
            values.setdefault(name, []).append(value)
    return {name: sum(each) / len(each) for name, each in values.items()}
