"""Plain environments, under settings that users write without a second thought."""

import json
import os
from typing import Literal

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import twinrl
from twinrl.training.runs import RunFolder, read_metrics

SMALL = {"encoder": {"type": "mlp", "hidden": [4]}}
PPO = {"type": "ppo", "num_envs": 2, "rollout_steps": 8, "batch_size": 16, "epochs": 1}
HERE = "tests.envs.test_defaults"


def model_for(env):
    return twinrl.build(SMALL, env.observation_space, env.action_space, "numpy")


class Days(gym.Env):
    """`reset()` goes to the next of four days, and a seed back to the first. Only the reward shows the day."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = (self.day + 1) % 4 if seed is None else 0
        return 0, {}

    def step(self, action):
        return 0, float(action == self.day), True, False, {}


class Levels(Days):
    """The seed is the level, and so is the reward. It has no use for `np_random`."""

    def reset(self, *, seed=None, options=None):
        self.level = -1 if seed is None else seed
        return 0, {}

    def step(self, action):
        return 0, self.level, True, False, {}


def test_evaluation_covers_days_that_no_observation_shows():
    assert twinrl.evaluate(model_for(Days), Days, episodes=8).mean_return == 0.25


def test_evaluation_keeps_seeds_that_an_environment_uses_in_its_own_way():
    assert twinrl.evaluate(model_for(Levels), Levels, episodes=3, seed=5).returns == (5, 6, 7)


def test_a_recording_covers_every_day(tmp_path):
    log = twinrl.offline.record(lambda obs: [0, 0, 1, 0], Days, tmp_path / "log.jsonl", episodes=8)
    rows = [json.loads(line) for line in log.read_text().splitlines()]
    assert [row["reward"] for row in rows if row.get("action") is not None] == [0, 0, 1, 0] * 2


def trained_config(cli, folder, text, *arguments):
    (folder / "run.yaml").write_text(f"steps: 8\nalgorithm: {json.dumps(PPO)}\n{text}")
    status, _, error = cli(
        "train", folder / "run.yaml", "--backend", "torch", "--out", folder / "run", *arguments
    )
    assert status == 0, error
    return RunFolder.read_config(folder / "run")


@pytest.mark.parametrize(("word", "truth"), [("no", False), ("Off", False), ("yes", True), ('"no"', "no")])
def test_yamls_words_are_truth_values_among_the_options(word, truth, cli, tmp_path):
    text = f"env: {{id: FrozenLake-v1, options: {{is_slippery: {word}}}}}\nevaluation: false"
    assert trained_config(cli, tmp_path, text)["env"]["options"] == {"is_slippery": truth}


def labelled(country: str, lights="on", mode: Literal["on", "off"] = "on", markets=None, **flags):
    return Days()


def test_yamls_words_stay_text_where_text_is_wanted(cli, tmp_path):
    options = "{country: no, lights: off, mode: off, markets: [se, no], rain: {on: yes}}"
    text = f"env: {{factory: '{HERE}:labelled', options: {options}, info_keys: []}}\nevaluation: false"
    saved = trained_config(cli, tmp_path, text, "--set", "env.options.wind=off")["env"]["options"]
    labels = {"country": "no", "lights": "off", "mode": "off", "markets": ["se", "no"]}
    assert saved == labels | {"rain": {"on": True}, "wind": False}


def test_off_turns_off_what_the_manual_lists_as_off(cli, tmp_path):
    text = "env: {id: CartPole-v1, vector: off, atari: off, reward_clip: off, masks: no}\nevaluation: off"
    saved = trained_config(cli, tmp_path, text, "--set", "algorithm.curiosity=off")
    assert (saved["evaluation"], saved["algorithm"]["curiosity"], saved["env"]["masks"]) == (
        None,
        None,
        False,
    )
    assert [saved["env"][key] for key in ("vector", "atari", "reward_clip")] == [None] * 3


def test_set_reaches_into_a_setting_that_is_off(cli, tmp_path):
    saved = trained_config(
        cli, tmp_path, "env: CartPole-v1\nevaluation: off", "--set", "evaluation.episodes=1"
    )
    assert saved["evaluation"]["episodes"] == 1


@pytest.mark.parametrize("algorithm", ["sac", "td3"])
def test_clip_action_leaves_the_real_bounds(algorithm):
    env = {"id": "Pendulum-v1", "wrappers": ["ClipAction"]}
    model = twinrl.train({"env": env, "algorithm": algorithm, "steps": 4, "evaluation": None}, "torch")
    assert model.action_space == spaces.Box(-2, 2, (1,))


def test_a_model_that_was_built_without_the_bounds_still_plays():
    def make():
        return gym.wrappers.ClipAction(gym.make("Pendulum-v1"))

    assert twinrl.evaluate(model_for(make()), make, episodes=1, max_steps=2).lengths == (2,)


def test_a_run_that_began_without_the_bounds_resumes_in_its_own_space(tmp_path):
    def unbounded():
        return gym.wrappers.TransformAction(
            gym.make("Pendulum-v1"), np.copy, spaces.Box(-np.inf, np.inf, (1,))
        )

    config = {"algorithm": PPO, "steps": 16, "evaluation": None}
    begun = twinrl.train(config | {"env": unbounded}, "torch", tmp_path)
    clipped = config | {"env": lambda: gym.wrappers.ClipAction(gym.make("Pendulum-v1")), "steps": 32}
    assert twinrl.train(clipped, resume=tmp_path).action_space == begun.action_space


@pytest.mark.parametrize(
    "wrapper",
    [
        {"type": "ClipReward", "min_reward": -1, "max_reward": 1},
        {"type": "TransformReward", "func": "numpy:sign"},
    ],
)
def test_evaluation_gives_the_reward_from_before_a_wrapper_clips_it(wrapper):
    model = model_for(gym.make("Pendulum-v1"))
    bare = twinrl.evaluate(model, "Pendulum-v1", episodes=2, max_steps=20)
    assert (
        twinrl.evaluate(model, {"id": "Pendulum-v1", "wrappers": [wrapper]}, episodes=2, max_steps=20) == bare
    )


def test_wrappers_of_a_whole_vector_environment_hide_neither_reward_nor_bounds():
    def make():
        clipped = gym.wrappers.vector.ClipReward(gym.make_vec("Pendulum-v1", 2), -1, 1)
        return gym.wrappers.vector.ClipAction(clipped)

    model = model_for(gym.make("Pendulum-v1"))
    bare = twinrl.evaluate(model, "Pendulum-v1", episodes=2, max_steps=20)
    np.testing.assert_allclose(
        twinrl.evaluate(model, make, episodes=2, max_steps=20).returns, bare.returns, 1e-5
    )


def test_a_run_says_when_its_evaluation_is_cut_short(tmp_path, capsys):
    config = {
        "env": "Pendulum-v1",
        "algorithm": PPO,
        "steps": 8,
        "evaluation": {"episodes": 2, "max_steps": 3},
    }
    twinrl.train(config, "torch", tmp_path)
    assert "2 of the evaluation's episodes did not end" in capsys.readouterr().err
    assert read_metrics(tmp_path)["eval_unfinished"][1].tolist() == [2]


class Mortal(Days):
    def die(self):
        os._exit(7)


@pytest.mark.slow
def test_a_worker_that_dies_between_two_steps_keeps_the_last_update(tmp_path):
    config = {
        "env": {"factory": Mortal, "processes": 1},
        "algorithm": PPO,
        "log_every": 16,
        "evaluation": None,
    }
    with pytest.raises(twinrl.TwinRLError, match="died with status 7"):
        twinrl.train(config, "torch", tmp_path, callback=lambda report: report.call("die"))
    assert RunFolder.read_checkpoint(tmp_path).step == 16


class Bounded(gym.RewardWrapper):
    def reward(self, reward):
        return np.clip(reward, -1, 1)


@pytest.mark.parametrize(
    "wrap", [Bounded, lambda env: gym.wrappers.TransformReward(env, lambda r: max(min(r, 1), -1))]
)
def test_a_users_own_clipping_of_rewards_is_seen_through(wrap):
    model = model_for(gym.make("Pendulum-v1"))
    bare = twinrl.evaluate(model, "Pendulum-v1", episodes=2, max_steps=20)
    assert twinrl.evaluate(model, lambda: wrap(gym.make("Pendulum-v1")), episodes=2, max_steps=20) == bare
