"""Metrics between two reports."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from twinrl.core.errors import StepError
from twinrl.envs.episode_metrics import mean_metrics

RECENT_EPISODES = 100
_FIRST_EPISODES = 20


class Tally:
    """Means since the last report, the returns and lengths of the most recent episodes, and the first returns."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = {}
        self._recent: list[list[float]] = []
        self._recent_metrics: list[dict[str, float]] = []
        self._first_returns: list[float] = []
        self._episodes = 0

    def add(self, values: Mapping[str, float], step: int, weight: float = 1) -> None:
        """Add to the means. A value that is not finite ends the run, before anything that it has spoiled is saved."""
        for name, value in values.items():
            if not math.isfinite(value):
                raise StepError(
                    f"step {step:,}: the {name} is {'NaN' if math.isnan(value) else 'infinite'}, so training "
                    "has diverged. Lower the learning_rate. If the config sets preprocessors or normalize_rewards, "
                    "leave those to the run."
                )
            total, count = self._sums.get(name, (0.0, 0))
            self._sums[name] = [total + weight * value, count + weight]

    def add_episodes(self, episodes: Iterable[Any], metrics: Iterable[dict[str, float]] = ()) -> None:
        """Add each episode's return and length, and the user's own `metrics` of it."""
        self._recent_metrics = [*self._recent_metrics, *metrics][-RECENT_EPISODES:]
        for total, length in episodes:
            self._recent.append([total, length])
            if self._episodes < _FIRST_EPISODES:
                self._first_returns.append(total)
            self._episodes += 1
        del self._recent[:-RECENT_EPISODES]

    def first_and_last_returns(self) -> tuple[list[float], list[float]]:
        """Return those of the first episodes and of the most recent ones, each from its own half of all episodes."""
        half = self._episodes // 2
        last = self._recent[max(len(self._recent) - (self._episodes - half), 0) :]
        return self._first_returns[:half], [total for total, _ in last]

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
            "first_returns": self._first_returns,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._sums = dict(state["sums"])
        self._recent = list(state["recent"])
        self._recent_metrics = list(state["recent_metrics"])
        self._first_returns = list(state["first_returns"])
        self._episodes = state["episodes"]
