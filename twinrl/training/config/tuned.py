"""Settings for single tasks, where they do better than the defaults. They are in `tuned.yaml`.

A task's `model` holds the keys that replace those of the default model, if the observation is a vector.
"""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from twinrl.core.errors import SpecError
from twinrl.core.specs.documents import read_mapping
from twinrl.training.algorithm import ALGORITHMS, Algorithm


@functools.cache
def tuned_tasks() -> Mapping[str, Mapping[str, Any]]:
    """Return each task's keys of a config, by the algorithm's name and the task's."""
    return read_mapping(Path(__file__).with_suffix(".yaml"))


def tuned_settings(algorithm: Algorithm, env_id: str | None) -> dict[str, Any]:
    """Return the keys of a config for this algorithm in this environment. `algorithm` and `model` are always there."""
    # A user's algorithm has none, even if it has taken the name of a built-in one.
    if not (ALGORITHMS.is_builtin(type(algorithm)) and algorithm.type in tuned_tasks()):
        raise SpecError(
            f"tuned: there are tuned settings for the built-in {', '.join(sorted(tuned_tasks()))}, "
            f"but none for this {algorithm.type}."
        )
    task = (env_id or "").rpartition(":")[2].rpartition("-v")[0]
    return {"algorithm": {}, "model": {}, **tuned_tasks()[algorithm.type].get(task, {})}
