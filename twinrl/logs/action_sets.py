"""The discrete actions that are possible in each state, in memory that grows with the log's own lists."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from twinrl.core.ops import Array
from twinrl.logs import parts, scratch

MAX_ACTIONS = 100_000


class Pairs(NamedTuple):
    """The possible actions of some consecutive states. Each of `states` allows the matching one of `actions`."""

    states: Array
    """`[pairs]`, counted from the first of these states, in any order. A pair may repeat."""
    actions: Array
    allows_all: Array
    """`[states]`: true for the states that allow every action. They are in no pair."""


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
    def from_pairs(cls, num_actions: int, all_pairs: Iterable[Pairs]) -> Self:
        """Build the sets of all states, which come a part at a time."""
        entries, all_first, all_counts = scratch.Spool(), scratch.Spool(), scratch.Spool()
        entries.append(np.arange(num_actions, dtype=np.int32))
        size = num_actions
        for states, actions, allows_all in all_pairs:
            states, actions = np.divmod(
                np.unique(states.astype(np.int64) * num_actions + actions), num_actions
            )
            counts = np.bincount(states, minlength=len(allows_all)).astype(np.int32)
            first = size + counts.cumsum() - counts
            first[allows_all] = 0
            counts[allows_all] = num_actions
            entries.append(actions.astype(np.int32))
            all_first.append(first)
            all_counts.append(counts)
            size += len(actions)
        return cls(num_actions, entries.joined(), all_first.joined(), all_counts.joined())

    @property
    def _usual_count(self) -> int:
        return len(self.entries) // len(self) + 1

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
        actions = self.entries[parts.ranges(self.first[states], counts)]
        return np.repeat(np.arange(len(states)), counts), actions

    def contains(self, states: Array | range, actions: Array) -> Array:
        """Return whether each of `states` allows the matching one of `actions`."""

        def in_part(states: Array, actions: Array) -> Array:
            found = self.allows_all(states)
            positions, possible = self.pairs(states)
            found[positions[possible == actions[positions]]] = True
            return found

        return parts.apply(in_part, states, actions, width=self._usual_count)

    def add(self, states: Array, actions: Array) -> None:
        """Allow one more action in each of `states`."""
        lacking = ~self.contains(states, actions)
        if not lacking.any():
            return
        states = parts.compress(states, lacking)
        actions = parts.compress(actions, lacking)

        def with_action(states: Array, actions: Array) -> Pairs:
            positions, possible = self.pairs(states)
            positions = np.concatenate([positions, np.arange(len(states))])
            return Pairs(positions, np.concatenate([possible, actions]), np.zeros(len(states), bool))

        all_pairs = (with_action(*part) for part in parts.split(states, actions, width=self._usual_count))
        grown = self.from_pairs(self.num_actions, all_pairs)
        self.first[states] = parts.apply(lambda first: len(self.entries) + first, grown.first)
        self.counts[states] = grown.counts
        self.entries = parts.concatenate([self.entries, grown.entries])
