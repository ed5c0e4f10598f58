"""Several agents as a plain environment, in which each step is one agent's decision.

Whatever plays one episode at a time uses this form: evaluating, checking, and trying an exported file.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from twinrl.core.spaces.agents import AGENT, MASK
from twinrl.envs.games import Game, Status

SINCE_LAST_TURN = "twinrl.since_last_turn"
"""The entry of `info` with the rewards since the present agent's last action. None if it has not acted yet."""


class Turns(gym.Wrapper[Any, Any, Any, Any]):
    """The agents of a parallel environment decide one after another, and it is stepped after the last.

    Attributes:
        agent: The index of the agent whose observation is shown.
        weights: `[agents]`: what each one's reward counts for. It is the mean unless this is changed.
    """

    def __init__(self, game: Game) -> None:
        super().__init__(game)
        self.game = game
        self.agents = agents = game.agents
        self.observation_space = agents.observation_space(game.observation_space.state)
        self.action_space = agents.actions.space
        self.weights = np.full(len(agents.names), 1 / len(agents.names))
        self.agent = 0
        self._actions = [np.zeros((len(agents.names), *x.shape), x.dtype) for x in agents.actions.fields]
        self._pads_choices = not agents.allowed.all()

    @property
    def turns_in_a_step(self) -> int:
        """How many decisions one step of the environment takes at most."""
        return 1 if self.game.observation_space.is_turn_based else len(self.agents.names)

    @property
    def since_last_turn(self) -> float | None:
        """As `SINCE_LAST_TURN`."""
        return None if self.game.status[self.agent, Status.BEGINS] else float(self.game.rewards[self.agent])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.game.reset(seed=seed)
        return self._begin_round({})

    def step(self, action: Any) -> Any:
        for rows, value in zip(self._actions, self.agents.actions.flatten(action, 0), strict=True):
            rows[self.agent] = value
        if self._later:
            obs, info = self._turn_of(self._later, {})
            return obs, 0.0, False, False, info
        before = self.game.returns.copy()
        _, _, terminated, truncated, info = self.game.step(self.agents.actions.nest(self._actions))
        obs, info = self._begin_round(info)
        return obs, float(self.weights @ (self.game.returns - before)), terminated, truncated, info

    def _begin_round(self, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return self._turn_of(self.game.acting or [self.agent], info)

    def _turn_of(self, agents: Sequence[int], info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Return the observation and the `info` of the first of `agents`. The others come next."""
        self.agent, *self._later = agents
        game = self.game
        obs = game.observation_space.row.nest([rows[self.agent].copy() for rows in game.rows])
        info = info | {SINCE_LAST_TURN: self.since_last_turn}
        if game.masks is not None or self._pads_choices:
            info[MASK] = (self.agents.allowed if game.masks is None else game.masks)[self.agent].copy()
        return obs | {AGENT: np.int64(self.agent)}, info
