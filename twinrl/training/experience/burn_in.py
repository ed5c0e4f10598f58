"""Replay for a model with memory (Kapturowski et al., 2019), so that an update reads the same with or without one.

A row of a minibatch is a window of steps. Its first steps, the burn-in, only warm the stored memory up. The update
gets the steps after them as a `ReplayBatch` of shape `[B, T]`, in which a step that is only filler has no weight.
"""

import functools

import numpy as np

from twinrl.core.execution.engine import Arrays, Tensors
from twinrl.core.execution.learner import PRIORITY, Learner
from twinrl.core.execution.network import OUTPUT_ROWS, BoundModel
from twinrl.core.execution.updater import AlgorithmUpdate
from twinrl.core.learning.batches import ReplayBatch
from twinrl.core.learning.packing import members
from twinrl.core.ops import Array
from twinrl.replay import Sequences

_WORST_ERROR_SHARE = 0.9
"""A window's priority is mostly its worst error, which a mean would wash out."""


def window_batches(drawn: Sequences, burn_in: int) -> ReplayBatch:
    """Return windows `[updates, B, T]` as the minibatches for `with_burn_in`. Only `obs` keeps the burn-in steps."""

    def learned(steps: Array) -> Array:
        return steps[:, :, burn_in:]

    _, batch_size, length = drawn.learn.shape
    first_rows = np.arange(batch_size)[:, None] * length
    learned_steps = np.maximum(drawn.learn.sum((1, 2), keepdims=True), 1)
    return ReplayBatch(
        obs=drawn.obs | drawn.first | {"episode_start": drawn.episode_start},
        action={name: learned(x) for name, x in members("action", drawn.step).items()},
        reward=learned(drawn.reward),
        discount=learned(drawn.discount),
        next_obs={OUTPUT_ROWS: first_rows + learned(drawn.bootstrap)},
        weight=learned(drawn.learn) * drawn.weight[..., None] / learned_steps,
    )


def with_burn_in(update: AlgorithmUpdate, burn_in: int) -> AlgorithmUpdate:
    """Return `update` as a function of one of `window_batches`.

    Its `obs` start from the memory that the burn-in leads to. Its `next_obs` are the whole window, and the place in
    that of each step's next observation.
    """

    @functools.wraps(update)
    def update_on_windows(learner: Learner, batch: ReplayBatch) -> None:
        obs = _after_burn_in(learner["model"], batch.obs, burn_in) if burn_in else batch.obs
        update(learner, batch._replace(obs=obs, next_obs={**batch.obs, **batch.next_obs}))

    return update_on_windows


def _after_burn_in(model: BoundModel, window: Tensors, burn_in: int) -> Tensors:
    """The model runs here, outside any loss, so that no gradient flows through the burn-in."""
    memory = {name: x for name, x in window.items() if name.startswith("state.")}
    timed = {name: x for name, x in window.items() if name not in memory}
    warmed = model({name: x[:, :burn_in] for name, x in timed.items()} | memory)["state"]
    return {name: x[:, burn_in:] for name, x in timed.items()} | {
        f"state.{key}": x for key, x in warmed.items()
    }


def less_filler(logged: Arrays, batches: ReplayBatch) -> dict[str, Array]:
    """Return what the updates on `window_batches` logged, counting only the steps that have a weight.

    A metric with a value for each step becomes its mean. The errors become one priority for each window.
    """
    is_step = np.asarray(batches.weight) > 0
    results = dict(logged)
    for name, values in logged.items():
        if values.shape != is_step.shape:
            continue
        values = np.where(is_step, values, 0)
        if name == PRIORITY:
            sizes = np.abs(values)
            mean = sizes.sum(-1) / np.maximum(is_step.sum(-1), 1)
            results[name] = _WORST_ERROR_SHARE * sizes.max(-1) + (1 - _WORST_ERROR_SHARE) * mean
        else:
            results[name] = np.array([float(values.sum()) / max(is_step.sum(), 1)])
    return results
