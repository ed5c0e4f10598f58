"""Plain environments in this process: stepping them, and replaying an episode on resuming."""

import collections
import contextlib
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from twinrl.core.errors import InputError
from twinrl.core.spaces.tree import Space
from twinrl.envs import batches
from twinrl.envs.calls import MethodCall
from twinrl.envs.clipping import OWN_REWARD
from twinrl.envs.config import MaskSource
from twinrl.envs.copies import (
    EnvFailure,
    EpisodeEnd,
    Outcome,
    Restored,
    describe_error,
    episode_seed,
    lost_episode,
)
from twinrl.envs.episode_metrics import wanted_entries
from twinrl.envs.frames import FrameStack, Stacking
from twinrl.envs.games import Game
from twinrl.envs.infos import info_text
from twinrl.envs.making import Env, refuse_running_statistics
from twinrl.envs.masks import MASK_KEY, MaskedEnv

MAX_REPLAYED_STEPS = 200_000
"""A longer episode is not kept for a checkpoint, and so begins afresh on resuming."""


class _TrackedEnv:
    """One environment, with the record of its episode so far from which that episode can be replayed."""

    def __init__(self, env: MaskedEnv, seed: int, number: int, info_keys: Sequence[str]) -> None:
        self.env = env
        self.seed = seed
        self.number = number
        self.info_keys = info_keys
        self.keeps_info = False
        self.info = ""

    def seed_at(self, episode: int) -> None:
        """Seed the environment, and begin the run's `episode`. Later ones follow its own random stream."""
        self.seeded_at = episode
        self.generator: Mapping[str, Any] | None = None
        """The state of `np_random` before this episode's reset. None if that reset seeded it."""
        self.reset(episode, episode_seed(self.seed, self.number, episode))

    def reset(self, episode: int | None, seed: int | None) -> None:
        """Begin the run's `episode`. With None, begin one after which no other follows."""
        self.episode = episode
        self.episode_return = 0.0
        self.length = 0
        self.actions: list[Any] = []
        self.obs, info = self.env.reset(seed=seed)
        self.mask = info.get(MASK_KEY)

    def _go_on(self, episode: int) -> None:
        source = self._bit_generator()
        self.generator = {} if source is None else source.state
        self.reset(episode, None)

    def _bit_generator(self) -> np.random.BitGenerator | None:
        return getattr(self.env.unwrapped.np_random, "bit_generator", None)

    def step(self, action: Any, endings: list[EpisodeEnd]) -> float:
        """Take `action` and return its reward. If the episode ends, add it to `endings` and begin the next."""
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        self.mask = info.get(MASK_KEY)
        if self.keeps_info:  # At once, since a reset may change it.
            self.info = info_text(info)
        value = float(reward)
        self.episode_return += info.get(OWN_REWARD, value)
        self.length += 1
        if terminated or truncated:
            score = (self.episode_return, self.length, wanted_entries(info, self.info_keys))
            final_obs = None if self.episode is None else self.obs
            endings.append(EpisodeEnd(self.number, final_obs, self.mask, bool(terminated), *score))
            if self.episode is not None:
                self._go_on(self.episode + 1)
        elif self.length <= MAX_REPLAYED_STEPS:
            self.actions.append(action)
        return value

    def fingerprint(self) -> str:
        """Return a hash of where the episode stands, which tells whether a replay has reached the same point."""
        digest = hashlib.sha256(repr((self.episode, self.length, self.episode_return)).encode())
        for leaf in batches.leaves((self.obs, self.mask)):
            digest.update(repr(leaf.tolist()).encode() if leaf.dtype.hasobject else leaf.tobytes())
        return digest.hexdigest()

    def snapshot(self, longest: int | None) -> dict[str, Any]:
        assert self.episode is not None
        if self.length > (MAX_REPLAYED_STEPS if longest is None else min(longest, MAX_REPLAYED_STEPS)):
            return lost_episode(self.episode)
        space = self.env.action_space
        actions = None
        if self.length:
            actions = batches.keyed_by_position(space, batches.Stacker(space, "action")(self.actions))
        return {
            "episode": self.episode,
            "seeded_at": self.seeded_at,
            "generator": self.generator,
            "actions": actions,
            "fingerprint": self.fingerprint(),
        }

    def restore(self, saved: dict[str, Any], calls: Sequence[MethodCall], time: int) -> bool:
        """Replay the saved episode. If that leads elsewhere, begin the next one and return False.

        Args:
            saved: From `snapshot`.
            calls: Those of the run so far. Each is repeated at its place before or within the episode.
            time: How many steps the environment had taken in all.
        """
        space = self.env.action_space
        actions = []
        if saved["actions"] is not None:
            actions = batches.unstack(space, batches.keyed_by_name(space, saved["actions"]))
        pending = collections.deque(calls)

        def repeat_calls(until: int) -> None:
            while pending and pending[0].time <= until:
                pending.popleft().on(self.env)

        began = time - len(actions)
        if saved["generator"] is None:
            repeat_calls(began - 1)
        if (self.episode, self.length) != (saved["seeded_at"], 0):
            self.seed_at(saved["seeded_at"])
        if saved["generator"] is not None:
            repeat_calls(began - 1)
            if saved["generator"] and (source := self._bit_generator()):
                source.state = saved["generator"]
            self._go_on(saved["episode"])
        # An environment that has gone another way may refuse an action that was legal the first time.
        with contextlib.suppress(Exception):
            for now, action in enumerate(actions, began):
                repeat_calls(now)
                self.step(action, [])
        repeat_calls(time)
        if self.fingerprint() == saved["fingerprint"]:
            return True
        self.seed_at(saved["episode"] + 1)
        return False


class EnvGroup:
    """The `Copies` of a plain environment, in this process. Each resets in the step that ends its episode.

    Only the first is made at once, so that a run can be refused on its spaces before `start` makes the rest.

    Args:
        make: Returns a fresh environment.
        masks: Where masks come from, and `info_keys` what is reported, as in `EnvConfig`.
        seed: The run's seed.
        numbers: Each environment's number within the whole run.
        first_copy: The first environment, if it has been made already.
    """

    why_fresh = "did not replay"

    def __init__(
        self,
        make: Callable[[], Env],
        masks: MaskSource,
        info_keys: Sequence[str],
        seed: int,
        numbers: Sequence[int],
        first_copy: Env | None = None,
    ) -> None:
        self.count = len(numbers)
        self._make = make
        self._info_keys = info_keys
        self._masks = masks
        self._seed = seed
        self._numbers = numbers
        self._keeps_infos = False
        self._envs: list[_TrackedEnv] = []
        self._add_env(numbers[0], make() if first_copy is None else first_copy)
        self._action_space = self.first_env.action_space

    @property
    def first_env(self) -> MaskedEnv:
        return self._envs[0].env

    def describe(self) -> tuple[Space, Space, Stacking | None]:
        env = self.first_env.env
        stacking = env.stacking if isinstance(env, FrameStack) else None
        return env.observation_space, env.action_space, stacking

    def start(self, mask_size: int | None) -> Outcome:
        """Make the other environments, and begin each one's first episode."""
        refuse_running_statistics(self.first_env)
        for number in self._numbers[1:]:
            self._add_env(number, self._make())
        bases = [tracked.env.unwrapped for tracked in self._envs]
        if len({id(each.game if isinstance(each, Game) else each) for each in bases}) < len(bases):
            raise EnvFailure(self._numbers[-1], "is the same object as another: make a fresh one each time")
        for tracked in self._envs:
            tracked.keeps_info = self._keeps_infos
            if mask_size is not None:
                tracked.env.mask_size = mask_size
        self._each(lambda tracked, _: tracked.seed_at(0))
        return self._current()

    def reset(self, seed: int, going_on: bool = False) -> Outcome:
        """Begin one episode in each copy, from `seed`, `seed + 1` and so on. No other follows it.

        When `going_on`, the seeds only replace the copies' `np_random`, and the resets get none.
        """
        if going_on:
            self._each(lambda tracked, row: tracked.env.set_generators(seed + row))
        self._each(lambda tracked, row: tracked.reset(None, None if going_on else seed + row))
        return self._current()

    def returns(self) -> Sequence[float]:
        """Return the unclipped return of each copy's episode so far."""
        return [tracked.episode_return for tracked in self._envs]

    def own_masks(self) -> list[Any]:
        """Return each copy's present mask, whether or not masks are in use."""
        return [tracked.env.method_mask() if tracked.mask is None else tracked.mask for tracked in self._envs]

    def _add_env(self, number: int, env: Env) -> None:
        self._envs.append(_TrackedEnv(MaskedEnv(env, self._masks), self._seed, number, self._info_keys))

    def _current(self) -> Outcome:
        return Outcome([tracked.obs for tracked in self._envs], [tracked.mask for tracked in self._envs])

    def step(self, actions: Any) -> Outcome:
        return self.step_each(batches.unstack(self._action_space, actions, self.count))

    def step_each(self, actions: Sequence[Any]) -> Outcome:
        """As `step`, for a list with one member of the action space for each copy."""
        endings: list[EpisodeEnd] = []
        observations = []
        masks = []
        rewards = []
        try:
            for tracked, action in zip(self._envs, actions, strict=True):
                rewards.append(tracked.step(action, endings))
                observations.append(tracked.obs)
                masks.append(tracked.mask)
        except Exception as error:
            cause = describe_error(error)
            if any(leaf.dtype.kind == "f" and np.isnan(leaf).any() for leaf in batches.leaves(action)):
                cause += " (its action holds a NaN)"
            raise EnvFailure(tracked.number, cause) from error
        infos = [tracked.info for tracked in self._envs] if self._keeps_infos else ()
        return Outcome(observations, masks, rewards, endings, None, infos)

    def keep_infos(self) -> None:
        self._keeps_infos = True

    def call(self, call: MethodCall) -> list[Any]:
        results: list[Any] = []
        for tracked in self._envs:
            try:
                results.append(call.on(tracked.env))
            except Exception as error:
                cause = str(error) if isinstance(error, InputError) else describe_error(error)
                return [*results, EnvFailure(tracked.number, f"failed in the call of {call.name}: {cause}")]
        return results

    def snapshot(self, longest: int | None = None) -> list[dict[str, Any]]:
        return self._each(lambda tracked, _: tracked.snapshot(longest))

    def restore(self, saved: Sequence[dict[str, Any]], calls: Sequence[MethodCall], time: int) -> Restored:
        """Replay each episode from the state that its generator had."""
        replayed = self._each(lambda tracked, row: tracked.restore(saved[row], calls, time))
        return Restored(self._current(), replayed, [tracked.length == 0 for tracked in self._envs])

    def close(self) -> None:
        for tracked in self._envs:
            # A failure to close must not hide the error that ended the run.
            with contextlib.suppress(Exception):
                tracked.env.close()

    def _each(self, work: Callable[[_TrackedEnv, int], Any]) -> list[Any]:
        results = []
        for row, tracked in enumerate(self._envs):
            try:
                results.append(work(tracked, row))
            except Exception as error:
                raise EnvFailure(tracked.number, describe_error(error)) from error
        return results
