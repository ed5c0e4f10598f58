"""Environments small enough to learn in a second."""

import copy
import os
import signal

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Toy(gym.Env):
    """Episodes of `length` steps. A subclass gives `observe` and `reward`."""

    observation_space, action_space, length, cut_off = spaces.Discrete(2), spaces.Discrete(2), 1, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, int(self.np_random.integers(2))
        return self.observe(), self.info()

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = float(self.reward(action))
        self.time += 1
        over = self.time >= self.length
        return self.observe(), reward, over and not self.cut_off, over and self.cut_off, self.info()

    def info(self):
        return {}

    def observe(self):
        return self.cue

    def reward(self, action):
        return action == self.cue


class Recall(Toy):
    """The cue is shown at the first step, and must be given at the third."""

    observation_space, length = spaces.Discrete(3), 3

    def observe(self):
        return self.cue if self.time == 0 else 2

    def reward(self, action):
        return self.time == 2 and action == self.cue


class RecallAndAim(Recall):
    """The cue must be given as -1 or 1."""

    action_space = spaces.Box(-1, 1, (1,))

    def reward(self, action):
        return self.time == 2 and 1 - abs(action[0] - 2 * self.cue + 1) / 2


class Aim(Toy):
    """The best action is 1.5 or 3.5, by the cue, which is far from 0 in the observation."""

    observation_space, action_space = spaces.Box(0, 2000, (1,)), spaces.Box(1, 4, (1,))

    def observe(self):
        return np.array([1000 + 100 * self.cue], np.float32)

    def reward(self, action):
        return 1 - abs(action[0] - 1.5 - 2 * self.cue)


class Masked(Toy):
    """The action that the cue names is illegal; of the other two, the higher pays."""

    action_space = spaces.Discrete(3, start=-1)

    def info(self):
        return {"action_mask": np.array([1, self.cue, 1 - self.cue], np.int8)}

    def reward(self, action):
        assert self.info()["action_mask"][action + 1], "an illegal action"
        return action >= 0


class Endless(Toy):
    """Pays 1 at every step until a time limit, so its value is 1 / (1 - gamma)."""

    observation_space, length, cut_off = spaces.Discrete(1), 2, True

    def observe(self):
        return 0

    def reward(self, action):
        return 1


class Counter(Toy):
    """Shows the number of its step, from 10 times that of its episode; pays that number. Odd episodes are cut off."""

    observation_space = spaces.Dict(count=spaces.Box(0, 10_000, (1,)), twice=spaces.Box(0, 20_000, (1,)))
    length, episode = 3, -1

    def __init__(self, action_space=Toy.action_space):
        self.action_space, self.actions = action_space, {}

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.cut_off = self.episode % 2 == 1
        return super().reset(seed=seed)

    def observe(self):
        count = np.float32([10 * self.episode + self.time])
        return {"count": count, "twice": 2 * count}

    def reward(self, action):
        self.actions[10 * self.episode + self.time] = action
        return 10 * self.episode + self.time


class Corridor(Toy):
    """Pays nothing. An action moves one place to the left or to the right."""

    observation_space, length, cut_off = spaces.Discrete(4), 8, True

    def observe(self):
        self.place = self.place if self.time else 0
        return self.place

    def reward(self, action):
        self.place = int(np.clip(self.place + 2 * action - 1, 0, 3))
        return 0


class Noisy(Toy):
    """Random observations and rewards in any spaces, in episodes that end in both ways."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        draw = int(self.np_random.integers(2**30))
        self.observation_space.seed(draw)
        self.length, self.cut_off = 3 + draw % 7, draw % 2 == 0
        return super().reset()

    def observe(self):
        observation = self.observation_space.sample()
        if isinstance(observation, dict) and "legal" in observation:
            observation["legal"][[0, -1]] = 1
        return observation

    def reward(self, action):
        return self.np_random.normal() + spaces.flatten(self.action_space, action)[0]


class Faulty(gym.Wrapper):
    """CartPole, with a fault at its own step `at` for as long as the variable FAULT names one."""

    def __init__(self, at=70):
        super().__init__(gym.make("CartPole-v1"))
        self.steps_left = at

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.steps_left -= 1
        fault = os.environ.get("FAULT") if self.steps_left == 0 else None
        if fault == "raise":
            raise OSError("the simulator is gone")
        if fault in ("SIGKILL", "SIGTERM", "SIGINT") and os.environ.get("FAULTY_RANK") == _rank():
            os.kill(os.getpid(), getattr(signal, fault))
        if fault == "observation":
            observation[0] = np.nan
        return observation, {"reward": np.nan, "huge": 1e38}.get(fault, reward), *rest


def _rank():
    return os.environ.get("RANK") or os.environ.get("TF_CONFIG", "").rstrip("}")[-1:] or None


class Unrepeatable(Toy):
    """Ignores its seed."""

    observation_space, length = spaces.Box(0, 1, (1,)), 1000

    def observe(self):
        return np.random.default_rng().random(1, np.float32)


class Shop(Toy):
    """One to three offers; the one that is taken pays if none is higher."""

    observation_space = spaces.Dict(day=spaces.Discrete(1), offers=spaces.Sequence(spaces.Box(0, 1, (1,))))
    action_space = spaces.Discrete(3)

    def observe(self):
        self.offers = self.np_random.permutation([0.0, 0.5, 1.0])[: self.np_random.integers(1, 4)]
        return {"day": 0, "offers": tuple(self.offers[:, None].astype(np.float32))}

    def reward(self, action):
        return self.offers[action] == self.offers.max()
