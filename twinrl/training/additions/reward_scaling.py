"""Rewards at the running scale of the return: an algorithm's `normalize_rewards: true`."""

from collections.abc import Mapping
from typing import Any

from twinrl.core.execution.workers import Workers
from twinrl.core.ops import Array
from twinrl.training.additions.addition import Addition, Experience
from twinrl.training.additions.reward_normalizer import RewardNormalizer
from twinrl.training.algorithm import Algorithm


class RewardScaling(Addition):
    """Every worker keeps the statistics of all environments. Rewards are stored raw, and scaled when they are used."""

    def __init__(self, algorithm: Algorithm, rows: int, workers: Workers) -> None:
        self._normalizer = RewardNormalizer(rows, algorithm.gamma)
        self._workers = workers

    def collect(self, experience: Experience) -> Experience:
        rewards, ends, _, taken = experience.of_all(self._workers)
        self._normalizer.update(rewards, ends, taken)
        return experience

    def scale(self, rewards: Array) -> Array:
        return self._normalizer.scale(rewards)

    def state(self) -> dict[str, Any]:
        return {"reward_scale": self._normalizer.state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._normalizer.restore(state["reward_scale"])
