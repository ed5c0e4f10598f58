"""Reward normalisation."""

from typing import Any

import numpy as np

from twinrl.core.ops import Array


class RewardNormalizer:
    """Divides rewards by the running standard deviation of the discounted return (Engstrom et al., 2020)."""

    def __init__(self, count: int, gamma: float, clip: float = 10.0, epsilon: float = 1e-8) -> None:
        self._gamma, self._clip, self._epsilon = gamma, clip, epsilon
        self._returns = np.zeros(count)
        # A faint prior of unit variance keeps the first steps from dividing by zero.
        self._weight, self._mean, self._variance = 1e-4, 0.0, 1.0

    def __call__(self, rewards: Array, ended: Array) -> Array:
        """Learn from one step's rewards `[envs]`, or a rollout's `[time, envs]`, and return them scaled."""
        self.update(rewards, ended)
        return self.scale(rewards)

    def update(self, rewards: Array, ended: Array) -> None:
        returns = np.array(rewards, dtype=np.float64, ndmin=2)
        for row, stop in zip(returns, np.atleast_2d(ended), strict=True):
            row += self._gamma * self._returns
            self._returns = np.where(stop, 0.0, row)
        share = returns.size / (self._weight + returns.size)
        shift = float(returns.mean()) - self._mean
        self._weight += returns.size
        self._mean += share * shift
        self._variance += share * (float(returns.var()) - self._variance + (1 - share) * shift**2)

    def scale(self, rewards: Array) -> Array:
        """At the present scale, in any shape. Off-policy learners store raw rewards and scale each batch."""
        scaled: Array = np.clip(rewards / (self._variance + self._epsilon) ** 0.5, -self._clip, self._clip)
        return scaled

    def state(self) -> dict[str, Any]:
        return {"returns": self._returns.copy(), "moments": [self._weight, self._mean, self._variance]}

    def restore(self, state: dict[str, Any]) -> None:
        self._returns = np.array(state["returns"])
        self._weight, self._mean, self._variance = state["moments"]
