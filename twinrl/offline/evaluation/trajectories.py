"""Episodes as the estimators see them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twinrl.core.ops import Array


@dataclass(frozen=True)
class Trajectories:
    """One entry a decision, episode after episode."""

    starts: Array
    """`[episodes + 1]`: where each episode starts."""
    reward: Array
    discount: Array
    """What the next decision's reward counts for, seen from this one: `gamma ** time_diff`."""
    ratio: Array | None = None
    """The logged action's probability under the target policy, over its propensity."""

    @cached_property
    def lengths(self) -> Array:
        return np.diff(self.starts)

    @cached_property
    def by_length(self) -> Array:
        """The episodes, longest first: those still running at any step are a prefix of these."""
        return np.argsort(-self.lengths, kind="stable")

    @cached_property
    def steps(self) -> list[Array]:
        """For each step, its decisions, in the order of `by_length`."""
        first = self.starts[self.by_length]
        running = len(self.lengths) - np.bincount(self.lengths).cumsum()[:-1]
        return [first[:count] + step for step, count in enumerate(running)]

    def before(self, values: Array, initial: float) -> Array:
        """Each decision's predecessor's entry; `initial` at an episode's start."""
        shifted = np.roll(values, 1)
        shifted[self.starts[:-1]] = initial
        return shifted

    def _accumulate(self, values: Array, combine: np.ufunc) -> Array:
        totals = np.array(values, np.float64)
        for rows in self.steps[1:]:
            totals[rows] = combine(totals[rows], totals[rows - 1])
        return totals

    @cached_property
    def worth(self) -> Array:
        """What each reward counts for, seen from its episode's start."""
        return self._accumulate(self.before(self.discount, 1.0), np.multiply)

    @cached_property
    def log_weight(self) -> Array:
        """The log of the product of the ratios so far, which would overflow on long episodes."""
        assert self.ratio is not None
        with np.errstate(divide="ignore"):
            return self._accumulate(np.log(self.ratio), np.add)

    def totals(self, values: Array) -> Array:
        """Each episode's discounted sum of `values`."""
        return np.asarray(np.add.reduceat(self.worth * values, self.starts[:-1]))

    def bounds(self) -> tuple[float, float]:
        """No value lies beyond the worst and the best reward, earned at every step of the longest episode."""
        reach = np.ones(len(self.reward))
        for rows in reversed(self.steps[1:]):
            reach[rows - 1] += self.discount[rows - 1] * reach[rows]
        extremes = np.outer([self.reward.min(), self.reward.max()], [1.0, reach.max()])
        return float(extremes.min()), float(extremes.max())
