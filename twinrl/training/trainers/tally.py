"""Metrics between two reports."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from twinrl.core.errors import StepError
from twinrl.envs.episode_metrics import mean_metrics

RECENT_EPISODES = 100


class Tally:
    """Means since the last report, and the returns and lengths of the most recent episodes."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = {}
        self._recent: list[list[float]] = []
        self._recent_metrics: list[dict[str, float]] = []
        self._episodes = 0

    def add(self, values: Mapping[str, float], step: int, weight: float = 1) -> None:
        """Add to the means. A value that is not finite ends the run, before anything that it has spoiled is saved."""
        for name, value in values.items():
            if not math.isfinite(value):
                raise StepError(
                    f"step {step:,}: the {name} is {'NaN' if math.isnan(value) else 'infinite'}, so training "
                    "has diverged. Lower the learning_rate, or scale the observations and rewards."
                )
            total, count = self._sums.get(name, (0.0, 0))
            self._sums[name] = [total + weight * value, count + weight]

    def add_episodes(self, episodes: Iterable[Any], metrics: Iterable[dict[str, float]] = ()) -> None:
        """Add each episode's return and length, and the user's own `metrics` of it."""
        self._recent_metrics = [*self._recent_metrics, *metrics][-RECENT_EPISODES:]
        for total, length in episodes:
            self._recent.append([total, length])
            self._episodes += 1
        del self._recent[:-RECENT_EPISODES]

    def report(self) -> dict[str, float]:
        metrics = {}
        if self._recent:
            returns, lengths = (sum(column) / len(column) for column in zip(*self._recent, strict=True))
            metrics = {"return": returns, "length": lengths, "episodes": self._episodes}
        metrics |= mean_metrics(self._recent_metrics)
        metrics |= {name: total / count for name, (total, count) in self._sums.items()}
        self._sums = {}
        return metrics

    def state(self) -> dict[str, Any]:
        return {
            "sums": self._sums,
            "recent": self._recent,
            "episodes": self._episodes,
            "recent_metrics": self._recent_metrics,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._sums = dict(state["sums"])
        self._recent = list(state["recent"])
        self._recent_metrics = list(state["recent_metrics"])
        self._episodes = state["episodes"]
