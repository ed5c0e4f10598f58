"""Faults in how episodes end."""

from collections.abc import Iterator, Sequence

import numpy as np

from twinrl.envs.checking.playing import Episode
from twinrl.envs.checking.report import Finding

_FEWEST_AT_THE_LIMIT = 5
_EARLY = 0.75
"""A coarse clock may show the same for the steps after this share of an episode."""


def hidden_time_limit(random: Sequence[Episode], others: Sequence[Episode]) -> Iterator[Finding]:
    """Find a step at which `random` episodes pile up as terminated, with nothing to tell the agent that it has come."""
    limit = max(episode.length for episode in (*random, *others))
    at_limit = [episode for episode in random if episode.length == limit]
    just_before = sum(episode.length == limit - 1 for episode in random)
    if limit == 1 or len(at_limit) < _FEWEST_AT_THE_LIMIT + just_before:
        return
    if not all(episode.terminated for episode in at_limit):
        return
    if _pays_at_the_end_only(at_limit) or _shows_the_time(at_limit):
        return
    yield Finding(
        "time_limit_as_end",
        "terminated",
        f"Every episode that reaches step {limit:,} is terminated there, and the observation does not show the "
        "time. So the agent learns that the future is worth nothing, in states that look like any other. Return "
        "truncated=True and terminated=False at a time limit, or put the time in the observation.",
    )


def _pays_at_the_end_only(episodes: Sequence[Episode]) -> bool:
    """Such an end belongs to the task, as in a test of memory."""
    rewards = np.array([episode.rewards for episode in episodes])
    return bool(rewards[:, -1].any() and not rewards[:, :-1].any())


def _shows_the_time(episodes: Sequence[Episode]) -> bool:
    """Return whether the last observations that were acted on can be told from the earlier ones."""
    seen = np.array([episode.seen for episode in episodes])
    last, earlier = seen[:, -1], seen[:, :-1]
    is_beyond = (last.min(axis=0) > earlier.max(axis=(0, 1))) | (last.max(axis=0) < earlier.min(axis=(0, 1)))

    is_clock = (last == last[0]).all(axis=0)
    early = earlier[:, : int(np.ceil(_EARLY * earlier.shape[1])), is_clock]
    reads_apart = not (early == last[0, is_clock]).all(axis=-1).any()

    # The time may be folded into the number of a state.
    last_states = {row.tobytes() for row in last}
    has_own_states = len(last_states) <= len(last) / 2 and not any(
        row.tobytes() in last_states for rows in earlier for row in rows
    )
    return bool(is_beyond.any()) or reads_apart or has_own_states


def never_ending(steps: int) -> Finding:
    return Finding(
        "never_ends",
        "episode",
        f"No episode ended: not in {steps:,} random steps, nor under a constant action. A run then has no return "
        "to report. Give it a time limit, with max_episode_steps among its options or the wrapper TimeLimit.",
    )
