import functools
import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import twinrl
from tests.training.cases import DQN, PPO, SMALL, assert_same_run, case
from twinrl.core.errors import InputError, TwinRLError
from twinrl.training.config.online import read_config
from twinrl.training.runs import RunFolder, read_metrics
from twinrl.training.setup.completing import plan_model

SHORT = {"env": "CartPole-v1", "algorithm": PPO, "steps": 32, "evaluation": None}


@pytest.mark.parametrize("where", ["model", "init", "init.from"])
def test_a_built_model_in_a_config_is_refused_with_the_way_to_train_it_further(where):
    model = twinrl.build({}, gym.spaces.Box(0, 1, (4,)), gym.spaces.Discrete(2), "torch")
    changes = {"init": {"from": model}} if where == "init.from" else {where: model}
    with pytest.raises(TwinRLError, match=r"got a built model.* twinrl\.save\(model, FOLDER\).* as `init`"):
        twinrl.train(SHORT | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": "pop"}, "unknown algorithm 'pop'"),
        ({"algorithm": {"type": "ppo", "epoch": 3}}, "algorithm: unknown key 'epoch'. Did you mean 'epochs'"),
        ({"algorithm": {"type": "ppo", "sequence_length": 8}}, "applies only to a model with memory"),
        ({"algorithm": {"type": "ppo", "sequence_length": 7}}, "must be a multiple of sequence_length"),
        ({"algorithm": {"type": "dqn", "replay_size": 1e13}}, r"a replay of 10,000,000,000,000 steps .* GiB"),
        ({"algorithm": {"type": "dqn", "target_update_every": 5, "target_update_rate": 0.1}}, "not both"),
        ({"algorithm": "td3"}, "td3 needs continuous actions"),
        (
            {
                "algorithm": "sac",
                "env": "Pendulum-v1",
                "model": {"head": {"type": "policy", "distribution": "beta"}},
            },
            "samples have gradients",
        ),
        (
            {"algorithm": {"type": "sac", "critic": {"memory": "lstm"}}, "env": "Pendulum-v1"},
            "only if the model that acts has one too",
        ),
        ({"algorithm": "dqn", "env": "Pendulum-v1"}, "a Q head needs a Discrete"),
        ({"model": {"head": "q"}}, "model: ppo needs a head of type actor_critic, and this one is q"),
        ({"model": {"head": None}}, "this one is null"),
        ({"model": {"freeze": ["encoder", "head"]}}, "no weights to learn"),
        ({"model": "missing.yaml"}, "missing.yaml: no such file"),
        ({"init": "missing"}, "missing"),
        ({"imports": ["no_such_module"]}, "importing no_such_module failed"),
        ({"steps": 0}, "steps: expected greater than or equal to 1"),
        ({"device": "gpu:99"}, "device gpu:99"),
        ({"steps": 10**400}, "steps: expected less than"),
        ({"init": {"from": ".", "only": []}}, "init.only"),
        ({"algorithm": "dqn", "evaluation": {"deterministic": False}}, "a Q head has no distribution"),
    ],
)
def test_a_bad_config_is_refused_before_anything_is_written(changes, message, tmp_path):
    with pytest.raises(TwinRLError, match=message):
        twinrl.train(SHORT | changes, "torch", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_file_as_people_type_it_finds_its_spec_beside_it(tmp_path):
    (tmp_path / "spec.yaml").write_text("head: {Dueling: true}")
    text = "Env: CartPole-v1\r\nmodel: spec.yaml\r\nalgorithm: {type: DQN, Learning-Rate: 3e-4}\r\nsteps: 1e5\r\n"
    (tmp_path / "run.yaml").write_text(text, encoding="utf-8-sig")
    config = read_config(tmp_path / "run.yaml", env="Acrobot-v1", seed=3)
    assert (config.env.id, config.steps, config.seed) == ("Acrobot-v1", 100_000, 3)
    assert config.algorithm.learning_rate.start == 0.0003
    head = plan_model(config.model, config.algorithm, gym.spaces.Box(0, 1), gym.spaces.Discrete(2)).spec.head
    assert (head.type, head.dueling) == ("q", True)
    assert read_config(config.to_dict()) == config


def test_init_takes_a_part_and_freeze_keeps_it(tmp_path):
    model = {"preprocessors": ["normalize"], "encoder": SMALL}
    earlier = twinrl.get_weights(twinrl.train(SHORT | {"model": model}, "torch", tmp_path))
    parts = ["preprocessors", "encoder"]
    config = {"algorithm": DQN, "model": model | {"freeze": parts}, "init": {"from": tmp_path, "only": parts}}
    later = twinrl.train(SHORT | config, "torch")
    start = later.plan.initial_weights(0)
    for name, weight in twinrl.get_weights(later).items():
        if name.startswith("head"):
            assert (weight != start[name]).any()
        else:
            assert_array_equal(weight, earlier[name])


def test_init_alone_brings_its_spec(tmp_path):
    earlier = twinrl.train(SHORT | {"model": {"encoder": SMALL}}, "torch", tmp_path)
    later = twinrl.train(SHORT | {"init": tmp_path, "algorithm": PPO | {"learning_rate": 0}}, "torch")
    for name, weight in twinrl.get_weights(earlier).items():
        assert_array_equal(twinrl.get_weights(later)[name], weight)


class TorchBlock(twinrl.Layer):
    def build(self, scope, shape):
        def make():
            return torch.nn.Sequential(torch.nn.Linear(shape[0], 3), torch.nn.BatchNorm1d(3))

        return scope.native("block", shape, torch=make), (3,)


def test_a_native_piece_learns_and_resumes(tmp_path):
    config = SHORT | {"model": {"encoder": {"type": "stack", "layers": [TorchBlock]}}}
    first = twinrl.get_weights(twinrl.train(config, "torch", tmp_path))
    second = twinrl.get_weights(twinrl.train(resume=tmp_path, steps=64))
    assert all(
        np.abs(second[name] - first[name]).max() > 0 for name in first if name.endswith(("weight", "mean"))
    )
    assert max(np.abs(second[name] - first[name]).max() for name in first if name.endswith("weight")) < 0.02


def test_a_resumed_run_keeps_its_settings(tmp_path):
    twinrl.train(SHORT, "torch", tmp_path, steps=64)
    with pytest.raises(InputError, match="was started with another seed"):
        twinrl.train(SHORT | {"seed": 1}, resume=tmp_path)
    with pytest.raises(InputError, match="is already at step 64"):
        twinrl.train(resume=tmp_path, steps=10)
    twinrl.train(resume=tmp_path)
    assert (RunFolder.read_config(tmp_path)["steps"], RunFolder.read_checkpoint(tmp_path).step) == (64, 64)


def test_the_best_model_is_the_one_with_the_best_evaluation(tmp_path):
    seen = {}

    def remember(report):
        seen[report.metrics["eval_return"]] = twinrl.get_weights(report.model())
        return len(seen) < 3 or report.metrics["eval_return"] == max(seen)

    evaluation = {"every": 32, "episodes": 3, "deterministic": False}
    twinrl.train(SHORT | {"steps": 1024, "evaluation": evaluation}, "torch", tmp_path, callback=remember)
    assert read_metrics(tmp_path)["eval_return"][1][-1] < max(seen)
    for name, weight in twinrl.get_weights(twinrl.load(tmp_path / "best", "numpy")).items():
        assert_array_equal(weight, seen[max(seen)][name])


@pytest.mark.slow
def test_environments_in_other_processes_give_the_same_run(tmp_path):
    for processes in (0, 2):
        twinrl.train(
            case("ppo", env={"id": "Pendulum-v1", "processes": processes}), "torch", tmp_path / str(processes)
        )
    assert_same_run(tmp_path / "0", tmp_path / "2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env"), [("ppo", "CartPole-v1"), ("DQN", "CartPole-v1"), ("sac", "Pendulum-v1")]
)
def test_the_command_needs_only_an_environment_and_extends_a_run(algorithm, env, tmp_path, cli):
    status, out, _ = cli(
        "train", algorithm, "--env", env, "--steps", "1e3", "--backend", "torch", "--out", tmp_path
    )
    assert status == 0 and "steps on torch" in out
    status, out, _ = cli("train", "--resume", tmp_path, "--steps", "1028", "--json")
    assert status == 0 and json.loads(out)["steps"] == (2048 if algorithm == "ppo" else 1028)
    model = twinrl.load(tmp_path, "numpy")
    assert model.action_space.contains(twinrl.Policy(model).act(model.observation_space.sample().clip(-1, 1)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ppo --env CartPole-v1", "--out is needed"),
        ("ppo --out run", "--env is needed"),
        ("--out run", "name an algorithm"),
        ("dnq --env CartPole-v1 --out run", "neither a file nor an algorithm"),
        ("ppo --env CartPol-v1 --out run", "Did you mean 'CartPole-v1'"),
        ("ppo --env CartPole-v1 --steps many --out run", "steps: expected a valid integer"),
        ("ppo --env CartPole-v1 --backend numpy --out run", "numpy backend has no gradients"),
        ("--resume run", "not a run folder"),
        ("--resume run --seed 1", "keeps the run's own config"),
    ],
)
def test_a_bad_command_gets_one_message(arguments, message, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, error = cli("train", *arguments.split())
    assert (status, out) == (2, "") and message in error and error.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_an_encoder_brings_its_normaliser(tmp_path):
    first = twinrl.train(
        SHORT | {"algorithm": PPO, "model": {"preprocessors": ["normalize"]}}, "torch", tmp_path
    )
    later = twinrl.train(SHORT | {"algorithm": PPO, "init": {"from": tmp_path, "only": ["encoder"]}}, "torch")
    seen = [twinrl.get_weights(model)["preprocessors.0.count"] for model in (first, later)]
    assert seen[1] == 2 * seen[0] > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"env": "Pendulum-v1", "algorithm": "sac", "model": {"head": {"distribution": "gaussian"}}},
            "without end",
        ),
        ({"algorithm": {"type": "dqn", "burn_in": 2}}, "applies only to a model with memory"),
        (
            {"algorithm": "dqn", "env": functools.cache(lambda: gym.make("CartPole-v1")), "evaluation": {}},
            "same object",
        ),
    ],
)
def test_what_would_train_wrongly_is_refused(change, message):
    with pytest.raises(twinrl.TwinRLError, match=message):
        twinrl.train(SHORT | change, "torch")
