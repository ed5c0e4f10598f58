"""A log in memory."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from twinrl.core.ops import Array
from twinrl.core.specs.log_schema import ActionName, LogSchema
from twinrl.offline.logs.options import LogOptions


@dataclass(frozen=True)
class Choices:
    """What could be done in each state, and what was."""

    taken: Array
    """`[states]`: the action's index, or its place among the state's candidates; -1 if there is none."""
    masks: Array | None = None
    """`[states, actions]`, if the log says which discrete actions were possible."""
    vectors: Array | None = None
    """`[states, action features]`: the action taken, if actions are given by features."""
    candidates: Array | None = None
    """`[any, action features]`, if the log lists candidates. It starts with `vectors`."""
    first: Array | None = None
    counts: Array | None = None
    """`[states]`: where in `candidates` each state's own start, and how many it has."""

    def exhausted(self) -> Array:
        """The states in which nothing is possible."""
        if self.counts is not None:
            return np.asarray(self.counts == 0)
        return (
            np.zeros(len(self.taken), bool)
            if self.masks is None
            else np.asarray(~(self.masks @ np.ones(self.masks.shape[1], bool)))
        )

    def padded(self, states: Array, width: int) -> tuple[Array, Array]:
        """These states' candidates `[..., width, action features]`, and how many of them are real."""
        assert not (self.candidates is None or self.first is None or self.counts is None)
        counts, places = self.counts[states], np.arange(width)
        return self.candidates[
            np.where(places < counts[..., None], self.first[states][..., None] + places, 0)
        ], counts

    def places(self, states: Array) -> Array:
        """Where each of these states' actions first stands among its candidates, or -1."""
        assert not (
            self.vectors is None or self.candidates is None or self.first is None or self.counts is None
        )
        found, actions = np.full(len(states), -1), self.vectors[states]
        first, counts = self.first[states], self.counts[states]
        for place in range(counts.max(initial=0)):
            pending = np.flatnonzero((found < 0) & (counts > place))
            found[pending[(self.candidates[first[pending] + place] == actions[pending]).all(axis=1)]] = place
        return found

    def borrow(self, states: Array, lenders: Array) -> None:
        """Give states that list nothing the possible actions of others. An action taken stays possible."""
        acted = states[self.taken[states] >= 0]
        if self.masks is not None:
            self.masks[states] = self.masks[lenders]
            self.masks[acted, self.taken[acted]] = True
        elif self.first is not None and self.counts is not None:
            self.first[states], self.counts[states] = self.first[lenders], self.counts[lenders]
            places = self.places(acted)
            self.taken[acted], alone = np.maximum(places, 0), acted[places < 0]
            self.first[alone], self.counts[alone] = alone, 1


@dataclass(frozen=True)
class Decisions:
    """One entry for each row that has an action, episode after episode, in order of time."""

    starts: Array
    """`[episodes + 1]`: where each episode starts."""
    state: Array
    """The decision's row in the log, which is also its index among the states."""
    next_state: Array
    """-1 where the log does not hold it."""
    reward: Array
    propensity: Array | None
    time_diff: Array
    terminal: Array
    """True at a real end; false where an episode goes on, or was only cut off."""


@dataclass(frozen=True, repr=False)
class Log:
    """A log as arrays. Only `rows`, `episodes`, `actions` and `notes` are public.

    Its states are its rows, in the order read, and then any next states.
    """

    name: str
    options: LogOptions
    schema: LogSchema
    fields: dict[str, str]
    """The column that each field was read from."""
    rows: int
    episodes: int
    features: Array
    """`[states, features]`; NaN is a missing value."""
    images: dict[str, Array]
    choices: Choices
    decisions: Decisions
    notes: tuple[str, ...]
    """What was assumed, and what was left out."""

    @property
    def actions(self) -> tuple[ActionName, ...]:
        """The discrete actions, in the order that an array of probabilities must have."""
        return self.schema.actions

    @property
    def reward_sum(self) -> float:
        return float(self.decisions.reward.sum())

    @property
    def lengths(self) -> Array:
        return np.diff(self.decisions.starts)

    @property
    def continuous(self) -> bool:
        """Whether actions have features but no list of candidates."""
        return self.schema.parametric and self.choices.candidates is None

    def decisions_of(self, episodes: Array) -> Array:
        """The indices of these episodes' decisions."""
        lengths = self.lengths[episodes]
        shift = self.decisions.starts[episodes] - (lengths.cumsum() - lengths)
        return np.asarray(np.arange(lengths.sum()) + np.repeat(shift, lengths))

    def select(self, episodes: Array) -> "Log":
        """The same log with only these episodes' decisions. The states are shared."""
        rows, starts = self.decisions_of(episodes), np.concatenate([[0], self.lengths[episodes].cumsum()])
        kept: dict[str, Any] = {
            name: None if a is None else a[rows]
            for name, a in vars(self.decisions).items()
            if name != "starts"
        }
        return replace(self, episodes=len(episodes), decisions=replace(self.decisions, starts=starts, **kept))

    def __repr__(self) -> str:
        return f"Log({self.name!r}, rows={self.rows}, episodes={self.episodes})"
