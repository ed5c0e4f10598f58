"""Plot run folders. Runs that differ only in their seed share a curve."""

import os
from collections.abc import Sequence

from twinrl.core.errors import InputError, suggest
from twinrl.training.runs.collection import Run, describe_settings, differences, read_runs, short_names
from twinrl.training.runs.curves import Curve, Panel, draw_curves

_PREFERRED = ("return", "eval_return", "loss")
_SETTINGS_IN_A_LEGEND = 3


def plot_runs(
    paths: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str], metrics: Sequence[str] = ()
) -> list[Panel]:
    """Draw learning curves, with one panel for each metric and environment.

    Args:
        paths: Runs, or folders of runs.
        out: The PNG, SVG or PDF file to write.
        metrics: Columns of `metrics.csv`. Left out, it is one that all the runs have, the return if possible.

    Returns:
        What was drawn.
    """
    runs = read_runs(paths)
    for run in runs:
        if not run.metrics:
            raise InputError(f"{run.path}: has logged nothing yet.")
    panels = []
    for metric in metrics or [_default_metric(runs)]:
        for run in runs:
            if metric not in run.metrics:
                raise InputError(f"{run.path}: has logged no {metric!r}. {suggest(metric, run.metrics)}")
        for env in dict.fromkeys(run.env for run in runs):
            runs_in_env = [run for run in runs if run.env == env]
            panels.append(Panel(env, metric, _groups(runs_in_env, metric)))
    draw_curves(panels, out)
    return panels


def _default_metric(runs: Sequence[Run]) -> str:
    names = [*_PREFERRED, *runs[0].metrics]
    return next((name for name in names if all(name in run.metrics for run in runs)), names[0])


def _groups(runs: Sequence[Run], metric: str) -> dict[str, list[Curve]]:
    """Group the curves of runs that have the same settings and backend.

    A group's label is its backend. If the runs' settings differ, it also has its first folder's name and its values.
    """
    names = short_names([run.experiment for run in runs])
    labels: dict[tuple[str, str], str] = {}
    groups: dict[str, list[Curve]] = {}
    for run, settings in zip(runs, differences([run.settings for run in runs]), strict=True):
        own_label = run.backend or names[run.experiment]
        if settings:
            values = describe_settings(settings, _SETTINGS_IN_A_LEGEND)
            own_label = f"{names[run.experiment]} ({run.backend}): {values}"
        label = labels.setdefault((run.settings_text, run.backend), own_label)
        groups.setdefault(label, []).append(run.metrics[metric])
    return groups
