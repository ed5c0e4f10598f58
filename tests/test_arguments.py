"""Every argument of every public function, given values of the wrong kind: a result, or one clear error."""

import contextlib
import functools
import inspect
import os
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from torch import nn

import twinrl
from examples.a2c import A2c

GOLDEN = Path(__file__).parent / "golden" / "1"
ODD = [None, True, -1, 1.5, float("nan"), "", "x\0", b"x", [], [None], {"x": 1}, np.zeros((2, 2)), object()]
PPO = {"type": "ppo", "num_envs": 1, "rollout_steps": 4, "batch_size": 4, "epochs": 1}
RUN = {"env": "CartPole-v1", "algorithm": PPO, "steps": 4, "evaluation": False}


class Plain(twinrl.Layer):
    def build(self, scope, shape):
        return lambda call, x: x, shape


@functools.cache
def model(backend="numpy"):
    env = gym.make("CartPole-v1")
    spec = {"preprocessors": "normalize", "encoder": {"type": "mlp", "hidden": [2]}, "head": "q"}
    return twinrl.build(spec, env.observation_space, env.action_space, backend)


def calls():
    """A call of each that works. An argument that is not here has a default."""
    own, batch = {"model": model()}, np.zeros((2, 4), np.float32)
    spaces = {"observation_space": model().observation_space, "action_space": model().action_space}
    policy, dist = twinrl.Policy(model()), twinrl.distribution(model(), model()(batch))
    quietly = {"backend": "torch", "progress": False}
    return {
        "build": (twinrl.build, {"spec": {}, **spaces, "backend": "numpy"}),
        "check_parity": (twinrl.check_parity, {**own, "twin": model()}),
        "convert": (twinrl.convert, {**own, "backend": "numpy"}),
        "check_env": (twinrl.check_env, {"env": "NoSuch-v0"}),
        "distribution": (twinrl.distribution, {**own, "outputs": model()(batch)}),
        "draw_noise": (twinrl.draw_noise, {**own, "rng": np.random.default_rng(0), "batch_shape": 2}),
        "evaluate": (twinrl.evaluate, {**own, "env": "CartPole-v1", "episodes": 1}),
        "export": (twinrl.export, {"model": model("torch"), "path": "m.pt2", "format": "no such"}),
        "get_weights": (twinrl.get_weights, own),
        "import_native": (twinrl.import_native, {"network": nn.Linear(4, 2), **spaces, "backend": "numpy"}),
        "import_rllib": (twinrl.import_rllib, {"path": "log.csv"}),
        "import_sb3": (twinrl.import_sb3, {"path": "log.csv"}),
        "initial_state": (twinrl.initial_state, {**own, "batch_size": 2}),
        "load": (twinrl.load, {"path": GOLDEN / "dqn", "backend": "numpy"}),
        "model_env": (twinrl.model_env, {**own, "env": "CartPole-v1"}),
        "predict": (twinrl.predict, {**own, "obs": batch}),
        "register_algorithm": (twinrl.register_algorithm, {"name": "odd", "cls": A2c}),
        "register_distribution": (twinrl.register_distribution, {"name": "odd", "cls": twinrl.Distribution}),
        "register_encoder": (twinrl.register_encoder, {"name": "odd", "cls": twinrl.Encoder}),
        "register_head": (twinrl.register_head, {"name": "odd", "cls": twinrl.Head}),
        "register_memory": (twinrl.register_memory, {"name": "odd", "cls": twinrl.Memory}),
        "register_layer": (twinrl.register_layer, {"name": "odd", "cls": Plain}),
        "register_model": (twinrl.register_model, {"name": "odd", "cls": twinrl.Encoder}),
        "register_preprocessor": (twinrl.register_preprocessor, {"name": "odd", "cls": twinrl.Preprocessor}),
        "restore_pickled": (twinrl.restore_pickled, {"name": "Mlp"}),
        "save": (twinrl.save, {**own, "path": "m"}),
        "set_weights": (twinrl.set_weights, {**own, "weights": twinrl.get_weights(model())}),
        "summary": (twinrl.summary, own),
        "testing.assert_parity": (twinrl.testing.assert_parity, {**own, "twin": model()}),
        "train": (twinrl.train, {"config": RUN, **quietly}),
        "transfer_weights": (twinrl.transfer_weights, {"old_model": model(), "new_model": model()}),
        "update_statistics": (
            twinrl.update_statistics,
            {"model": twinrl.convert(model(), "numpy"), "obs": batch},
        ),
        "offline.evaluate": (twinrl.offline.evaluate, {"log": "log.csv", "target": GOLDEN / "offline"}),
        "offline.inspect": (twinrl.offline.inspect, {"log": "log.csv"}),
        "offline.read_log": (twinrl.offline.read_log, {"source": "log.csv"}),
        "offline.record": (
            twinrl.offline.record,
            {"policy": model(), "env": "CartPole-v1", "out": "new.jsonl", "episodes": 1},
        ),
        "offline.train": (twinrl.offline.train, {"log": "log.csv", "config": {"steps": 1}, **quietly}),
        "ModelSpec.read": (twinrl.ModelSpec.read, {"source": {}}),
        "ModelSpec.from_rllib": (twinrl.ModelSpec.from_rllib, {"config": {}}),
        "Policy": (twinrl.Policy, own),
        "Policy.act": (policy.act, {"obs": batch[0]}),
        "Policy.act_many": (policy.act_many, {"observations": {"a": batch[0], "b": batch[1]}}),
        "Policy.reset": (policy.reset, {}),
        "Policy.step": (policy.step, {"obs": batch}),
        "model": (model(), {"obs": batch}),
        "dist.sample": (dist.sample, {}),
        "dist.log_prob": (dist.log_prob, {"actions": [0, 1]}),
        "dist.kl": (dist.kl, {"other": dist}),
    }


def test_every_public_function_is_tried():
    names = [*twinrl.__all__, *(f"offline.{name}" for name in twinrl.offline.__all__)]
    functions = {
        name for name in names if inspect.isfunction(functools.reduce(getattr, name.split("."), twinrl))
    }
    assert functions <= set(calls())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("own_registries")
@pytest.mark.parametrize("name", calls())
def test_an_odd_argument_gives_a_result_or_a_clear_error(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(GOLDEN / "log.csv", tmp_path)
    function, good = calls()[name]
    crashes, refused = {}, 0
    for argument in inspect.signature(function).parameters.values():
        for value in ODD if argument.kind is not argument.VAR_KEYWORD else ():
            if value is None and argument.default is None:
                continue
            try:
                function(**good | {argument.name: value})
            except twinrl.TwinRLError:
                refused += 1
            except Exception as error:
                crashes[f"{argument.name}={value!r}"] = repr(error)
            with contextlib.suppress(FileNotFoundError):
                os.remove("new.jsonl")
    assert not crashes
    assert refused


def test_the_error_names_the_argument_and_is_the_fitting_built_in():
    with pytest.raises(TypeError, match="path: expected a path, got None"):
        twinrl.save(model(), None)
    with pytest.raises(ValueError, match="seed: expected greater than or equal to 0, got -1"):
        twinrl.Policy(model(), seed=-1)
    with pytest.raises(twinrl.TwinRLError, match="Did you mean 'backend'"):
        twinrl.load("m", backnd="tf")


def test_a_state_in_the_place_of_a_switch_is_refused(backend):
    with pytest.raises(TypeError, match="training: expected True or False"):
        model(backend)(np.zeros((1, 4), np.float32), {"memory.h": 0})


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    twinrl.save(model(), "~/m")
    assert twinrl.load(tmp_path / "m", "numpy").spec == model().spec
