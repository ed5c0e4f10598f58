"""Hindsight, as an algorithm meets it: in the minibatches that a run's replay gives."""

import functools
import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from numpy.testing import assert_allclose, assert_array_equal

import twinrl
from tests.replay.goal_envs import Count, Flip, FlipWithEnds, Kitchen
from tests.training.cases import CURIOUS, DQN, SAC, SMALL, assert_same_run
from twinrl.envs.goals import GoalRules
from twinrl.envs.infos import info_text, read_info
from twinrl.training.runs import RunFolder
from twinrl.training.trainers.off_policy import ReplayTrainer

GAMMA = 0.5
LENGTHS = np.array([5, 1, 1, 7])


@pytest.fixture
def collect(monkeypatch):
    """A function that runs without learning, and returns the trainer and a large minibatch of its replay."""
    trainers = []
    begin = ReplayTrainer.begin
    monkeypatch.setattr(ReplayTrainer, "begin", lambda self: (trainers.append(self), begin(self)))

    def run(env, steps=150, model=None, callback=None, **options):
        algorithm = {"type": "dqn", "gamma": GAMMA, "n_step": 1, "learning_starts": 10**6} | options
        config = {"env": env, "algorithm": algorithm, "model": model, "evaluation": False, "log_every": 50}
        twinrl.train(config, "torch", steps=steps, progress=False, callback=callback)
        return trainers[-1], trainers[-1].replay.sample(np.random.default_rng(0), (2, 1500))

    return run


def assert_worked_by_hand(drawn, n_step, change=lambda reward: reward):
    """Hold each row of a sample from `Count` to its rules. Return each swapped row's episode, step and goal's step."""
    places, goals = (drawn.obs[f"obs.{key}"].reshape(-1, 2) for key in ("observation", "desired_goal"))
    assert_array_equal(drawn.next_obs["obs.desired_goal"], drawn.obs["obs.desired_goal"])
    reached = drawn.next_obs["obs.observation"].reshape(-1, 2)
    newest = {episode: reached[reached[:, 0] == episode, 1].max() for episode in set(places[:, 0])}
    for row, ((episode, step), goal) in enumerate(zip(places.astype(int), goals, strict=True)):
        assert goal[0] in (-1, episode)
        total, discount = 0.0, 1.0
        for now in range(step + 1, int(min(step + n_step, newest[episode])) + 1):
            total += discount * change(10.0 * (now == goal[1]) - now)
            discount *= GAMMA
            if now == goal[1] or (now == LENGTHS[episode % 4] and episode % 2):
                discount = 0.0
                break
        assert (drawn.reward.flat[row], drawn.discount.flat[row]) == (total, discount)
        assert tuple(reached[row]) == (episode, now)
    is_swapped = goals[:, 0] >= 0
    return np.column_stack([places, goals[:, 1]])[is_swapped].astype(int).T


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize(("num_envs", "n_step", "prioritized"), [(1, 1, False), (3, 3, True)])
def test_goals_come_from_their_episode_and_change_each_reward_and_end(
    strategy, num_envs, n_step, prioritized, collect
):
    options = {"num_envs": num_envs, "n_step": n_step, "prioritized": prioritized, "replay_size": 47}
    trainer, drawn = collect(Count, hindsight={"strategy": strategy, "goals": 3}, **options)
    episodes, steps, goal_steps = assert_worked_by_hand(drawn, n_step)

    ring = trainer.replay._ring
    stored = ring.observations["obs.observation"][ring.live].astype(int).tolist()
    possible = set()
    for episode, step in stored:
        achieved = [other + 1 for same, other in stored if same == episode]
        chosen = {
            "future": [x for x in achieved if x > step],
            "final": [x for x in achieved if x == LENGTHS[episode % 4]],
            "episode": achieved,
        }
        possible |= {(episode, step, goal) for goal in chosen[strategy]}
    assert set(zip(episodes, steps, goal_steps, strict=True)) == possible
    assert (LENGTHS[episodes % 4] == 1).any()
    if strategy != "final":
        assert len(episodes) / drawn.reward.size == pytest.approx(3 / 4, abs=0.03)


def vector(mode):
    return lambda: SyncVectorEnv([Count] * 2, autoreset_mode=mode)


@pytest.mark.parametrize(
    "env",
    [
        *map(vector, AutoresetMode),
        pytest.param({"factory": "tests.replay.goal_envs:Count", "processes": 2}, marks=pytest.mark.slow),
    ],
)
def test_every_form_of_environment_hands_each_steps_info_on(env, collect):

    _, drawn = collect(env, n_step=2, num_envs=2)
    assert len(assert_worked_by_hand(drawn, 2).T) > 2000


def test_swapped_rewards_pass_through_reward_wrappers_and_the_clip(collect):
    env = {"factory": lambda: gym.wrappers.TransformReward(Count(), lambda r: 2 * r), "reward_clip": 9}
    _, drawn = collect(env, n_step=3)
    assert assert_worked_by_hand(drawn, 3, lambda reward: np.clip(2 * reward, -9, 9)).size


def test_an_achieved_goal_that_the_model_ignores_is_still_kept(collect):
    _, drawn = collect(
        Count, model={"encoder": {"type": "multi_input", "inputs": {"achieved_goal": "ignore"}}}
    )
    assert "obs.achieved_goal" not in drawn.obs | drawn.step
    assert assert_worked_by_hand(drawn, 1).size


def test_each_observation_is_stored_once(collect):
    with_it, without = (collect(Count, hindsight=x)[0].replay.state()["arrays"] for x in (True, False))
    assert all(with_it[name].shape == x.shape for name, x in without.items())
    assert all(x.ndim == 1 for name, x in with_it.items() if name not in without)


def test_the_normaliser_sees_swapped_goals_though_the_real_one_never_changes(collect):
    model = collect(Count)[0].state.numpy_model()
    assert (twinrl.get_weights(model)["preprocessors.0.desired_goal.variance"] > 1).all()


@pytest.mark.parametrize("ends", [True, False])
def test_without_compute_terminated_a_swapped_goal_ends_an_episode_if_a_real_one_does(ends, collect):
    _, drawn = collect(functools.partial(Flip, 3, ends=ends))
    assert 0 < drawn.reward.mean() < 1
    assert_array_equal(drawn.discount == 0, (drawn.reward == 1) & ends)


def test_a_curriculum_reaches_the_copy_that_judges(collect):
    def double(run):
        run.call("set_unit", 2.0)

    _, drawn = collect(functools.partial(FlipWithEnds, 30), callback=double)
    assert set(drawn.reward.flat) == {0, 2}


def test_curiositys_bonus_stays_with_its_step(collect):
    _, drawn = collect(
        functools.partial(FlipWithEnds, 30, unit=1e6), curiosity=CURIOUS, normalize_rewards=False
    )
    bonus = drawn.reward - 1e6 * (drawn.discount == 0)
    assert (bonus > 0).all()
    for index in set(drawn.indices.flat):
        assert np.ptp(bonus[drawn.indices == index]) < 1e-6


def test_a_function_that_mixes_up_the_rows_of_a_batch_is_asked_row_by_row():
    class Mixing(FlipWithEnds):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return -sum(achieved_goal != desired_goal)  # On a square batch, it adds up the wrong axis.

    achieved = np.array([[1, 1, 1], [0, 0, 0], [1, 0, 0]])
    outcome = GoalRules(Mixing(3), None).judge([achieved], [0 * achieved], [{}] * 3)
    assert_array_equal(outcome, [[-3, 0, -1], [False, True, False]])


def test_an_info_keeps_its_types_and_loses_only_what_cannot_be_saved():
    kept = {
        "a": np.float32(0.1),
        3: (1, "x\n"),
        "b": {"c": np.eye(2, dtype=int), "d": [None, {2}]},
        "e": True,
    }
    lost = {"frame": np.zeros(5000), "thing": object()}
    assert repr(read_info(info_text(kept | lost))) == repr(kept)


class Bonus(FlipWithEnds):
    """From its step `since` on, it pays what `compute_reward` knows nothing of."""

    def __init__(self, since=0):
        super().__init__()
        self.left = since

    def step(self, action):
        self.left -= 1
        obs, reward, *rest = super().step(action)
        return obs, reward + (self.left < 0), *rest


def _inverted():
    env = FlipWithEnds(30)
    return gym.wrappers.TransformObservation(env, lambda obs: {key: 1 - x for key, x in obs.items()}, None)


class NoReward(Flip):
    compute_reward = None

    def step(self, action):
        return {"achieved_goal": self.bits, "desired_goal": self.goal}, 0.0, False, True, {}


class KeepsBooks(Flip):
    def compute_reward(self, achieved_goal, desired_goal, info):
        self.finished = np.flatnonzero(achieved_goal == desired_goal).tolist()
        return super().compute_reward(achieved_goal, desired_goal, info)


_ONE = FlipWithEnds()
IGNORES_THE_GOAL = {"encoder": {"type": "multi_input", "inputs": {"desired_goal": "ignore"}}}


@pytest.mark.parametrize(
    ("env", "model", "reason"),
    [
        ("CartPole-v1", None, "its observation is not a Dict"),
        (NoReward, None, "it has no method compute_reward"),
        (Bonus, None, "a step's reward is [12], but compute_reward gives [01]"),
        (functools.partial(KeepsBooks, 30), None, "compute_reward changes its `finished`"),
        (_inverted, None, "a wrapper changes the goals"),
        (lambda: _ONE, None, "its factory returns the same object"),
        (
            lambda: gym.wrappers.vector.ClipReward(vector("NextStep")(), -1, 1),
            None,
            "it is a vector environment",
        ),
        (Flip, {"memory": "gru"}, "model.memory is set"),
        (Flip, IGNORES_THE_GOAL, "the model does not read all of its desired_goal"),
    ],
)
def test_where_goals_cannot_be_swapped_it_is_refused_and_auto_is_off(env, model, reason, tmp_path, capsys):
    config = {"env": env, "model": model, "steps": 4, "evaluation": False}
    with pytest.raises(twinrl.SpecError, match=f"algorithm.hindsight: .*{reason}"):
        twinrl.train(config | {"algorithm": {"type": "dqn", "hindsight": True}}, "torch", tmp_path / "run")
    assert not (tmp_path / "run").exists()
    twinrl.train(config | {"algorithm": "dqn"}, "torch", tmp_path / "run")
    assert RunFolder.read_config(tmp_path / "run")["algorithm"]["hindsight"] is False
    assert ("Hindsight is off" in capsys.readouterr().err) == (env != "CartPole-v1")


def test_swapping_stops_if_the_rules_prove_wrong_later(collect):
    with pytest.warns(UserWarning, match="hindsight stops at step 261.*compute_reward gives"):
        trainer, drawn = collect(functools.partial(Bonus, 250), steps=300)
    np.testing.assert_equal(drawn.obs, trainer.replay.obs_of(drawn.indices))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"strategy": "futur"}, "future"),
        ({"goals": 0}, "goals"),
        ({"goal": 2}, "goals"),
        ("final", "expected auto"),
    ],
)
def test_wrong_settings(setting, message):
    with pytest.raises(twinrl.SpecError, match=f"hindsight.*{message}"):
        twinrl.train({"env": Flip, "algorithm": {"type": "dqn", "hindsight": setting}}, "torch", steps=1)


RUNS = {
    "dqn": {"env": Count, "algorithm": DQN | {"prioritized": True, "n_step": 3, "hindsight": "auto"}},
    "flip": {"env": Flip, "algorithm": DQN | {"curiosity": CURIOUS, "hindsight": {"strategy": "episode"}}},
    "sac": {"env": Kitchen, "algorithm": SAC},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "framework"), [("dqn", "torch"), ("flip", "torch"), ("sac", "torch"), ("sac", "tf")]
)
def test_a_run_resumes_exactly(name, framework, tmp_path):
    config = RUNS[name] | {"model": {"encoder": SMALL}, "log_every": 32, "evaluation": False}
    twinrl.train(config, framework, tmp_path / "whole", steps=192, progress=False)
    twinrl.train(config, framework, tmp_path / "parts", steps=128, progress=False)
    twinrl.train(config, framework, resume=tmp_path / "parts", steps=192, progress=False)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert RunFolder.read_config(tmp_path / "parts")["algorithm"]["hindsight"]["goals"] == 4


@pytest.mark.parametrize(("env", "algorithm"), [(Flip, "dqn"), (Kitchen, "sac"), (Kitchen, "td3")])
def test_it_is_on_by_default_with_targets_of_one_step(env, algorithm, tmp_path):
    twinrl.train(
        {"env": env, "algorithm": algorithm, "evaluation": False}, "torch", tmp_path, steps=2, progress=False
    )
    settled = RunFolder.read_config(tmp_path)["algorithm"]
    assert (settled["hindsight"], settled["n_step"]) == ({"strategy": "future", "goals": 4}, 1)


def test_a_run_of_an_earlier_release_goes_on_without_it(tmp_path):
    config = {"env": Flip, "algorithm": DQN | {"hindsight": False}, "evaluation": False}
    twinrl.train(config, "torch", tmp_path, steps=16, progress=False)
    saved, info = (json.loads((tmp_path / name).read_text()) for name in ("config.json", "run.json"))
    del saved["algorithm"]["hindsight"]
    (tmp_path / "config.json").write_text(json.dumps(saved))
    (tmp_path / "run.json").write_text(json.dumps(info | {"format_version": 1}))
    assert RunFolder.read_config(tmp_path)["algorithm"]["hindsight"] is False


@pytest.mark.slow
def test_what_is_learned_does_not_depend_on_the_unit_of_a_reward_that_no_real_step_earns():
    rows = {key: np.eye(30)[:3] for key in ("achieved_goal", "desired_goal")}
    values = []
    for unit in (1.0, 1024.0):
        config = {"env": functools.partial(FlipWithEnds, 30, unit), "algorithm": DQN, "evaluation": False}
        model = twinrl.train(config, "torch", steps=200, progress=False)
        values.append(twinrl.predict(model, rows)["q_values"] / unit)
    assert_allclose(*values, rtol=1e-5)


@pytest.mark.slow
def test_dqn_learns_to_flip_bits_that_it_seldom_matches_by_chance():
    env = functools.partial(FlipWithEnds, 8)
    algorithm = {"type": "dqn", "gamma": 0.7, "train_every": 32, "updates": 16}
    config = {"env": env, "algorithm": algorithm, "evaluation": False}
    model = twinrl.convert(twinrl.train(config, "torch", steps=4000, progress=False), "numpy")
    assert twinrl.evaluate(model, env, episodes=50).mean_return > 0.7
