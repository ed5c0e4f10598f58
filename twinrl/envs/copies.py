"""What `Environments` needs from the copies that it steps. Each form of environment gives this, and nothing more."""

import hashlib
import inspect
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from twinrl.core.errors import InputError
from twinrl.core.ops import Array
from twinrl.core.spaces.agents import Agents
from twinrl.core.spaces.tree import Space
from twinrl.envs import isolation
from twinrl.envs.calls import MethodCall
from twinrl.envs.frames import Stacking
from twinrl.envs.games import Game
from twinrl.envs.masks import MaskedEnv

FIRST_TRAINING_SEED = 1 << 30
# An error in one of these comes from unpacking what an environment returned.
_CALLERS = (str(Path(__file__).with_name("group.py")), isolation.__file__, inspect.getfile(MaskedEnv))
_READERS_OF_AGENTS = (inspect.getfile(Game), inspect.getfile(Agents))


class EnvFailure(Exception):
    """An environment has failed. The arguments are its number or None, and the rest of a sentence about it."""


class Stacked(NamedTuple):
    """Observations that are a batch already, in the place of a list with one for each copy."""

    batch: Any


class EpisodeEnd(NamedTuple):
    """An episode that ended in environment `number`."""

    number: int
    obs: Any
    """Its final observation. None if the copy still shows that one, since it has not begun another episode."""
    mask: Any
    """Its final mask, if it gave one."""
    terminated: bool
    episode_return: float
    length: int
    info: dict[str, Any]
    """The entries of the last `info` that are reported."""


class Outcome(NamedTuple):
    """What some copies gave, unchecked. Each has one entry in `observations` and `masks`: what to act on next."""

    observations: list[Any] | Stacked
    masks: list[Any]
    rewards: Sequence[float] | Array = ()
    endings: Sequence[EpisodeEnd] = ()
    only_reset: Array | None = None
    """Booleans: the copies that ignored their action, and only began an episode. None if there are none."""
    infos: Sequence[str] = ()
    """After `keep_infos`, the `info_text` of each copy's step."""


class Restored(NamedTuple):
    """What the copies show after `restore`; whether each replayed its episode; and whether each is at a start."""

    outcome: Outcome
    replayed: list[bool]
    starts: list[bool]


class Copies(Protocol):
    """Some copies of one environment. What any of them raises comes out as an `EnvFailure`.

    Attributes:
        count: How many there are.
        why_fresh: Why `restore` may have to begin fresh episodes, as the end of a sentence about them.
    """

    count: int
    why_fresh: str

    def describe(self) -> tuple[Space, Space, Stacking | None]:
        """Return the observation space, the action space, and how frames are stacked."""

    def start(self, mask_size: int | None) -> Outcome:
        """Begin each copy's first episode of training. `mask_size` is as in `Environments.start`."""

    def step(self, actions: Any) -> Outcome:
        """Give each copy its row of a batch of actions."""

    def keep_infos(self) -> None:
        """Give `Outcome.infos` with each step. Call this before `start`."""

    def call(self, call: MethodCall) -> list[Any]:
        """Return each copy's result. A failure is returned as the last, so that the copies live on."""

    def snapshot(self, longest: int | None = None) -> list[dict[str, Any]]:
        """Return what each copy needs to take up its present episode again, if that is at most `longest` steps old."""

    def restore(self, saved: Sequence[dict[str, Any]], calls: Sequence[MethodCall], time: int) -> Restored:
        """Take up the episodes of a `snapshot` at each copy's step `time`, and repeat the `calls` up to then."""

    def close(self) -> None:
        """Close every copy, whatever any of them raises."""


def lost_episode(episode: int) -> dict[str, Any]:
    """Return the entry of a snapshot for a copy that must begin afresh after this `episode`."""
    return {"episode": episode, "seeded_at": episode, "generator": None, "actions": None, "fingerprint": ""}


def episode_seed(seed: int, number: int, episode: int) -> int:
    """Return the seed for environment `number` of a run that has the given `seed`, if it is seeded at this `episode`.

    That is episode 0, or the first after a resume that could not replay the episode before it.
    It lies from 2**30 up to 2**31, so that no training episode is also an evaluation episode.
    """
    digest = hashlib.blake2b(f"{seed} {number} {episode}".encode(), digest_size=4).digest()
    return FIRST_TRAINING_SEED + int.from_bytes(digest, "little") % FIRST_TRAINING_SEED


def describe_error(error: Exception) -> str:
    """Say what was raised and where, since the command line shows no traceback and an `assert` has no message."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if isinstance(error, InputError) and frame.filename in (*_CALLERS, *_READERS_OF_AGENTS):
        return f"cannot be used: {error}"
    said = f": {str(error).rstrip('.')}" if str(error) else ""
    if frame.filename in _CALLERS and not isinstance(error, MemoryError):
        return (
            f"does not follow Gymnasium's interface{said}. reset must return (observation, info), and step "
            "(observation, reward, terminated, truncated, info), with one number as the reward"
        )
    return f"raised {type(error).__name__}{said} (at {Path(frame.filename).name}, line {frame.lineno})"
