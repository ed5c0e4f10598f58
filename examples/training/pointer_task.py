"""A task whose actions change at every step. Importing this file registers PickNearest-v0."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class PickNearest(gym.Env):
    """Each step offers a new goal and 2 to 6 new points. Picking the point nearest to the goal earns 1.

    Over an episode's 20 steps the best return is 20. A random pick earns 20 * mean(1/2, ..., 1/6) = 5.8.
    """

    MOST_POINTS = 6

    def __init__(self) -> None:
        point = spaces.Box(-1, 1, (2,))
        self.observation_space = spaces.Dict(goal=point, points=spaces.Sequence(point, stack=True))
        self.action_space = spaces.Discrete(self.MOST_POINTS)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        return self._offer(), {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        reward = float(action == self._nearest)
        return self._offer(), reward, False, False, {}

    def _offer(self) -> dict:
        count = self.np_random.integers(2, self.MOST_POINTS, endpoint=True)
        goal = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        points = self.np_random.uniform(-1, 1, (count, 2)).astype(np.float32)
        self._nearest = np.linalg.norm(points - goal, axis=1).argmin()
        return {"goal": goal, "points": points}


gym.register("PickNearest-v0", PickNearest, max_episode_steps=20)
