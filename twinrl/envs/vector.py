"""Several environments, stepped as one."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from twinrl.core.errors import FormatError, InputError, RunError
from twinrl.core.ops import Array
from twinrl.envs import batches
from twinrl.envs.config import EnvConfig
from twinrl.envs.frames import Stacking
from twinrl.envs.group import EnvFailure, Group, Outcome
from twinrl.envs.making import env_maker


class Step(NamedTuple):
    """What followed the actions, one row per environment. The arrays are the caller's to keep."""

    next_observations: Any
    """The true successors: where an episode ended, its final observation."""
    next_masks: Array | None
    rewards: Array
    """float64, clipped if the config has a `reward_clip`."""
    terminated: Array
    truncated: Array
    """Cut off by a time limit. Never true together with `terminated`."""
    episodes: list[tuple[float, int]]
    """The return and length of each episode that ended. If empty, no environment was reset."""


class Environments:
    """`count` copies of an environment that reset by themselves, in the step that ends an episode.

        with Environments("CartPole-v1", count=8, seed=0) as envs:
            step = envs.step(act(envs.observations, envs.masks, envs.starts))

    `observations` is the batch to act on next, nested as Gymnasium's vector environments nest it. `masks` is
    `info["action_mask"]` as booleans, or None. `starts` marks the rows that begin an episode. Each step
    replaces all three with fresh arrays. `steps` counts the steps of all copies.

    An episode's seed depends on `seed`, its copy's number and its own, and not on `processes`. Copies are
    numbered from `first`, so data-parallel workers can each take a share. An environment that raises, or
    gives a NaN, ends in a `RunError` with the step and the cause.

    With `start=False` only the spaces are known, from one copy in each process, until `start` is called.
    """

    def __init__(self, config: Any, count: int, seed: int, first: int = 0, start: bool = True) -> None:
        self.config, self.count, self.steps, self._first = EnvConfig.of(config), count, 0, first
        make, numbers = env_maker(self.config), range(first, first + count)
        self._group: Any
        if self.config.processes:
            from twinrl.envs.workers import Workers

            self._group = Workers(make, self.config.masks, seed, numbers, min(count, self.config.processes))
        else:
            self._group = Group(make, self.config.masks, seed, numbers)
        self.stacking: Stacking | None
        """How frames are stacked, for a replay that stores each once."""
        with contextlib.ExitStack() as on_failure, self._reporting():
            on_failure.callback(self.close)
            self.observation_space, self.action_space, self.stacking = self._group.describe()
            if start:
                self.start()
            on_failure.pop_all()

    def start(self, mask_size: int | None = None) -> None:
        """Make the remaining copies, and reset all of them.

        Args:
            mask_size: How many flags `action_masks()` must give for its masks to be used; with 0 they are not.
                Left out, it follows from the action space.
        """
        with self._reporting():
            outcome = self._group.start(mask_size)
            self.uses_mask_method: bool = self._group.uses_mask_method()
            self._mask_shape = None
            if self.config.masks and outcome.masks[0] is not None:
                self._mask_shape = self._checked(batches.stack_masks, outcome.masks[:1]).shape[1:]
            self._observe(outcome)
        self.starts = np.ones(self.count, dtype=bool)

    def step(self, actions: Any) -> Step:
        """Take a batch of actions, nested like the action space. A Box's are clipped to its bounds."""
        rows = batches.unstack(self.action_space, actions)
        if len(rows) != self.count:
            raise InputError(f"expected {self.count} actions, one for each environment, got {len(rows)}.")
        self.steps += self.count
        try:
            outcome = self._group.step(rows)
            rewards = self._rewards(outcome.rewards)
            self._observe(outcome)
            self.starts = np.zeros(self.count, dtype=bool)
            step = Step(self.observations, self.masks, rewards, self.starts.copy(), self.starts.copy(), [])
            return self._with_endings(step, outcome) if outcome.endings else step
        except EnvFailure as failure:
            raise self._explain(failure) from failure.__cause__

    def snapshot(self) -> dict[str, Any]:
        """Arrays and JSON values, for a checkpoint: each current episode's number and actions."""
        with self._reporting():
            return {"steps": self.steps, "lanes": self._group.snapshot()}

    def restore(self, snapshot: dict[str, Any]) -> list[int]:
        """Replay each episode from its seed. Returns the rows that did not replay, and so begin afresh.

        Tell the user about those, and pass them to `Replay.cut`. `starts` is true for them.
        """
        lanes = snapshot["lanes"]
        if len(lanes) != self.count:
            raise FormatError(
                f"the checkpoint holds {len(lanes)} environments, but the run has {self.count}."
            )
        self.steps = snapshot["steps"]
        with self._reporting():
            replayed = np.array(self._group.restore(lanes))
            self._observe(self._group.current())
        self.starts = ~replayed | np.array([lane["actions"] is None for lane in lanes])
        return [int(row) for row in np.flatnonzero(~replayed)]

    def close(self) -> None:
        self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _observe(self, outcome: Outcome) -> None:
        self.observations = self._checked(self._stack_observations, outcome.observations)
        self.masks = None if self._mask_shape is None else self._checked(self._stack_masks, outcome.masks)
        if self.masks is None and self.config.masks and outcome.masks[0] is not None:
            raise EnvFailure(
                self._first,
                "gave info['action_mask'], but not at its first reset. Give it there too, or set masks: false",
            )

    def _with_endings(self, step: Step, outcome: Outcome) -> Step:
        observations, masks = outcome.observations, outcome.masks
        for ending in outcome.endings:
            row = ending.number - self._first
            observations[row] = ending.observation
            if self._mask_shape is not None:
                masks[row] = np.ones(self._mask_shape, dtype=bool) if ending.mask is None else ending.mask
            (step.terminated if ending.terminated else step.truncated)[row] = True
            self.starts[row] = True
            step.episodes.append((ending.total, ending.length))
        final_masks = None if self._mask_shape is None else self._checked(self._stack_masks, masks)
        return Step(self._checked(self._stack_observations, observations), final_masks, *step[2:])

    def _rewards(self, rewards: list[float]) -> Array:
        if not math.isfinite(sum(rewards)):
            for row, reward in enumerate(rewards):
                if not math.isfinite(reward):
                    raise EnvFailure(self._first + row, f"gave the reward {reward}".replace("nan", "NaN"))
        limit = self.config.reward_clip
        return np.array(rewards) if limit is None else np.clip(rewards, -limit, limit)

    def _stack_observations(self, items: Sequence[Any]) -> Any:
        return batches.stack(self.observation_space, items)

    def _stack_masks(self, items: Sequence[Any]) -> Array:
        masks = None if any(item is None for item in items) else batches.stack_masks(items)
        if masks is None or masks.shape[1:] != self._mask_shape:
            raise ValueError("info['action_mask'] is missing, or has another shape than at first")
        return masks

    def _checked(self, stack: Callable[[Sequence[Any]], Any], items: Sequence[Any]) -> Any:
        """`stack(items)`, or else a failure that names the environment at fault."""
        try:
            return stack(items)
        except ValueError:
            for row, item in enumerate(items):
                try:
                    stack([item])
                except ValueError as error:
                    raise EnvFailure(self._first + row, f"gave bad data: {error}") from None
            raise

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except EnvFailure as failure:
            raise self._explain(failure) from failure.__cause__

    def _explain(self, failure: EnvFailure) -> RunError:
        number, cause = failure.args
        return RunError(f"step {self.steps:,}: {self.config.name} (copy {number}) {cause.rstrip('.')}.")
