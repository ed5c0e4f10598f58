"""Small tasks, each of which needs one feature: memory, routing or curiosity.

Importing this file registers CartPoleNoVelocity-v0, TwoWayCartPole-v0 and SparseMaze-v0.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv


class HideVelocities(gym.ObservationWrapper):
    """CartPole with the cart's position and the pole's angle alone. Balancing it takes a memory."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        space = env.observation_space
        self.observation_space = spaces.Box(space.low[::2], space.high[::2])

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[::2]


class TwoWays(gym.Wrapper):
    """In task 1 the two actions are swapped. Each episode draws its task, unless `task` fixes it."""

    def __init__(self, env: gym.Env, task: int | None = None) -> None:
        super().__init__(env)
        self.observation_space = spaces.Dict(state=env.observation_space, task=spaces.Discrete(2))
        self._fixed = task

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        state, info = self.env.reset(seed=seed, options=options)
        self._task = int(self.np_random.integers(2)) if self._fixed is None else self._fixed
        return {"state": state, "task": self._task}, info

    def step(self, action: int) -> tuple[Any, ...]:
        state, *rest = self.env.step(action ^ self._task)
        return {"state": state, "task": self._task}, *rest


class SparseMaze(gym.Env):
    """The only reward is 1, for reaching G from S. The observation is the number of the agent's cell."""

    ROWS = (
        "###############",
        "#S..#.....#...#",
        "#...#.###.#.#.#",
        "#.....#...#.#.#",
        "###.###.###.#.#",
        "#...#.......#.#",
        "#.#####.#####.#",
        "#...#...#G....#",
        "###############",
    )
    CELLS, WIDTH = "".join(ROWS), len(ROWS[0])
    MOVES = (-WIDTH, 1, WIDTH, -1)

    def __init__(self) -> None:
        self.observation_space, self.action_space = spaces.Discrete(len(self.CELLS)), spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self._cell = self.CELLS.index("S")
        return self._cell, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        if self.CELLS[self._cell + self.MOVES[action]] != "#":
            self._cell += self.MOVES[action]
        arrived = self.CELLS[self._cell] == "G"
        return self._cell, float(arrived), arrived, False, {}


def cartpole_no_velocity(render_mode: str | None = None) -> gym.Env:
    return HideVelocities(CartPoleEnv(render_mode=render_mode))


def two_way_cartpole(task: int | None = None, render_mode: str | None = None) -> gym.Env:
    return TwoWays(CartPoleEnv(render_mode=render_mode), task)


gym.register("CartPoleNoVelocity-v0", cartpole_no_velocity, max_episode_steps=500)
gym.register("TwoWayCartPole-v0", two_way_cartpole, max_episode_steps=500)
gym.register("SparseMaze-v0", SparseMaze, max_episode_steps=100)
