"""Copies of an environment with several agents, as a batch with one row for each agent of each copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from twinrl.core.ops import Array
from twinrl.core.spaces.agents import AGENT
from twinrl.envs.calls import MethodCall
from twinrl.envs.config import EnvConfig
from twinrl.envs.games import ROWS, STATUS, TOTALS, GameSpace, Status
from twinrl.envs.stepping import Environments, Step


def open_environments(config: EnvConfig, count: int, seed: int, first: int = 0) -> Environments:
    """Return copies of any environment, not yet started. The arguments are those of `Environments`."""
    envs = Environments(config, count, seed, first, start=False)
    return AgentRows(envs) if isinstance(envs.observation_space, GameSpace) else envs


class AgentRows(Environments):
    """Row `copy * agents + agent` is that agent in that copy, in every array.

    Each row gets an action at each step, and only those in `acts` are used. A step is `taken` in the rows whose
    transition it completes; that transition began with the row's last turn. An agent that is not in play shows
    another's row, so that the model reads only what it could meet.

    Args:
        games: Copies of a `Game`, which this steps and closes.

    Attributes:
        acts: `[count]` booleans: the rows whose turn it is.
        waits: `[count]` booleans: the rows that have acted, and still show what they acted on.
        new_games: `[copies]` booleans: where the last step has ended a game, and begun another.
        final_returns: `[copies, agents]`: those of the games that it has ended.
    """

    def __init__(self, games: Environments) -> None:
        assert isinstance(games.observation_space, GameSpace)
        self._games = games
        self._space = space = games.observation_space
        self.agents = space.agents
        self.is_turn_based = space.is_turn_based
        self.config, self.copies, self.why_fresh = games.config, games.copies, games.why_fresh
        self.goals = self.stacking = None
        self.observation_space = space.agents.observation_space(space.state)
        self.action_space = space.agents.actions.space
        self._shape = (games.count, len(space.agents.names))
        self.count = games.count * len(space.agents.names)
        self._agent_of_row = np.tile(np.arange(self._shape[1]), games.count)
        self.steps = 0

    @property
    def steps_per_copy(self) -> int:
        return self._games.steps_per_copy

    def start(self, mask_size: int | None = None) -> None:
        self._games.start(mask_size)
        self._show()

    def step(self, actions: Any) -> Step:
        layout = self._space.agents.actions
        joint = [np.reshape(x, (*self._shape, *np.shape(x)[1:])) for x in layout.flatten(actions)]
        self.steps += self._games.count
        step = self._games.step(layout.nest(joint))
        self._show()
        status = step.next_obs[STATUS].reshape(self.count, -1)
        taken, terminated, truncated = status[:, Status.COMPLETED :].T.copy()
        rewards = np.where(taken, step.next_obs[TOTALS][:, 0].ravel(), 0.0)
        if (limit := self.config.reward_clip) is not None:
            rewards = np.clip(rewards, -limit, limit)
        self.new_games = step.terminated | step.truncated
        self.final_returns = step.next_obs[TOTALS][:, 1]

        has_ends = step.has_ends or bool(np.count_nonzero(terminated | truncated))
        next_obs, next_masks = self.observations, self.masks
        if has_ends:
            next_obs, next_masks = self._rows(step.next_obs, step.next_masks, taken)
        by_agent = [
            {f"return/{name}": total for name, total in zip(self._space.agents.names, returns, strict=True)}
            for returns in self.final_returns[self.new_games].tolist()
        ]
        metrics = [own | each for own, each in zip(step.episode_metrics, by_agent, strict=True)]
        return Step(
            next_obs, next_masks, rewards, terminated, truncated, step.episodes, taken, metrics, (), has_ends
        )

    def call(self, call: MethodCall) -> list[Any]:
        return self._games.call(call)

    def snapshot(self, longest: int | None = None) -> dict[str, Any]:
        return self._games.snapshot(longest)

    def restore(self, snapshot: dict[str, Any], calls: Sequence[MethodCall] = ()) -> list[int]:
        fresh = self._games.restore(snapshot, calls)
        self.steps = self._games.steps
        self._show()
        rows: list[int] = np.arange(self.count).reshape(self._shape)[fresh].ravel().tolist()
        return rows

    def _show(self) -> None:
        status = self._games.observations[STATUS].reshape(self.count, -1)
        self.acts, self.waits, self.starts = status[:, : Status.COMPLETED].T.copy()
        self.observations, self.masks = self._rows(
            self._games.observations, self._games.masks, self.acts | self.waits
        )

    def _rows(self, joint: Any, masks: Array | None, is_own: Array) -> tuple[Any, Array | None]:
        """Return the observations and masks of all rows. One that is not its own repeats the first row that is."""
        source: Any = slice(None)
        if not is_own.all() and is_own.any():
            source = np.where(is_own, np.arange(self.count), is_own.argmax())

        def rows(x: Array) -> Array:
            return x.reshape(self.count, *x.shape[2:])[source]  # type: ignore[no-any-return]

        layout = self._space.row
        obs = layout.nest([rows(x) for x in layout.flatten(joint[ROWS])])
        return obs | {AGENT: self._agent_of_row[source].copy()}, None if masks is None else rows(masks)
