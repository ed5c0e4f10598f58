"""What a run learns does not depend on the units of its observations, actions and rewards."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import twinrl
from tests.training.cases import CURIOUS
from twinrl.training.runs import read_metrics

OBSERVATION_SCALE, OBSERVATION_SHIFT = np.array([1e-6, 1e4, 3.0]), np.array([2e-6, -7e4, 1000.0])
ACTION_SCALE, ACTION_SHIFT = np.array([7.0, 1e3]), np.array([23.0, 0.0])


class Drift(gym.Env):
    """Steer a point to the origin. The third number that it shows never changes. The first steps pay nothing."""

    def __init__(self, discrete=False, other_units=False, reward_scale=1.0, silent_steps=0):
        self.show = (OBSERVATION_SCALE, OBSERVATION_SHIFT) if other_units else (np.ones(3), np.zeros(3))
        self.take = (ACTION_SCALE, ACTION_SHIFT) if other_units else (np.ones(2), np.zeros(2))
        self.reward_scale, self.silent_steps = reward_scale, silent_steps
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
        radius, centre = self.take
        box = spaces.Box(centre - radius, centre + radius, dtype=np.float64)
        self.action_space = spaces.Discrete(3) if discrete else box

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = self.np_random.normal(size=2), 0
        return self.observe(), {}

    def step(self, action):
        push = (action - self.take[1]) / self.take[0] if np.ndim(action) else action - 1.0
        self.place, self.time = self.place + 0.3 * push, self.time + 1
        self.silent_steps -= 1
        reward = self.reward_scale * (self.silent_steps < 0) * (1 - np.abs(self.place).sum())
        return self.observe(), reward, abs(self.place[0]) > 2.5, self.time == 12, {}

    def observe(self):
        return np.append(self.place, 0.5) * self.show[0] + self.show[1]


ROLLOUT = {"type": "ppo", "num_envs": 2, "rollout_steps": 32, "batch_size": 32, "epochs": 2}
REPLAY = {"batch_size": 16, "learning_starts": 40, "train_every": 8, "updates": 2}
CRITIC = {"critic": {"hidden": [16]}}
SMALL = {"encoder": {"type": "mlp", "hidden": [16]}}
MEMORY = SMALL | {"memory": {"type": "gru", "size": 8, "prev_actions": 1, "prev_rewards": 1}}
RUNS = {
    "ppo": (ROLLOUT, SMALL, {}),
    "ppo, discrete": (ROLLOUT, None, {"discrete": True}),
    "ppo, with memory": (ROLLOUT, MEMORY, {}),
    "ppo, curious": (ROLLOUT | {"curiosity": CURIOUS}, SMALL, {"silent_steps": 40}),
    "dqn": ({"type": "dqn", **REPLAY}, None, {"discrete": True}),
    "dqn, atoms": ({"type": "dqn", **REPLAY}, SMALL | {"head": {"num_atoms": 11}}, {"discrete": True}),
    "dqn, quantiles": ({"type": "dqn", **REPLAY}, SMALL | {"head": {"quantiles": 5}}, {"discrete": True}),
    "sac": ({"type": "sac", **REPLAY, **CRITIC}, SMALL, {}),
    "sac, discrete": ({"type": "sac", **REPLAY, **CRITIC}, SMALL, {"discrete": True}),
    "sac, no reward at first": ({"type": "sac", **REPLAY, **CRITIC}, SMALL, {"silent_steps": 100}),
    "td3": ({"type": "td3", **REPLAY, **CRITIC}, SMALL, {}),
    "td3, curious": ({"type": "td3", **REPLAY, **CRITIC, "curiosity": CURIOUS}, SMALL, {"silent_steps": 100}),
}


def assert_same_policy(plain, other, reward_scale):
    """Compare two models on the same states, each in its own units."""
    states = np.c_[np.random.default_rng(0).normal(size=(20, 2)), np.full(20, 0.5)]
    shown = states * OBSERVATION_SCALE + OBSERVATION_SHIFT
    expected = twinrl.Policy(plain).step(states, deterministic=True).action
    found = twinrl.Policy(other).step(shown, deterministic=True).action
    assert_allclose(found if found.ndim == 1 else (found - ACTION_SHIFT) / ACTION_SCALE, expected, atol=1e-6)
    if plain.spec.memory is None:
        outputs, other_outputs = twinrl.predict(plain, states), twinrl.predict(other, shown)
        for name in {"value", "q_values", "quantiles"} & outputs.keys():
            assert_allclose(other_outputs[name] / reward_scale, outputs[name], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_the_same_run_in_other_units(name, tmp_path):
    algorithm, model, options = RUNS[name]
    reward_scale = 1e-7 if "dqn" in name else 1e5

    def train(folder, **units):
        env = functools.partial(Drift, **options, **units)
        config = {"env": env, "algorithm": algorithm, "model": model, "dtype": "float64", "evaluation": False}
        return twinrl.train(config | {"log_every": 64}, "torch", tmp_path / folder, steps=320, progress=False)

    assert_same_policy(
        train("plain"), train("other", other_units=True, reward_scale=reward_scale), reward_scale
    )
    plain, other = read_metrics(tmp_path / "plain"), read_metrics(tmp_path / "other")
    assert_allclose(other["return"][1] / reward_scale, plain["return"][1], atol=1e-5)
    for metric in {"curiosity_bonus"} & plain.keys():
        assert_allclose(other[metric], plain[metric], rtol=1e-5)
