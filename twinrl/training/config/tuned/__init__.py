"""Tuned settings: one YAML file for each algorithm.

A file holds `general` settings, and under `environments` what differs for each task, by its id without the version.
Their `model` holds the keys that replace those of the default model, if the observation is a vector.
"""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from twinrl.core.specs.documents import read_mapping
from twinrl.training.algorithm import ALGORITHMS, Algorithm

_FOLDER = Path(__file__).parent


def tuned_algorithms() -> list[str]:
    return sorted(file.stem for file in _FOLDER.glob("*.yaml"))


def has_tuned_settings(algorithm: Algorithm) -> bool:
    """A user's algorithm has none, even if it has taken the name of a built-in one."""
    return ALGORITHMS.is_builtin(type(algorithm)) and algorithm.type in tuned_algorithms()


def tuned_settings(algorithm: Algorithm, env_id: str | None) -> dict[str, Any]:
    """Return the keys of a config for this algorithm in this environment, or its general ones for any other."""
    file = _read(algorithm.type)
    task = (env_id or "").rpartition(":")[2].rpartition("-v")[0]
    general, own = file["general"], file["environments"].get(task, {})
    sections = {key: general.get(key, {}) | own.get(key, {}) for key in ("algorithm", "model")}
    return {**general, **own, **sections}


@functools.cache
def _read(name: str) -> Mapping[str, Any]:
    return read_mapping(_FOLDER / f"{name}.yaml")
