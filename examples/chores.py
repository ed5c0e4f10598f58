"""A small environment with nested observations, an action mask and two tasks. Importing it registers `Chores-v0`."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SIZE = 5
MOVES = np.array([[-1, 0], [1, 0], [0, -1], [0, 1]])


class Chores(gym.Env):
    """Walk to the top left corner in task 0, and to the bottom right one in task 1. Walls mask moves."""

    def __init__(self):
        self.action_space = spaces.Discrete(4)
        self.observation_space = spaces.Dict(
            senses=spaces.Dict(
                image=spaces.Box(0, 255, (SIZE, SIZE, 1), np.uint8),
                position=spaces.Box(0, 1, (2,), np.float32),
            ),
            legal=spaces.MultiBinary(4),
            task=spaces.Discrete(2),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.task = int(self.np_random.integers(2))
        self.place = self.np_random.integers(1, SIZE - 1, 2)
        return self._observe(), {}

    def step(self, action):
        if not self._legal()[action]:
            raise ValueError(f"the move {action} leaves the room")
        self.place = self.place + MOVES[action]
        done = bool(np.all(self.place == self.task * (SIZE - 1)))
        return self._observe(), 1.0 if done else -0.05, done, False, {}

    def _legal(self):
        after = self.place + MOVES
        return np.all((after >= 0) & (after < SIZE), axis=1).astype(np.int8)

    def _observe(self):
        image = np.zeros((SIZE, SIZE, 1), np.uint8)
        image[tuple(self.place)] = 255
        senses = {"image": image, "position": (self.place / (SIZE - 1)).astype(np.float32)}
        return {"senses": senses, "legal": self._legal(), "task": self.task}


gym.register("Chores-v0", Chores, max_episode_steps=20)
