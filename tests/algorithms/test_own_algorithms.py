"""A user's algorithm gets both backends, resuming, metrics, logs and the command line; and its mistakes are named."""

import inspect
import itertools
from pathlib import Path

import numpy as np
import pytest

import twinrl
from examples import a2c, td3_bc  # noqa: F401  Importing them registers them.
from twinrl.losses import huber, td_target
from twinrl.testing import assert_algorithm
from twinrl.training.runs import RunFolder, read_metrics

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = {"encoder": {"type": "mlp", "hidden": [8]}}
QUICK = {"learning_starts": 8, "batch_size": 8}


class QLearning(twinrl.Algorithm):
    experience = "replay"
    head = "q"
    targets = ("model",)

    def update(self, learner, batch):
        ops = learner.ops
        target = td_target(
            batch.reward, batch.discount, ops.max(learner.target("model")(batch.next_obs)["q_values"], 1)
        )

        def loss(model):
            error = ops.pick(model(batch.obs)["q_values"], batch.action) - target
            learner.prioritize(error)
            return huber(ops, error)

        learner.minimize("model", loss)
        learner.polyak_update("model", 0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        ("a2c", "CartPole-v1"),
        ({"type": "td3_bc", **QUICK}, "Pendulum-v1"),
        ({"type": QLearning, "prioritized": True, **QUICK}, "CartPole-v1"),
    ],
    ids=["a2c", "td3_bc", "q"],
)
def test_the_backends_agree_and_it_resumes(algorithm, env):
    assert_algorithm(algorithm, env, model=TINY)


def test_the_check_catches_an_update_with_a_state_of_its_own():
    compilations = itertools.count(1)

    class Forgetful(QLearning):
        def update(self, learner, batch):
            scale = next(compilations)
            super().update(learner, batch._replace(reward=batch.reward - 10.0 * (scale > 4)))

    with pytest.raises(AssertionError, match="resumed on torch differs from an unbroken one"):
        assert_algorithm({"type": Forgetful, **QUICK}, "CartPole-v1", backends=["torch"])


@pytest.mark.slow
def test_a2c_learns_from_the_command_line_and_resumes_with_no_further_flag(cli, tmp_path):
    arguments = (
        "--env",
        "CartPole-v1",
        "--import",
        EXAMPLES / "a2c.py",
        "--backend",
        "torch",
        "--out",
        tmp_path / "run",
    )
    assert cli("train", "a2c", "--steps", 6400, *arguments)[0] == 0
    assert cli("train", "--resume", tmp_path / "run", "--steps", 25_600)[0] == 0
    metrics = read_metrics(tmp_path / "run")
    assert {"loss", "policy_loss", "value_loss", "grad_norm", "eval_return"} <= metrics.keys()
    assert metrics["return"][1][-1] > 60


@pytest.mark.parametrize(("algorithm", "env"), [("td3_bc", "Pendulum-v1"), (QLearning, "CartPole-v1")])
def test_a_replay_algorithm_runs_on_a_log(algorithm, env, tmp_path):
    log = twinrl.offline.record(None, env, tmp_path / "log.jsonl", episodes=3)
    config = {"algorithm": algorithm, "gamma": 0.9, "steps": 6, "batch_size": 8, "model": TINY}
    twinrl.offline.train(log, config, "torch", tmp_path / "run", progress=False)
    model = twinrl.offline.train(resume=tmp_path / "run", steps=12, progress=False)
    assert RunFolder.read_config(tmp_path / "run")["algorithm"]["gamma"] == 0.9
    assert np.isfinite(twinrl.evaluate(model, env, episodes=1).mean_return)


def test_a_delayed_network_counts_its_own_steps(tmp_path):
    algorithm = {"type": "td3_bc", "policy_delay": 3, "updates": 4, **QUICK}
    config = {"env": "Pendulum-v1", "algorithm": algorithm, "model": TINY, "steps": 10, "evaluation": False}
    twinrl.train(config, "torch", tmp_path, progress=False)
    assert RunFolder.read_checkpoint(tmp_path).state["trainer"]["optimizer_steps"] == {
        "model": 4,
        "critic": 12,
    }


def reads_a_value(self, learner, batch):
    if learner.ops.mean(batch.reward) > 0:
        QLearning.update(self, learner, batch)


def converts_a_value(self, learner, batch):
    learner.log(reward=float(learner.ops.mean(batch.reward)))
    QLearning.update(self, learner, batch)


def names_an_unknown_network(self, learner, batch):
    learner.minimize("modle", lambda model: 0)


def asks_for_a_missing_target(self, learner, batch):
    learner.polyak_update("critic", 0.1)


def logs_a_reward(self, learner, batch):
    learner.log(reward=batch.reward)
    QLearning.update(self, learner, batch)


def gives_a_wrong_shape(self, learner, batch):
    learner.minimize("model", lambda model: model(batch.obs)["q_values"])


def ignores_the_network_that_it_trains(self, learner, batch):
    learner.minimize("model", lambda model: learner["model"](batch.obs)["q_values"][:, 0])


def broadcasts_an_error(self, learner, batch):
    learner.minimize("model", lambda model: twinrl.losses.squared_error(batch.reward[:, None], batch.reward))


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (ignores_the_network_that_it_trains, "does not depend on the network that it trains"),
        (broadcasts_an_error, r"the shapes \(8, 1\) and \(8,\)"),
        (reads_a_value, "cannot read a tensor's value"),
        (converts_a_value, "cannot read a tensor's value"),
        (names_an_unknown_network, "there is no network 'modle'. Did you mean 'model'?"),
        (asks_for_a_missing_target, "critic has no target"),
        (gives_a_wrong_shape, r"one value for each row, \(8,\); got the shape \(8, 2\)"),
    ],
)
def test_a_mistake_in_an_update_is_reported_at_its_line(update, message, framework):
    class Mistaken(QLearning):
        def networks(self, model):
            return {"critic": {"head": {"type": "value", "hidden": [4]}}}

    Mistaken.update = update
    line = inspect.getsourcelines(update)[1] + 1
    config = {"env": "CartPole-v1", "algorithm": {"type": Mistaken, **QUICK}, "model": TINY, "steps": 16}
    with pytest.raises(twinrl.TwinRLError, match=rf"test_own_algorithms.py, line {line}: .*{message}"):
        twinrl.train(config, framework, progress=False)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"targets": ("critc",)}, "`targets` names 'critc', which is not a network"),
        (
            {"networks": lambda self, model: {"critic": {"head": "critik"}}},
            "algorithm.critic: head: unknown head",
        ),
        ({"networks": lambda self, model: {"model": 0.0}}, "a network's name must be one word"),
        (
            {"explore": lambda self, model: twinrl.exploration.NoisyActions()},
            "action noise needs continuous actions",
        ),
        ({"update": lambda self, learner, batch: None}, "must call learner.minimize"),
        ({"update": logs_a_reward}, "logs 'reward', which the run logs itself"),
    ],
)
def test_a_mistake_in_an_algorithm_is_named(members, message):
    mistaken = type("Mistaken", (QLearning,), {"__module__": __name__, **members})
    with pytest.raises(twinrl.TwinRLError, match=message):
        twinrl.train({"env": "CartPole-v1", "algorithm": {"type": mistaken, **QUICK}, "steps": 16}, "torch")


def test_targets_without_a_comma_are_refused():
    with pytest.raises(twinrl.SpecError, match=r"as in targets = \('model',\)"):

        class NoComma(QLearning):
            targets = "model"


def test_an_algorithm_must_say_what_it_learns_from():
    class Silent(twinrl.Algorithm):
        pass

    with pytest.raises(twinrl.SpecError, match="must say what it learns from"):
        twinrl.register_algorithm("silent", Silent)
    with pytest.raises(twinrl.SpecError, match="Did you mean 'replay'"):

        class Misspelt(twinrl.Algorithm):
            experience = "repaly"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"env": "CartPole-v1", "algorithm": "td3"}, "td3 needs continuous actions"),
        ({"env": "CartPole-v1", "algorithm": "td3_bc"}, "squashed_deterministic.* Box"),
        (
            {"env": "CartPole-v1", "algorithm": "a2c", "model": {"head": "q"}},
            "a2c needs a head of type actor_critic",
        ),
        ({"env": "CartPole-v1", "algorithm": "iql"}, "iql learns from a log"),
        (
            {
                "env": "Pendulum-v1",
                "algorithm": {"type": "ppo", "noise_color": "pink"},
                "model": {"head": {"distribution": "deterministic"}},
            },
            "draws no noise",
        ),
    ],
)
def test_what_an_algorithm_cannot_use_is_refused_before_anything_is_written(config, message, tmp_path):
    with pytest.raises(twinrl.SpecError, match=message):
        twinrl.train(config, "torch", tmp_path / "run")
    assert not list(tmp_path.iterdir())
