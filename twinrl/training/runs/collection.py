"""Read many run folders, and find the settings in which they differ."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.secrets import without_secrets
from twinrl.training.runs.curves import Curve
from twinrl.training.runs.folder import CONFIG_NAME, RunFolder
from twinrl.training.runs.metrics import CSV_NAME, read_metrics

_INCIDENTAL = ("seed", "checkpoint_every", "imports", "worker_timeout")
_SEED_FOLDER = re.compile(r"seed-(\d+)")


class Run(NamedTuple):
    """A run's folder, as plots and comparisons read it."""

    path: Path
    seed: int | None
    settings: dict[str, Any]
    """Its config, less the seed and what does not bear on the results."""
    backend: str
    env: str
    metrics: dict[str, Curve]

    @property
    def steps(self) -> int:
        """How far it has come."""
        return int(max((steps[-1] for steps, _ in self.metrics.values()), default=0))

    @property
    def is_finished(self) -> bool:
        return self.steps >= float(self.settings.get("steps", 0))

    @property
    def settings_text(self) -> str:
        return json.dumps(self.settings, sort_keys=True)

    @property
    def experiment(self) -> Path:
        """The folder that `--seeds` wrote this run to; or else its own."""
        return self.path.parent if _SEED_FOLDER.fullmatch(self.path.name) else self.path


def seed_folder(experiment: Path, seed: int) -> Path:
    return experiment / f"seed-{seed}"


def seeds_in(experiment: Path) -> list[int]:
    """Return the seeds that `--seeds` was given for a folder. It makes a folder for each before any begins."""
    names = (_SEED_FOLDER.fullmatch(folder.name) for folder in experiment.glob("seed-*/"))
    return sorted(int(name[1]) for name in names if name)


def begun_seeds(experiment: Path) -> list[int]:
    """Return those of `seeds_in` whose runs have begun."""
    return [seed for seed in seeds_in(experiment) if (seed_folder(experiment, seed) / CONFIG_NAME).exists()]


def read_runs(paths: Sequence[str | os.PathLike[str]]) -> list[Run]:
    """Return each run once. A path is a run, a `--seeds` folder, or a folder of either."""
    folders = {folder.resolve(): folder for path in paths for folder in _run_folders(Path(path))}
    return [_read(folder) for folder in folders.values()]


def _run_folders(path: Path) -> list[Path]:
    if not os.path.isdir(path) or (path / CONFIG_NAME).exists():
        return [path]
    files = [*path.glob(f"*/{CSV_NAME}"), *path.glob(f"*/seed-*/{CSV_NAME}")]
    return sorted(file.parent for file in files) or [path]


def _read(path: Path) -> Run:
    config = RunFolder.read_config(path)
    config["env"] = without_secrets(config.get("env"))
    metrics = {}
    for name, (steps, values) in read_metrics(path).items():
        finite = np.isfinite(values)
        if finite.any():
            metrics[name] = steps[finite], values[finite]
    # A setting that is off equals one that is left out.
    settings = _without_unset({key: value for key, value in config.items() if key not in _INCIDENTAL})
    env = config.get("env") or ""
    if isinstance(env, dict):
        env = env.get("id") or env.get("factory")
    backends = " then ".join(RunFolder.read_backends(path))
    return Run(path, config.get("seed"), settings, backends, str(env), metrics)


def _without_unset(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_unset(x) for key, x in value.items() if not (x is None or x is False or x == [])}


def short_names(paths: Sequence[Path]) -> dict[Path, str]:
    """Return each folder's own name, or its whole path if two share a name."""
    names_differ = len({path.name for path in set(paths)}) == len(set(paths))
    return {path: path.name if names_differ and path.name else str(path) for path in paths}


def differences(settings: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return, for each of some configs, its values at the dotted keys where they differ. None stands for `off`.

    Parts of different types differ in their `type`. Their options are compared only within one type.
    """
    found: list[dict[str, Any]] = [{} for _ in settings]

    def compare(path: str, values: dict[int, Any]) -> None:
        kinds = {index: _kind(value) for index, value in values.items()}
        if len({json.dumps(kind) for kind in kinds.values()}) > 1:
            for index, kind in kinds.items():
                found[index][path] = kind
        nested = {index: value for index, value in values.items() if isinstance(value, dict)}
        for kind in {json.dumps(kinds[index]): None for index in nested}:
            alike = {index: value for index, value in nested.items() if json.dumps(kinds[index]) == kind}
            for key in dict.fromkeys(key for value in alike.values() for key in value):
                compare(
                    f"{path}.{key}".lstrip("."), {index: value.get(key) for index, value in alike.items()}
                )

    compare("", {index: dict(each) for index, each in enumerate(settings)})
    return found


def _kind(value: Any) -> Any:
    """Return a plain value itself; for a part with options, its type, or True if it has none."""
    return value.get("type", True) if isinstance(value, dict) else value


def describe_settings(settings: Mapping[str, Any], most: int) -> str:
    """Return the first `most` of some settings as `key=value, ...`, and how many more there are."""
    texts = [f"{key}={_value_text(value)}" for key, value in settings.items()]
    more = [f"and {len(texts) - most} more"] if len(texts) > most else []
    return ", ".join([*texts[:most], *more])


def _value_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value):
        return f"[{', '.join(str(part['type']) for part in value)}]"
    return "off" if value is None else value if isinstance(value, str) else json.dumps(value)
