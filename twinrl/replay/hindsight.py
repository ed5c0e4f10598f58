"""Hindsight replay (Andrychowicz et al., 2017): a step is also replayed as if what came of it had been the goal.

Goals are swapped when a step is drawn, so nothing is stored twice.
"""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from twinrl.core.errors import FormatError
from twinrl.core.execution.workers import Workers
from twinrl.core.ops import Array
from twinrl.core.specs.options import AnyCase, Options, Size, auto_or_off
from twinrl.envs.goals import Disagreement, GoalRules, Goals, Outcome
from twinrl.envs.infos import read_info
from twinrl.envs.stepping import Step
from twinrl.replay.buffer import Replay, Transitions
from twinrl.replay.regrouping import Regrouping
from twinrl.replay.ring import Fields

# What is kept of each step, beside what any replay keeps.
_LENGTH = "hindsight/length"
"""The number of steps in its episode. 0 until that is over."""
_FATAL = "hindsight/fatal"
"""Whether it ends its episode whatever the goal is."""
_BONUS = "hindsight/bonus"
"""What the run has added to the environment's reward, as curiosity does."""

# A goal that is rounded can fall on the other side of a threshold, so a rare disagreement means nothing.
_FREAK_DISAGREEMENTS = 10
_STEPS_PER_FREAK = 10_000
_SHARED_INFOS = 1024


class Hindsight(Options):
    """Which goals are replayed in the place of the real one."""

    strategy: Annotated[Literal["future", "final", "episode"], AnyCase] = "future"
    """What this step or a later one of its episode achieved; what the last step did; or what any of them did."""
    goals: Annotated[Size, Field(le=1000)] = 4
    """How many steps are drawn with such a goal, for each that is drawn with the real one."""


HindsightSetting = Annotated[
    Hindsight | Literal["auto", False], *auto_or_off(Hindsight, "a strategy and goals")
]


class HindsightReplay(Replay):
    """A replay whose `sample` swaps goals. Show it each step with `review`, and then `add` that step.

    Args:
        options: The strategy.
        rules: The environment's.
        capacity: As in `Replay`, and likewise the rest. `obs` must hold the desired goal.
        workers: Those that each hold a share of the replay. What one learns of the rules holds for all.
    """

    def __init__(
        self,
        options: Hindsight,
        rules: GoalRules,
        capacity: int,
        obs: Fields,
        step: Fields,
        workers: Workers | None = None,
        **settings: Any,
    ) -> None:
        self._workers = workers or Workers()
        self._options = options
        self._rules = rules
        self._achieved_names = [field.name for field in rules.achieved.fields]
        self._desired_names = [field.name for field in rules.desired.fields]
        count = len(obs[self._desired_names[0]])
        own = {_LENGTH: np.zeros(count, np.int32), _FATAL: np.zeros(count, bool), _BONUS: np.zeros(count)}
        # An achieved goal that the model does not read is not among the observations.
        unread = [field for field in rules.achieved.fields if field.name not in obs]
        own |= {field.name: np.zeros((count, *field.shape), field.dtype) for field in unread}
        super().__init__(capacity, obs, {**step, **own}, **settings)

        self._own = {name: x[None] for name, x in own.items()}
        """This replay's own fields of the steps that were last reviewed, `[steps, num_envs, ...]`."""
        self._reviewed: Sequence[Step] = ()
        self._keeps_goal = np.ones(0, bool)
        self._infos = np.empty(self._ring.size, object)
        self._info_texts = np.full(self._ring.size, "", object)
        # Most steps have one of a few infos, which are then held once.
        self._shared = functools.lru_cache(_SHARED_INFOS)(lambda text: (text, read_info(text)))
        self._steps = 0
        self._disagreements = 0
        self._is_on = True

    def review(self, before: Sequence[Any], steps: Sequence[Step]) -> Outcome | None:
        """Hold some steps of each environment to the rules, and note what a swap of their goals will need.

        Args:
            before: The observations that each step acted on, nested as the environments gave them.
            steps: What followed.

        Returns:
            For all workers' steps that begin an episode, what they would have earned at their goal. None if there
            are none.
        """
        self._reviewed = steps
        self._own = {name: np.zeros((len(steps), *x.shape[1:]), x.dtype) for name, x in self._own.items()}
        self._keeps_goal = np.ones(len(steps), bool)
        if not self._is_on:
            return None
        begins = self._ring.closed.copy()
        outcomes = []
        for time, step in enumerate(steps):
            taken = np.ones(len(begins), bool) if step.taken is None else step.taken
            outcomes.append(self._review(time, before[time], taken, begins))
            if not self._is_on:
                break
            begins = np.where(taken, step.terminated | step.truncated, begins)
            self._keeps_goal[time] = (self._steps // len(begins)) % (self._options.goals + 1) == 0
        outcome = _joined(outcomes)
        return outcome if self._workers.size == 1 else self._agree_with_workers(outcome)

    def _agree_with_workers(self, outcome: Outcome | None) -> Outcome | None:
        """Take on what any worker has learned of the rules, and return all workers' outcomes as one."""
        own_rewards, own_terminated = outcome or ([], [])
        findings = self._workers.exchange_values(
            [self._is_on, self._rules.ends_at_goal, own_rewards, own_terminated]
        )
        are_on, ends_at_goal, rewards, terminated = zip(*findings, strict=True)
        self._is_on = all(are_on)
        known = [each for each in ends_at_goal if each is not None]
        self._rules.ends_at_goal = all(known) if known else None
        return _joined(list(map(Outcome, rewards, terminated)))

    def _review(self, time: int, before: Any, taken: Array, begins: Array) -> Outcome | None:
        """Review one step of each environment. `begins` says which of them begin an episode."""
        step = self._reviewed[time]
        rules = self._rules
        achieved = rules.achieved.flatten(step.next_obs)
        goals = [rules.desired.flatten(obs) for obs in (step.next_obs, before)]
        for name, x in zip(self._achieved_names, achieved, strict=True):
            if name in self._own:
                self._own[name][time] = x
        rows = np.flatnonzero(taken).tolist()
        for row in rows:
            one = slice(row, row + 1)
            self._steps += 1
            try:
                self._own[_FATAL][time, row] = rules.ends_for_any_goal(
                    _take(achieved, one),
                    [_take(each, one) for each in goals],
                    self._shared(step.infos[row])[1],
                    float(step.rewards[row]),
                    bool(step.terminated[row]),
                )
            except Disagreement as disagreement:
                self._count(disagreement)

        firsts = [row for row in rows if begins[row]]
        if not firsts:
            return None
        reached = _take(achieved, firsts)
        return rules.judge(reached, reached, [self._shared(step.infos[row])[1] for row in firsts])

    def _count(self, disagreement: Disagreement) -> None:
        """Go on as a plain replay once the rules have proved wrong, since swapped goals would teach another task."""
        self._disagreements += 1
        if self._is_on and self._disagreements > _FREAK_DISAGREEMENTS + self._steps // _STEPS_PER_FREAK:
            self._is_on = False
            warnings.warn(
                f"hindsight stops at step {self._steps:,}, and the run goes on with the real goals: {disagreement}.",
                stacklevel=1,
            )

    def add(
        self,
        obs: Fields,
        step: Fields,
        reward: Array,
        terminated: Array,
        truncated: Array,
        next_obs: Fields,
        taken: Array | None = None,
    ) -> None:
        self._own[_BONUS] = reward - np.array([each.rewards for each in self._reviewed])
        super().add(obs, {**step, **self._own}, reward, terminated, truncated, next_obs, taken)

    def _note_stored(self, indices: Array, rows: tuple[Array, Array], ends: Array) -> None:
        for index, time, env in np.transpose([indices, *rows]).tolist():
            self._info_texts[index], self._infos[index] = self._shared(self._reviewed[time].infos[env])
        for final in self._ring.later(indices[ends], 1):
            self._note_length(final)

    def cut(self, rows: Sequence[int]) -> None:
        for row in rows:
            if not self._ring.closed[row]:
                self._note_length(self._ring.newest[row] % self._ring.size)
        super().cut(rows)

    def _note_length(self, final: int) -> None:
        """Tell each stored step of an episode how long that has been. Its last observation has the index `final`."""
        ring = self._ring
        length = ring.age[final]
        steps_back = np.arange(1, min(length, ring.depth - 1 - self._entries_after(final)) + 1)
        ring.steps[_LENGTH][ring.later(np.asarray(final), -steps_back)] = length

    def _entries_after(self, indices: Any) -> Any:
        ring = self._ring
        return (ring.newest[indices % ring.num_envs] - indices) % ring.size // ring.num_envs

    def as_replayed(self, obs: Fields, next_obs: Fields) -> Fields:
        """Return the latest `obs`, with goals swapped about as often as in a sample, for a normaliser to learn from.

        Real goals may all be alike, and statistics of those alone would flatten or clip the others.
        """
        achieved = {**self._own, **next_obs}
        swapped = ~self._keeps_goal
        goals = {name: obs[name].copy() for name in self._desired_names}
        for name, source in zip(self._desired_names, self._achieved_names, strict=True):
            goals[name][swapped] = achieved[source][swapped]
        return {**obs, **goals}

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...], beta: float = 1.0) -> Transitions:
        ring = self._ring
        indices, weight = self._sample_indices(rng, shape, beta)
        reward, discount, steps = self._n_step_returns(indices)
        swapped, sources = self._choose_goals(rng, indices)
        goals = self._achieved_by(sources)
        reward[swapped], discount[swapped], steps[swapped] = self._returns_for(indices[swapped], goals)

        obs, next_obs = ring.read(indices), ring.read(ring.later(indices, steps))
        for name, goal in zip(self._desired_names, goals, strict=True):
            obs[name][swapped] = next_obs[name][swapped] = goal
        step = {name: x.take(indices, axis=0) for name, x in ring.steps.items() if name not in self._own}
        return Transitions(obs, step, reward, discount, next_obs, weight, indices)

    def _choose_goals(self, rng: np.random.Generator, indices: Array) -> tuple[Array, Array]:
        """Return which of the steps at `indices` get another goal, and for each of those the step that achieved it."""
        ring = self._ring
        strategy, goals = self._options.strategy, self._options.goals
        swapped = (rng.random(indices.shape) < goals / (goals + 1)) & self._is_on
        if strategy == "final":  # An episode that is under way has no last step yet.
            swapped &= ring.steps[_LENGTH][indices] > 0
        indices = indices[swapped]

        age, length = ring.age[indices], ring.steps[_LENGTH][indices]
        later_entries = self._entries_after(indices)
        later_steps = np.where(length > 0, length - age, later_entries) - 1
        if strategy == "final":
            return swapped, ring.later(indices, later_steps)
        # The start of the episode may have been written over.
        earlier_steps = np.minimum(age, ring.depth - 1 - later_entries) if strategy == "episode" else 0
        return swapped, ring.later(indices, rng.integers(-earlier_steps, later_steps + 1))

    def _achieved_by(self, indices: Array) -> Goals:
        """Return what the steps at `indices` have achieved, which the observation after each one shows."""
        ring = self._ring
        following = ring.later(indices, 1)
        return [
            ring.steps[name].take(indices, axis=0)
            if name in self._own
            else ring.observations[name].take(following, axis=0)
            for name in self._achieved_names
        ]

    def _returns_for(self, indices: Array, goals: Goals) -> tuple[Array, Array, Array]:
        """As `_n_step_returns` for `indices [N]`, had each episode had this goal. It may then end sooner, or not."""
        ring = self._ring
        reward = np.zeros(len(indices))
        terminal = np.zeros(len(indices), bool)
        steps = np.zeros(len(indices), np.int64)
        rows = np.arange(len(indices))
        for ahead in range(self._n_step):
            rows = rows[~terminal[rows] & ring.live[ring.later(indices[rows], ahead)]]
            if not len(rows):
                break
            now = ring.later(indices[rows], ahead)
            outcome = self._rules.judge(self._achieved_by(now), _take(goals, rows), self._infos[now])
            reward[rows] += self._discounts[ahead] * (outcome.rewards + ring.steps[_BONUS][now])
            terminal[rows] = outcome.terminated | ring.steps[_FATAL][now]
            steps[rows] += 1
        return reward, self._discounts[steps] * ~terminal, steps

    def multiply_rewards(self, factor: float) -> None:
        super().multiply_rewards(factor)
        self._ring.steps[_BONUS] *= factor

    def state(self) -> dict[str, Any]:
        distinct: dict[str, int] = {}
        texts = self._info_texts[: self._ring.used]
        own = {
            "info_numbers": np.array([distinct.setdefault(text, len(distinct)) for text in texts], np.int32),
            "infos": np.frombuffer("\n".join(distinct).encode(), np.uint8),
            "counts": [self._steps, self._disagreements],
            "is_on": self._is_on,
            "ends_at_goal": self._rules.ends_at_goal,
        }
        return super().state() | {"hindsight": own}

    def regrouped(self, states: Sequence[Mapping[str, Any]], picked: Regrouping) -> dict[str, Any]:
        shares = [state["hindsight"] for state in states]
        texts = [share["infos"].tobytes() for share in shares]
        # Each step points at a line of its worker's infos. Joined, those lines come after the earlier workers'.
        line_counts = [text.count(b"\n") + 1 for text in texts]
        offsets = np.cumsum([0, *line_counts[:-1]])
        numbers = [share["info_numbers"] + offset for share, offset in zip(shares, offsets, strict=True)]
        total_counts = np.sum([share["counts"] for share in shares], axis=0)
        fraction_picked = picked.count / (picked.envs_each * len(shares))
        own = shares[0] | {
            "info_numbers": picked.entries(numbers),
            "infos": np.frombuffer(b"\n".join(texts), np.uint8),
            "counts": [int(fraction_picked * total) for total in total_counts],
        }
        return super().regrouped(states, picked) | {"hindsight": own}

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        own = state["hindsight"]
        try:
            texts = own["infos"].tobytes().decode().split("\n")
            infos = [read_info(text) if text else None for text in texts]
            for index, number in enumerate(own["info_numbers"].tolist()):
                self._info_texts[index], self._infos[index] = texts[number], infos[number]
        except (ValueError, TypeError, LookupError) as error:
            raise FormatError(f"the checkpoint's replay holds a damaged info: {error!r:.200}.") from None
        self._steps, self._disagreements = own["counts"]
        self._is_on = own["is_on"]
        self._rules.ends_at_goal = own["ends_at_goal"]


def _joined(outcomes: Sequence[Outcome | None]) -> Outcome | None:
    given = [each for each in outcomes if each is not None and len(each.rewards)]
    if not given:
        return None
    rewards, terminated = map(np.concatenate, zip(*given, strict=True))
    return Outcome(rewards, terminated.astype(bool))


def _take(goals: Goals, rows: Any) -> Goals:
    return [x[rows] for x in goals]
