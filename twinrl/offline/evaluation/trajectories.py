"""Episodes as the estimators see them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twinrl.core.ops import Array


@dataclass(frozen=True)
class Trajectories:
    """A log's rewards and importance ratios. Arrays are `[decisions]`, episode after episode, unless said otherwise."""

    starts: Array
    """`[episodes + 1]`: where each episode starts."""
    reward: Array
    discount: Array
    """The discount from this decision to the next: `gamma ** (time_diff / time_unit)`."""
    ratio: Array | None = None
    """The logged action's probability under the target policy, over its propensity."""

    @cached_property
    def lengths(self) -> Array:
        """`[episodes]`: the number of decisions in each."""
        return np.diff(self.starts)

    @cached_property
    def last(self) -> Array:
        """`[episodes]`: the index of each one's last decision."""
        return self.starts[1:] - 1

    @cached_property
    def by_length(self) -> Array:
        """`[episodes]`: their indices, longest first. Those still running at any step are then a prefix."""
        return np.argsort(-self.lengths, kind="stable")

    @cached_property
    def steps(self) -> list[Array]:
        """For each time step, the indices of the decisions made at it, in the order of `by_length`."""
        first = self.starts[self.by_length]
        num_ended = np.bincount(self.lengths).cumsum()[:-1]
        num_running = len(self.lengths) - num_ended
        return [first[:count] + step for step, count in enumerate(num_running)]

    def previous(self, values: Array, initial: float) -> Array:
        """Return, for each decision, the entry of `values` one step earlier, or `initial` at an episode's start."""
        shifted = np.roll(values, 1)
        shifted[self.starts[:-1]] = initial
        return shifted

    def _accumulate(self, values: Array, combine: np.ufunc) -> Array:
        """Return the running sum or product of `values` within each episode."""
        running = np.array(values, np.float64)
        for rows in self.steps[1:]:
            running[rows] = combine(running[rows], running[rows - 1])
        return running

    @cached_property
    def cumulative_discount(self) -> Array:
        """The discount of each reward from its episode's start: `gamma ** t`."""
        return self._accumulate(self.previous(self.discount, 1.0), np.multiply)

    @cached_property
    def log_weight(self) -> Array:
        """The log of the importance weight, the product of the ratios so far. The product itself could overflow."""
        assert self.ratio is not None
        with np.errstate(divide="ignore"):
            return self._accumulate(np.log(self.ratio), np.add)

    def returns(self, values: Array) -> Array:
        """Return `[episodes]`: each one's discounted sum of `values`, which are `[decisions]`."""
        return np.asarray(np.add.reduceat(self.cumulative_discount * values, self.starts[:-1]))

    def value_bounds(self) -> tuple[float, float]:
        """Return the least and greatest possible value: the worst or best reward, once or at every step."""
        # The value that each decision would have if every reward were 1.
        horizon = np.ones(len(self.reward))
        for rows in reversed(self.steps[1:]):
            horizon[rows - 1] += self.discount[rows - 1] * horizon[rows]
        extremes = np.outer([self.reward.min(), self.reward.max()], [1.0, horizon.max()])
        return float(extremes.min()), float(extremes.max())
