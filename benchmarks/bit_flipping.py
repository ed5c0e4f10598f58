"""The bit-flipping task of Andrychowicz et al. (2017)."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class BitFlipping(gym.Env):
    """Flip one bit in each step, until all match the goal. Each other step costs 1, and there are `bits` steps."""

    def __init__(self, bits: int = 20) -> None:
        row = spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict(observation=row, achieved_goal=row, desired_goal=row)
        self.action_space = spaces.Discrete(bits)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._bits, self._goal = self.np_random.integers(2, size=(2, self.action_space.n), dtype=np.int8)
        self._steps = 0
        return self._observe(), {}

    def step(self, action: int) -> Any:
        self._bits[action] ^= 1
        self._steps += 1
        is_solved = bool(self.compute_terminated(self._bits, self._goal, {}))
        is_late = self._steps >= self.action_space.n
        return self._observe(), is_solved - 1.0, is_solved, is_late, {"is_success": is_solved}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(axis=-1)

    def _observe(self) -> dict[str, np.ndarray]:
        return {
            "observation": self._bits.copy(),
            "achieved_goal": self._bits.copy(),
            "desired_goal": self._goal,
        }
