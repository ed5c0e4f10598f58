"""A task for an asymmetric actor-critic. Importing this file registers GustyDocking-v0."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class GustyDocking(gym.Env):
    """A boat on a line of 11 cells moves left, stays or moves right. Each of 20 steps at the dock earns 1.

    `sensors` holds the boat's and the dock's places, which is all that the best policy needs. `gust` is what
    only a simulator knows: a bonus of -3 or 3 that every reward of the episode gets, with its sign turned after
    10 steps. It adds up to 0, but it swamps the advantages unless the critic sees it, and the `clock`.
    """

    REACH = 5
    STEPS = 20
    GUST = 3.0

    def __init__(self) -> None:
        self.observation_space = spaces.Dict(
            sensors=spaces.Box(-1, 1, (2,)), gust=spaces.Box(-1, 1, (1,)), clock=spaces.Box(0, 1, (1,))
        )
        self.action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self._boat, self._dock = self.np_random.integers(-self.REACH, self.REACH + 1, size=2).tolist()
        self._gust_sign = float(self.np_random.choice([-1, 1]))
        self._time = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        self._boat = max(-self.REACH, min(self._boat + int(action), self.REACH))
        first_half = self._time < self.STEPS // 2
        bonus = self.GUST * (self._gust_sign if first_half else -self._gust_sign)
        self._time += 1
        return self._observe(), (self._boat == self._dock) + bonus, self._time == self.STEPS, False, {}

    def _observe(self) -> dict:
        return {
            "sensors": np.float32([self._boat, self._dock]) / self.REACH,
            "gust": np.float32([self._gust_sign]),
            "clock": np.float32([self._time / self.STEPS]),
        }


gym.register("GustyDocking-v0", GustyDocking)
