"""Environments whose every number says where it came from."""

import os
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Observes `[step, last action]` in one reused array, and pays the step's number."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, length=3, end="terminated", fault=None, render_mode=None):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = spaces.Discrete(3)
        self.length, self.end, self.fault, self.render_mode = length, end, fault, render_mode
        self.buffer = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.buffer[:] = 0, 0
        return self.buffer, {}

    def step(self, action):
        self.time += 1
        self.buffer[:] = self.time, action
        fault = self.fault if action == 2 else None
        if fault == "raise":
            raise KeyError("the simulator broke")
        if fault == "die":
            os._exit(7)
        if fault == "observation":
            self.buffer[1] = np.nan
        over = self.time >= self.length
        return (
            self.buffer[:1] if fault == "shape" else self.buffer,
            np.nan if fault == "reward" else self.time,
            over and self.end != "truncated",
            over and self.end != "terminated",
            {},
        )

    def render(self):
        return np.full((16, 24, 3), 60 * self.time, np.uint8)


class Nested(gym.Env):
    """A seeded random walk with nested spaces, which every part of the action moves."""

    def __init__(self, seeded=True):
        self.observation_space = spaces.Dict(
            at=spaces.Box(-np.inf, np.inf, (2,), np.float64),
            rest=spaces.Tuple([spaces.Discrete(9), spaces.Sequence(spaces.Box(-9, 9, (1,)))]),
        )
        self.action_space = spaces.Dict(
            {
                0: spaces.Box(-1, 1, (2,)),
                1: spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
            }
        )
        self.seeded = seeded

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if not self.seeded:
            self.np_random = np.random.default_rng()
        self.at, self.time = self.np_random.normal(size=2), 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.at = self.at + action[0] * action[1][0] + action[1][1] * self.np_random.normal(size=2)
        self.time += 1
        return self.observe(), self.at.sum(), self.time >= 8 or self.np_random.random() < 0.2, False, {}

    def observe(self):
        return {"at": self.at, "rest": (self.time, (np.ones(1, np.float32),) * (self.time % 3))}


class Screen(gym.Env):
    """Random pixels, in episodes of random length."""

    def __init__(self, shape=(6, 5, 3)):
        self.observation_space, self.action_space = (
            spaces.Box(0, 255, tuple(shape), np.uint8),
            spaces.Discrete(2),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.pixels(), {}

    def step(self, action):
        return self.pixels(), 0.0, *(self.np_random.random(2) < 0.1), {}

    def pixels(self):
        return self.np_random.integers(256, size=self.observation_space.shape, dtype=np.uint8)


class Told(gym.Env):
    """Gives the mask, the final observation and the reward that it is told to, in episodes of one step."""

    observation_space, action_space, stacking = spaces.Discrete(3), spaces.Discrete(3), "crates"

    def __init__(self, mask=None, masked_at_first=True, final=0, reward=0):
        self.info = {} if mask is None else {"action_mask": mask}
        self.first, self.final, self.reward = self.info if masked_at_first else {}, final, reward

    def reset(self, *, seed=None, options=None):
        self.first, first = self.info, self.first
        return 0, first

    def step(self, action):
        return self.final, self.reward, True, False, self.info


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


if "Counter-v0" not in gym.registry:
    gym.register("Counter-v0", Counter)
