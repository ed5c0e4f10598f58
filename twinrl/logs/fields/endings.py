"""Tell the episodes that really ended from those that were only cut off."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from twinrl.core.ops import Array
from twinrl.logs import parts
from twinrl.logs.columns.cells import Cells
from twinrl.logs.context import ReadContext
from twinrl.logs.log import Choices, stopped_by_time_limit
from twinrl.logs.wording import counted
from twinrl.records.log_schema import name_key


@dataclass(frozen=True)
class LastDecisions:
    """The last decision of each episode. Every array is `[episodes]`."""

    state: Array
    next_state: Array
    """-1 where the log does not hold it."""
    has_closing_row: Array
    """Whether a row with a state and no action follows."""
    episode_lengths: Array


class Endings:
    """What a log says about how its episodes stop.

    Args:
        fields: the log's columns, by field.
        choices: the actions in every state.
        has_transitions: whether each row holds its own next state.

    Attributes:
        terminated: `[rows]`: true where a row is marked as a real end.
        truncated: `[rows]`: true where a row is marked as cut off.
    """

    def __init__(
        self, fields: Mapping[str, Cells], choices: Choices, has_transitions: bool, context: ReadContext
    ) -> None:
        self._fields = fields
        self._choices = choices
        self._has_transitions = has_transitions
        self._context = context
        self._rows = len(fields["action"].values)
        self.terminated = self._flags("terminal")
        self.truncated = self._flags("truncated")
        column = name_key(fields["terminal"].name) if "terminal" in fields else ""
        if column == "notterminal":
            self.terminated = ~self.terminated & fields["terminal"].present()
        if column.startswith("done"):  # `done` is also true at a cut.
            self.terminated &= ~self.truncated

    def _flags(self, field: str) -> Array:
        return self._fields[field].flags() if field in self._fields else np.zeros(self._rows, bool)

    def real_ends(self, last: LastDecisions) -> Array:
        """Return `[episodes]` booleans: true for a real end, and false for a cut."""
        marks_ends = "terminal" in self._fields
        ended = self._marked(self.terminated, last) if marks_ends else self._infer_ends(last)
        return self._apply_time_limit(ended, last.episode_lengths)

    def _marked(self, flags: Array, last: LastDecisions) -> Array:
        """Whether the last decision's row, or the closing row after it, has a flag."""
        return np.asarray(flags[last.state] | (last.has_closing_row & self._at_next(flags, last)))

    def _at_next(self, flags: Array, last: LastDecisions) -> Array:
        """Return the `flags [rows]` of the rows that hold the next states."""
        return parts.apply(lambda states: flags[states % self._rows], last.next_state)

    def _infer_ends(self, last: LastDecisions) -> Array:
        """With no `terminal` field: go by what follows the last decision, or else by the other episodes."""
        cut = self._marked(self.truncated, last)
        ended, could_go_on = self._signs_of_an_end(last)
        ended &= ~cut
        unmarked = ~(ended | cut | could_go_on)
        if not unmarked.any():
            return ended
        assumed = self._context.options.last_row
        if assumed is None:
            is_split_by_next_states = self._has_transitions and "mdp_id" not in self._fields
            assumed = "cut" if ended.any() or is_split_by_next_states else "ended"
            self._context.note(
                f"In {counted(unmarked.sum(), 'episode')}, the last row does not say whether it is an end or "
                f"a cut. Assumed: {assumed}. To say otherwise, use --last-row."
            )
        return np.asarray(ended | (unmarked & (assumed == "ended")))

    def _signs_of_an_end(self, last: LastDecisions) -> tuple[Array, Array]:
        """Return the episodes that the log shows to have ended, and those that still have possible actions."""
        has_next = last.next_state >= 0
        possible = "possible_next_actions" if self._has_transitions else "possible_actions"
        if possible in self._fields and self._choices.possible_counts is not None:
            none_possible = self._choices.none_possible()
            has_list = has_next & self._at_next(self._fields[possible].present(), last)
            nothing_follows = ~has_next if self._has_transitions else last.has_closing_row & ~has_list
            ended = nothing_follows | np.where(
                has_next, none_possible[last.next_state], none_possible[last.state]
            )
            return ended, has_list & ~none_possible[last.next_state]

        nowhere = np.zeros(len(has_next), bool)
        if not self._has_transitions:
            return last.has_closing_row.copy(), nowhere
        lacks_next_action = (self._choices.taken < 0)[last.next_state] & ("next_action" in self._fields)
        return ~has_next | lacks_next_action, nowhere

    def _apply_time_limit(self, ended: Array, lengths: Array) -> Array:
        """Count episodes of the limit's length as cut, or suggest a limit if many stop at one length."""
        limit = self._context.options.time_limit
        longest = int(lengths.max())
        if limit is not None:
            if longest > limit:
                self._context.note(f"The time limit is {limit:,}, but an episode has {longest:,} decisions.")
            return np.asarray(ended & (lengths < limit))
        at_longest = stopped_by_time_limit(lengths, among=ended)
        if at_longest and "truncated" not in self._fields:
            self._context.note(
                f"{at_longest:,} episodes stop at exactly {longest:,} decisions, and count as real ends. "
                f"If a time limit cut them off, use --time-limit {longest}."
            )
        return ended
