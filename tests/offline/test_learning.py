"""What Q-learning from a log converges to."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import twinrl
from tests.offline import small_mdp
from twinrl.backends import runtime
from twinrl.offline import evaluate, train
from twinrl.training.runs import RunFolder

LINEAR = {"encoder": {"type": "mlp", "hidden": []}}
EXACT = {
    "model": LINEAR,
    "gamma": small_mdp.GAMMA,
    "conservative_weight": 0,
    "holdout": 0,
    "steps": 1000,
    "batch_size": 2048,
    "target_update_rate": 0.2,
    "learning_rate": {"type": "cosine", "start": 0.05, "end": 0.0005},
}


def q_table(model):
    """Categories are numbered commonest first, so the schema says which code each state has."""
    schema = runtime(model).metadata["log_schema"]
    codes = [[schema["features"][0]["categories"].index(f"s{state}")] for state in range(3)]
    return twinrl.predict(model, np.array(codes))["q_values"]


@pytest.mark.slow
@pytest.mark.parametrize("gaps", [1.0, small_mdp.GAPS], ids=["even", "uneven"])
@pytest.mark.parametrize(
    ("target", "policy"), [("max", None), ("sarsa", small_mdp.LOGGING)], ids=["max", "sarsa"]
)
def test_the_exact_q_values_are_reached(framework, target, policy, gaps):
    model = train(small_mdp.exact_log(gaps), EXACT | {"target": target}, framework)
    assert_allclose(q_table(model), small_mdp.q_values(policy, gaps), atol=0.04)


def test_burn_in_fits_the_immediate_reward_and_copies_the_target(tmp_path):
    model = train(small_mdp.exact_log(1.0), EXACT | {"steps": 300, "reward_burnin": 300}, "torch", tmp_path)
    assert_allclose(q_table(model), small_mdp.REWARD, atol=0.01)
    vectors = RunFolder.read_checkpoint(tmp_path).state["trainer"]["vectors"]
    assert (vectors["model"] == vectors["model.target"]).all()


CONSTANT = EXACT | {"steps": 400, "batch_size": 64}


def test_the_maximum_is_over_the_possible_next_actions():
    def row(state, action, reward, possible_next):
        shared = {"state": state, "action": action, "reward": reward, "next_state": "s1", "time_diff": 3}
        return shared | {"possible_next_actions": possible_next}

    ends = [row("s1", action, reward, [0, 0, 0]) for action, reward in enumerate([2, 10, 4])]
    rows = [*ends, row("s0", 0, 1, [1, 0, 1]), row("s2", 0, 1, [1, 1, 1])]
    rows = [each | {"mdp_id": index} for index, each in enumerate(rows)]
    model = train(rows, CONSTANT | {"learning_rate": {"start": 0.2, "end": 0.001}}, "torch")
    assert_allclose(q_table(model)[[0, 2], 0], [3.916, 1 + 0.729 * 10], atol=0.02)


@pytest.mark.parametrize(("time_limit", "value"), [(None, 1), (1, 2)])
def test_a_cut_episode_bootstraps_and_an_ended_one_does_not(time_limit, value):
    rows = {"mdp_id": [0, 0], "x": [1, 1], "action": [0, None], "reward": [1, 0]}
    model = train(rows, CONSTANT | {"gamma": 0.5, "log": {"time_limit": time_limit}}, "torch")
    assert twinrl.predict(model, [[1]])["q_values"].item() == pytest.approx(value, abs=0.01)


def test_the_penalty_keeps_the_policy_on_actions_that_the_log_took():
    rows = {
        "mdp_id": [0, 0],
        "action": ["known"] * 2,
        "reward": [-5, -5],
        "possible_actions": [["known", "new"]] * 2,
    }
    config = {"model": LINEAR, "steps": 300, "learning_rate": 0.1}
    choices = [
        twinrl.Policy(train(rows, config | extra, "torch")).act({})
        for extra in ({}, {"conservative_weight": 0})
    ]
    assert choices == ["known", "new"]


def test_a_learned_bandit_policy_is_found_better_on_a_fresh_log():
    def bandit(seed):
        rng = np.random.default_rng(seed)
        city, offer = rng.choice(["Oslo", "Rome"], 2000), rng.choice(["coat", "hat"], 2000, p=[0.8, 0.2])
        click = rng.random(2000) < np.where((city == "Rome") == (offer == "hat"), 0.4, 0.1)
        return {
            "city": city,
            "action": offer,
            "reward": click,
            "propensity": np.where(offer == "hat", 0.2, 0.8),
        }

    found = evaluate(
        bandit(1), train(bandit(0), {"steps": 300, "evaluate_every": None}, "torch"), resamples=200
    )
    assert found.verdict == "better" and found["dr"].low < 0.4 < found["dr"].high


@pytest.mark.slow
@pytest.mark.parametrize(("framework", "target"), [("torch", "max"), ("tf", "sarsa")])
def test_candidates_of_varying_length(framework, target):
    """The first step's reward is nothing; the second pays the price of the offer taken."""
    rng, rows = np.random.default_rng(0), []
    for episode in range(200):
        offers = [{"price": price, "kind": "a"} for price in (1, 2, 3)[: 1 + episode % 3]]
        for step, taken in enumerate([offers[0], offers[rng.integers(len(offers))]]):
            rows.append({"mdp_id": episode, "state": {"step": step, "n": len(offers)}, "action": taken})
            rows[-1] |= {"reward": taken["price"] * step, "possible_actions": offers[: 1 + 2 * step]}
    config = EXACT | {"model": {}, "target": target, "gamma": 1, "batch_size": 128, "steps": 400}
    model = train(rows, config | {"learning_rate": {"start": 0.01, "end": 0.0005}}, framework)
    first = twinrl.predict(model, {"features": np.array([[0, 3]]), "candidates": [np.array([[1, 0]])]})
    logged = np.mean([row["reward"] for row in rows if row["state"] == {"step": 1, "n": 3}])
    assert first["q_values"][0, 0] == pytest.approx(3 if target == "max" else logged, abs=0.15)
    offers = [{"price": 1, "kind": "a"}, {"price": 3, "kind": "a"}]
    assert twinrl.Policy(model).act({"state": {"step": 1, "n": 3}, "possible_actions": offers}) is offers[1]


@pytest.mark.slow
def test_continuous_actions():
    rng = np.random.default_rng(0)
    goal, dose = rng.choice([200.0, 600.0], 1000), rng.uniform(0, 1000, 1000)
    log = {"goal": goal, "action": dose, "reward": -np.abs(dose - goal) / 200}
    model = train(log, {"steps": 300, "learning_rate": 0.01, "evaluate_every": None}, "torch")
    assert_allclose(twinrl.Policy(model).step([{"goal": 200}, {"goal": 600}]).action, [200, 600], atol=70)
    found = evaluate(log, model, resamples=20)
    assert "continuous" in found.missing["is"] and found["fqe"].value > found["logged"].value + 0.5


@pytest.mark.parametrize(("framework", "dtype"), [("torch", np.float32), ("tf", np.uint8)])
def test_images_through_a_convolutional_encoder(framework, dtype):
    rng = np.random.default_rng(0)
    side, action = rng.integers(2, size=(2, 100))
    images = np.zeros((100, 8, 8), dtype)
    images[np.arange(100), rng.integers(8, size=100), side * 7] = 255
    config = {"steps": 50, "batch_size": 32, "learning_rate": 0.003, "evaluate_every": None}
    model = train({"obs": images, "action": action, "reward": side == action}, config, framework)
    assert model.spec.encoder.type == "cnn"
    assert (twinrl.Policy(model).step(images).action == side).all()
