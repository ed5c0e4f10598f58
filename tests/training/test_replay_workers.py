"""Replay algorithms on several workers: real processes on loopback, and threads where no gradient is taken."""

import functools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import twinrl
from tests.replay.goal_envs import Count
from tests.replay.test_hindsight import GAMMA, assert_worked_by_hand
from tests.training.cases import CURIOUS, SMALL, assert_same_run
from tests.training.clusters import cluster, finish
from twinrl.core.execution import workers as workers_module
from twinrl.core.execution.workers import Workers
from twinrl.training.runs import RunFolder
from twinrl.training.session import run_config, session

_OPENING = threading.Lock()
_THREAD = threading.local()


class Threads(Workers):
    def __init__(self, rank, barrier, arrays):
        super().__init__(rank, barrier.parties)
        self._barrier, self._arrays = barrier, arrays

    def sum(self, array):
        assert array.dtype.name in ("float64", "int64")
        self._arrays[self.rank] = array
        _OPENING.release()  # Only one worker runs at a time, since a run sets things that a process shares.
        try:
            self._barrier.wait()
            total = np.sum(self._arrays, axis=0)
            self._barrier.wait()
        finally:
            _OPENING.acquire()
        return total


def on_threads(size, work):
    """Return `work(workers)` of each of so many workers."""
    barrier, arrays = threading.Barrier(size, timeout=60), [None] * size

    def as_worker(rank):
        _THREAD.workers = Threads(rank, barrier, arrays)
        with _OPENING:
            try:
                return work(_THREAD.workers)
            except BaseException:
                barrier.abort()
                raise

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(as_worker, range(size)))


@pytest.fixture
def collect(monkeypatch):
    """A function that runs some workers without learning, and returns `then(trainer)` of each."""
    monkeypatch.setattr("twinrl.torch_backend.workers.join", lambda timeout, device: _THREAD.workers)

    def run(size, steps, snapshot=None, then=lambda trainer: trainer, **options):
        algorithm = {"type": "dqn", "gamma": GAMMA, "n_step": 3, "learning_starts": 10**6, "batch_size": 12}
        algorithm["train_every"] = 12
        config = {"env": Count, "algorithm": algorithm | options, "evaluation": False}

        def work(_):
            with session(run_config(config, None), "torch", None, None) as started:
                trainer = started.trainer
                if snapshot:
                    trainer.steps = snapshot[0]
                    trainer.restore(snapshot[1], pytest.fail)
                while trainer.steps < steps:
                    trainer.advance()
                return then(trainer)

        return on_threads(size, work)

    return run


def stored(trainers):
    """Return the episode and step of everything that the trainers' replays can draw."""
    rings = [trainer.replay._ring for trainer in trainers]
    return sorted(
        tuple(x) for ring in rings for x in ring.observations["obs.observation"][ring.live].tolist()
    )


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1), (2, 3), (3, 2), (2, 2)])
@pytest.mark.parametrize("steps", [48, 240])
def test_a_checkpoint_gives_any_number_of_workers_every_step_once(before, after, steps, collect):
    options = {"num_envs": 6, "replay_size": 100, "prioritized": True}
    snapshot = collect(before, steps, then=lambda trainer: trainer.snapshot(), **options)[0]
    resumed = collect(after, steps + 24, (steps, snapshot), **options)
    (alone,) = collect(1, steps + 24, **options)

    assert stored(resumed) == stored([alone])
    assert len({json.dumps(trainer.state_of_generators()) for trainer in resumed}) == after
    for trainer in resumed:
        assert_worked_by_hand(trainer.replay.sample(np.random.default_rng(0), (2, 1500)), n_step=3)
        assert trainer.steps == alone.steps and trainer.report()["episodes"] == alone.tally._episodes
        assert_equal(trainer.additions[-1].state(), alone.additions[-1].state())


@pytest.mark.slow
def test_all_workers_keep_the_statistics_of_one_process(collect):
    (alone,) = collect(1, 600, num_envs=2, hindsight=False)
    mean_reward = alone.tally.report()["reward"]
    for trainer in collect(2, 600, hindsight=False):
        assert trainer.algorithm.num_envs == 2 and trainer.collector.envs.count == 1
        assert_equal(trainer.state.snapshot(0), alone.state.snapshot(0))
        assert trainer.tally.report()["reward"] == pytest.approx(mean_reward)


def test_importance_weights_are_those_of_the_whole_minibatch(collect):
    def draw(trainer):
        replay = trainer.replay
        live = np.flatnonzero(replay._ring.live)
        replay.update_priorities(live, (1 + live) ** (1 + 2 * trainer.workers.rank))
        batches, indices = trainer.draw(1)
        return batches.weight[0], replay._tree.priorities[indices[0]] / replay._tree.priorities.sum()

    drawn = collect(2, 80, then=draw, prioritized={"alpha": 1, "beta": 0.5})
    weights, chances = (np.concatenate(each) for each in zip(*drawn, strict=True))
    assert_allclose(weights, np.sqrt(chances.min() / chances) / 6)


def test_a_long_message_reaches_the_first_worker_alone(monkeypatch):
    monkeypatch.setattr(workers_module, "_BYTES_AT_ONCE", 5)
    messages = [b"", b"ten bytes.", b"seventeen of them"]
    assert on_threads(3, lambda workers: workers.send_to_first(messages[workers.rank])) == [messages, [], []]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float32, np.float64])
def test_rows_of_any_type_are_joined_exactly(dtype):
    whole = (np.arange(18).reshape(3, 6) % 4 * 1.1).astype(dtype)
    for joined in on_threads(2, lambda workers: workers.join_rows(np.hsplit(whole, 2)[workers.rank], axis=1)):
        assert_array_equal(joined, whole, strict=True)


CONFIG = {
    "env": {"factory": "tests.training.toy_envs:Faulty", "options": {"at": 40}},
    "model": {"encoder": SMALL},
    "algorithm": {
        "type": "sac",
        "batch_size": 8,
        "learning_starts": 20,
        "train_every": 4,
        "prioritized": True,
        "critic": {"hidden": [8]},
        "curiosity": CURIOUS,
    },
    "steps": 120,
    "checkpoint_every": 60,
    "log_every": 60,
    "evaluation": False,
    "worker_timeout": 60,
}


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "tf"])
def test_a_killed_job_resumes_as_if_unbroken_and_goes_on_in_one_process(framework, tmp_path, monkeypatch):
    config, run = tmp_path / "config.json", tmp_path / "run"
    config.write_text(json.dumps(CONFIG))
    train = functools.partial(cluster, framework, "-m", "twinrl", "train", "--backend", framework)
    with train(config, "--out", tmp_path / "unbroken") as workers:
        finish(workers)

    monkeypatch.setenv("FAULT", "SIGKILL")
    monkeypatch.setenv("FAULTY_RANK", "1")
    with train(config, "--out", run) as workers:
        assert workers[1].wait(240) == -9, workers[1].stdout.read()
        assert "lost touch" in workers[0].communicate(timeout=90)[0]
    assert RunFolder.read_checkpoint(run).step == 60

    monkeypatch.delenv("FAULT")
    with train("--resume", run) as workers:
        finish(workers)
    assert_same_run(tmp_path / "unbroken", run)

    twinrl.train(resume=run, backend="torch", steps=140, progress=False)
    trainer = RunFolder.read_checkpoint(run).state["trainer"]
    assert trainer["replay"]["arrays"]["live"].sum() == 140 and trainer["other_workers"] == []
