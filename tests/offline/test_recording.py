import json

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import twinrl
from twinrl.backends import runtime
from twinrl.core.errors import InputError, OverwriteError, RunError
from twinrl.core.execution.runtime import TAKES_MASK
from twinrl.envs import EnvConfig, describe_env
from twinrl.offline import read_log, record


@pytest.mark.parametrize("name", ["log.jsonl", "log.json.gz", "log.parquet"])
def test_a_recording_replays_in_its_environment(tmp_path, name):
    log = read_log(record(lambda obs: [0.25, 0.75], "CartPole-v1", tmp_path / name, episodes=2, seed=5))
    decisions, env = log.decisions, gym.make("CartPole-v1")
    actions = log.choices.taken[decisions.state]
    assert_array_equal(decisions.propensity, np.where(actions, 0.75, 0.25))
    assert_array_equal(log.features[0], env.reset(seed=5)[0])
    for index in range(log.lengths[0]):
        obs, _, ended, *_ = env.step(actions[index])
        assert_array_equal(log.features[decisions.next_state[index]], obs)
        assert decisions.terminal[index] == ended


def test_masks_and_time_limits_are_recorded(tmp_path):
    log = read_log(record(None, "Taxi", tmp_path / "log.jsonl", episodes=1))
    allowed = log.choices.masks[log.decisions.state].sum(axis=1)
    assert allowed.max() < 6 and not log.decisions.terminal.any()
    assert_allclose(log.decisions.propensity, 1 / allowed)


def test_continuous_actions_have_densities(tmp_path):
    log = read_log(record(None, "Pendulum-v1", tmp_path / "log.jsonl", episodes=1))
    assert log.continuous and set(log.decisions.propensity) == {0.25}


def test_nothing_is_overwritten_or_half_written(tmp_path):
    with pytest.raises(InputError, match=r"episode 0, step 0: .* sum of 1"):
        record(lambda obs: [1, 1], "CartPole-v1", tmp_path / "log.jsonl")
    assert not list(tmp_path.iterdir())
    (tmp_path / "log.jsonl").touch()
    with pytest.raises(OverwriteError):
        record(None, "CartPole-v1", tmp_path / "log.jsonl")


class NeverPushLeft(gym.Wrapper):
    def action_masks(self):
        return [False, True]


def test_a_function_that_favours_only_masked_actions_is_refused(tmp_path):
    with pytest.raises(InputError, match="no probability to any action that the mask allows"):
        record(lambda obs: [1, 0], lambda: NeverPushLeft(gym.make("CartPole-v1")), tmp_path / "log.jsonl")


@pytest.mark.parametrize(("trained_with_masks", "possible"), [(True, 1), (False, 2)])
def test_a_model_is_recorded_with_the_masks_of_its_training(tmp_path, trained_with_masks, possible):
    env = gym.make("CartPole-v1")
    model = twinrl.build({"head": "policy"}, env.observation_space, env.action_space, "numpy")
    runtime(model).metadata[TAKES_MASK] = trained_with_masks
    log = read_log(record(model, lambda: NeverPushLeft(env), tmp_path / "log.jsonl", episodes=1))
    assert set(log.choices.possible_counts[log.decisions.state]) == {possible}


class TwoPartActions(gym.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = gym.spaces.Dict(push=gym.spaces.Discrete(2), force=gym.spaces.Box(0, 1, (1,)))

    def action(self, action):
        return action["push"]


def test_a_nested_action_may_have_a_discrete_part(tmp_path):
    env = TwoPartActions(gym.make("CartPole-v1"))
    model = twinrl.build({"head": "policy"}, env.observation_space, env.action_space, "numpy")
    log = record(model, lambda: env, tmp_path / "log.jsonl", episodes=1)
    action = json.loads(log.read_text().splitlines()[0])["action"]
    assert action["push"] in (0, 1) and len(action["force"]) == 1


class TwoBits(gym.ActionWrapper):
    """Takes a `MultiBinary`, whose first bit must be 1 and whose second must be 0."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.action_space = gym.spaces.MultiBinary(2)

    def action_masks(self):
        return [False, True, True, False]

    def action(self, action):
        return int(action[0])


def test_masks_are_sized_by_the_model_that_is_recorded(tmp_path):
    model = twinrl.build({}, TwoBits().observation_space, gym.spaces.MultiDiscrete([2, 2]), "numpy")
    runtime(model).metadata[TAKES_MASK] = True
    rows = record(model, TwoBits, tmp_path / "log.jsonl", episodes=2).read_text().splitlines()
    assert {tuple(action) for row in rows if (action := json.loads(row).get("action"))} == {(1, 0)}


def test_a_memory_of_clipped_rewards_is_evaluated_on_those(tmp_path):
    env = gym.make("CartPole-v1")
    spec = {"memory": {"type": "gru", "size": 4, "prev_rewards": 1}, "head": {"output_init": "normal"}}
    model = twinrl.build(spec, env.observation_space, env.action_space, "numpy")
    runtime(model).metadata.update(describe_env(EnvConfig(id="CartPole-v1", reward_clip=0.1)))
    estimates = twinrl.offline.evaluate(record(model, None, tmp_path / "log.jsonl", episodes=5), model)
    assert_allclose(estimates["is"].value, estimates["logged"].value, rtol=1e-4)


class FailsInEpisodeThree(gym.Wrapper):
    def __init__(self, fail):
        super().__init__(gym.make("CartPole-v1"))
        self.fail, self.episode, self.steps = fail, -1, 0

    def reset(self, **arguments):
        self.episode, self.steps = self.episode + 1, 0
        return super().reset(**arguments)

    def step(self, action):
        obs, *rest = super().step(action)
        self.steps += 1
        return self.fail(obs) if (self.episode, self.steps) == (3, 2) else obs, *rest


def interrupt(_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("name", ["log.jsonl", "log.parquet"])
@pytest.mark.parametrize(
    ("fail", "error", "message"),
    [
        (lambda obs: obs * np.nan, RunError, "episode 3, step 2: the observation holds a NaN.*3 finished"),
        (lambda obs: obs[9], RunError, "episode 3, step 1: IndexError.*3 finished episodes"),
        (interrupt, KeyboardInterrupt, None),
    ],
)
def test_a_failure_keeps_the_finished_episodes(tmp_path, name, fail, error, message):
    with pytest.raises(error, match=message):
        record(None, lambda: FailsInEpisodeThree(fail), tmp_path / name, episodes=5)
    expected = read_log(record(None, "CartPole-v1", tmp_path / "three.jsonl", episodes=3))
    assert_array_equal(read_log(tmp_path / name).features, expected.features)


def test_a_model_is_recorded_with_its_wrappers(tmp_path):
    stacked = gym.wrappers.FlattenObservation(gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 3))
    model = twinrl.build({"encoder": "mlp"}, stacked.observation_space, stacked.action_space, "numpy")
    runtime(model).metadata.update(describe_env(EnvConfig(id="CartPole-v1", frame_stack=3)))
    assert read_log(record(model, "CartPole-v1", tmp_path / "log.jsonl", episodes=1)).features.shape[1] == 12
