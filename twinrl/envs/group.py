"""The environments of one process: stepping them, seeding each episode, and replaying it."""

import contextlib
import hashlib
import inspect
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from twinrl.envs import batches, isolation
from twinrl.envs.config import MaskSource
from twinrl.envs.frames import FrameStack
from twinrl.envs.making import Env, refuse_running_statistics
from twinrl.envs.masks import MASK_KEY as MASK_KEY
from twinrl.envs.masks import MaskedEnv

MAX_REPLAYED_STEPS = 200_000
FIRST_TRAINING_SEED = 1 << 30
# An error in one of these comes from unpacking what an environment returned.
_CALLERS = (__file__, isolation.__file__, inspect.getfile(MaskedEnv))


class EnvFailure(Exception):
    """Its arguments are the environment's number and what happened."""


class Ending(NamedTuple):
    number: int
    observation: Any
    mask: Any
    terminated: bool
    total: float
    length: int


class Outcome(NamedTuple):
    """One entry per environment, after any reset; and one `Ending` per episode that ended."""

    observations: list[Any]
    masks: list[Any]
    rewards: list[float]
    endings: list[Ending]


def episode_seed(seed: int, number: int, episode: int) -> int:
    """A seed from 2**30 up to 2**31, so that no training episode is also an evaluation episode."""
    digest = hashlib.blake2b(f"{seed} {number} {episode}".encode(), digest_size=4).digest()
    return FIRST_TRAINING_SEED + int.from_bytes(digest, "little") % FIRST_TRAINING_SEED


def _raised(error: Exception) -> str:
    """With the place, since the command line shows no traceback and a bare `assert` has no message."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    said = f": {str(error).rstrip('.')}" if str(error) else ""
    if frame.filename in _CALLERS and not isinstance(error, MemoryError):
        return (
            f"does not follow Gymnasium's interface{said}. reset must return (observation, info), and step "
            "(observation, reward, terminated, truncated, info), with one number as the reward"
        )
    return f"raised {type(error).__name__}{said} (at {Path(frame.filename).name}, line {frame.lineno})"


class _Lane:
    """One environment and its episode so far."""

    __slots__ = ("actions", "env", "episode", "length", "mask", "number", "observation", "seed", "total")

    def __init__(self, env: MaskedEnv, seed: int, number: int) -> None:
        self.env, self.seed, self.number, self.episode = env, seed, number, 0

    def begin(self, episode: int) -> None:
        self.episode, self.total, self.length = episode, 0.0, 0
        self.actions: list[Any] = []
        self.observation, info = self.env.reset(seed=episode_seed(self.seed, self.number, episode))
        self.mask = info.get(MASK_KEY)

    def advance(self, action: Any, endings: list[Ending]) -> float:
        self.observation, reward, terminated, truncated, info = self.env.step(action)
        self.mask = info.get(MASK_KEY)
        value = float(reward)
        self.total += value
        self.length += 1
        if terminated or truncated:
            endings.append(
                Ending(self.number, self.observation, self.mask, bool(terminated), self.total, self.length)
            )
            self.begin(self.episode + 1)
        elif self.length <= MAX_REPLAYED_STEPS:
            self.actions.append(action)
        return value

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.episode, self.length, self.total)).encode())
        for leaf in batches.leaves((self.observation, self.mask)):
            digest.update(repr(leaf.tolist()).encode() if leaf.dtype.hasobject else leaf.tobytes())
        return digest.hexdigest()

    def snapshot(self) -> dict[str, Any]:
        space, actions = self.env.action_space, None
        if 0 < self.length <= MAX_REPLAYED_STEPS:
            actions = batches.keyed_by_position(space, batches.stack(space, self.actions, "action"))
        return {"episode": self.episode, "actions": actions, "fingerprint": self.fingerprint()}

    def restore(self, saved: dict[str, Any]) -> bool:
        """Replay the saved episode. If that leads elsewhere, begin the next one and return False."""
        space = self.env.action_space
        self.begin(saved["episode"])
        # An environment that has gone another way may refuse an action that was legal the first time.
        with contextlib.suppress(Exception):
            if saved["actions"] is not None:
                for action in batches.unstack(space, batches.keyed_by_name(space, saved["actions"])):
                    self.advance(action, [])
            if self.fingerprint() == saved["fingerprint"]:
                return True
        self.begin(saved["episode"] + 1)
        return False


class Group:
    """Environments with the given numbers. What one of them raises comes out as an `EnvFailure`.

    Only the first is made at once, so that a run can be refused on its spaces before `start` makes the rest.
    """

    def __init__(self, make: Callable[[], Env], masks: MaskSource, seed: int, numbers: Sequence[int]) -> None:
        self._make = make
        self._masks = masks
        self._seed = seed
        self._numbers = numbers
        self._lanes: list[_Lane] = []
        self._add_lane(numbers[0])

    def describe(self) -> tuple[Any, Any, Any]:
        """Return the observation space, the action space, and how frames are stacked."""
        env = self._lanes[0].env.env
        refuse_running_statistics(env)
        return env.observation_space, env.action_space, env.stacking if isinstance(env, FrameStack) else None

    def start(self, mask_size: int | None) -> Outcome:
        """Make the other environments, and begin each one's first episode.

        Args:
            mask_size: As in `MaskedEnv`. None leaves it to the action space.
        """
        for number in self._numbers[1:]:
            self._add_lane(number)
        if len({id(lane.env.unwrapped) for lane in self._lanes}) < len(self._lanes):
            raise EnvFailure(self._numbers[-1], "is the same object as another: make a fresh one each time")
        if mask_size is not None:
            for lane in self._lanes:
                lane.env.mask_size = mask_size
        self._each(lambda lane, _: lane.begin(0))
        return self.current()

    def uses_mask_method(self) -> bool:
        """Return whether the masks come from `action_masks()`."""
        return bool(self._lanes[0].env.uses_method)

    def _add_lane(self, number: int) -> None:
        self._lanes.append(_Lane(MaskedEnv(self._make(), self._masks), self._seed, number))

    def current(self) -> Outcome:
        lanes = self._lanes
        return Outcome([lane.observation for lane in lanes], [lane.mask for lane in lanes], [], [])

    def step(self, actions: Sequence[Any]) -> Outcome:
        endings: list[Ending] = []
        observations, masks, rewards = [], [], []
        try:
            for lane, action in zip(self._lanes, actions, strict=True):
                rewards.append(lane.advance(action, endings))
                observations.append(lane.observation)
                masks.append(lane.mask)
        except Exception as error:
            cause = _raised(error)
            if any(leaf.dtype.kind == "f" and np.isnan(leaf).any() for leaf in batches.leaves(action)):
                cause += " (its action holds a NaN)"
            raise EnvFailure(lane.number, cause) from error
        return Outcome(observations, masks, rewards, endings)

    def snapshot(self) -> list[dict[str, Any]]:
        return self._each(lambda lane, _: lane.snapshot())

    def restore(self, saved: Sequence[dict[str, Any]]) -> list[bool]:
        return self._each(lambda lane, row: lane.restore(saved[row]))

    def close(self) -> None:
        for lane in self._lanes:
            # A failure to close must not hide the error that ended the run.
            with contextlib.suppress(Exception):
                lane.env.close()

    def _each(self, work: Callable[[_Lane, int], Any]) -> list[Any]:
        results = []
        for row, lane in enumerate(self._lanes):
            try:
                results.append(work(lane, row))
            except Exception as error:
                raise EnvFailure(lane.number, _raised(error)) from error
        return results
