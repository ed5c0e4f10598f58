"""Whether a seed decides the episode."""

import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np

from twinrl.envs.checking.playing import Episode
from twinrl.envs.checking.report import Finding
from twinrl.envs.clipping import layers
from twinrl.envs.making import Env
from twinrl.envs.vector_forms import VectorAsEnv

Play: TypeAlias = Callable[[int], Sequence[Episode]]

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_REMEDY = "Call super().reset(seed=seed) in reset, and draw every random number from self.np_random."
_SEEDS = 4


def seed_faults(env: Env, play: Play, play_afresh: Play | None) -> Iterator[Finding]:
    """Find a seed that does not decide the episode, or that changes nothing in a random environment.

    Args:
        play: `play(seed)` plays one episode of each copy of `env`, with the same actions at each call.
        play_afresh: Likewise, in an environment that is made for each call. None if it cannot be.
    """
    by_seed = []
    generators = []
    for seed in range(_SEEDS):
        by_seed.append(play(seed))
        generators.append([(each, pickle.dumps(each)) for each in _generators_in(env)])

    unrepeated = next((seed for seed in range(_SEEDS) if not _repeat(by_seed[seed], play(seed))), None)
    if unrepeated is not None:
        if play_afresh and _follows_seed(play_afresh, unrepeated):
            return
        message = f"The same seed and the same actions gave two different episodes. {_REMEDY}"
        yield Finding("seed_ignored", "seed", message)
    elif all(_repeat(by_seed[0], episodes) for episodes in by_seed):
        # An environment may well be deterministic. But then it has no cause to make one generator again and again.
        for (first, first_state), (second, second_state) in zip(*generators[:2], strict=False):
            if first is not second and first_state == second_state:
                message = f"Every seed gave the same episode, since each reset uses one fixed seed. {_REMEDY}"
                yield Finding("seed_ignored", "seed", message)
                return


def _follows_seed(play_afresh: Play, seed: int) -> bool:
    """A simulator may carry something from one episode into the next, and a whole run still follow its seed."""
    first = play_afresh(seed)
    repeats = all(_repeat(first, play_afresh(seed)) for _ in range(_SEEDS))
    return repeats and not all(_repeat(first, play_afresh(seed + more)) for more in range(1, _SEEDS))


def _repeat(first: Sequence[Episode], second: Sequence[Episode]) -> bool:
    return all(map(Episode.repeats, first, second))


def _generators_in(env: Env) -> list[Any]:
    """Return the generators that `env` and its wrappers hold. Those in other processes cannot be seen."""
    holders = layers(env.vector if isinstance(env, VectorAsEnv) else env)
    if isinstance(holders[-1], gym.vector.SyncVectorEnv):
        holders = layers(holders[-1].envs[0])
    values = (value for holder in holders for value in getattr(holder, "__dict__", {}).values())
    return [value for value in values if type(value) in _GENERATORS]
