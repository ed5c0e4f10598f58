"""Vector environments that are not Gymnasium's own."""

from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode


class Native(gym.vector.VectorEnv):
    """Keeps its copies to itself, as a simulator with a vector form of its own does."""

    def __init__(self, makers, mode=AutoresetMode.NEXT_STEP):
        self._hidden = hidden = gym.vector.SyncVectorEnv(makers, autoreset_mode=mode)
        self.num_envs, self.metadata = hidden.num_envs, dict(hidden.metadata)
        self.observation_space, self.action_space = hidden.observation_space, hidden.action_space
        self.single_observation_space = hidden.single_observation_space
        self.single_action_space = hidden.single_action_space
        if hidden.envs[0].has_wrapper_attr("action_masks"):
            self.action_masks = self._masks

    @gym.vector.VectorEnv.np_random.setter
    def np_random(self, generator):
        self._hidden.set_attr("np_random", generator)

    def _masks(self):
        copies = [copy.unwrapped for copy in self._hidden.envs]
        return [None if copy.is_terminal else copy.action_masks() for copy in copies]

    def reset(self, *, seed=None, options=None):
        return self._hidden.reset(seed=seed, options=options)

    def step(self, actions):
        return self._hidden.step(actions)


class OlderStyle(Native):
    """As before Gymnasium 1.0: it resets in the same step, names no mode, and has the older keys in `info`."""

    def __init__(self, makers, final_key="final_observation"):
        super().__init__(makers, AutoresetMode.SAME_STEP)
        self.metadata, self._final_key = {}, final_key

    def step(self, actions):
        *results, info = super().step(actions)
        if "final_obs" in info:
            final_obs, columns = info.pop("final_obs"), info.pop("final_info")
            keys = [key for key in columns if not key.startswith("_")]
            rows = [
                {key: columns[key][row] for key in keys if columns[f"_{key}"][row]} if ended else None
                for row, ended in enumerate(info.pop("_final_obs"))
            ]
            if self._final_key:
                info |= {self._final_key: final_obs, "final_info": np.array(rows, object)}
        return *results, info


class SeededAsMade(Native):
    """CartPoles whose `reset` ignores its seed."""

    def __init__(self, seed=42):
        super().__init__([lambda: gym.make("CartPole-v1")] * 2)
        self._hidden.reset(seed=seed)

    def reset(self, *, seed=None, options=None):
        return self._hidden.reset()


class PoolConfig(NamedTuple):
    num_envs: int
    seed: int
    env_seed: list


class PoolSpec:
    def __init__(self, config):
        self.config = config


class PoolMixin:
    __module__ = "envpool.python.envpool"


class Pool(PoolMixin, SeededAsMade):
    """As EnvPool's classes are: made from a spec, whose `config` holds the seed."""

    def __init__(self, spec):
        super().__init__(spec.config.seed)
        self.spec = spec


def make_pool(**options):
    return Pool(PoolSpec(PoolConfig(2, options.get("seed", 42), [])))
