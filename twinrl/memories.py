"""The memories of the episodes that one policy serves."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from twinrl.core.execution.pickling import pickled_as
from twinrl.core.ops import Array

_START = 0
"""The row that stays zero: the state of an episode that has not begun."""


@pickled_as("Memories")
class Memories:
    """A model's state with one row for each key, so that a batch is read or written with one index."""

    def __init__(self) -> None:
        self._table: dict[str, Array] = {}
        self._rows: dict[Hashable, int] = {}
        self._free_rows: list[int] = []

    def read(self, keys: Sequence[Hashable]) -> dict[str, Array] | None:
        """Return a copy of these episodes' state, each entry `[len(keys), ...]`. None if nothing has been written."""
        rows = np.array([self._rows.get(key, _START) for key in keys])
        return {name: x.take(rows, axis=0) for name, x in self._table.items()} or None

    def write(self, keys: Sequence[Hashable], state: Mapping[str, Array]) -> None:
        """Keep each row of `state` under its key."""
        new_keys = [key for key in keys if key not in self._rows]
        if len(new_keys) > len(self._free_rows):
            self._grow(len(new_keys), state)
        for key in new_keys:
            self._rows[key] = self._free_rows.pop()
        rows = np.array([self._rows[key] for key in keys])
        for name, x in state.items():
            self._table[name][rows] = x

    def forget(self, key: Hashable) -> None:
        """Free the row of `key`, if it has one."""
        if key in self._rows:
            self._free_rows.append(self._rows.pop(key))

    def _grow(self, wanted: int, like: Mapping[str, Array]) -> None:
        """Add at least `wanted` free rows. The table at least doubles, so that keys can arrive one by one."""
        size = 1 + len(self._rows) + len(self._free_rows)
        larger = size + max(wanted, size)
        table = {name: np.zeros((larger, *x.shape[1:]), x.dtype) for name, x in like.items()}
        for name, x in self._table.items():
            table[name][:size] = x
        self._table = table
        self._free_rows += reversed(range(size, larger))
