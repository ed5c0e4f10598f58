"""Reward normalisation."""

from typing import Any

import numpy as np

from twinrl.core.ops import Array

_CLIP = 10.0
"""Scaled rewards are clipped to plus or minus this."""
_EPSILON = 1e-8


class RewardNormalizer:
    """Divides rewards by the running standard deviation of the discounted return (Engstrom et al., 2020).

    Args:
        count: The number of environments.
        gamma: The discount.
    """

    def __init__(self, count: int, gamma: float) -> None:
        self._gamma = gamma
        self._returns = np.zeros(count)
        # A faint prior of unit variance keeps the first steps from dividing by zero.
        self._weight = 1e-4
        self._mean = 0.0
        self._variance = 1.0

    def __call__(self, rewards: Array, ended: Array, taken: Array | None = None) -> Array:
        """`update` with `rewards`, and then return them scaled."""
        self.update(rewards, ended, taken)
        return self.scale(rewards)

    def update(self, rewards: Array, ended: Array, taken: Array | None = None) -> None:
        """Add rewards to the running statistics.

        Args:
            rewards: One step's `[envs]`, or a rollout's `[time, envs]`.
            ended: Of the same shape: true where the episode ended with that reward.
            taken: Of the same shape: false where no step was taken. Left out, all were.
        """
        returns = np.array(rewards, dtype=np.float64, ndmin=2)
        for step_returns, step_ended in zip(returns, np.atleast_2d(ended), strict=True):
            step_returns += self._gamma * self._returns
            self._returns = np.where(step_ended, 0.0, step_returns)
        if taken is not None:
            returns = returns[np.atleast_2d(taken)]
            if not returns.size:
                return

        # Merge the batch's mean and variance with the running ones (Chan, Golub and LeVeque, 1979).
        batch_share = returns.size / (self._weight + returns.size)
        delta = float(returns.mean()) - self._mean
        self._weight += returns.size
        self._mean += batch_share * delta
        self._variance += batch_share * (float(returns.var()) - self._variance + (1 - batch_share) * delta**2)

    def scale(self, rewards: Array) -> Array:
        """Return `rewards`, of any shape, at the present scale. A replay holds raw ones, and scales each batch."""
        std = (self._variance + _EPSILON) ** 0.5
        scaled: Array = np.clip(rewards / std, -_CLIP, _CLIP)
        return scaled

    def state(self) -> dict[str, Any]:
        """Return arrays and JSON values, for a checkpoint."""
        return {"returns": self._returns.copy(), "moments": [self._weight, self._mean, self._variance]}

    def restore(self, state: dict[str, Any]) -> None:
        """Continue from what `state` returned."""
        self._returns = np.array(state["returns"])
        self._weight, self._mean, self._variance = state["moments"]
