"""Sample indices in proportion to their priority (Schaul et al., 2016)."""

import math

import numpy as np

from twinrl.core.ops import Array

# NumPy's cost is per call, so a wide, shallow tree beats a binary one: 5 levels hold a million priorities.
_CHILDREN = 16
_MAX_PENDING = 1024


class SumTree:
    """A tree in which each node holds the sum of its children, over `size` priorities that start at 0.

    Sums are computed afresh from the level below, so they never drift, and `priorities` is all of the state.
    """

    def __init__(self, size: int) -> None:
        # From the priorities up to the root. Each level is `[nodes, _CHILDREN]`: the values of each node's children.
        self._levels: list[Array] = []
        nodes = size
        while nodes > 1 or not self._levels:
            nodes = math.ceil(nodes / _CHILDREN)
            self._levels.append(np.zeros((nodes, _CHILDREN)))
        self.priorities = self._levels[0].reshape(-1)
        self._pending: list[Array] = []

    def set(self, indices: Array, priorities: Array | float) -> None:
        """Set the priorities at `indices`. The sums above them are brought up to date when they are needed."""
        self.priorities[indices] = priorities
        self._pending.append(indices.ravel())
        if len(self._pending) > _MAX_PENDING:
            self._update_sums()

    def total(self) -> float:
        """Return the sum of all priorities."""
        self._update_sums()
        return float(self._levels[-1].sum())

    def find(self, fractions: Array) -> Array:
        """Return the index at each of `fractions`, from 0 to 1, of the cumulative priority.

        The result has the shape of `fractions`, and never holds an index of priority 0.
        """
        targets = fractions.ravel() * self.total()
        rows = np.arange(targets.size)
        nodes = np.zeros(targets.size, dtype=np.int64)
        for level in reversed(self._levels):
            cumulative = level.take(nodes, axis=0).cumsum(axis=1)
            # Rounding may leave a target at or past its node's sum.
            targets = np.minimum(targets, np.nextafter(cumulative[:, -1], 0))
            child = (cumulative > targets[:, None]).argmax(axis=1)
            targets -= np.where(child > 0, cumulative[rows, child - 1], 0.0)
            nodes = nodes * _CHILDREN + child
        return nodes.reshape(fractions.shape)

    def _update_sums(self) -> None:
        if not self._pending:
            return
        nodes = np.concatenate(self._pending)
        self._pending = []
        for level, level_above in zip(self._levels, self._levels[1:], strict=False):
            nodes = nodes // _CHILDREN
            if len(nodes) > len(level):  # Summing the whole level is then less work.
                nodes = np.arange(len(level))
            level_above.reshape(-1)[nodes] = level.take(nodes, axis=0).sum(axis=1)
