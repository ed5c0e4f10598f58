"""What every algorithm puts into a run of minibatches."""

import numpy as np

from twinrl.core.execution.learner import Arrays
from twinrl.core.execution.workers import Workers
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array

_BYTES_AT_ONCE = 32 << 20


def draw_layer_noise(
    plan: Plan, rng: np.random.Generator, updates: int, rows: int, workers: Workers
) -> Arrays:
    """The inputs of dropout and noisy layers for each update, on this worker's `rows` rows.

    Every worker draws for all, so that their generators stay equal.
    """
    if not plan.noise:
        return {}
    draws = [plan.draw_noise(rng, rows * workers.size) for _ in range(updates)]
    own = workers.share(rows * workers.size, "batch_size")
    return {
        f"noise.{name}": np.stack([draw[name][own] if entry.per_row else draw[name] for draw in draws])
        for name, entry in plan.noise.items()
    }


def updates_at_once(updates: int, rows: int, example: Arrays) -> int:
    """How many minibatches of `rows` rows like those of `example` to prepare together: a divisor of `updates`."""
    size = rows * sum(array[:1].nbytes for array in example.values())
    most = min(updates, max(1, _BYTES_AT_ONCE // size))
    return next(count for count in range(most, 0, -1) if updates % count == 0)


def merge_leading(array: Array, axes: int = 2) -> Array:
    return array.reshape(-1, *array.shape[axes:])
