"""Whether actions make any difference to the reward."""

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from gymnasium import spaces

from twinrl.core.spaces.tree import Space
from twinrl.envs.checking.playing import Episode
from twinrl.envs.checking.report import Finding

_FEWEST_TRIES = 5
_FEWEST_UNUSUAL_REWARDS = 10
_REMEDY = "No policy can do better than another. Check that the action reaches the state and the reward."


def only_reward(episodes: Sequence[Episode]) -> float | None:
    """Return the reward of every step, or None if they differ."""
    rewards = np.concatenate([episode.rewards for episode in episodes])
    return float(rewards[0]) if rewards.min() == rewards.max() else None


def reward_faults(
    episodes: Sequence[Episode], action_space: Space, pairs: Callable[[], Iterator[tuple[Episode, Episode]]]
) -> Iterator[Finding]:
    """A reward that never varies may be a sparse one, so it is a fault only on further evidence.

    Args:
        episodes: All that were played.
        pairs: Plays episodes two by two, from one seed and with different actions. It gives none if seeds do nothing.
    """
    constant = only_reward(episodes)
    if _lengths_count(episodes):
        return
    why = None
    if constant is None:
        if _vary_alike(pairs()):
            why = "From one seed, random and constant actions got the same reward at every step."
    elif constant > 0:
        why = f"Every step paid {constant:g}, and no action changed the length of an episode."
    elif _has_tried_everything(episodes, action_space):
        why = f"Every action paid {constant:g}, in every state that can be reached."
    elif _all_repeat(pairs()):
        why = f"Every step paid {constant:g}, and no action changed an observation."
    if why:
        yield Finding("reward_ignores_actions", "reward", f"{why} {_REMEDY}")


def _vary_alike(pairs: Iterator[tuple[Episode, Episode]]) -> bool:
    """Return whether each pair agrees on its rewards. Agreeing on the usual reward of a sparse task shows nothing."""
    counts: collections.Counter[float] = collections.Counter()
    for first, second in pairs:
        if not first.pays_as(second):
            return False
        counts.update(first.rewards[: second.length].tolist())
    return counts.total() - max(counts.values(), default=0) >= _FEWEST_UNUSUAL_REWARDS


def _all_repeat(pairs: Iterator[tuple[Episode, Episode]]) -> bool:
    """It is false if there are no pairs."""
    first = next(pairs, None)
    return first is not None and all(one.repeats(other) for one, other in itertools.chain([first], pairs))


def _lengths_count(episodes: Sequence[Episode]) -> bool:
    """Return whether the episodes differ in length, and a step is worth something on average."""
    lengths = {episode.length for episode in episodes if episode.ended}
    has_outlasted = any(episode.length > min(lengths, default=math.inf) for episode in episodes)
    rewards = np.concatenate([episode.rewards for episode in episodes])
    # Episodes that share a seed may share their noise, so the margin is wide.
    return has_outlasted and abs(rewards.mean()) > 8 * rewards.std() / math.sqrt(len(rewards))


def _has_tried_everything(episodes: Sequence[Episode], action_space: Space) -> bool:
    """Return whether each allowed action was taken several times on each observation that came up."""
    if not isinstance(action_space, spaces.Discrete):
        return False
    tries: dict[tuple[bytes, int], collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for episode in episodes:
        for seen, action, choices in zip(episode.seen, episode.actions[:, 0], episode.choices, strict=True):
            tries[seen.tobytes(), int(choices or action_space.n)][action] += 1
    return all(
        len(counts) >= choices and min(counts.values()) >= _FEWEST_TRIES
        for (_, choices), counts in tries.items()
    )
