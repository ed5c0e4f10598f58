"""Run folders, resuming, backends and workers."""

import json

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import twinrl
from tests.training.clusters import cluster, finish
from twinrl.offline import evaluate, record, train
from twinrl.training.runs.metrics import read_metrics

RAINBOW = {"dueling": True, "noisy": True, "num_atoms": 5, "hidden": [8]}
CONFIG = {
    "model": {"preprocessors": ["normalize"], "head": RAINBOW},
    "steps": 20,
    "batch_size": 16,
    "reward_burnin": 5,
    "log_every": 10,
    "evaluate_every": 10,
    "temperature": 1,
    "dtype": "float64",
}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return record(None, "CartPole-v1", tmp_path_factory.mktemp("logs") / "log.jsonl", episodes=12)


@pytest.fixture(scope="module")
def unbroken(log):
    return twinrl.get_weights(train(log, CONFIG, "torch"))


def assert_weights(model, expected, tolerance):
    for name, weight in twinrl.get_weights(model).items():
        assert_allclose(weight, expected[name], rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(("first", "tolerance"), [("torch", 0), ("tf", 1e-9)])
def test_a_resumed_run_ends_where_an_unbroken_one_does(tmp_path, log, unbroken, first, tolerance):
    train(log, CONFIG | {"steps": 13}, first, tmp_path)
    assert_weights(train(resume=tmp_path, steps=20, backend="torch"), unbroken, tolerance)
    assert_weights(twinrl.load(tmp_path, "numpy"), unbroken, tolerance)


@pytest.mark.slow
def test_two_workers_equal_one_on_the_joined_batch(tmp_path, log, unbroken):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    command = ("-m", "twinrl", "offline", "train", log, "--config", tmp_path / "config.json")
    with cluster("torch", *command, "--backend", "torch", "--out", tmp_path / "run") as workers:
        finish(workers)
    assert_weights(twinrl.load(tmp_path / "run", "numpy"), unbroken, 1e-9)


@pytest.mark.slow
def test_the_whole_path_on_the_command_line(tmp_path, log, cli):
    run = tmp_path / "run"
    status, out, _ = cli("offline", "train", log, "--steps", 10, "--gamma", 0.5, "--out", run, "--json")
    held_out = json.loads(out)["held_out"]
    assert (status, held_out["episodes"], held_out["gamma"]) == (0, 2, 0.5)
    assert json.loads(cli("offline", "evaluate", log, "--model", run, "--json")[1]) == held_out
    assert (
        "learned from these episodes"
        in cli("offline", "evaluate", log, "--model", run / "best", "--all-episodes")[1]
    )
    assert json.loads(cli("evaluate", run, "--env", "CartPole-v1", "--json")[1])["mean_return"] >= 8
    assert cli("offline", "train", "--resume", run, "--steps", 15)[0] == 0
    assert cli("train", "--resume", run, "--steps", 20)[0] == 0
    assert_array_equal(read_metrics(run)["estimate_wdr"][0], [10, 15, 20])
    status, _, err = cli("offline", "train", log, "--out", run)
    assert status == 2 and "already holds a run" in err


def test_resuming_refuses_another_log(tmp_path):
    columns = {"x": [1, 2], "action": [0, 1], "reward": [1, 0]}
    train(columns, {"steps": 1}, "torch", tmp_path)
    with pytest.raises(twinrl.TwinRLError, match="Pass that log again"):
        train(resume=tmp_path)
    with pytest.raises(twinrl.TwinRLError, match="not the log that the run started with"):
        train(columns | {"x": [1, 3]}, resume=tmp_path)


def test_a_forced_run_goes_on_with_another_log_and_its_own_scaling(tmp_path):
    columns = {"x": [1, 2], "action": [0, 1], "reward": [1, 0]}
    first = train(columns, {"steps": 1}, "torch", tmp_path)
    other = columns | {"x": [10, 30]}
    assert train(other, resume=tmp_path, steps=2, force=True).spec == first.spec
    train(other, resume=tmp_path, steps=3)
    assert read_metrics(tmp_path)["loss"][0].tolist() == [1, 2, 3]


def test_init_starts_from_saved_weights(tmp_path, log):
    first = train(log, {"steps": 5, "holdout": 0}, "torch", tmp_path)
    second = train(log, {"steps": 1, "learning_rate": 0, "seed": 1, "init": tmp_path}, "torch")
    assert_weights(second, twinrl.get_weights(first), 0)


def test_a_model_remembers_how_its_log_is_read():
    columns = {"x": [1, 2], "offer": ["a", "b"], "sale": [1, 0]}
    model = train(columns, {"steps": 1, "log": {"fields": {"action": "offer", "reward": "sale"}}}, "torch")
    assert evaluate(columns, model)["logged"].value == 0.5


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"gama": 0.9}, "Did you mean 'gamma'"),
        ({"model": {"head": {"type": "actor_critic"}}}, "model: cql needs a head of type q"),
        ({"model": {"head": {"duelling": True}}}, "model.head: .* Did you mean 'dueling'"),
        ({"algorithm": {"type": "cql", "burn_in": 2}}, "applies only to a model with memory"),
        ({"learning_rate": 1e30, "optimizer": "sgd"}, "diverged"),
    ],
)
def test_what_cannot_train_is_refused(config, message):
    with pytest.raises(twinrl.TwinRLError, match=message):
        train({"x": np.arange(4), "action": [0, 1] * 2, "reward": [1, 0] * 2}, {"steps": 9} | config, "torch")


def test_a_model_of_continuous_actions_plays_in_its_environment(tmp_path, cli):
    log = record(None, "Pendulum-v1", tmp_path / "log.jsonl", episodes=1)
    train(log, {"steps": 2}, "torch", tmp_path / "run")
    flags = ("--env", "Pendulum-v1", "--episodes", 1, "--backend", "numpy", "--json")
    assert -2000 < json.loads(cli("evaluate", tmp_path / "run", *flags)[1])["mean_return"] < 0


def offers(cities, actions=("coat", "hat")):
    rng = np.random.default_rng(0)
    city, action = rng.choice(["Oslo", "Rome"], 200, p=cities), rng.integers(2, size=200)
    return {
        "city": city,
        "age": rng.random(200),
        "action": np.take(actions, action),
        "reward": (city == "Rome") == action,
    }


@pytest.mark.slow
def test_init_keeps_the_meaning_of_features_whatever_their_order_and_shares(tmp_path):
    first = train(offers([0.7, 0.3]), {"steps": 20}, "torch", tmp_path / "a")
    later = dict(reversed((offers([0.3, 0.7]) | {"age": np.arange(200) / 3}).items()))
    config = {"steps": 1, "learning_rate": 0, "init": tmp_path / "a"}
    train(later, config, "torch", tmp_path / "b")
    records = [{"city": "Oslo", "age": 0.2}, {"city": "Rome", "age": 0.9}]
    expected, found = (
        twinrl.Policy(model, temperature=1.0).step(records, deterministic=True)
        for model in (first, train(later, resume=tmp_path / "b", steps=2))
    )
    assert list(found.action) == list(expected.action)
    np.testing.assert_allclose(found.log_prob, expected.log_prob)
    for other, message in (
        (offers([0.5, 0.5], ("hat", "scarf")), "actions"),
        (later | {"size": later["age"]}, "size"),
    ):
        with pytest.raises(twinrl.SpecError, match=f"init: .*{message}"):
            train(other, config, "torch")


@pytest.mark.parametrize(
    "change", [{"time_diff": [9, 9]}, {"terminal": [False, False]}, {"action": ["c", "d"]}]
)
def test_any_change_to_the_log_is_noticed_on_resume(tmp_path, change):
    rows = {
        "mdp_id": [0, 0],
        "x": [1.0, 2.0],
        "action": ["a", "b"],
        "reward": [0, 1],
        "terminal": [False, True],
    }
    train(rows, {"steps": 1}, "torch", tmp_path)
    with pytest.raises(twinrl.TwinRLError, match="not the log that the run started with"):
        train(rows | change, resume=tmp_path, steps=2)


def test_evaluate_takes_gamma_from_a_config(cli, tmp_path):
    (tmp_path / "log.csv").write_text("mdp_id,x,action,reward\n0,1,a,1\n0,2,b,1\n")
    (tmp_path / "c.yaml").write_text("gamma: 0.5")
    _, out, _ = cli(
        "offline",
        "evaluate",
        tmp_path / "log.csv",
        "--model",
        "uniform",
        "--config",
        tmp_path / "c.yaml",
        "--json",
    )
    assert json.loads(out)["estimates"]["logged"]["value"] == 1.5


def test_flags_win_over_a_config_key_by_key(cli, tmp_path):
    (tmp_path / "log.csv").write_text("user,action,sale,time_diff\n0,a,1,2\n0,b,1,2\n")
    (tmp_path / "c.yaml").write_text(
        "{gamma: 1, temperature: 1, log: {time_diff: one, fields: {mdp_id: user}}}"
    )
    flags = ("--config", tmp_path / "c.yaml", "--gamma", 0.5, "--field", "reward=sale", "--time-diff", "log")
    _, out, _ = cli("offline", "evaluate", tmp_path / "log.csv", "--model", "uniform", *flags, "--json")
    assert json.loads(out)["estimates"]["logged"]["value"] == 1.25


def test_init_refuses_weights_that_never_saw_scaled_features(tmp_path, log):
    spec = {"encoder": {"type": "mlp", "hidden": [64, 64]}, "head": "q"}
    twinrl.save(twinrl.build(spec, spaces.Box(-9, 9, (4,)), spaces.Discrete(2), "numpy"), tmp_path / "m")
    with pytest.raises(twinrl.SpecError, match="init: that model did not learn from a log"):
        train(log, {"steps": 1, "init": tmp_path / "m"}, "torch")


def test_init_takes_any_model_of_the_same_images(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)
    first = twinrl.build(
        {"head": "q"}, spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Discrete(2), "numpy", seed=3
    )
    twinrl.save(first, tmp_path / "m")
    columns, config = (
        {"obs": pixels, "action": [0, 1], "reward": [0, 1]},
        {"steps": 1, "batch_size": 2, "learning_rate": 0},
    )
    second = train(columns, config | {"init": tmp_path / "m"}, "torch")
    assert_allclose(*(twinrl.predict(model, pixels)["q_values"] for model in (first, second)), atol=1e-5)
    with pytest.raises(twinrl.SpecError, match=r"model\.preprocessors: differ"):
        train(columns, config | {"init": tmp_path / "m", "model": {"preprocessors": ["normalize"]}}, "torch")
