import json
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import twinrl
from tests.offline import noisy_offers, small_mdp
from twinrl.offline import evaluate, read_log, record
from twinrl.offline.evaluation.basis import action_embedding
from twinrl.offline.evaluation.model_values import cross_fit

THREE = {"action": [0, 0, 1], "reward": [1, 1, 0], "propensity": [0.5] * 3}


@pytest.fixture(scope="module")
def log():
    return small_mdp.sampled_log(3000, np.random.default_rng(1), small_mdp.GAPS)


def test_a_bandit_case_by_hand():
    found = evaluate(THREE, [0.8, 0.2])
    assert found["is"].value == pytest.approx(1.06667, abs=1e-5)
    assert found["wis"].value == pytest.approx(0.88889, abs=1e-5)
    assert found.effective_sample_size == pytest.approx(3.6**2 / (2 * 1.6**2 + 0.4**2))
    assert found.verdict == "unsupported" and "cannot say" in str(found)


def test_every_estimator_finds_the_true_value(log):
    found = evaluate(
        log, small_mdp.TARGET[log["state"]], gamma=small_mdp.GAMMA, confidence=0.999, resamples=400
    )
    assert list(found) == ["logged", "is", "wis", "dm", "dr", "wdr", "magic", "fqe"]
    for name, estimate in found.items():
        truth = small_mdp.value(small_mdp.LOGGING if name == "logged" else small_mdp.TARGET, small_mdp.GAPS)
        assert estimate.low < truth < estimate.high < estimate.low + 0.25, name


@pytest.mark.parametrize(
    ("policy", "verdict"),
    [(small_mdp.TARGET, "better"), (1 - small_mdp.TARGET, "worse"), (small_mdp.LOGGING, "unclear")],
)
def test_verdicts(log, policy, verdict):
    assert evaluate(log, policy[log["state"]], gamma=small_mdp.GAMMA, resamples=100).verdict == verdict


def test_no_episode_is_scored_by_a_model_that_saw_it():
    rewards = np.zeros(40)
    rewards[7] = 1000
    read = read_log({"action": np.zeros(40, int), "reward": rewards})
    rng = np.random.default_rng(0)
    q = cross_fit(read, action_embedding(read, rng), np.ones((40, 2)), 1.0, rng).q
    assert q[7] == 0 and np.count_nonzero(q) == 20


def test_without_propensities_the_rest_are_explained(log):
    found = evaluate(log, "uniform", ignore=["propensity"], resamples=50)
    assert list(found) == ["logged", "dm", "fqe"]
    assert "No is, wis, dr, wdr, magic: the log has no propensities" in str(found)
    assert found.verdict == "unsupported"


@pytest.mark.parametrize(
    ("change", "target", "warning"),
    [
        ({"propensity": np.ones(400)}, [0.5, 0.5], "ratios average 0.5"),
        ({}, [0.25, 0.25, 0.5], "50% of its probability on actions that the log never took"),
    ],
)
def test_a_log_that_does_not_cover_the_target_gives_no_verdict(change, target, warning):
    columns = {"action": np.arange(400) % 2, "reward": np.ones(400), "propensity": np.full(400, 0.5)}
    found = evaluate(columns | change, target, resamples=50)
    assert found.verdict == "unsupported" and warning in str(found)


def test_probabilities_follow_the_rows_with_or_without_closing_ones():
    columns = {"mdp_id": [1, 0, 0, 1], "step": [1, 0, 1, 0], "action": [None, 1, None, 0]}
    columns |= {"reward": [0, 10, 0, 1], "propensity": [None, 0.5, None, 0.5]}
    for target in ([[0, 0], [0.25, 0.75], [0, 0], [0.5, 0.5]], [[0.25, 0.75], [0.5, 0.5]]):
        assert evaluate(columns, target)["is"].value == pytest.approx((1.5 * 10 + 1) / 2)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ([[1, 0]] * 2, {}, r"shape \(3, 2\)"),
        ([[1, 0], [0.5, 0.6], [1, 0]], {}, r"target\[1\]: .* sum of 1"),
        ([[1, 0], [1, 0], [np.nan, 1]], {}, r"target\[2\]"),
        ([[0, 1], [1, 0], [1, 0]], {}, r"target\[0\]: .* not possible"),
        ([1, 0], {"gamma": 2}, "gamma"),
        ([1, 0], {"temperature": 1}, "temperature"),
        ([1, 0], {"held_out": True}, "no episodes were held out"),
        (3, {}, "expected a model"),
    ],
)
def test_bad_targets(target, options, message):
    with pytest.raises(twinrl.TwinRLError, match=message):
        evaluate(THREE | {"action_mask": [[1, 0], [1, 1], [1, 1]]}, target, **options)


SPECS = {
    "actor": ({}, None),
    "softmax": ({"head": {"type": "q"}}, 0.05),
    "memory": ({"memory": {"type": "gru", "size": 4, "prev_actions": 1, "prev_rewards": 1}}, None),
}


@pytest.mark.parametrize("kind", SPECS)
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Blackjack-v1"])
def test_a_model_on_its_own_recording_has_ratios_of_one(tmp_path, kind, env_id):
    (spec, temperature), env, rng = SPECS[kind], gym.make(env_id), np.random.default_rng(0)
    model = twinrl.build(spec, env.observation_space, env.action_space, backend="numpy")
    twinrl.set_weights(model, {k: rng.normal(0, 0.1, w.shape) for k, w in twinrl.get_weights(model).items()})
    path = record(model, env_id, tmp_path / "log.parquet", episodes=4, temperature=temperature)
    found = evaluate(path, twinrl.Policy(model, temperature=temperature), resamples=20)
    assert np.ptp(read_log(path).decisions.propensity) > 0.01
    assert found["is"].value == pytest.approx(found["logged"].value, rel=1e-4)
    assert found.effective_sample_size == pytest.approx(4)


def test_actions_are_matched_by_name_on_every_backend(backend):
    spec = {"encoder": {"type": "mlp", "hidden": []}, "head": {"type": "q", "output_layer": False}}
    model = twinrl.build(spec, spaces.Box(0, 9, (3,)), spaces.Discrete(3, start=-1), backend=backend)
    columns = {"obs": [[0, 0, 1], [1, 0, 0], [0, 0, 1]], "action": [1, -1, -1], "reward": [1, 10, 100]}
    assert evaluate(columns | {"propensity": [0.5] * 3}, model)["is"].value == pytest.approx(22 / 3)


@pytest.mark.slow
def test_the_command_gives_json_and_a_plot(tmp_path, cli):
    assert (
        cli("offline", "record", "--env", "CartPole-v1", "--episodes", 5, "--out", tmp_path / "a.jsonl")[0]
        == 0
    )
    flags = ("--model", "uniform", "--gamma", 1, "--plot", tmp_path / "a.svg", "--json")
    status, out, _ = cli("offline", "evaluate", tmp_path / "a.jsonl", *flags)
    estimates = json.loads(out)["estimates"]
    assert status == 0 and set(estimates["magic"]) == {"value", "low", "high"}
    assert estimates["is"]["value"] == read_log(tmp_path / "a.jsonl").reward_sum / 5
    assert "<svg" in (tmp_path / "a.svg").read_text()


@pytest.mark.slow
def test_evaluating_needs_no_framework_and_no_other_extra():
    blocked = "torch tensorflow keras scipy pandas matplotlib minari tensorboard"
    script = (
        "import sys\n"
        "class Absent:\n"
        "    def find_spec(self, name, *_):\n"
        f"        if name in {blocked.split()}: raise ModuleNotFoundError(name=name)\n"
        "sys.meta_path.insert(0, Absent())\n"
        f"import twinrl; print(twinrl.offline.evaluate({THREE}, [0.8, 0.2])['wis'].value)"
    )
    assert float(subprocess.check_output([sys.executable, "-c", script])) == pytest.approx(8 / 9)


@pytest.mark.parametrize("ages", ["whole", "fractional"])
def test_the_value_model_finds_one_feature_that_matters_beside_one_that_does_not(ages):
    rng = np.random.default_rng(0)
    city, action, age = rng.integers(2, size=3000), rng.integers(2, size=3000), rng.uniform(18, 70, 3000)
    columns = {
        "city": np.array(["Bonn", "Oslo"])[city],
        "age": age.astype(int) if ages == "whole" else age,
        "action": action,
        "reward": rng.random(3000) < np.where(city == action, 0.5, 0.15),
    }
    assert evaluate(columns, np.eye(2)[city])["fqe"].value == pytest.approx(0.5, abs=0.05)


@pytest.mark.slow
def test_noisy_rewards_do_not_draw_the_value_model_to_the_logged_mean():
    logged, best = noisy_offers.values()
    logs = [noisy_offers.sampled_log(3000, np.random.default_rng(seed)) for seed in range(4)]
    found = np.mean([evaluate(*each, resamples=20)["fqe"].value for each in logs])
    assert abs(found - best) < (best - logged) / 3


def test_a_frame_of_probabilities_goes_by_its_labels():
    columns = THREE | {"action": ["a", "a", "b"]}
    for target in (pd.DataFrame({"b": [0.2] * 3, "a": [0.8] * 3}), pd.Series({"b": 0.2, "a": 0.8})):
        assert evaluate(columns, target)["is"].value == pytest.approx(3.2 / 3)


def test_a_discount_for_each_second_is_pointed_out():
    columns = THREE | {"mdp_id": [0, 0, 1], "timestamp": ["2024-03-01", "2024-03-02", "2024-03-01"]}
    assert "time_diff of 86,400" in str(evaluate(columns, "uniform", gamma=0.99, time_diff="sequence"))
    assert "time_diff of" not in str(evaluate(columns, "uniform"))


def test_rarely_taken_actions_do_not_run_away_with_the_value_model():
    rng, odds = np.random.default_rng(0), 0.8 ** np.arange(25)
    columns = {"obs": rng.normal(size=(2000, 6)), "reward": rng.normal(size=2000)}
    columns["action"] = rng.choice(25, 2000, p=odds / odds.sum())
    found = evaluate(columns, "uniform", resamples=100)["fqe"]
    assert -0.4 < found.low < 0 < found.high < 0.4


def test_a_clipped_estimate_is_marked_and_not_said_to_disagree(log, monkeypatch):
    from twinrl.offline.evaluation import estimation

    def diverged(*arguments):
        values = cross_fit(*arguments)
        values.start_values["dm"] += 1000
        return values

    target = small_mdp.TARGET[log["state"]]
    assert evaluate(log, target, gamma=small_mdp.GAMMA, resamples=20).clipped == {}
    monkeypatch.setattr(estimation, "cross_fit", diverged)
    found = evaluate(log, target, gamma=small_mdp.GAMMA, resamples=20)
    assert found.clipped == {"dm": pytest.approx(1000 + found["fqe"].value, abs=0.1)}
    assert str(found).count("(clipped)") == 1
    assert f"dm is clipped to {found['dm'].value:.6g}" in str(found)
    assert "dm and fqe disagree" not in str(found)
