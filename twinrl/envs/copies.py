"""Plain copies of an environment, stepped as one."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from twinrl.core.errors import FormatError, InputError, RunError, StepError
from twinrl.core.ops import Array
from twinrl.envs import batches
from twinrl.envs.calls import MethodCall
from twinrl.envs.config import EnvConfig
from twinrl.envs.episode_metrics import episode_metrics
from twinrl.envs.group import EnvFailure, EnvGroup, EpisodeEnd, GroupStep
from twinrl.envs.making import Env, env_maker
from twinrl.envs.processes import ProcessEnvGroup
from twinrl.envs.stepping import EPISODES_KEY, BatchOfEnvs, Step


class Environments(BatchOfEnvs):
    """Copies of an environment, stepped together. Each resets by itself, in the step that ends its episode.

        with Environments("CartPole-v1", count=8, seed=0) as envs:
            step = envs.step(act(envs.observations, envs.masks, envs.starts))

    Args:
        config: An id, a factory, a mapping or an `EnvConfig`.
        count: How many copies to run.
        seed: An episode's seed follows from this, its copy's number and its own, and not from `processes`.
        first: The first copy's number, so that data-parallel workers can each take a share of the copies.
        start: If false, one copy is made in each process, and only the spaces are known until `start` is called.
        first_copy: One that has been made already, in this process.
    """

    why_fresh = "did not replay from their seeds"

    def __init__(
        self,
        config: Any,
        count: int,
        seed: int,
        first: int = 0,
        start: bool = True,
        first_copy: Env | None = None,
    ) -> None:
        self.config = EnvConfig.of(config)
        self.count = count
        self._first = first
        make = env_maker(self.config)
        numbers = range(first, first + count)
        self._group: EnvGroup | ProcessEnvGroup
        if self.config.processes:
            processes = min(count, self.config.processes)
            self._group = ProcessEnvGroup(make, self.config.masks, seed, numbers, processes)
        else:
            self._group = EnvGroup(make, self.config.masks, seed, numbers, first_copy)
        with contextlib.ExitStack() as on_failure, self._explaining_failures():
            on_failure.callback(self.close)
            self.observation_space, self.action_space, self.stacking = self._group.describe()
            self._stack_observations = batches.Stacker(self.observation_space)
            if start:
                self.start()
            on_failure.pop_all()

    def start(self, mask_size: int | None = None) -> None:
        """Make the remaining copies, and reset all of them."""
        with self._explaining_failures():
            result = self._group.start(mask_size, self.config.info_keys)
            self.uses_mask_method = self._group.uses_mask_method()
            self._mask_shape = None
            if self.config.masks and result.masks[0] is not None:
                self._mask_shape = self._checked(batches.stack_masks, result.masks[:1]).shape[1:]
            self._observe(result)
        self.starts = np.ones(self.count, dtype=bool)

    def step(self, actions: Any) -> Step:
        rows = batches.unstack(self.action_space, actions)
        if len(rows) != self.count:
            raise InputError(f"expected {self.count} actions, one for each environment, got {len(rows)}.")
        self.steps += self.count
        try:  # Not `_explaining_failures`, which would cost time on every step.
            result = self._group.step(rows)
            rewards = self._rewards(result.rewards)
            self._observe(result)
            self.starts = np.zeros(self.count, dtype=bool)
            terminated = self.starts.copy()
            truncated = self.starts.copy()
            step = Step(self.observations, self.masks, rewards, terminated, truncated, [])
            return self._with_endings(step, result) if result.endings else step
        except EnvFailure as failure:
            raise self._explain(failure) from failure.__cause__

    def call(self, call: MethodCall) -> list[Any]:
        with self._explaining_failures():
            results = self._group.call(call)
            for result in results:
                if isinstance(result, EnvFailure):
                    raise result
        return results

    def snapshot(self) -> dict[str, Any]:
        """Return each current episode's number and actions, as arrays and JSON values for a checkpoint."""
        with self._explaining_failures():
            return {"steps": self.steps, EPISODES_KEY: self._group.snapshot()}

    def restore(self, snapshot: dict[str, Any], calls: Sequence[MethodCall] = ()) -> list[int]:
        """Replay each episode from its seed."""
        saved = snapshot[EPISODES_KEY]
        if len(saved) != self.count:
            raise FormatError(
                f"the checkpoint holds {len(saved)} environments, but the run has {self.count}."
            )
        self.steps = snapshot["steps"]
        with self._explaining_failures():
            replayed = np.array(self._group.restore(saved, calls, self.steps_per_copy))
            self._observe(self._group.current())
        had_just_started = np.array([episode["actions"] is None for episode in saved])
        self.starts = ~replayed | had_just_started
        return [int(row) for row in np.flatnonzero(~replayed)]

    def close(self) -> None:
        self._group.close()

    def _observe(self, result: GroupStep) -> None:
        self.observations = self._checked(self._stack_observations, result.observations)
        self.masks = None if self._mask_shape is None else self._checked(self._stack_masks, result.masks)
        if self.masks is None and self.config.masks and result.masks[0] is not None:
            raise EnvFailure(
                self._first,
                "gave info['action_mask'], but not at its first reset. Give it there too, or set masks: false",
            )

    def _with_endings(self, step: Step, result: GroupStep) -> Step:
        """Return `step` with the flags, final observation and final mask of each episode that ended."""
        next_obs = result.observations
        next_masks = result.masks
        for ending in result.endings:
            row = ending.number - self._first
            next_obs[row] = ending.obs
            if self._mask_shape is not None:
                next_masks[row] = (
                    np.ones(self._mask_shape, dtype=bool) if ending.mask is None else ending.mask
                )
            step.terminated[row] = ending.terminated
            step.truncated[row] = not ending.terminated
            step.episodes.append((ending.episode_return, ending.length))
            self.starts[row] = True
        masks = None if self._mask_shape is None else self._checked(self._stack_masks, next_masks)
        observations = self._checked(self._stack_observations, next_obs)
        metrics = [self._metrics(ending) for ending in result.endings]
        return step._replace(next_obs=observations, next_masks=masks, episode_metrics=metrics)

    def _metrics(self, ending: EpisodeEnd) -> dict[str, float]:
        try:
            return episode_metrics(ending.info, self.config.info_keys)
        except InputError as error:
            raise EnvFailure(ending.number, str(error)) from None

    def _rewards(self, rewards: list[float]) -> Array:
        if not math.isfinite(sum(rewards)):
            for row, reward in enumerate(rewards):
                if not math.isfinite(reward):
                    raise EnvFailure(self._first + row, f"gave the reward {reward}".replace("nan", "NaN"))
        return self._clipped(np.array(rewards))

    def _stack_masks(self, items: Sequence[Any]) -> Array:
        masks = None if any(item is None for item in items) else batches.stack_masks(items)
        if masks is None or masks.shape[1:] != self._mask_shape:
            raise ValueError("info['action_mask'] is missing, or has another shape than at first")
        return masks

    def _checked(self, stack: Callable[[Sequence[Any]], Any], items: Sequence[Any]) -> Any:
        """Return `stack(items)`. If that fails, stack each item alone to name the environment at fault."""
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
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except EnvFailure as failure:
            raise self._explain(failure) from failure.__cause__

    def _explain(self, failure: EnvFailure) -> RunError:
        number, cause = failure.args
        return StepError(f"step {self.steps:,}: {self.config.name} (copy {number}) {cause.rstrip('.')}.")
