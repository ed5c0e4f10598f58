"""Join each decision to what followed it, and tell episodes that ended from those that were cut off."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from twinrl.core.ops import Array
from twinrl.core.specs.log_schema import name_key
from twinrl.offline.logs.cells import Cells
from twinrl.offline.logs.log import Choices, Decisions
from twinrl.offline.logs.options import LogOptions
from twinrl.offline.logs.ordering import Timeline, by_episode_id
from twinrl.offline.wording import counted


@dataclass
class Joiner:
    """Works out a log's decisions from its fields, and adds what it assumes to `notes`."""

    fields: Mapping[str, Cells]
    choices: Choices
    has_next: Array | None
    """For ready transitions: whether each row holds its next state."""
    continues: Array | None
    """For ready transitions with no episode ids: whether the row below starts from that next state."""
    options: LogOptions
    notes: list[str]

    def __post_init__(self) -> None:
        self.rows = len(self.fields["action"].values)
        self.ended, self.cut = self._flags("terminal"), self._flags("truncated")
        name = name_key(self.fields["terminal"].name) if "terminal" in self.fields else ""
        if name == "notterminal":
            self.ended = ~self.ended & self.fields["terminal"].present()
        if name.startswith("done"):
            self.ended &= ~self.cut
        self.bandit = self.has_next is None and not {"mdp_id", "terminal", "truncated"} & set(self.fields)

    def _flags(self, field: str) -> Array:
        return self.fields[field].flags() if field in self.fields else np.zeros(self.rows, bool)

    def join(self) -> tuple[Decisions, int]:
        """The decisions, and the number of episodes."""
        line = self._timeline()
        acted = self.choices.taken[line.rows] >= 0
        self._check(line, acted)
        rewards = self.fields["reward"].numbers(required=self.choices.taken[: self.rows] >= 0)[line.rows]
        places = np.flatnonzero(acted)
        closed = ~line.last[places] & ~np.append(acted, True)[places + 1]
        last, state = line.last[places] | closed, line.rows[places]
        following = np.where(line.last[places], -1, np.append(line.rows, -1)[places + 1])
        if self.has_next is not None:
            self._take_next_actions(state, following)
            following = np.where(self.has_next[state], state + self.rows, following)
        starts = np.concatenate([[0], np.flatnonzero(last) + 1])
        terminal = np.zeros(len(state), bool)
        terminal[last] = self._endings(state[last], following[last], closed[last], np.diff(starts))
        self._fill_empty_sets(state, following, starts, terminal)
        reward = self._rewards(line, rewards, places, closed)
        propensity, gaps = self._propensities(state), self._time_diffs(line, places)
        return Decisions(starts, state, following, reward, propensity, gaps, terminal), int(line.last.sum())

    def _timeline(self) -> Timeline:
        if "mdp_id" in self.fields:
            if "sequence_number" not in self.fields:
                self.notes.append(
                    "There is no sequence_number: each episode's rows are taken in the order read."
                )
            return by_episode_id(self.fields)
        if self.bandit:
            self.notes.append("There is no mdp_id: this is a bandit log, with one decision an episode.")
            return Timeline(np.arange(self.rows), np.ones(self.rows, bool))
        self.notes.append(
            "There is no mdp_id: rows are taken in the order read, and split where an episode stops."
        )
        last = self.ended | self.cut
        if self.continues is not None:
            last |= ~self.continues | self.choices.exhausted()[self.rows :]
        last[-1] = True
        return Timeline(np.arange(self.rows), last)

    def _in_log_order(self, line: Timeline, flags: Array) -> Array:
        result = np.zeros(self.rows, bool)
        result[line.rows[flags]] = True
        return result

    def _check(self, line: Timeline, acted: Array) -> None:
        may_close = line.last & (self.has_next is None and not self.bandit)
        self.fields["action"].refuse(
            self._in_log_order(line, ~acted & ~may_close),
            "expected an action, got {}. Only a row that closes an episode of single decisions has none.",
        )
        self.fields["action"].refuse(
            self._in_log_order(line, acted & (~line.last | self.bandit))
            & self.choices.exhausted()[: self.rows],
            "{} is not among the possible actions: the row has none.",
        )
        goes_on = self._in_log_order(line, ~line.last & np.append(acted[1:], True))
        for field, flags in (("terminal", self.ended), ("truncated", self.cut)):
            if field in self.fields:
                self.fields[field].refuse(flags & goes_on, "the episode stops here, but has later rows.")
        if self.has_next is not None and "possible_next_actions" in self.fields:
            exhausted = self.choices.exhausted()
            stuck = (
                exhausted[self.rows :]
                & goes_on
                & self._in_log_order(line, ~np.roll(exhausted[line.rows], -1))
            )
            self.fields["possible_next_actions"].refuse(
                stuck, "nothing is possible, but the episode has later rows."
            )

    def _take_next_actions(self, state: Array, following: Array) -> None:
        """Where transitions name no next action, it is the action of the episode's next row."""
        taken, vectors = self.choices.taken, self.choices.vectors
        unknown = (taken[state + self.rows] < 0) & (following >= 0)
        taken[state[unknown] + self.rows] = taken[following[unknown]]
        if vectors is not None:
            vectors[state[unknown] + self.rows] = vectors[following[unknown]]
        if self.choices.counts is not None:
            listed = state[unknown & (self.choices.counts[state + self.rows] > 0)] + self.rows
            taken[listed] = self.choices.places(listed)

    def _fill_empty_sets(self, state: Array, following: Array, starts: Array, terminal: Array) -> None:
        """Some logs mark an episode's last state with no possible actions, even where one is taken or due."""
        empty = np.flatnonzero(self.choices.exhausted()[state])
        if len(empty):
            self.notes.append(
                f"In {counted(len(empty), 'episode')}, the last row has an action but no possible ones: "
                "the row before gives them."
            )
            self.choices.borrow(state[empty], state[empty - ~np.isin(empty, starts)])
        cut = ~terminal & (following >= 0) & self.choices.exhausted()[following]
        self.choices.borrow(following[cut], state[cut])

    def _rewards(self, line: Timeline, rewards: Array, places: Array, closed: Array) -> Array:
        """A closing row's reward goes to the decision that led there."""
        rewards = np.nan_to_num(rewards)
        alone = np.ones(self.rows, bool)
        alone[places] = alone[places[closed] + 1] = False
        self.fields["action"].refuse(
            self._in_log_order(line, alone & (rewards != 0)),
            "this episode has a reward, but no action at all.",
        )
        if alone.any():
            self.notes.append(
                f"There is only a closing row, and so no decision to use, in {counted(alone.sum(), 'episode')}."
            )
        result, final = rewards[places], rewards[places[closed] + 1]
        result[closed] += final
        if final.any():
            self.notes.append("A closing row's reward is added to the decision before it.")
        return np.asarray(result)

    def _endings(self, state: Array, following: Array, closed: Array, lengths: Array) -> Array:
        """For each episode's last decision, whether it is a real end."""
        if self.bandit:
            return np.ones(len(state), bool)
        cut = self.cut[state] | (closed & self.cut[following % self.rows])
        ended, marked = self._marked_ends(state, following, closed)
        if "terminal" not in self.fields:
            ended &= ~cut
        if "terminal" not in self.fields and (silent := ~ended & ~cut & ~marked).any():
            guess = self.options.last_row or ("cut" if ended.any() or self.continues is not None else "ended")
            ended |= silent & (guess == "ended")
            if self.options.last_row is None:
                self.notes.append(
                    f"In {counted(silent.sum(), 'episode')}, the last row does not say whether it is an end or "
                    f"a cut. Assumed: {guess}. To say otherwise, use --last-row."
                )
        return self._apply_time_limit(ended, lengths)

    def _marked_ends(self, state: Array, following: Array, closed: Array) -> tuple[Array, Array]:
        """The episodes that the log marks as ended; and those whose last state still offers actions."""
        known, exhausted = following >= 0, self.choices.exhausted()[following]
        if "terminal" in self.fields:
            return self.ended[state] | (closed & self.ended[following % self.rows]), known
        offers = "possible_next_actions" if self.has_next is not None else "possible_actions"
        if offers in self.fields and (self.choices.masks is not None or self.choices.counts is not None):
            listed = self.fields[offers].present()[following % self.rows] & known
            lost = ~known if self.has_next is not None else closed & ~listed
            lost |= ~known & self.choices.exhausted()[state]
            return (known & exhausted) | lost, listed & ~exhausted
        if self.has_next is None:
            return closed.copy(), closed
        acts = self.choices.taken[following] >= 0
        return ~known | (~acts & ("next_action" in self.fields)), np.zeros(len(state), bool)

    def _apply_time_limit(self, ended: Array, lengths: Array) -> Array:
        limit, longest = self.options.time_limit, int(lengths.max())
        if limit is not None:
            if longest > limit:
                self.notes.append(f"The time limit is {limit:,}, but an episode has {longest:,} decisions.")
            return np.asarray(ended & (lengths < limit))
        alike = int((ended & (lengths == longest)).sum())
        if "truncated" not in self.fields and longest > 1 and alike > max(1, len(lengths) // 20):
            self.notes.append(
                f"{alike:,} episodes stop at exactly {longest:,} decisions, and count as real ends. "
                f"If a time limit cut them off, use --time-limit {longest}."
            )
        return ended

    def _propensities(self, state: Array) -> Array | None:
        cells = self.fields.get("propensity")
        if cells is None or np.isnan(values := cells.numbers())[state].all():
            return None
        acted = self.choices.taken[: self.rows] >= 0
        cells.refuse(
            acted & np.isnan(values), "other rows have one, but here is {}. Mend it, or --ignore the column."
        )
        density = self.choices.vectors is not None and self.choices.candidates is None
        wrong = (values <= 0) | ((values > 1) & (not density))
        cells.refuse(acted & wrong, "a propensity must be in (0, 1], got {}.")
        return np.asarray(values[state])

    def _time_diffs(self, line: Timeline, places: Array) -> Array:
        gaps = np.ones(len(places))
        if self.options.time_diff == "sequence":
            if line.times is None:
                raise self.fields["action"].error(0, "time_diff: sequence needs mdp_id and sequence_number.")
            inside = ~line.last[places]
            gaps[inside] = np.diff(line.times)[places[inside]]
        elif self.options.time_diff == "log" and (cells := self.fields.get("time_diff")) is not None:
            values = cells.parse()[0]
            if not np.isnan(values).all() or cells.parse()[1].any():
                values = cells.numbers(required=self._in_log_order(line, ~line.last))
                cells.refuse(values < 0, "time cannot run backwards, got {}.")
                gaps = np.nan_to_num(values[line.rows[places]], nan=1.0)
        return gaps
