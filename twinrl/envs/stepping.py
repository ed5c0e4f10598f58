"""What a run needs of its environments, whether it steps plain copies or one vector environment."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from twinrl.core.ops import Array
from twinrl.core.spaces.tree import Space
from twinrl.envs.calls import MethodCall
from twinrl.envs.config import EnvConfig
from twinrl.envs.frames import Stacking

EPISODES_KEY = "lanes"
"""The key under which checkpoints hold the episodes in progress."""


class Step(NamedTuple):
    """What followed a batch of actions. Each array is `[count, ...]`, and is the caller's to keep."""

    next_obs: Any
    """The true successors: where an episode ended, its final observation."""
    next_masks: Array | None
    rewards: Array
    """float64, clipped if the config has a `reward_clip`."""
    terminated: Array
    truncated: Array
    """Cut off by a time limit. Never true together with `terminated`."""
    episodes: list[tuple[float, int]]
    """The return and length of each episode that ended. If empty, `next_obs` is what to act on next."""
    taken: Array | None = None
    """False where a vector environment ignored the action and only reset: that is no transition. None if nowhere."""
    episode_metrics: Sequence[dict[str, float]] = ()
    """For each of `episodes`, the user's own measures of it."""


class BatchOfEnvs(ABC):
    """Several copies of an environment that step together, and begin a new episode when one ends.

    An environment that raises, or gives a NaN, ends in a `RunError` with the step and the cause.

    Attributes:
        count: The number of copies.
        observations: `[count, ...]`: the batch to act on next, nested as in Gymnasium's vector environments.
            Each step replaces it, `masks` and `starts` with fresh arrays.
        masks: `[count, choices]` booleans from `info["action_mask"]`, or None.
        starts: `[count]` booleans: the rows that begin an episode.
        steps: The number of actions that all copies together have been given.
        stacking: How frames are stacked, for a replay that stores each once.
        uses_mask_method: Whether the masks come from `action_masks()`.
        why_fresh: Why `restore` may have to begin fresh episodes, as the end of a sentence about them.
    """

    config: EnvConfig
    count: int
    observation_space: Space
    action_space: Space
    observations: Any
    masks: Array | None
    starts: Array
    steps = 0
    stacking: Stacking | None = None
    uses_mask_method = False
    why_fresh: str

    @abstractmethod
    def start(self, mask_size: int | None = None) -> None:
        """Begin each copy's first episode.

        Args:
            mask_size: How many flags `action_masks()` must give for its masks to be used; with 0 they are not.
                Left out, it follows from the action space.
        """

    @abstractmethod
    def step(self, actions: Any) -> Step:
        """Step every copy, and return what followed.

        Args:
            actions: `[count, ...]`, nested like the action space. Those of a Box are clipped to its bounds.
        """

    @abstractmethod
    def call(self, call: MethodCall) -> list[Any]:
        """Call a method of every copy, and return the results. If one fails, the copies can still be stepped."""

    @abstractmethod
    def snapshot(self) -> dict[str, Any]:
        """Return `steps`, and under `EPISODES_KEY` an entry for each copy: arrays and JSON values for a checkpoint."""

    @abstractmethod
    def restore(self, snapshot: dict[str, Any], calls: Sequence[MethodCall] = ()) -> list[int]:
        """Take up the episodes of a `snapshot`, and repeat the `calls` that came before it.

        Returns:
            The rows that could not be replayed, and so begin afresh. `starts` is true for them. Tell the user
            about them, and pass them to `Replay.cut`.
        """

    @abstractmethod
    def close(self) -> None:
        """Close every copy, and end any child processes."""

    @property
    def steps_per_copy(self) -> int:
        return self.steps // self.count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _clipped(self, rewards: Array) -> Array:
        limit = self.config.reward_clip
        return rewards if limit is None else np.clip(rewards, -limit, limit)
