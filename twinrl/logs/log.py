"""A log as arrays. The large ones are mapped from scratch files: see `parts` for how to work on them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from twinrl.core.ops import Array
from twinrl.logs import parts
from twinrl.logs.action_sets import ActionSets
from twinrl.logs.options import LogOptions
from twinrl.records.log_schema import ActionName, LogSchema


def are_same_states(first: Array, second: Array) -> Array:
    """Return `[rows]` booleans: whether these features or images are equal, and missing in the same places."""
    equal = (first == second) | (np.isnan(first) & np.isnan(second))
    return np.asarray(equal.all(axis=tuple(range(1, equal.ndim))))


def stopped_by_time_limit(lengths: Array, among: Array | bool = True) -> int:
    """Guess how many episodes a time limit has stopped: the longest, if they are several and over one in twenty.

    Args:
        lengths: `[episodes]`: the number of decisions in each.
        among: `[episodes]`: which of them count.
    """
    longest = lengths.max()
    count = int((among & (lengths == longest)).sum())
    return count if longest > 1 and count > max(1, len(lengths) // 20) else 0


@dataclass(frozen=True)
class Choices:
    """The possible actions in each state, and the one that was taken."""

    taken: Array
    """`[states]`: the action's index, or its position among the state's candidates; -1 if there is none."""
    masks: ActionSets | None = None
    """The possible discrete actions, if the log gives them."""
    vectors: Array | None = None
    """`[states, action features]`: the action taken, if actions are given by features."""
    candidates: Array | None = None
    """`[any, action features]`, if the log lists candidates. It starts with `vectors`."""
    first: Array | None = None
    """`[states]`: where each state's own candidates start in `candidates`."""
    counts: Array | None = None
    """`[states]`: how many candidates each state has."""

    @property
    def possible_counts(self) -> Array | None:
        """`[states]`: how many actions or candidates are possible. None if the log does not say."""
        return self.counts if self.masks is None else self.masks.counts

    def none_possible(self) -> Array:
        """Return `[states]` booleans: true where the log lists no possible action."""
        counts = self.possible_counts
        return np.zeros(len(self.taken), bool) if counts is None else np.asarray(counts == 0)

    def padded(self, states: Array, width: int) -> tuple[Array, Array]:
        """Return these states' candidates `[..., width, action features]`, and how many of them are real."""
        assert not (self.candidates is None or self.first is None or self.counts is None)
        counts = self.counts[states]
        positions = np.arange(width)
        indices = np.where(positions < counts[..., None], self.first[states][..., None] + positions, 0)
        return self.candidates[indices], counts

    def find_taken(self, states: Array) -> Array:
        """Return the first position of each state's action among its candidates, or -1."""
        assert self.vectors is not None
        return parts.apply(self._find_taken, states, width=parts.width_of(self.vectors))

    def _find_taken(self, states: Array) -> Array:
        assert not (self.vectors is None or self.candidates is None)
        assert not (self.first is None or self.counts is None)
        found = np.full(len(states), -1)
        pending = np.arange(len(states))
        position = 0
        while len(pending := pending[self.counts[states[pending]] > position]):
            searched = states[pending]
            matches = (self.candidates[self.first[searched] + position] == self.vectors[searched]).all(axis=1)
            found[pending[matches]] = position
            pending = pending[~matches]
            position += 1
        return found

    def copy_possible(self, states: Array, sources: Array) -> None:
        """Give `states` the possible actions of `sources`. An action that was taken stays possible."""
        if self.possible_counts is None or not len(states):
            return
        sets = self if self.masks is None else self.masks
        assert sets.first is not None and sets.counts is not None
        for array in (sets.first, sets.counts):
            array[states] = parts.take(array, sources)
        acted = parts.compress(states, (self.taken >= 0)[states])
        if self.masks is not None:
            self.masks.add(acted, parts.take(self.taken, acted))
        else:
            positions = self.find_taken(acted)
            self.taken[acted] = positions
            # An action that is not among the copied candidates becomes its state's only one.
            unlisted = parts.compress(acted, positions < 0)
            self.taken[unlisted] = 0
            sets.first[unlisted] = unlisted
            sets.counts[unlisted] = 1


@dataclass(frozen=True)
class Decisions:
    """One entry for each row that has an action, episode after episode, in order of time."""

    starts: Array
    """`[episodes + 1]`: where each episode starts."""
    state: Array
    """The decision's row in the log, which is also its index among the states."""
    next_state: Array
    """The next state's index, or -1 where the log does not hold it."""
    reward: Array
    propensity: Array | None
    time_diff: Array
    """The time to the next state, in the log's own units. It is 1 where the log does not give it."""
    has_time_diff: Array
    terminal: Array
    """True at a real end; false where an episode goes on, or was only cut off."""


@dataclass(frozen=True, repr=False)
class Log:
    """A log that has been read into arrays. Only `rows`, `episodes`, `actions` and `notes` are public."""

    name: str
    options: LogOptions
    schema: LogSchema
    fields: dict[str, str]
    """The column that each field was read from."""
    rows: int
    """The number of rows."""
    episodes: int
    """The number of episodes."""
    features: Array
    """`[states, features]`. The states are the rows, in the order read, and then any next states. NaN is missing."""
    images: dict[str, Array]
    choices: Choices
    decisions: Decisions
    notes: tuple[str, ...]
    """What was assumed, and what was left out."""
    time_unit: float = 1.0
    """The `time_diff` that a discount applies to."""

    @property
    def actions(self) -> tuple[ActionName, ...]:
        """The discrete actions, in the order that an array of probabilities must have."""
        return self.schema.actions

    @property
    def reward_sum(self) -> float:
        """The undiscounted sum of every decision's reward."""
        return float(self.decisions.reward.sum())

    @cached_property
    def lengths(self) -> Array:
        """`[episodes]`: the number of decisions in each."""
        return parts.diff(self.decisions.starts)

    @property
    def continuous(self) -> bool:
        """Whether actions have features but no list of candidates."""
        return self.schema.parametric and self.choices.candidates is None

    @property
    def usual_gap(self) -> float:
        """The median `time_diff` after which an episode goes on, or 1 if the log gives none."""
        decisions = self.decisions
        counts = decisions.has_time_diff & ~decisions.terminal & (decisions.time_diff > 0)
        return parts.median(parts.compress(decisions.time_diff, counts)) if counts.any() else 1.0

    def discounts(self, gamma: float) -> Array:
        """Return `[decisions]`: the discount from each to its next state. A gap that is not given is one unit."""
        decisions = self.decisions
        return parts.apply(
            lambda is_given, gap: gamma ** np.where(is_given, gap / self.time_unit, 1.0),
            decisions.has_time_diff,
            decisions.time_diff,
        )

    def steps(self) -> Array:
        """Return `[decisions]`: how many decisions of its episode came before each."""
        return parts.ranges(np.broadcast_to(0, len(self.lengths)), self.lengths)

    def decisions_of(self, episodes: Array) -> Array:
        """Return the indices of these episodes' decisions."""
        return parts.ranges(parts.take(self.decisions.starts, episodes), parts.take(self.lengths, episodes))

    def select(self, episodes: Array) -> "Log":
        """Return the same log with only these episodes' decisions. The states are shared."""
        indices = self.decisions_of(episodes)
        arrays: dict[str, Any] = {
            name: None if array is None else parts.take(array, indices)
            for name, array in vars(self.decisions).items()
            if name != "starts"
        }
        starts = parts.offsets(parts.take(self.lengths, episodes))
        return replace(self, episodes=len(episodes), decisions=Decisions(starts=starts, **arrays))

    def __repr__(self) -> str:
        return f"Log({self.name!r}, rows={self.rows}, episodes={self.episodes})"
