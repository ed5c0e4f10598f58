"""Collect the transitions of several agents, each of which may wait for many steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from twinrl.core.execution.engine import Arrays
from twinrl.core.execution.workers import Workers
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array
from twinrl.envs import Step
from twinrl.envs.agent_rows import AgentRows
from twinrl.training.experience.collector import Collector
from twinrl.training.experience.exploration import Moment
from twinrl.training.experience.self_play import Pool


class AgentCollector(Collector):
    """A row that waits keeps its observation, its memory and its decision, until its transition is complete.

    Attributes:
        pool: With self-play, who else plays. Their steps are not `taken`.
    """

    envs: AgentRows

    def __init__(self, envs: AgentRows, plan: Plan, dtype: str, readers: Sequence[Plan] = ()) -> None:
        super().__init__(envs, plan, dtype, readers)
        self.pool: Pool | None = None
        self._action_names = [f"action/{field.name}" for field in plan.actions.fields]
        self._pending: dict[str, Array] = {}
        """Each row's last decision: its action, the distribution that this came from, and the memory after it."""

    def standing(self, actions: Sequence[Array], outputs: Arrays) -> tuple[Sequence[Array], Arrays]:
        envs = self.envs
        decisions = self._decisions(actions, outputs)
        for opponent, rows in self.pool.on_turn(envs.acts) if self.pool else ():
            moment = Moment(self.inputs(), envs.starts, envs.steps_per_copy, at_random=False)
            decisions = _merged(rows, self._decisions(*opponent.act(moment)), decisions)
        if np.count_nonzero(envs.waits):
            decisions = _merged(envs.waits, self._pending, decisions)
        self._pending = decisions
        return [decisions[name] for name in self._action_names], {**outputs, **decisions}

    def _decisions(self, actions: Sequence[Array], outputs: Arrays) -> dict[str, Array]:
        kept = {name: outputs[name] for name in ("dist_inputs", *self.memory) if name in outputs}
        return kept | dict(zip(self._action_names, actions, strict=True))

    def step(self, actions: Sequence[Array], outputs: Arrays) -> tuple[Step, dict[str, Array]]:
        step, next_obs = super().step(actions, outputs)
        if self.pool is None:
            return step, next_obs
        assert step.taken is not None
        is_own = self.pool.seated < 0
        rows = is_own.ravel()
        step = step._replace(
            taken=step.taken & rows,
            rewards=step.rewards * rows,
            terminated=step.terminated & rows,
            truncated=step.truncated & rows,
        )
        if step.episodes:
            for game, metrics in zip(np.flatnonzero(self.envs.new_games), step.episode_metrics, strict=True):
                if not is_own[game].all():
                    metrics["return_against_pool"] = self.envs.final_returns[game, is_own[game]].item()
            self.pool.seat(self.envs.new_games, self.envs.steps)
        return step, next_obs

    def _remember(self, actions: Sequence[Array], outputs: Arrays, step: Step) -> None:
        assert step.taken is not None
        memory, previous = self.memory, self._previous
        super()._remember(actions, outputs, step)
        self.memory = _merged(step.taken, self.memory, memory)
        self._previous = _merged(step.taken, self._previous, previous)

    def state(self, workers: Workers, longest: int | None = None) -> dict[str, Any]:
        own = {"pending": dict(self._pending), "pool": self.pool.state() if self.pool else None}
        return own | super().state(workers, longest)

    def restore(
        self, state: Mapping[str, Any], rows: slice, steps: int, note: Callable[[str], None]
    ) -> list[int]:
        self._pending = dict(state["pending"])
        if self.pool:
            self.pool.restore(state["pool"])
        return super().restore(state, slice(None), steps, note)


def _merged(rows: Array, chosen: Arrays, others: Arrays) -> dict[str, Array]:
    """Return `others`, with the `rows` that are true taken from `chosen` wherever that has the same name."""
    return {
        name: np.where(rows.reshape(-1, *[1] * (x.ndim - 1)), chosen[name], x) if name in chosen else x
        for name, x in others.items()
    }
