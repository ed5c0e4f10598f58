"""What is learned from a log does not depend on its units, nor on one wild row."""

import dataclasses
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import twinrl
from twinrl.offline import evaluate, train

pytestmark = pytest.mark.slow
DAY = np.timedelta64(86_400, "s")


def now_or_later(gap):
    """`now` pays 1 and ends the episode. `later` pays 10, one step later."""
    episode = [("start", "now", 1, True), ("start", "later", 0, False), ("waited", "now", 10, True)]
    columns = dict(
        zip(("state", "action", "reward", "terminal"), zip(*episode * 50, strict=True), strict=True)
    )
    return {name: list(x) for name, x in columns.items()} | {"time_diff": np.full(150, gap)}


@pytest.mark.parametrize("gap", [DAY, 0.001])
def test_gamma_applies_to_the_logs_usual_gap(tmp_path, gap):
    log = now_or_later(gap)
    train(log, {"steps": 10}, "torch", tmp_path)
    model = train(log, resume=tmp_path, steps=600)
    assert twinrl.Policy(model).act("start") == "later"
    assert evaluate(log, tmp_path, held_out=False)["logged"].value == pytest.approx((1 + 9.9) / 2)
    assert evaluate(log, "uniform")["logged"].value == pytest.approx((1 + 9.9) / 2)
    # The model keeps its unit, whatever is usual in a later log.
    assert evaluate(now_or_later(gap * 2), tmp_path)["logged"].value == pytest.approx((1 + 9.801) / 2)


@pytest.mark.parametrize(
    ("settings", "unit"),
    [
        (["--gamma", "0.99"], 1),
        (["--set", "algorithm.gamma=0.99"], 1),
        (["--set", "algorithm.batch_size=8"], 3),
        (["--algorithm", "iql", "--set", "algorithm.critic.hidden=[8]"], 3),
        (["--gamma", "0.5", "--set", "time_unit=6"], 6),
    ],
)
def test_a_gamma_of_the_users_own_applies_to_one_unit(tmp_path, cli, settings, unit):
    log = now_or_later(3.0)
    rows = [dict(zip(log, row, strict=True)) for row in zip(*log.values(), strict=True)]
    (tmp_path / "log.json").write_text(json.dumps(rows))
    command = ["offline", "train", tmp_path / "log.json", "--out", tmp_path / "run", "--backend", "torch"]
    _, out, _ = cli(*command, "--steps", 1, "--json", *settings)
    assert json.loads(out)["held_out"]["time_unit"] == unit


def test_a_gap_that_the_log_does_not_give_is_the_usual_one():
    log = {
        "episode": [0, 0],
        "step": [0, 600],
        "x": [0, 1],
        "next_x": [1, 2],
        "action": [0, 0],
        "reward": [0, 0],
    }
    log = twinrl.offline.read_log(log, time_diff="sequence", last_row="cut")
    assert_allclose(dataclasses.replace(log, time_unit=log.usual_gap).discounts(0.5), [0.5, 0.5])


@pytest.mark.parametrize("k", [100, 1, 0.01])
def test_cql_prefers_the_better_action_at_any_size_of_reward(k):
    good = np.random.default_rng(0).random(2000) < 0.3
    step = np.arange(2000) % 5
    log = {"place": step, "action": np.where(good, "good", "bad"), "reward": good * k, "terminal": step == 4}
    policy = twinrl.Policy(train(log, {"steps": 1000, "holdout": 0}, "torch"))
    assert policy.step({"place": list(range(5))}).action.tolist() == ["good"] * 5


def test_a_log_with_no_features_gives_the_mean_rewards():
    log = {"action": ["A", "B"] * 2000, "reward": [20, 200, 20, 0, 20, 0, 20, 0] * 500}
    model = train(log, {"holdout": 0}, "torch")
    assert twinrl.Policy(model).act({}) == "B"
    assert_allclose(twinrl.predict(model, np.zeros((1, 1)))["q_values"][0], [20, 50], atol=4)


def cloned(x, action, algorithm="bc"):
    log = {"x": x, "action": action, "reward": np.zeros(len(x))}
    policy = twinrl.Policy(train(log, {"algorithm": algorithm, "steps": 600, "holdout": 0}, "torch"))
    return policy.step({"x": [-0.8, 0.0, 0.8]}, deterministic=True).action


@pytest.mark.parametrize("wild", ["action", "feature"])
def test_one_wild_row_does_not_ruin_cloning(wild):
    x = np.random.default_rng(0).uniform(-1, 1, 3000)
    action = x / 2
    (action if wild == "action" else x)[7] = 500 if wild == "action" else -1e9
    assert_allclose(cloned(x, action), [-0.4, 0, 0.4], atol=0.03)


def test_cloning_clipped_draws_finds_their_centre():
    rng = np.random.default_rng(0)
    found = cloned(rng.uniform(-1, 1, 20_000), rng.normal(0.6, 0.5, 20_000).clip(-1, 1))
    assert 0.55 <= found.mean() <= 0.6


# A log is stored as float32. Numbers on a coarse grid stay exact in these units.
FEATURE_SCALE, FEATURE_SHIFT = np.array([2.0**-30, 3000.5, 3.0]), np.array([2.0**-28, -7e3, 1000.0])
ACTION_SCALE, ACTION_SHIFT = np.array([7.0, 2.0**-20]), np.array([23.0, 0.0])


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("algorithm", ["cql", "iql", "bc"])
@pytest.mark.parametrize("reward_scale", [1e-7, 1e5])
def test_a_run_is_the_same_run_in_other_units(algorithm, continuous, reward_scale):
    rng = np.random.default_rng(0)
    states = np.c_[rng.integers(-128, 128, (240, 2)) / 64, np.full(240, 0.5)]
    actions = rng.integers(-64, 64, (240, 2)) / 64 if continuous else rng.integers(3, size=240)
    rewards = 1 - np.abs(states[:, 0] - actions.reshape(240, -1)[:, 0])

    def answers(states, actions, rewards):
        log = {"state": states, "action": actions, "reward": rewards, "terminal": np.arange(240) % 6 == 5}
        config = {"algorithm": algorithm, "steps": 30, "batch_size": 32, "dtype": "float64", "holdout": 0}
        model = train(log, config, "torch")
        action = twinrl.Policy(model).step(states[:20], deterministic=True).action
        has_q_values = algorithm == "cql" and not continuous
        return action, twinrl.predict(model, states[:20])["q_values"] if has_q_values else 0

    action, q_values = answers(states, actions, rewards)
    other_actions = actions * ACTION_SCALE + ACTION_SHIFT if continuous else actions
    found, other_q = answers(states * FEATURE_SCALE + FEATURE_SHIFT, other_actions, rewards * reward_scale)
    assert_allclose((found - ACTION_SHIFT) / ACTION_SCALE if continuous else found, action, atol=1e-6)
    assert_allclose(other_q / reward_scale, q_values, atol=1e-6)
