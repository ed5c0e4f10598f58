"""Make one worker's share of a replay from the shares that another number of workers have saved."""

import math
from collections.abc import Sequence

import numpy as np

from twinrl.core.ops import Array


class Regrouping:
    """Picks some environments out of what several workers hold.

    Args:
        envs_each: How many environments each of those workers had.
        rows: The environments to pick, counted over all of those workers.
    """

    def __init__(self, envs_each: int, rows: slice) -> None:
        self.envs_each = envs_each
        self.count = rows.stop - rows.start
        self._rows = rows

    def rows(self, shares: Sequence[Array]) -> Array:
        """Return the picked rows, from each worker's array `[envs_each, ...]`."""
        return np.concatenate(shares)[self._rows]

    def entries(self, shares: Sequence[Array]) -> Array:
        """Return the picked environments' entries, from each worker's. All are interleaved as in a `Ring`."""
        times = math.ceil(max(map(len, shares)) / self.envs_each)
        shape = shares[0].shape[1:]
        entries = np.zeros((times, self.count, *shape), shares[0].dtype)
        for column, row in enumerate(range(self._rows.start, self._rows.stop)):
            worker, env = divmod(row, self.envs_each)
            own = shares[worker][env :: self.envs_each]
            entries[: len(own), column] = own
        return entries.reshape(times * self.count, *shape)
