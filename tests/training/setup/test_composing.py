"""Tuned settings, flags and `--set`, and which goes over which."""

import json

import gymnasium as gym
import pytest

import twinrl
from twinrl.training.config import tuned
from twinrl.training.config.assignments import Assignment
from twinrl.training.runs import read_metrics
from twinrl.training.setup.completing import plan_model
from twinrl.training.setup.composing import compose_config

OWN_SETTINGS = [(algorithm, task) for algorithm, tasks in tuned.tuned_tasks().items() for task in tasks]


def composed(source, *texts, **flags):
    return compose_config(source, [Assignment.parse(text) for text in texts], **flags)


def spec_of(config):
    return plan_model(config.model, config.algorithm, gym.spaces.Box(0, 1), gym.spaces.Discrete(2)).spec


def test_a_value_is_yaml_and_a_key_reaches_through_short_forms():
    config = composed(
        {"env": "CartPole-v1", "Algorithm": "dqn", "evaluation": True},
        "algorithm.Gamma=0.9",
        "algorithm.learning-rate={start: 1e-2, end: 0}",
        "algorithm.learning_rate.end = 1e-4",
        "algorithm.max_grad_norm=null",
        "env.options.Mixed_Case=a=b",
        "evaluation.episodes=2",
    )
    algorithm = config.algorithm
    assert (algorithm.type, algorithm.gamma, algorithm.max_grad_norm) == ("dqn", 0.9, None)
    assert (algorithm.learning_rate.start, algorithm.learning_rate.end) == (1e-2, 1e-4)
    assert (config.env.id, config.env.options) == ("CartPole-v1", {"Mixed_Case": "a=b"})
    assert config.evaluation.episodes == 2


def test_a_key_of_the_model_changes_the_algorithms_default_model_or_the_file(tmp_path):
    encoder = spec_of(composed("dqn", "model.encoder.hidden.1=7", env="CartPole-v1")).encoder
    assert (encoder.hidden, encoder.activation) == ((128, 7), "relu")

    (tmp_path / "spec.yaml").write_text("encoder: {type: mlp, hidden: [5], activation: elu}")
    (tmp_path / "run.yaml").write_text("env: CartPole-v1\nmodel: spec.yaml")
    encoder = spec_of(composed(tmp_path / "run.yaml", "model.encoder.hidden=[9]")).encoder
    assert (encoder.hidden, encoder.activation) == ((9,), "elu")


def test_another_type_drops_the_options_of_the_former():
    source = {"env": "CartPole-v1", "algorithm": {"type": "ppo", "clip_range": 0.1}}
    assert composed(source, "algorithm.gamma=0.5", "algorithm.type=dqn").algorithm.gamma == 0.5
    assert composed(source, "algorithm.type=PPO").algorithm.clip_range.start == 0.1
    assert composed({"env": "CartPole-v1"}, "algorithm.epochs=3").algorithm.type == "ppo"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("algorithm.gama=0.9", "algorithm: unknown key 'gama'. Did you mean 'gamma'"),
        ("algoritm.gamma=0.9", "Did you mean 'algorithm'"),
        ("algorithm.gamma=2", "algorithm.gamma: "),
        ("algorithm.gamma", "takes KEY=VALUE"),
        ("algorithm..gamma=1", "takes KEY=VALUE"),
        ("algorithm.gamma=", "has no value"),
        ("algorithm.gamma=[1", "--set algorithm.gamma: line 1: not valid YAML"),
        ("steps.total=5", "steps is 10, which has no keys"),
        ("model.encoder.hidden.2=5", "is a list of 2"),
        ("a." * 200 + "a=1", "nested more than 100 levels"),
    ],
)
def test_a_wrong_assignment_names_its_cause(text, message):
    with pytest.raises(twinrl.TwinRLError, match=message):
        composed({"env": "CartPole-v1", "steps": 10}, text)


@pytest.mark.parametrize(("algorithm", "task"), OWN_SETTINGS)
def test_each_tasks_own_settings_train(algorithm, task):
    config = composed(algorithm, "compile=false", "evaluation=false", env=task.lower(), tuned=True)
    assert config.steps == tuned.tuned_settings(config.algorithm, f"{task}-v0")["steps"]
    model = twinrl.train(config.replace(steps=1), "torch", progress=False)
    if written := (config.model or {}).get("head"):
        assert (
            model.spec.head.distribution.options.log_std_init == written["box_distribution"]["log_std_init"]
        )


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        ("ppo", "FrozenLake-v1"),
        ("ppo", "Pendulum-v1"),
        ("dqn", "Taxi"),
        ("sac", "Acrobot-v1"),
        ("td3", "Pendulum-v1"),
    ],
)
def test_any_other_environment_gets_the_defaults(algorithm, env):
    config = composed(algorithm, env=env, tuned=True)
    assert config == composed(algorithm, env=env).replace(tuned=True)


def test_the_config_flags_and_assignments_go_over_tuned_settings():
    alone = composed("ppo", env="Walker2d-v5", tuned=True)
    source = {"env": "Walker2d-v5", "Tuned": True, "algorithm": {"type": "ppo", "Epochs": 2}}
    config = composed(source, "algorithm.learning_rate.start=0.5", "model.encoder.hidden=[3]", steps=77)
    assert (config.steps, config.algorithm.epochs, spec_of(config).encoder.hidden) == (77, 2, (3,))
    assert (config.algorithm.learning_rate.start, config.algorithm.learning_rate.end) == (0.5, 0)
    assert (config.algorithm.gamma, config.model["head"]) == (alone.algorithm.gamma, alone.model["head"])
    assert composed(source | {"model": {}}).model == {}
    assert composed(source, "tuned=false").model is None


@pytest.mark.slow
def test_a_tuned_run_evaluates_ten_times_and_resumes_as_it_began(cli, tmp_path, monkeypatch):
    changes = ("--set", "evaluation.episodes=1", "--set", "algorithm.train_every=10")
    status, _, error = cli(
        "train", "dqn", "--env", "CartPole-v1", "--tuned", "--steps", 400, *changes, "--out", tmp_path
    )
    assert (status, "--tuned" in error) == (0, False)
    assert len(read_metrics(tmp_path)["eval_return"][0]) >= 10
    saved = json.loads((tmp_path / "config.json").read_text())

    monkeypatch.setattr(tuned, "tuned_tasks", None)
    assert cli("train", "--resume", tmp_path, "--set", "steps=440")[0] == 0
    assert json.loads((tmp_path / "config.json").read_text()) == saved | {"steps": 440}
    assert (
        "started with another algorithm"
        in cli("train", "--resume", tmp_path, "--set", "algorithm.gamma=0.1")[2]
    )


def test_an_algorithm_with_no_tuned_settings_says_so():
    class Own(twinrl.Algorithm):
        experience = "replay"

    with pytest.raises(
        twinrl.SpecError, match="tuned settings for the built-in dqn, ppo, sac, td3, but none"
    ):
        composed({"algorithm": Own, "env": "CartPole-v1", "tuned": True})


def test_python_takes_an_algorithms_name():
    with pytest.raises(twinrl.TwinRLError, match="ppo needs an environment"):
        twinrl.train("ppo")
    assert twinrl.train("dqn", env="CartPole-v1", steps=4, progress=False).spec.head.type == "q"


def test_a_run_from_a_log_takes_assignments(cli, tmp_path):
    log = tmp_path / "log.jsonl"
    twinrl.offline.record(None, "CartPole-v1", log, episodes=4)
    changes = ["--set", "algorithm.gamma=0.5", "--set", "holdout=0", "--set", "log.time_diff=one"]
    flags = ["--steps", 2, "--time-limit", 500, "--out", tmp_path / "run"]
    assert cli("offline", "train", log, "--algorithm", "iql", *flags, *changes)[0] == 0
    saved = json.loads((tmp_path / "run" / "config.json").read_text())
    assert (saved["algorithm"]["gamma"], saved["log"]["time_diff"], saved["log"]["time_limit"]) == (
        0.5,
        "one",
        500,
    )
    assert "given twice" in cli("offline", "train", log, *flags, "--set", "steps=3")[2]


@pytest.mark.parametrize("model", ["{head: {hiden: 3}}", "{head: qq}", "{encoder: {type: mlp, hiden: 3}}"])
def test_a_mistake_in_the_model_names_the_configs_file(model, tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text(f"env: CartPole-v1\nmodel: {model}")
    with pytest.raises(twinrl.SpecError, match=r"run\.yaml: model\.(head|encoder): unknown"):
        twinrl.train(file, "torch")
