"""Training on JAX: one short run of each algorithm, against torch's."""

import json

import gymnasium as gym
import pytest

import twinrl
from tests.interop.runtimes import open_export
from tests.training.cases import CASES, OFF_POLICY, PPO, SMALL, assert_same_run, case
from twinrl.algorithms import Dqn
from twinrl.core.errors import UnsupportedError
from twinrl.training.runs import RunFolder

pytestmark = pytest.mark.slow
SMALL_CRITIC = {"critic": {"hidden": [8]}}
ONLINE = {
    "ppo": {"env": "CartPole-v1", "model": {"encoder": SMALL, "memory": {"type": "lstm", "size": 4}}},
    "dqn": {"env": "CartPole-v1", "model": {"encoder": SMALL}},
    "sac": {"env": "Pendulum-v1", "model": {"encoder": SMALL}},
    "td3": {"env": "Pendulum-v1", "model": {"encoder": SMALL}},
}
OPTIONS = {
    "ppo": PPO | {"sequence_length": 4, "batch_size": 16},
    "dqn": OFF_POLICY | {"prioritized": True},
    "sac": OFF_POLICY | SMALL_CRITIC,
    "td3": OFF_POLICY | SMALL_CRITIC,
}


def online(name):
    algorithm = {"type": name, **OPTIONS[name]}
    return {**ONLINE[name], "algorithm": algorithm, "steps": 64, "log_every": 32, "evaluation": None}


def halfway(report):
    return report.step < 32


@pytest.mark.parametrize("name", ONLINE)
def test_an_online_run_takes_torchs_path(name, tmp_path):
    for backend in ("torch", "jax"):
        twinrl.train(online(name) | {"dtype": "float64"}, backend, tmp_path / backend)
    assert_same_run(tmp_path / "torch", tmp_path / "jax", tolerance=1e-6)


@pytest.mark.parametrize(
    ("name", "env"), [("cql", "CartPole-v1"), ("iql", "Pendulum-v1"), ("bc", "CartPole-v1")]
)
def test_an_offline_run_takes_torchs_path(name, env, tmp_path):
    log = twinrl.offline.record(None, env, tmp_path / "log.jsonl", episodes=2)
    config = {"algorithm": {"type": name, "batch_size": 8}, "model": {"encoder": SMALL}, "dtype": "float64"}
    for backend in ("torch", "jax"):
        twinrl.offline.train(log, config | {"steps": 8, "holdout": 0}, backend, tmp_path / backend)
    assert_same_run(tmp_path / "torch", tmp_path / "jax", tolerance=1e-6)


def test_it_resumes_bit_for_bit(tmp_path):
    twinrl.train(online("dqn"), "jax", tmp_path / "unbroken")
    twinrl.train(online("dqn"), "jax", tmp_path / "resumed", callback=halfway)
    assert type(twinrl.train(resume=tmp_path / "resumed")).__name__ == "JaxModel"
    assert_same_run(tmp_path / "unbroken", tmp_path / "resumed")


@pytest.mark.all_on_jax
@pytest.mark.parametrize("name", CASES)
def test_a_run_with_every_option_moves_to_torch_on_the_same_path(name, tmp_path):
    config = case(name, dtype="float64")
    twinrl.train(config, "torch", tmp_path / "unbroken")
    twinrl.train(config, "jax", tmp_path / "moved", callback=lambda report: report.step < 64)
    twinrl.train(config, "torch", resume=tmp_path / "moved")
    assert_same_run(tmp_path / "unbroken", tmp_path / "moved", tolerance=1e-6)


def test_a_run_goes_from_jax_over_torch_to_tensorflow_and_plays_from_c(tmp_path):
    run = tmp_path / "run"
    twinrl.train(online("dqn") | {"steps": 32}, "jax", run)
    twinrl.train(resume=run, backend="torch", steps=64)
    model = twinrl.convert(twinrl.train(resume=run, backend="tf", steps=96), "jax")
    assert RunFolder.read_backends(run) == ["jax", "torch", "tf"]

    exported = open_export(twinrl.export(model, tmp_path / "policy", format="c"))
    env, policy = gym.make("CartPole-v1"), twinrl.Policy(model)
    obs, _ = env.reset(seed=0)
    is_over = False
    while not is_over:
        action = exported({"obs": obs[None]})["action"].item()
        assert action == policy.act(obs, deterministic=True)
        obs, _, *ends, _ = env.step(action)
        is_over = any(ends)


def test_a_loss_that_stops_its_own_gradient_is_an_error(own_registries):
    class Stopped(Dqn):
        def compute_loss(self, learner, model, batch):
            return learner.ops.relu(learner.ops.stop_gradient(super().compute_loss(learner, model, batch)))

    with pytest.raises(twinrl.TwinRLError, match="does not depend on the network that it trains"):
        twinrl.train(online("dqn") | {"algorithm": Stopped(**OPTIONS["dqn"])}, "jax")


@pytest.mark.parametrize(
    ("name", "value"), [("WORLD_SIZE", "2"), ("TF_CONFIG", json.dumps({"cluster": {"worker": ["a", "b"]}}))]
)
def test_several_workers_are_refused_before_anything_is_written(name, value, monkeypatch, tmp_path):
    monkeypatch.setenv(name, value)
    with pytest.raises(UnsupportedError, match=f"{name} says that there are 2 workers"):
        twinrl.train(online("ppo"), "jax", tmp_path / "run")
    assert not (tmp_path / "run").exists()
