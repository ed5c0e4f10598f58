"""The discrete actions that are possible in each state, in memory that grows with the log's own lists."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from twinrl.core.ops import Array

MAX_ACTIONS = 100_000


def concatenated_ranges(starts: Array, lengths: Array) -> Array:
    """Return `range(start, start + length)` for each pair, end to end."""
    offsets = lengths.cumsum() - lengths
    return np.asarray(np.arange(lengths.sum()) + np.repeat(starts - offsets, lengths))


@dataclass
class ActionSets:
    """A sparse `[states, actions]` mask. Indexing it with states gives their rows as booleans.

    A state's actions are `entries[first : first + count]`, in ascending order. `entries` starts with every
    action once, and all the states that allow every action point there.
    """

    num_actions: int
    entries: Array
    first: Array
    """`[states]`."""
    counts: Array
    """`[states]`."""

    @classmethod
    def from_pairs(cls, num_actions: int, states: Array, actions: Array, allows_all: Array) -> Self:
        """Build the sets in which each of `states` allows the matching one of `actions`.

        Args:
            states: `[pairs]`, in any order. A pair may repeat.
            actions: `[pairs]`.
            allows_all: `[states]`: true for the states that allow every action. They are in no pair.
        """
        states, actions = np.divmod(np.unique(states.astype(np.int64) * num_actions + actions), num_actions)
        counts = np.bincount(states, minlength=len(allows_all)).astype(np.int32)
        first = num_actions + counts.cumsum() - counts
        first[allows_all] = 0
        counts[allows_all] = num_actions
        return cls(
            num_actions, np.concatenate([np.arange(num_actions), actions]).astype(np.int32), first, counts
        )

    @property
    def nbytes(self) -> int:
        """The memory that the sets take, in bytes."""
        return self.entries.nbytes + self.first.nbytes + self.counts.nbytes

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, states: Any) -> Array:
        """Return the masks `[..., actions]` of `states`, which is an index array of any shape."""
        states = np.asarray(states)
        flat = states.ravel()
        masks = np.zeros((len(flat), self.num_actions), bool)
        masks[self.allows_all(flat)] = True
        masks[self.pairs(flat)] = True
        return masks.reshape(*states.shape, self.num_actions)

    def allows_all(self, states: Array) -> Array:
        """Return booleans in the shape of `states`: true where every action is possible."""
        return np.asarray(self.counts[states] == self.num_actions)

    def pairs(self, states: Array) -> tuple[Array, Array]:
        """List the sets of those `states` that do not allow every action.

        Returns:
            For each possible action, its state's position in `states`; and the actions.
        """
        counts = np.where(self.allows_all(states), 0, self.counts[states])
        actions = self.entries[concatenated_ranges(self.first[states], counts)]
        return np.repeat(np.arange(len(states)), counts), actions

    def contains(self, states: Array, actions: Array) -> Array:
        """Return whether each of `states` allows the matching one of `actions`."""
        found = self.allows_all(states)
        positions, possible = self.pairs(states)
        found[positions[possible == actions[positions]]] = True
        return found

    def add(self, states: Array, actions: Array) -> None:
        """Allow one more action in each of `states`."""
        lacking = ~self.contains(states, actions)
        states = states[lacking]
        actions = actions[lacking]
        positions, possible = self.pairs(states)
        grown = self.from_pairs(
            self.num_actions,
            np.concatenate([positions, np.arange(len(states))]),
            np.concatenate([possible, actions]),
            np.zeros(len(states), bool),
        )
        self.first[states] = len(self.entries) + grown.first
        self.counts[states] = grown.counts
        self.entries = np.concatenate([self.entries, grown.entries])
