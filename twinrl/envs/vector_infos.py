"""The `info` of a vector environment, in Gymnasium's present form: a column and a `_KEY` of flags for each key."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from twinrl.core.ops import Array

Info = dict[str, Any]
FINAL_OBS = "final_obs"
FINAL_INFO = "final_info"
_OTHER_NAMES = ("final_observation", "terminal_observation")


def in_present_form(info: Any, keys: Collection[str]) -> Info:
    """Return `info` as columns, whether it was a list or had the older keys of an episode's end.

    Args:
        info: As a vector environment gave it.
        keys: Those that are read, beside the keys of an episode's end. Others may be dropped.
    """
    if not isinstance(info, Mapping):
        info = _as_columns(info, (*keys, FINAL_OBS, FINAL_INFO, *_OTHER_NAMES))
    own: Info = info
    for name in _OTHER_NAMES:
        if name in own:
            own = {**own, FINAL_OBS: own[name]}
    if not isinstance(own.get(FINAL_INFO, own), Mapping):
        own = {**own, FINAL_INFO: _as_columns(own[FINAL_INFO], keys)}
    return own


def with_column(info: Info, key: str, entries: Sequence[Any]) -> Info:
    """Return `info` with one of the `entries` for each copy under `key`. None stands for no entry."""
    column = np.fromiter(entries, object, len(entries))
    return {**info, key: column, f"_{key}": np.array([entry is not None for entry in entries])}


def rows_of(info: Mapping[str, Any], key: str, count: int) -> list[Any]:
    """Return each of `count` copies' entry of `info`, or None where it gave none."""
    if key not in info:
        return [None] * count
    present: Array | list[bool] = info.get(f"_{key}", [True] * count)
    return [info[key][row] if present[row] else None for row in range(count)]


def entries_of(info: Mapping[str, Any], row: int) -> Info:
    """Return the `info` that one copy of a `SyncVectorEnv` or an `AsyncVectorEnv` gave."""
    return {
        key: entries_of(column, row) if isinstance(column, dict) else column[row]
        for key, column in info.items()
        if f"_{key}" in info and info[f"_{key}"][row]
    }


def only_entry(info: Mapping[str, Any]) -> Info:
    """Return a one-copy vector environment's `info` as a plain environment gives it."""
    own = {}
    for key, value in info.items():
        if isinstance(value, dict):
            own[key] = only_entry(value)
        elif not (key.startswith("_") and key[1:] in info):
            own[key] = value[0] if getattr(value, "shape", ())[:1] == (1,) else value
    return own


def _as_columns(infos: Sequence[Mapping[str, Any] | None], keys: Collection[str]) -> Info:
    columns: Info = {}
    for key in keys:
        entries = [own.get(key) if own else None for own in infos]
        if any(entry is not None for entry in entries):
            columns = with_column(columns, key, entries)
    return columns
