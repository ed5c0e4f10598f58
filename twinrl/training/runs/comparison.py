"""Compare runs by their last results, with an interval over seeds."""

import os
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.errors import InputError, suggest
from twinrl.training.runs.collection import Run, differences, read_runs, short_names

_DEFAULT_METRICS = (
    "return",
    "eval_return",
    "success_rate",
    "eval_success_rate",
    "estimate_wdr",
    "estimate_fqe",
)
_RESAMPLES = 10_000
_PERCENTILES = (2.5, 97.5)


class MeanOverSeeds(NamedTuple):
    """The mean of each run's last value, and its 95% percentile bootstrap interval. One run gives no interval."""

    mean: float
    low: float | None
    high: float | None
    values: list[float]


class Experiment(NamedTuple):
    """Runs that differ only in their seed."""

    name: str
    runs: list[Run]
    results: dict[str, MeanOverSeeds]
    """For each metric that all of these runs have."""
    settings: dict[str, Any]
    """Its values of the settings in which the experiments differ."""

    @property
    def steps(self) -> list[int]:
        """How far each run has come."""
        return [int(max(steps[-1] for steps, _ in run.metrics.values())) for run in self.runs]

    @property
    def backends(self) -> list[str]:
        return list(dict.fromkeys(run.backend for run in self.runs))


def compare_runs(paths: Sequence[str | os.PathLike[str]], metrics: Sequence[str] = ()) -> list[Experiment]:
    """Return an experiment for each `--seeds` folder, and for each set of other runs that differ only in their seed.

    Args:
        paths: Runs, or folders of runs.
        metrics: Columns of `metrics.csv`. Left out, they are the returns and success rates that the runs have.
    """
    runs = read_runs(paths)
    logged = dict.fromkeys(name for run in runs for name in run.metrics)
    for name in metrics:
        if name not in logged:
            raise InputError(f"no run has logged {name!r}. {suggest(name, logged)}")
    metrics = metrics or [name for name in _DEFAULT_METRICS if name in logged] or list(logged)[:1]

    groups: dict[Hashable, list[Run]] = {}
    for run in runs:
        together = run.backend if run.experiment == run.path else run.experiment.resolve()
        groups.setdefault((run.settings_text, together), []).append(run)
    names = short_names([group[0].experiment for group in groups.values()])
    settings = differences([group[0].settings for group in groups.values()])
    return [
        Experiment(names[group[0].experiment], group, _results(group, metrics), own)
        for group, own in zip(groups.values(), settings, strict=True)
    ]


def _results(runs: Sequence[Run], metrics: Sequence[str]) -> dict[str, MeanOverSeeds]:
    shared = [name for name in metrics if all(name in run.metrics for run in runs)]
    return {name: mean_over_seeds([float(run.metrics[name][1][-1]) for run in runs]) for name in shared}


def mean_over_seeds(values: list[float]) -> MeanOverSeeds:
    mean = float(np.mean(values))
    if len(values) == 1:
        return MeanOverSeeds(mean, None, None, values)
    resampled = np.random.default_rng(0).choice(sorted(values), (_RESAMPLES, len(values))).mean(1)
    low, high = np.percentile(resampled, _PERCENTILES).tolist()
    return MeanOverSeeds(mean, low, high, values)
