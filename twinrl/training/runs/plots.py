"""Compare run folders. Runs that differ only in their seed share a curve."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from twinrl.core.errors import InputError, suggest
from twinrl.training.runs.curves import Curve, Panel, draw_curves
from twinrl.training.runs.folder import CONFIG_NAME, RunFolder
from twinrl.training.runs.metrics import CSV_NAME, read_metrics

_PREFERRED = ("return", "eval_return", "loss")
_INCIDENTAL = ("seed", "checkpoint_every", "imports", "worker_timeout")


class _Run(NamedTuple):
    path: Path
    settings: str
    backend: str
    env: str
    metrics: dict[str, Curve]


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
    folders = {folder.resolve(): folder for path in paths for folder in _run_folders(Path(path))}
    runs = [_read(folder) for folder in folders.values()]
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


def _run_folders(path: Path) -> list[Path]:
    if os.path.isdir(path) and not (path / CONFIG_NAME).exists():
        return sorted(file.parent for file in path.glob(f"*/{CSV_NAME}")) or [path]
    return [path]


def _read(path: Path) -> _Run:
    config = RunFolder.read_config(path)
    metrics = {}
    for name, (steps, values) in read_metrics(path).items():
        finite = np.isfinite(values)
        if finite.any():
            metrics[name] = steps[finite], values[finite]
    if not metrics:
        raise InputError(f"{path}: has logged nothing yet.")
    settings = json.dumps({key: config[key] for key in config if key not in _INCIDENTAL}, sort_keys=True)
    env = config.get("env") or ""
    if isinstance(env, dict):
        env = env.get("id") or env.get("factory")
    backends = " then ".join(RunFolder.read_backends(path))
    return _Run(path, settings, backends, str(env), metrics)


def _default_metric(runs: Sequence[_Run]) -> str:
    names = [*_PREFERRED, *runs[0].metrics]
    return next((name for name in names if all(name in run.metrics for run in runs)), names[0])


def _groups(runs: Sequence[_Run], metric: str) -> dict[str, list[Curve]]:
    """Group the curves of runs that have the same settings and backend.

    A group's label is its backend. If the runs' settings differ, it also has the name of its first folder.
    """
    same_settings = len({run.settings for run in runs}) == 1
    names_differ = len({run.path.name for run in runs}) == len(runs)
    labels: dict[tuple[str, str], str] = {}
    groups: dict[str, list[Curve]] = {}
    for run in runs:
        name = run.path.name if names_differ and run.path.name else str(run.path)
        own_label = run.backend if same_settings and run.backend else f"{name} ({run.backend})"
        label = labels.setdefault((run.settings, run.backend), own_label)
        groups.setdefault(label, []).append(run.metrics[metric])
    return groups
