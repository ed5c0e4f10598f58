"""A run finds the size of its returns, whatever they are, and its model gives values in the rewards' own units."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import twinrl
from tests.training.cases import DQN, SAC
from twinrl.training.additions.peaks import Peaks, ReturnPeaks
from twinrl.training.config.online import read_config
from twinrl.training.runs import RunFolder
from twinrl.training.session import session


class Arms(gym.Env):
    """One decision. Each arm pays one of its amounts, at random."""

    observation_space = spaces.Discrete(1)

    def __init__(self, *amounts):
        self.amounts, self.action_space = amounts, spaces.Discrete(len(amounts))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(self.np_random.choice(self.amounts[action])), True, False, {}


def outputs_after(algorithm, amounts, steps, **settings):
    config = {"env": functools.partial(Arms, *amounts), "algorithm": algorithm, "evaluation": False}
    model = twinrl.train(config | settings, "torch", steps=steps, progress=False)
    return {name: x[0] for name, x in twinrl.predict(model, np.array([0])).items()}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_ppo_tells_101_from_100(seed):
    outputs = outputs_after("ppo", ([100], [101]), 12_000, seed=seed)
    assert outputs["dist_inputs"][1] - outputs["dist_inputs"][0] > np.log(99)
    assert outputs["value"] == pytest.approx(101, abs=0.5)


@pytest.mark.slow
def test_atoms_with_no_range_cover_the_returns():
    outputs = outputs_after("dqn", ([15], [0, 200]), 4000, model={"head": {"num_atoms": 51}})
    assert_allclose(outputs["q_values"], [15, 100], rtol=0.2)


def test_a_written_range_of_atoms_is_in_the_rewards_own_units(tmp_path):
    head = {"num_atoms": 5, "v_min": 0, "v_max": 200}
    config = {"env": "CartPole-v1", "algorithm": DQN, "model": {"head": head}, "evaluation": False}
    assert not twinrl.train(config, "torch", tmp_path, steps=32, progress=False).spec.scale_values
    assert RunFolder.read_config(tmp_path)["algorithm"]["normalize_rewards"] is False


def test_a_fixed_temperature_is_in_the_rewards_own_units(tmp_path):
    algorithm = SAC | {"temperature": 0.2, "learn_temperature": False}
    twinrl.train(
        {"env": "Pendulum-v1", "algorithm": algorithm, "evaluation": False}, "torch", tmp_path, steps=8
    )
    assert RunFolder.read_config(tmp_path)["algorithm"]["normalize_rewards"] is False


@pytest.mark.parametrize("head", [{}, {"dueling": True, "noisy": True}, {"quantiles": 3, "hidden": [4]}])
def test_a_change_of_scale_leaves_the_values_as_they_were(head):
    config = read_config(
        {"env": "CartPole-v1", "algorithm": DQN, "model": {"head": head}, "evaluation": False}
    )
    rows = np.random.default_rng(0).normal(size=(5, 4))
    with session(config.replace(steps=64), "torch", None, None) as started:
        started.run(show_progress=False)
        state = started.trainer.state
        before, scale = twinrl.predict(state.model(), rows)["q_values"], state.value_scale
        started.trainer.additions[-1]._scale.fit(1000 * scale)
        assert state.value_scale > 100 * scale
        assert_allclose(twinrl.predict(state.model(), rows)["q_values"], before, atol=1e-5 * scale)


def test_one_freak_does_not_set_the_height_but_a_second_does():
    peaks = Peaks()
    assert peaks.height() == 0
    peaks.add(np.array([0.0, 7.0, 0.0]))
    assert peaks.height() == 7
    peaks.add(np.array([1e6, 3.0]))
    assert (peaks.height(), peaks.height(unfinished=np.array([2e6]))) == (7, 1e6)


@pytest.mark.parametrize(("terminated", "height"), [(True, 1.5), (False, 2.0)])
def test_a_time_limit_counts_as_the_value_that_is_bootstrapped_past_it(terminated, height):
    peaks = ReturnPeaks(1, gamma=0.5)
    for ends in (False, True):
        peaks.add(np.ones((1, 1)), *np.array([[[ends]], [[ends and terminated]], [[True]]]))
    assert peaks.height() == height
