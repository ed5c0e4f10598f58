"""Short rounds of a replay algorithm are drawn together, and still count, fail and resume as single ones would."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import twinrl
from twinrl.training.runs import RunFolder, read_metrics
from twinrl.training.trainers.off_policy import ReplayTrainer

TINY = {"encoder": {"type": "mlp", "hidden": [4]}}
PACE = {"num_envs": 1, "train_every": 1, "learning_starts": 1, "batch_size": 4, "n_step": 1}


class Counter(twinrl.ReplayAlgorithm):
    """Logs its schedule's value at each update. From the update `breaks_at` on, one of its metrics is NaN."""

    head = "q"
    rising: twinrl.Schedule = twinrl.Schedule(start=0, end=1000, steps=1000)
    breaks_at: int = 10**9

    def update(self, learner, batch):
        health = learner.value_at(lambda number: np.nan if number >= self.breaks_at else 1.0)
        learner.log(rising=learner.value_of(self.rising), health=health)
        learner.minimize("model", lambda model: learner.ops.sum(model(batch.obs)["q_values"] ** 2, -1))


def config_of(algorithm, **settings):
    return {"env": "CartPole-v1", "algorithm": algorithm, "model": TINY, "evaluation": False} | settings


@pytest.mark.slow
def test_each_update_of_a_stretch_has_its_own_step(framework, tmp_path, monkeypatch):
    counts, draw = [], ReplayTrainer.draw
    monkeypatch.setattr(ReplayTrainer, "draw", lambda self, count: counts.append(count) or draw(self, count))
    twinrl.train(config_of(Counter(**PACE), steps=437, log_every=100), framework, tmp_path, progress=False)
    metrics = read_metrics(tmp_path)
    assert max(counts) == 20
    assert list(metrics["updates"][0]) == list(metrics["updates"][1]) == [100, 200, 300, 400, 437]
    assert_allclose(metrics["rising"][1], [50.5, 150.5, 250.5, 350.5, 419])


def test_an_error_names_the_step_of_the_first_update_that_failed():
    with pytest.raises(twinrl.TwinRLError, match="step 367: the health is NaN"):
        twinrl.train(config_of(Counter(**PACE, breaks_at=366), steps=500), "torch", progress=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "algorithm", "memory"),
    [
        ("CartPole-v1", {"type": "dqn", "epsilon": 0.2}, {"type": "gru", "size": 4}),
        ("Pendulum-v1", {"type": "td3", "critic": {"hidden": [4]}, "policy_delay": 2}, None),
    ],
)
def test_neither_logging_nor_a_stop_inside_a_stretch_changes_a_run(env, algorithm, memory, tmp_path):
    pace = PACE | {"num_envs": 2, "train_every": 4, "learning_rate": 1e-3}
    config = config_of(algorithm | pace, env=env, steps=400, model=TINY | {"memory": memory})
    unbroken = twinrl.train(config, "torch", progress=False)
    twinrl.train(config | {"log_every": 12}, "torch", tmp_path, steps=332, progress=False)
    assert list(read_metrics(tmp_path)["updates"][0]) == [*range(12, 332, 12), 332]
    assert RunFolder.read_checkpoint(tmp_path).state["trainer"]["drawn"]["done"] == 3
    resumed = twinrl.train(resume=tmp_path, steps=400, progress=False)
    np.testing.assert_equal(twinrl.get_weights(resumed), twinrl.get_weights(unbroken))
