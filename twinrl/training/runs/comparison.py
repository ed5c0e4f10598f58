"""Compare runs by their last results, with an interval over seeds."""

import math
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
_CONFIDENCE = 0.95


class MeanOverSeeds(NamedTuple):
    """The mean of each run's last value, and its 95% Student's t interval. One run gives no interval."""

    mean: float
    low: float | None
    high: float | None
    values: list[float]


class Experiment(NamedTuple):
    """Runs that differ only in their seed."""

    name: str
    runs: list[Run]
    results: dict[str, MeanOverSeeds]
    """Over those of the runs that have finished, for each metric that they all have."""
    settings: dict[str, Any]
    """Its values of the settings in which the experiments differ."""

    @property
    def steps(self) -> list[int]:
        """How far each run has come."""
        return [run.steps for run in self.runs]

    @property
    def unfinished(self) -> list[Run]:
        return [run for run in self.runs if not run.is_finished]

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
    finished = [run for run in runs if run.is_finished]
    shared = [name for name in metrics if finished and all(name in run.metrics for run in finished)]
    return {name: mean_over_seeds([float(run.metrics[name][1][-1]) for run in finished]) for name in shared}


def mean_over_seeds(values: list[float]) -> MeanOverSeeds:
    mean = float(np.mean(values))
    if len(values) == 1:
        return MeanOverSeeds(mean, None, None, values)
    standard_error = float(np.std(values, ddof=1)) / math.sqrt(len(values))
    reach = _critical_t(len(values) - 1) * standard_error
    return MeanOverSeeds(mean, mean - reach, mean + reach, values)


def _critical_t(degrees_of_freedom: int) -> float:
    """Return the value that Student's |t| stays under with the probability `_CONFIDENCE`.

    With n degrees of freedom, the angle of t = sqrt(n) tan(angle) has a density proportional to cos(angle)^(n - 1).
    """
    edges = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees_of_freedom - 1))
    return math.sqrt(degrees_of_freedom) * math.tan(np.interp(_CONFIDENCE * mass[-1], mass, edges[1:]))
