"""The environments of one process: stepping them, seeding each episode, and replaying it."""

import collections
import contextlib
import hashlib
import inspect
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.errors import InputError
from twinrl.core.spaces.tree import Space
from twinrl.envs import batches, isolation
from twinrl.envs.calls import MethodCall
from twinrl.envs.config import MaskSource
from twinrl.envs.episode_metrics import wanted_entries
from twinrl.envs.frames import FrameStack, Stacking
from twinrl.envs.making import Env, refuse_running_statistics
from twinrl.envs.masks import MASK_KEY, MaskedEnv

MAX_REPLAYED_STEPS = 200_000
"""A longer episode is not kept for a checkpoint, and so begins afresh on resuming."""
FIRST_TRAINING_SEED = 1 << 30
# An error in one of these comes from unpacking what an environment returned.
_CALLERS = (__file__, isolation.__file__, inspect.getfile(MaskedEnv))


class EnvFailure(Exception):
    """An environment has failed. The arguments are its number, and the rest of a sentence about it."""


class EpisodeEnd(NamedTuple):
    """An episode that ended in environment `number`, with its final observation and mask."""

    number: int
    obs: Any
    mask: Any
    terminated: bool
    episode_return: float
    length: int
    info: dict[str, Any]
    """The entries of the last `info` that are reported."""


class GroupStep(NamedTuple):
    """What a group's environments gave: one entry each, after any reset. `endings` lists the episodes that ended."""

    observations: list[Any]
    masks: list[Any]
    rewards: list[float]
    endings: list[EpisodeEnd]


def episode_seed(seed: int, number: int, episode: int) -> int:
    """Return the seed of an episode of environment `number`, in a run that has the given `seed`.

    It lies from 2**30 up to 2**31, so that no training episode is also an evaluation episode.
    """
    digest = hashlib.blake2b(f"{seed} {number} {episode}".encode(), digest_size=4).digest()
    return FIRST_TRAINING_SEED + int.from_bytes(digest, "little") % FIRST_TRAINING_SEED


def describe_error(error: Exception) -> str:
    """Say what was raised and where, since the command line shows no traceback and an `assert` has no message."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    said = f": {str(error).rstrip('.')}" if str(error) else ""
    if frame.filename in _CALLERS and not isinstance(error, MemoryError):
        return (
            f"does not follow Gymnasium's interface{said}. reset must return (observation, info), and step "
            "(observation, reward, terminated, truncated, info), with one number as the reward"
        )
    return f"raised {type(error).__name__}{said} (at {Path(frame.filename).name}, line {frame.lineno})"


class _TrackedEnv:
    """One environment, with the record of its episode so far from which that episode can be replayed."""

    __slots__ = (
        "actions",
        "env",
        "episode",
        "episode_return",
        "info_keys",
        "length",
        "mask",
        "number",
        "obs",
        "seed",
    )

    def __init__(self, env: MaskedEnv, seed: int, number: int) -> None:
        self.env = env
        self.seed = seed
        self.number = number
        self.episode = 0
        self.info_keys: Sequence[str] = ()

    def reset(self, episode: int) -> None:
        self.episode = episode
        self.episode_return = 0.0
        self.length = 0
        self.actions: list[Any] = []
        self.obs, info = self.env.reset(seed=episode_seed(self.seed, self.number, episode))
        self.mask = info.get(MASK_KEY)

    def step(self, action: Any, endings: list[EpisodeEnd]) -> float:
        """Take `action` and return its reward. If the episode ends, add it to `endings` and begin the next."""
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        self.mask = info.get(MASK_KEY)
        value = float(reward)
        self.episode_return += value
        self.length += 1
        if terminated or truncated:
            score = (self.episode_return, self.length, wanted_entries(info, self.info_keys))
            endings.append(EpisodeEnd(self.number, self.obs, self.mask, bool(terminated), *score))
            self.reset(self.episode + 1)
        elif self.length <= MAX_REPLAYED_STEPS:
            self.actions.append(action)
        return value

    def fingerprint(self) -> str:
        """Return a hash of where the episode stands, which tells whether a replay has reached the same point."""
        digest = hashlib.sha256(repr((self.episode, self.length, self.episode_return)).encode())
        for leaf in batches.leaves((self.obs, self.mask)):
            digest.update(repr(leaf.tolist()).encode() if leaf.dtype.hasobject else leaf.tobytes())
        return digest.hexdigest()

    def snapshot(self) -> dict[str, Any]:
        space = self.env.action_space
        actions = None
        if 0 < self.length <= MAX_REPLAYED_STEPS:
            actions = batches.keyed_by_position(space, batches.Stacker(space, "action")(self.actions))
        return {"episode": self.episode, "actions": actions, "fingerprint": self.fingerprint()}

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
        repeat_calls(began - 1)
        self.reset(saved["episode"])
        # An environment that has gone another way may refuse an action that was legal the first time.
        with contextlib.suppress(Exception):
            for now, action in enumerate(actions, began):
                repeat_calls(now)
                self.step(action, [])
        repeat_calls(time)
        if self.fingerprint() == saved["fingerprint"]:
            return True
        self.reset(saved["episode"] + 1)
        return False


class EnvGroup:
    """Several environments in this process. What one of them raises comes out as an `EnvFailure`.

    Only the first is made at once, so that a run can be refused on its spaces before `start` makes the rest.

    Args:
        make: Returns a fresh environment.
        masks: Where masks come from, as in `EnvConfig`.
        seed: The run's seed.
        numbers: Each environment's number within the whole run.
        first_copy: The first environment, if it has been made already.
    """

    def __init__(
        self,
        make: Callable[[], Env],
        masks: MaskSource,
        seed: int,
        numbers: Sequence[int],
        first_copy: Env | None = None,
    ) -> None:
        self._make = make
        self._masks = masks
        self._seed = seed
        self._numbers = numbers
        self._envs: list[_TrackedEnv] = []
        self._add_env(numbers[0], make() if first_copy is None else first_copy)

    def describe(self) -> tuple[Space, Space, Stacking | None]:
        """Return the observation space, the action space, and how frames are stacked."""
        env = self._envs[0].env.env
        refuse_running_statistics(env)
        stacking = env.stacking if isinstance(env, FrameStack) else None
        return env.observation_space, env.action_space, stacking

    def start(self, mask_size: int | None, info_keys: Sequence[str] = ()) -> GroupStep:
        """Make the other environments, and begin each one's first episode.

        Args:
            mask_size: As in `MaskedEnv`. None leaves it to the action space.
            info_keys: As in `EnvConfig`.
        """
        for number in self._numbers[1:]:
            self._add_env(number, self._make())
        if len({id(tracked.env.unwrapped) for tracked in self._envs}) < len(self._envs):
            raise EnvFailure(self._numbers[-1], "is the same object as another: make a fresh one each time")
        for tracked in self._envs:
            tracked.info_keys = info_keys
            if mask_size is not None:
                tracked.env.mask_size = mask_size
        self._each(lambda tracked, _: tracked.reset(0))
        return self.current()

    def uses_mask_method(self) -> bool:
        """Return whether the masks come from `action_masks()`."""
        return bool(self._envs[0].env.uses_method)

    def _add_env(self, number: int, env: Env) -> None:
        self._envs.append(_TrackedEnv(MaskedEnv(env, self._masks), self._seed, number))

    def current(self) -> GroupStep:
        """Return the present observations and masks, with no rewards or endings."""
        observations = [tracked.obs for tracked in self._envs]
        masks = [tracked.mask for tracked in self._envs]
        return GroupStep(observations, masks, rewards=[], endings=[])

    def step(self, actions: Sequence[Any]) -> GroupStep:
        """Give each environment its action. One whose episode ends is reset at once."""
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
        return GroupStep(observations, masks, rewards, endings)

    def call(self, call: MethodCall) -> list[Any]:
        """Return each environment's result. A failure is returned as the last, so that a child process lives on."""
        results: list[Any] = []
        for tracked in self._envs:
            try:
                results.append(call.on(tracked.env))
            except Exception as error:
                cause = str(error) if isinstance(error, InputError) else describe_error(error)
                return [*results, EnvFailure(tracked.number, f"failed in the call of {call.name}: {cause}")]
        return results

    def snapshot(self) -> list[dict[str, Any]]:
        """Return what each environment needs to replay its present episode."""
        return self._each(lambda tracked, _: tracked.snapshot())

    def restore(self, saved: Sequence[dict[str, Any]], calls: Sequence[MethodCall], time: int) -> list[bool]:
        """Replay the episodes of a `snapshot`, as in `_TrackedEnv.restore`. Return which reached the same point."""
        return self._each(lambda tracked, row: tracked.restore(saved[row], calls, time))

    def close(self) -> None:
        """Close every environment, whatever any of them raises."""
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
