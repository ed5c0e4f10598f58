"""Draw places in proportion to their priority (Schaul et al., 2016)."""

import numpy as np

from twinrl.core.ops import Array

# NumPy's cost is per call, so a wide, shallow tree beats a binary one: 5 levels hold a million places.
_WIDTH = 16
_MAX_PENDING = 1024


class SumTree:
    """Sums are taken afresh from the level below, so they never drift and `leaves` is all the state."""

    def __init__(self, size: int) -> None:
        self._levels: list[Array] = []
        while size > 1 or not self._levels:
            size = -(-size // _WIDTH)
            self._levels.append(np.zeros((size, _WIDTH)))
        self.leaves = self._levels[0].reshape(-1)
        self._pending: list[Array] = []

    def set(self, places: Array, values: Array | float) -> None:
        self.leaves[places] = values
        self._pending.append(places.ravel())
        if len(self._pending) > _MAX_PENDING:
            self._refresh()

    def find(self, fractions: Array) -> Array:
        """The places at these fractions, from 0 to 1, of the cumulative priority. Never one of priority 0."""
        self._refresh()
        targets = fractions.ravel() * self._levels[-1].sum()
        nodes, rows = np.zeros(targets.size, dtype=np.int64), np.arange(targets.size)
        for level in reversed(self._levels):
            sums = level.take(nodes, axis=0).cumsum(axis=1)
            # Rounding may leave a target at or past its node's sum.
            targets = np.minimum(targets, np.nextafter(sums[:, -1], 0))
            children = (sums > targets[:, None]).argmax(axis=1)
            targets -= np.where(children > 0, sums[rows, children - 1], 0.0)
            nodes = nodes * _WIDTH + children
        return nodes.reshape(fractions.shape)

    def _refresh(self) -> None:
        if not self._pending:
            return
        nodes = np.concatenate(self._pending)
        self._pending = []
        for level, above in zip(self._levels, self._levels[1:], strict=False):
            nodes = nodes // _WIDTH
            if len(nodes) > len(level):
                nodes = np.arange(len(level))
            above.reshape(-1)[nodes] = level.take(nodes, axis=0).sum(axis=1)
