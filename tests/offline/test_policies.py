"""Cloning and IQL give real policies, for discrete and continuous actions."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_equal

import twinrl
from twinrl.training.runs import RunFolder

SMALL = {
    "model": {"encoder": {"type": "mlp", "hidden": [16]}},
    "batch_size": 64,
    "learning_rate": 0.01,
    "steps": 300,
}
IQL = {"type": "iql", "critic": {"hidden": [32]}, "target_update_rate": 0.1}


def doses(count=1500):
    """The best dose is 20 + 5 * weight. The log gives any from 10 to 30."""
    rng = np.random.default_rng(0)
    weight, dose = rng.uniform(-1, 1, count), rng.uniform(10, 30, count)
    return {"weight": weight, "action": dose, "reward": -np.abs(dose - 20 - 5 * weight)}


def offers(count=1500):
    """The log prefers the hat, and the coat pays."""
    offer = np.random.default_rng(0).choice(["coat", "hat"], count, p=[0.3, 0.7])
    return {"city": ["Oslo"] * count, "action": offer, "reward": offer == "coat"}


def train(log, algorithm, **more):
    return twinrl.offline.train(log, SMALL | {"algorithm": algorithm} | more, "torch", progress=False)


@pytest.mark.slow
def test_cloning_matches_the_logs_probabilities_and_iql_improves_on_them():
    cloned = twinrl.Policy(train(offers(), "bc")).step([{"city": "Oslo"}], deterministic=True)
    assert cloned.action == "hat"
    assert np.exp(cloned.log_prob) == pytest.approx(0.7, abs=0.08)
    assert twinrl.Policy(train(offers(), IQL)).act({"city": "Oslo"}, deterministic=True) == "coat"


@pytest.mark.slow
def test_iql_finds_a_continuous_action_and_is_evaluated_by_it(tmp_path):
    twinrl.save(train(doses(), IQL), tmp_path / "model")
    policy = twinrl.Policy(twinrl.load(tmp_path / "model", "numpy"))
    answers = [policy.act({"weight": weight}, deterministic=True) for weight in (-0.8, 0, 0.8)]
    assert all(isinstance(answer, float) for answer in answers)
    assert_allclose(answers, [16, 20, 24], atol=1.3)
    estimates = twinrl.offline.evaluate(doses(2000), policy)
    assert estimates["fqe"].value > estimates["logged"].value + 2


@pytest.mark.slow
def test_an_action_that_the_log_writes_as_a_map_is_answered_as_one():
    log = [{"x": x, "action": {"left": x, "right": 5.0}, "reward": 0} for x in np.linspace(-1, 1, 200)]
    answer = twinrl.Policy(train(log, "bc")).act({"x": 0.5}, deterministic=True)
    assert answer == pytest.approx({"left": 0.5, "right": 5.0}, abs=0.1)


def test_cloning_obeys_possible_actions_and_candidates():
    rows = [{"x": 1, "action": "a", "possible_actions": ["a", "b"], "reward": 0}] * 30
    rows += [{"x": 1, "action": "c", "possible_actions": ["b", "c"], "reward": 0}] * 10
    policy = twinrl.Policy(train(rows, "bc"))
    assert policy.act({"x": 1, "possible_actions": ["b", "c"]}, deterministic=True) == "c"

    prices = np.random.default_rng(0).random((300, 3))
    rows = [
        {"x": 1, "action": [min(row)], "possible_actions": row[:, None].tolist(), "reward": 0}
        for row in prices
    ]
    offered = {"x": 1, "possible_actions": [[0.9], [0.1], [0.5]]}
    assert twinrl.Policy(train(rows, "bc")).act(offered, deterministic=True) == [0.1]
    with pytest.raises(twinrl.SpecError, match=r"lists candidates .* iql cannot see"):
        train(rows, IQL)


class Dosing(gym.Env):
    """Its actions reach further than the log's."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(0, 100, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), -abs(action[0] - 20), True, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "online", [{"type": "ppo", "rollout_steps": 4}, {"type": "sac", "learning_starts": 8}, "td3"]
)
def test_an_online_run_continues_from_it_with_the_same_actions(online, tmp_path):
    cloned = train(doses(), "bc", steps=20)
    twinrl.save(cloned, tmp_path / "cloned")
    config = {
        "env": Dosing,
        "algorithm": online,
        "init": tmp_path / "cloned",
        "steps": 16,
        "evaluation": False,
    }
    continued = twinrl.train(config, "torch", progress=False)
    assert continued.action_space == Dosing.action_space
    before, after = (twinrl.evaluate(model, Dosing, episodes=1).mean_return for model in (cloned, continued))
    assert before == after > -5


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"algorithm": {"type": "iql", "gamma": 0.9}, "gamma": 0.5}, "gamma is given twice"),
        ({"algorithm": "bc", "conservative_weight": 1}, "conservative_weight: bc has no such option"),
        ({"algorithm": "ppo"}, "ppo learns from its own rollouts"),
        (
            {"algorithm": {"type": "sac", "n_step": 3}},
            "algorithm.n_step: applies to training in an environment",
        ),
        ({"algorithm": "td3"}, "td3 needs continuous actions"),
        ({"algorithm": "iql", "model": {"head": "q"}}, "iql needs a head of type policy"),
        ({"algorithm": "bc", "action_bounds": [0, 1]}, "action_bounds: applies to a policy over continuous"),
    ],
)
def test_what_does_not_fit_is_refused_before_anything_is_written(config, message, tmp_path):
    with pytest.raises(twinrl.SpecError, match=message):
        twinrl.offline.train(offers(50), config, "torch", tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("algorithm", ["dqn", "sac", {"type": "cql", "gamma": 0.5}])
def test_built_in_replay_algorithms_run_on_a_log_and_resume(algorithm, tmp_path):
    config = {"algorithm": algorithm, "steps": 4, "batch_size": 8}
    twinrl.offline.train(offers(50), config, "torch", tmp_path, progress=False)
    resumed = twinrl.offline.train(offers(50), resume=tmp_path, steps=8, progress=False)
    unbroken = twinrl.offline.train(offers(50), config, "torch", steps=8, progress=False)
    assert_equal(twinrl.get_weights(resumed), twinrl.get_weights(unbroken))


@pytest.mark.slow
def test_the_default_suggests_iql_and_an_unsupported_estimate_chooses_no_model(cli, tmp_path):
    log, run = tmp_path / "log.jsonl", tmp_path / "run"
    twinrl.offline.record(None, "Pendulum-v1", log, episodes=10)
    (tmp_path / "config.yaml").write_text("{evaluate_every: 5, learning_rate: 0.05}")
    status, _, told = cli(
        "offline", "train", log, "--config", tmp_path / "config.yaml", "--steps", 40, "--out", run
    )
    assert status == 0
    assert "use the algorithm iql" in " ".join(told.split())
    assert "holds the last model" in " ".join(told.split())
    assert_equal(*(twinrl.get_weights(twinrl.load(path, "numpy")) for path in (run, run / "best")))

    assert cli("offline", "train", log, "--algorithm", "bc", "--steps", 2, "--out", tmp_path / "bc")[0] == 0
    assert RunFolder.read_config(tmp_path / "bc")["algorithm"]["type"] == "bc"


def test_evaluate_takes_a_gamma_that_is_written_under_the_algorithm(cli, tmp_path):
    log = twinrl.offline.record(None, "CartPole-v1", tmp_path / "log.jsonl", episodes=4)
    config = tmp_path / "config.yaml"
    config.write_text("algorithm: {type: iql, gamma: 0.5}")
    out = cli("offline", "evaluate", log, "--model", "uniform", "--config", config, "--json")[1]
    assert json.loads(out)["gamma"] == 0.5


def test_a_warm_start_on_a_log_has_the_defaults_of_one(tmp_path):
    log = twinrl.offline.record(None, "Pendulum-v1", tmp_path / "log.jsonl", episodes=1)
    config = {"algorithm": {"type": "sac", "critic": {"hidden": [4]}}, "steps": 2}
    for name, start in {"first": {}, "second": {"init": tmp_path / "first"}}.items():
        twinrl.offline.train(log, config | start, "torch", tmp_path / name, progress=False)
    saved = [RunFolder.read_config(tmp_path / name) for name in ("first", "second")]
    assert [each["algorithm"]["temperature"] for each in saved] == pytest.approx([0.006, 0.0006])


def test_columns_of_unequal_length_are_refused_and_not_cut_short():
    log = {"x": [0.5, 1.5] * 10, "y": [1.5, 0.5] * 10, "action": ["a", "b"] * 10, "reward": [1, 0] * 10}
    policy = twinrl.Policy(train(log, "bc", steps=1))
    assert len(policy.step((np.zeros(3), np.zeros(3))).action) == 3
    with pytest.raises(twinrl.TwinRLError, match="expected a batch of records"):
        policy.step((np.zeros(3), np.zeros(2)))
