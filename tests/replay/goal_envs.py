"""Small environments with goals, each of which gets one thing about the convention in its own way."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

_PLACE = spaces.Box(-np.inf, np.inf, (2,))


class Count(gym.Env):
    """Its place is `(episode, step)`, whatever the agent does. The real goal is never reached.

    Reaching a goal pays 10 and ends the episode. Each step also costs its `info["cost"]`, which is its number.
    Episode `n` has `lengths[n]` steps, round and round. The odd ones end in a fall, and the even ones at a limit.
    """

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(observation=_PLACE, achieved_goal=_PLACE, desired_goal=_PLACE)

    def __init__(self, lengths=(5, 1, 1, 7)):
        self.lengths = lengths
        self._info = {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.steps = int(self.np_random.integers(1 << 20)), 0
        self._info["cost"] = np.nan  # It is the dict that the last step gave.
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        obs = self.observe()
        self._info["cost"] = np.float32(self.steps)
        reward = self.compute_reward(obs["achieved_goal"], obs["desired_goal"], self._info)
        is_over = self.steps == self.lengths[self.episode % len(self.lengths)]
        falls = is_over and self.episode % 2 == 1
        return obs, reward, falls, is_over and not falls, self._info

    def observe(self):
        place = np.array([self.episode, self.steps], np.float32)
        return {"observation": place, "achieved_goal": place, "desired_goal": np.float32([-1, -1])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 10.0 * np.array_equal(achieved_goal, desired_goal) - info["cost"]

    def compute_terminated(self, achieved_goal, desired_goal, info):
        """On a batch it gives one answer for all rows, as PointMaze's does."""
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.5)


class Flip(gym.Env):
    """Flip bits until all match the goal, which pays `unit` and ends the episode. It has no `compute_terminated`."""

    def __init__(self, bits=4, unit=1.0, ends=True):
        row = spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict(achieved_goal=row, desired_goal=row)
        self.action_space = spaces.Discrete(bits)
        self.unit, self.ends = unit, ends

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.action_space.n), dtype=np.int8)
        self.steps = 0
        return {"achieved_goal": self.bits, "desired_goal": self.goal}, {}

    def step(self, action):
        self.bits[action] ^= 1
        self.steps += 1
        reward = self.compute_reward(self.bits, self.goal, {})
        obs, is_late = {"achieved_goal": self.bits, "desired_goal": self.goal}, self.steps == len(self.bits)
        return obs, reward, bool(reward) and self.ends, is_late, {"is_success": bool(reward)}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.unit * (achieved_goal == desired_goal).all(axis=-1)

    def set_unit(self, unit):
        self.unit = unit


class FlipWithEnds(Flip):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=-1) & self.ends


class Kitchen(gym.Env):
    """A point moves on a line. Goals are dicts, and the environment counts the calls of `compute_reward`."""

    action_space = spaces.Box(-1, 1, (1,))
    _GOAL = spaces.Dict(door=spaces.Box(-99, 99, (1,), np.float64))
    observation_space = spaces.Dict(achieved_goal=_GOAL, desired_goal=_GOAL)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps, self.verdicts = self.np_random.normal(size=1), 0, []
        return self.observe(), {}

    def step(self, action):
        assert len(self.verdicts) == self.steps, "relabelling has changed a training environment"
        self.place, self.steps = self.place + action, self.steps + 1
        obs = self.observe()
        reward = self.compute_reward(obs["achieved_goal"], obs["desired_goal"], {})
        return obs, reward, False, self.steps == 6, {"opaque": object(), "names": {"door"}}

    def observe(self):
        return {"achieved_goal": {"door": self.place}, "desired_goal": {"door": np.array([2.0])}}

    def compute_reward(self, achieved_goal, desired_goal, info):
        self.verdicts.append(-np.linalg.norm(achieved_goal["door"] - desired_goal["door"]))
        return self.verdicts[-1]

    def compute_terminated(self, achieved_goal, desired_goal, info):
        raise NotImplementedError
