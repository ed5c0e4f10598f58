"""Noise that is correlated in time has the stated size and correlation, and reaches the actions."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import twinrl
from twinrl.training.experience.action_noise import ActionNoise, colored_noise


@pytest.mark.parametrize("exponent", [0, 1, 2])
def test_colored_noise_is_standard_normal_with_the_stated_spectrum(exponent):
    noise = colored_noise(np.random.default_rng(0), exponent, 256, (4000,))
    assert noise.std() == pytest.approx(1, abs=0.03)
    power = (np.abs(np.fft.rfft(noise, axis=0)) ** 2).mean(axis=1)
    assert power[4] / power[40] == pytest.approx(10.0**exponent, rel=0.1)


class Still(gym.Env):
    """It only notes its actions."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-4, 4, (1,))

    def __init__(self, taken):
        self.taken = taken

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.taken.append(action[0])
        return np.zeros(1, np.float32), 0.0, False, False, {}


def actions_of(algorithm):
    taken = []
    config = {"env": lambda: Still(taken), "algorithm": algorithm, "steps": 2048, "evaluation": False}
    twinrl.train(config | {"model": {"encoder": {"type": "mlp", "hidden": []}}}, "torch", progress=False)
    return np.array(taken)


def correlation(actions):
    return np.corrcoef(actions[:-1], actions[1:])[0, 1]


UNTRAINED = {"learning_starts": 0, "train_every": 10_000}


@pytest.mark.parametrize(
    "algorithm",
    [{"type": "ppo", "num_envs": 1, "rollout_steps": 2048, "epochs": 1}, {"type": "sac", **UNTRAINED}],
)
def test_colored_noise_makes_a_policys_actions_persist(algorithm):
    assert abs(correlation(actions_of(algorithm | {"noise_color": "white"}))) < 0.1
    assert correlation(actions_of(algorithm | {"noise_color": "pink"})) > 0.6


def test_colored_noise_makes_discrete_choices_persist_and_keeps_their_odds():
    actions = spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(1)])
    model = twinrl.build({}, spaces.Discrete(1), actions, "numpy")
    noise = ActionNoise(model.plan, 1.0, num_envs=200, seed=0).draw(np.random.default_rng(0), 0, steps=100)
    choice = (np.log([0.6, 0.3, 0.1]) + noise[..., :3]).argmax(-1)
    assert np.bincount(choice.ravel()) / choice.size == pytest.approx([0.6, 0.3, 0.1], abs=0.04)
    assert (noise[..., 3] < 0.2).mean() == pytest.approx(0.2, abs=0.04)
    assert (choice[1:] == choice[:-1]).mean() > 0.7  # White noise gives 0.46.


@pytest.mark.parametrize(("kind", "expected"), [("gaussian", 0), ("ornstein_uhlenbeck", 0.85)])
def test_action_noise_has_its_deviation_in_units_of_the_range(kind, expected):
    actions = actions_of({"type": "td3", "action_noise": {"type": kind, "std": 0.2}, **UNTRAINED})
    assert actions.std() == pytest.approx(0.2 * 4, rel=0.15)
    assert correlation(actions) == pytest.approx(expected, abs=0.06)
