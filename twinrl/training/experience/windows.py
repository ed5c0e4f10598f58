"""Batches for a model with memory (Kapturowski et al., 2019), so that an update reads the same with or without one.

A row of a minibatch is a window of steps. Its first steps, the burn-in, only warm each network's memory up. The update
gets the steps after them as a `ReplayBatch` of shape `[B, T]`, in which a step that is only filler has no weight.
"""

import numpy as np

from twinrl.core.execution.engine import Arrays
from twinrl.core.execution.observations import BURN_IN
from twinrl.core.learning.batches import ReplayBatch
from twinrl.core.learning.packing import grouped, members
from twinrl.core.model.inputs import OUTPUT_ROWS
from twinrl.core.ops import Array
from twinrl.replay import Sequences

_WORST_ERROR_SHARE = 0.9
"""A window's priority is mostly its worst error, which a mean would wash out."""


def window_batches(drawn: Sequences, burn_in: int, length: int) -> ReplayBatch:
    """Return windows `[updates, B, W]` as minibatches `[updates, B, length]`.

    Their `next_obs` are the whole window, and the place in that of each step's next observation.
    """

    def learned(steps: Array) -> Array:
        return steps[:, :, burn_in : burn_in + length]

    timed = drawn.obs | {"episode_start": drawn.episode_start}
    warming = {name: x[:, :, :burn_in] for name, x in timed.items()} if burn_in else {}
    learned_steps = np.maximum(drawn.learn.sum((1, 2), keepdims=True), 1)
    return ReplayBatch(
        obs={name: learned(x) for name, x in timed.items()} | grouped(BURN_IN, warming) | drawn.first,
        action={name: learned(x) for name, x in members("action", drawn.step).items()},
        reward=learned(drawn.reward),
        discount=learned(drawn.discount),
        next_obs=at_times(timed, learned(drawn.bootstrap)) | drawn.first,
        weight=learned(drawn.learn) * drawn.weight[..., None] / learned_steps,
        next_action={name: learned(x) for name, x in members("next_action", drawn.step).items()} or None,
    )


def at_times(windows: Arrays, times: Array) -> dict[str, Array]:
    """Return inputs that run a network over `windows [updates, B, W]`, for its outputs at `times [updates, B, T]`."""
    _, batch_size, length = windows["episode_start"].shape
    return {**windows, OUTPUT_ROWS: np.arange(batch_size)[:, None] * length + times}


def with_final_observations(obs: Arrays, next_obs: Arrays, ends: Array) -> dict[str, Array]:
    """Return the `next_obs` of a rollout's sequences, as inputs for a model with memory. All are `[updates, B, T]`.

    The memory must see an episode's final observation before the next one's first. So each is put into its sequence,
    which can thus become twice as long.

    Args:
        obs: With `episode_start`.
        next_obs: What each step reached.
        ends: True where an episode ended.
    """
    length = ends.shape[-1]
    times = np.arange(length) + np.cumsum(ends, -1) - ends
    updates, rows = np.arange(len(ends))[:, None, None], np.arange(ends.shape[1])[:, None]
    windows = {}
    for name, x in obs.items():
        window = np.concatenate([x, x], axis=2)  # What is not written over below is filler.
        window[updates, rows, times + 1] = next_obs.get(name, False)
        window[updates, rows, times] = x
        windows[name] = window
    return at_times(windows, times + 1)


def window_priorities(errors: Array, weight: Array) -> Array:
    """Return one error for each window, from those of its steps that have a `weight`. Both are `[..., T]`."""
    is_step = weight > 0
    sizes = np.abs(np.where(is_step, errors, 0))
    mean = sizes.sum(-1) / np.maximum(is_step.sum(-1), 1)
    return np.asarray(_WORST_ERROR_SHARE * sizes.max(-1) + (1 - _WORST_ERROR_SHARE) * mean)
