"""Data-parallel PPO, with two real processes on loopback."""

import json

import pytest

import twinrl
from tests.training.cases import CURIOUS, REGULARIZED, SMALL, assert_same_run
from tests.training.clusters import cluster, finish
from twinrl.core.errors import InputError, SpecError
from twinrl.core.execution.workers import Workers
from twinrl.training.runs import RunFolder
from twinrl.training.starting import Prepared, Setting, open_session

CONFIG = {
    "env": {"factory": "tests.training.toy_envs:Faulty", "options": {"at": 40}},
    "model": {
        "preprocessors": ["normalize"],
        "encoder": SMALL,
        "memory": {"type": "gru", "size": 4, "prev_rewards": 1},
    },
    "algorithm": {
        "type": "ppo",
        "num_envs": 4,
        "rollout_steps": 6,
        "sequence_length": 2,
        "batch_size": 16,
        "epochs": 2,
        "curiosity": CURIOUS,
    },
    "steps": 240,
    "checkpoint_every": 72,
    "log_every": 240,
    "evaluation": {"episodes": 1},
    "dtype": "float64",
    "worker_timeout": 60,
}


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "tf"])
def test_two_workers_equal_one_process_and_a_killed_job_ends_and_resumes(framework, tmp_path, monkeypatch):
    config, run = tmp_path / "config.json", tmp_path / "run"
    config.write_text(json.dumps(CONFIG))
    twinrl.train(config, "torch", tmp_path / "alone")

    monkeypatch.setenv("FAULT", "SIGKILL")
    monkeypatch.setenv("FAULTY_RANK", "1")
    with cluster(framework, "-m", "twinrl", "train", config, "--backend", framework, "--out", run) as workers:
        assert workers[1].wait(240) == -9, workers[1].stdout.read()
        output = workers[0].communicate(timeout=CONFIG["worker_timeout"] + 30)[0]
    assert workers[0].returncode == 2 and "worker 0 of 2 lost touch" in output, output
    assert RunFolder.read_checkpoint(run).step == 144

    # Two torch workers take up either backend's checkpoint, and one process takes up theirs.
    monkeypatch.delenv("FAULT")
    with cluster(
        "torch", "-m", "twinrl", "train", "--resume", run, "--backend", "torch", "--steps", 192
    ) as workers:
        first, second = finish(workers)
    assert "192 steps" in first and "192 steps" not in second
    assert "random play is" in first and "random play" not in second
    twinrl.train(resume=run, steps=240)
    assert_same_run(tmp_path / "alone", run, tolerance=1e-7, metrics=False)


SUMS_AND_THEN_SILENCE = """
import time

import numpy as np
import psutil

from twinrl import TwinRLError
from twinrl.tf_backend.workers import join

workers = join(5, "cpu")
workers.sum(np.ones(1))
threads = psutil.Process().num_threads()
assert sum(workers.sum(np.ones(1)) for _ in range(500)) == 1000
assert psutil.Process().num_threads() < threads + 50
if workers.rank == 1:
    time.sleep(600)
try:
    workers.sum(np.ones(1))
except TwinRLError as error:
    print(error)
"""


@pytest.mark.slow
def test_tensorflows_exchanges_leave_no_threads_and_a_silent_worker_is_given_up():
    with cluster("tf", "-c", SUMS_AND_THEN_SILENCE) as workers:
        output = workers[0].communicate(timeout=120)[0]
    assert "worker 0 of 2 lost touch" in output and "5 seconds have passed" in output, output


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": {"type": "ppo", "num_envs": 3}}, "num_envs: 3 cannot be shared equally by 2 workers"),
        ({"algorithm": {"type": "ppo", "batch_size": 9}}, "batch_size: 9 cannot be shared"),
        ({"algorithm": {"type": "dqn", "batch_size": 9}}, "batch_size: 9 cannot be shared"),
        ({"model": {"encoder": REGULARIZED}}, "batch norm's statistics would differ"),
    ],
)
def test_what_workers_cannot_share_is_refused(changes, message, monkeypatch):
    monkeypatch.setattr("twinrl.torch_backend.workers.join", lambda timeout, device: Workers(0, 2))
    with pytest.raises(SpecError, match=message):
        twinrl.train({"env": "CartPole-v1", **changes}, "torch")


def test_workers_with_different_settings_are_refused_before_anything_is_written(tmp_path, monkeypatch):
    class BesideAnotherSeed(Workers):
        def exchange(self, message):
            return [message, message.replace(b'"seed": 0', b'"seed": 1')]

    monkeypatch.setattr("twinrl.torch_backend.workers.join", lambda timeout, device: BesideAnotherSeed(0, 2))
    setting = Setting("torch", "cpu", 5, out=tmp_path / "run", resume=None)
    with (
        pytest.raises(InputError, match="seed: differs between the workers 0 and 1"),
        open_session(setting, lambda workers, stack: Prepared(None, None, {"seed": 0})),
    ):
        pass
    assert not list(tmp_path.iterdir())
