"""A run that fails, or is stopped, leaves its last good checkpoint."""

import errno
import json
import signal
import subprocess
import sys

import pytest

import twinrl
from tests.training.cases import DQN, PPO, SMALL, assert_same_run
from tests.training.clusters import ROOT
from tests.training.toy_envs import Masked, Toy
from twinrl.core.errors import OverwriteError, RunError, StorageError
from twinrl.training.runs import RunFolder, checkpoints, read_metrics


def faulty(algorithm=PPO):
    """The fault comes at step 140, after the checkpoint at 128."""
    env = {"factory": "tests.training.toy_envs:Faulty"}
    run = {"steps": 192, "checkpoint_every": 64, "log_every": 32, "evaluation": None}
    return {"env": env, "model": {"encoder": SMALL}, "algorithm": algorithm, **run}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    twinrl.train(faulty(), "torch", run)
    return run


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("observation", "step 140: .* observation holds a NaN"),
        ("reward", "step 140: .* gave the reward NaN"),
        ("raise", "step 140: .* raised OSError: the simulator is gone"),
    ],
)
def test_a_faulty_environment_stops_the_run_which_then_resumes(
    fault, message, unbroken, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(RunError, match=message):
        patch.setenv("FAULT", fault)
        twinrl.train(faulty(), "torch", tmp_path)
    assert RunFolder.read_checkpoint(tmp_path).step == 128
    twinrl.train(resume=tmp_path)
    assert_same_run(unbroken, tmp_path)


@pytest.mark.parametrize(
    "algorithm",
    [
        PPO | {"normalize_rewards": False},
        DQN | {"loss": "mse", "batch_size": 256, "normalize_rewards": False},
    ],
)
def test_a_loss_that_is_not_finite_stops_the_run(algorithm, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", "huge")
    with pytest.raises(RunError, match=r"step 1[4-6]\d: the loss is (NaN|infinite)"):
        twinrl.train(faulty(algorithm), "torch", tmp_path)
    assert RunFolder.read_checkpoint(tmp_path).step == 128
    twinrl.load(tmp_path, "numpy")


def test_a_full_disk_leaves_the_last_checkpoint(unbroken, tmp_path, monkeypatch):
    def fill_the_disk(report):
        def refuse(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        if report.step > 128:
            monkeypatch.setattr(checkpoints, "write_arrays", refuse)

    with pytest.raises(StorageError, match=r"step 192: .*No space left"):
        twinrl.train(faulty(), "torch", tmp_path, callback=fill_the_disk)
    monkeypatch.undo()
    assert RunFolder.read_checkpoint(tmp_path).step == 128
    twinrl.train(resume=tmp_path)
    assert_same_run(unbroken, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "status", "saved"), [("SIGKILL", -9, 128), ("SIGTERM", 143, 160)])
def test_a_killed_process_resumes_bit_for_bit(name, status, saved, unbroken, tmp_path, monkeypatch):
    config, run = tmp_path / "config.json", tmp_path / "run"
    config.write_text(json.dumps(faulty()))
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", name)
        command = [sys.executable, "-m", "twinrl", "train", config, "--backend", "torch", "--out", run]
        assert subprocess.run(command, cwd=ROOT, capture_output=True).returncode == status
    assert RunFolder.read_checkpoint(run).step == saved
    twinrl.train(resume=run)
    assert_same_run(unbroken, run)


def test_ctrl_c_checkpoints_first(tmp_path, monkeypatch, cli, request):
    # A job that a shell starts in the background inherits an ignored SIGINT.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    monkeypatch.setenv("FAULT", "SIGINT")
    (tmp_path / "config.json").write_text(json.dumps(faulty(PPO | {"num_envs": 1})))
    status, _, error = cli("train", tmp_path / "config.json", "--backend", "torch", "--out", tmp_path / "run")
    assert status == 130 and "Stopped at step 80" in error
    assert RunFolder.read_checkpoint(tmp_path / "run").step == 80


def test_a_failure_in_the_evaluation_or_the_callback_keeps_the_training(unbroken, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise RunError("only one simulator can run")

    monkeypatch.setattr("twinrl.training.trainers.online.evaluate", refuse)
    with pytest.raises(RunError, match="only one simulator"):
        twinrl.train(faulty() | {"evaluation": {"every": 32}}, "torch", tmp_path)
    assert RunFolder.read_checkpoint(tmp_path).step == 32
    with pytest.raises(ZeroDivisionError):
        twinrl.train(faulty(), resume=tmp_path, callback=lambda report: 1 / (96 - report.step))
    assert RunFolder.read_checkpoint(tmp_path).step == 96
    twinrl.train(resume=tmp_path)
    assert_same_run(unbroken, tmp_path)


def test_a_run_that_ends_before_it_learns_says_so(cli, tmp_path):
    out = cli("train", "dqn", "--env", "CartPole-v1", "--steps", 8, "--backend", "torch", "--out", tmp_path)[
        1
    ]
    assert "learned nothing yet" in out
    assert read_metrics(tmp_path)["epsilon"][1].tolist() == [1]


def test_a_run_is_never_overwritten(unbroken):
    before = (unbroken / "metrics.csv").read_bytes()
    with pytest.raises(OverwriteError, match="already holds a run"):
        twinrl.train(faulty(), "torch", unbroken)
    assert (unbroken / "metrics.csv").read_bytes() == before


class Stuck(Masked):
    def info(self):
        return {"action_mask": [0, 0, 0]}


@pytest.mark.parametrize("act_on", ["numpy", "backend"])
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"env": Stuck}, "row 0 masks every action"),
        ({"env": Stuck, "algorithm": "dqn"}, "row 0 masks every action"),
        (
            {"env": Toy, "model": {"head": {"type": "routed", "tag": {}, "routes": [{}]}}},
            "holds 1; expected the tag",
        ),
    ],
)
def test_an_observation_that_the_model_cannot_act_on_is_named(config, message, act_on):
    with pytest.raises(RunError, match=f"step 0: .*{message}"):
        twinrl.train(config | {"act_on": act_on}, "tf" if act_on == "backend" else "torch")
