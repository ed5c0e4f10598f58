"""Nothing that an environment reuses or changes in place affects a run, an evaluation or a recording."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal, assert_equal

import twinrl
from tests.envs.probes import Counter
from tests.training.cases import DQN, PPO, SMALL, assert_same_run
from twinrl.envs import Environments, make_env

SHARED_OBS, SHARED_MASK, SHARED_INFO = {"at": np.zeros(2, np.float32)}, np.zeros(5, np.int8), {}


class Walk(gym.Env):
    """A random walk. A `thrifty` one shares its arrays and its info with all copies, and spoils each action."""

    observation_space = spaces.Dict(at=spaces.Box(-np.inf, np.inf, (2,)))
    action_space = spaces.MultiDiscrete([2, 3])

    def __init__(self, thrifty):
        self.thrifty = thrifty

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.time = self.np_random.normal(size=2), 0
        return self.observe()

    def step(self, action):
        self.at, self.time = self.at + action - 1, self.time + 1
        if self.thrifty:
            action[:] = 0
        obs, info = self.observe()
        return obs, self.at.sum(), False, self.time == 5, info

    def observe(self):
        mask = np.array([1, 1, 1, self.at[0] > 0, self.at[1] > 0], np.int8)
        if not self.thrifty:
            return {"at": self.at.astype(np.float32)}, {"action_mask": mask}
        SHARED_OBS["at"][:], SHARED_MASK[:], SHARED_INFO["action_mask"] = self.at, mask, SHARED_MASK
        return SHARED_OBS, SHARED_INFO


def walk(thrifty, **settings):
    return {"factory": lambda: Walk(thrifty), **settings}


@pytest.mark.parametrize("algorithm", [PPO, DQN], ids=["ppo", "dqn"])
def test_a_run_with_shared_arrays_is_the_run_without_them_even_across_a_resume(algorithm, tmp_path):
    config = {"algorithm": algorithm, "model": {"encoder": SMALL}, "evaluation": {"every": 32, "episodes": 1}}
    for thrifty in (False, True):
        run = tmp_path / str(thrifty)
        twinrl.train(config | {"env": walk(thrifty)}, "torch", run, steps=32)
        twinrl.train(config | {"env": walk(thrifty)}, resume=run, steps=64)
    assert_same_run(tmp_path / "False", tmp_path / "True")


@pytest.mark.slow
def test_copies_in_a_worker_process_keep_their_own_rows():
    shared = np.zeros(2, np.float32)

    def make():
        def observe(obs):
            shared[:] = obs[:2]
            return shared

        space = spaces.Box(-9, 9, (2,))
        return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), observe, space)

    with (
        Environments({"factory": make, "processes": 1}, 3, 0) as envs,
        Environments("CartPole-v1", 3, 0) as plain,
    ):
        assert_array_equal(envs.observations, plain.observations[:, :2])


def test_a_recording_holds_the_actions_that_were_chosen(tmp_path):
    model = twinrl.build({}, Walk.observation_space, Walk.action_space, "numpy")
    rows = {}
    for thrifty in (False, True):
        log = twinrl.offline.record(model, walk(thrifty), tmp_path / f"{thrifty}.jsonl", episodes=2)
        rows[thrifty] = [json.loads(line) for line in log.read_text().splitlines()]
    assert_equal(rows[True], rows[False])


@pytest.mark.parametrize(
    ("wrapper", "expected"),
    [
        ({"type": "FrameStackObservation", "stack_size": 2}, [[1, 1], [2, 1]]),
        ({"type": "DelayObservation", "delay": 1}, [1, 1]),
    ],
)
def test_a_wrapper_that_keeps_observations_is_safe_from_a_reused_buffer(wrapper, expected):
    with make_env({"factory": Counter, "wrappers": [wrapper]}) as env:
        env.reset(seed=0)
        env.step(1)
        assert_array_equal(env.step(1)[0], expected)


def test_an_environment_may_use_up_a_list_among_its_options():
    config = {"factory": lambda lengths: Counter(lengths.pop()), "options": {"lengths": [5, 1]}}
    with Environments(config, 2, 0) as envs:
        assert envs.step([0, 0]).terminated.all()
        assert envs.config.options == {"lengths": [5, 1]}
