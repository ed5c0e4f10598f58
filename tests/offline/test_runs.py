"""Run folders, resuming, backends and workers."""

import json

import numpy as np
import pytest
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


@pytest.mark.parametrize(("first", "tolerance"), [("torch", 0), ("tf", 1e-9)])
def test_a_resumed_run_ends_where_an_unbroken_one_does(tmp_path, log, unbroken, first, tolerance):
    train(log, CONFIG | {"steps": 13}, first, tmp_path)
    assert_weights(train(resume=tmp_path, steps=20, backend="torch"), unbroken, tolerance)
    assert_weights(twinrl.load(tmp_path, "numpy"), unbroken, tolerance)


def test_two_workers_equal_one_on_the_joined_batch(tmp_path, log, unbroken):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    command = ("-m", "twinrl", "offline", "train", log, "--config", tmp_path / "config.json")
    with cluster("torch", *command, "--backend", "torch", "--out", tmp_path / "run") as workers:
        finish(workers)
    assert_weights(twinrl.load(tmp_path / "run", "numpy"), unbroken, 1e-9)


def test_the_whole_path_on_the_command_line(tmp_path, log, cli):
    run = tmp_path / "run"
    status, out, _ = cli("offline", "train", log, "--steps", 10, "--gamma", 0.5, "--out", run, "--json")
    held_out = json.loads(out)["held_out"]
    assert (status, held_out["episodes"], held_out["gamma"]) == (0, 2, 0.5)
    assert json.loads(cli("offline", "evaluate", log, "--model", run, "--held-out", "--json")[1]) == held_out
    assert "learned from these episodes" in cli("offline", "evaluate", log, "--model", run / "best")[1]
    assert json.loads(cli("evaluate", run, "--env", "CartPole-v1", "--json")[1])["mean_return"] >= 8
    assert cli("offline", "train", "--resume", run, "--steps", 15)[0] == 0
    assert cli("train", "--resume", run, "--steps", 20)[0] == 0
    assert_array_equal(read_metrics(run)["estimate_wdr"][0], [10, 20])
    status, _, err = cli("offline", "train", log, "--out", run)
    assert status == 2 and "already holds a run" in err


def test_resuming_refuses_another_log(tmp_path):
    columns = {"x": [1, 2], "action": [0, 1], "reward": [1, 0]}
    train(columns, {"steps": 1}, "torch", tmp_path)
    with pytest.raises(twinrl.TwinRLError, match="Pass that log again"):
        train(resume=tmp_path)
    with pytest.raises(twinrl.TwinRLError, match="not the log that the run started with"):
        train(columns | {"x": [1, 3]}, resume=tmp_path)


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
        ({"model": {"head": {"type": "actor_critic"}}}, "model: head: .* needs type: q"),
        ({"model": {"head": {"duelling": True}}}, "model: head.* Did you mean 'dueling'"),
        ({"model": {"memory": {"type": "lstm"}}}, "model.memory"),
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
