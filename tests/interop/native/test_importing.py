"""Whole agents, the arguments of `import_native`, and what it leaves alone."""

import copy

import keras
import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import twinrl
from tests.interop.native.networks import (
    FRAMES,
    AtariAgent,
    Function,
    KerasQNetwork,
    LeggedActor,
    output,
    sample,
    trained,
)
from twinrl.interop.native import importing

VECTOR = spaces.Box(-3, 3, (4,))
TWO = spaces.Discrete(2)
TORQUES = spaces.Box(-1, 1, (2,))


def through_litert(model, obs, tmp_path):
    twinrl.export(model, tmp_path / "policy.tflite", "litert")
    return Interpreter(model_path=str(tmp_path / "policy.tflite")).get_signature_runner()(obs=obs)


@pytest.mark.slow
def test_an_atari_agent_reaches_keras_and_litert(tmp_path):
    agent, obs = trained(AtariAgent()), sample(FRAMES)
    model, notes = twinrl.import_native(
        agent.get_logits, FRAMES, spaces.Discrete(6), value=agent.get_value, backend="tf"
    )
    assert isinstance(model, keras.Model)
    encoder = model.spec.encoder
    assert (notes, model.spec.value_tower, encoder.channels, encoder.scale_images) == (
        [],
        "shared",
        "first",
        True,
    )
    for outputs in (model(obs), through_litert(model, obs.astype(np.uint8), tmp_path)):
        assert_allclose(outputs["dist_inputs"], output(agent.get_logits, obs), atol=1e-5)
        assert_allclose(outputs["value"], output(agent.get_value, obs)[:, 0], atol=1e-5)


@pytest.mark.slow
def test_a_legged_actor_reaches_keras_and_litert(tmp_path):
    space, actor = spaces.Box(-np.inf, np.inf, (48,)), trained(LeggedActor())
    model, notes = twinrl.import_native(
        actor, space, spaces.Box(-100, 100, (12,)), log_std=actor.std.log(), backend="tf"
    )
    obs = sample(space)
    means, log_stds = np.split(model(obs)["dist_inputs"], 2, axis=1)
    assert notes == []
    assert_allclose(means, output(actor, obs), atol=1e-5)
    assert_allclose(np.exp(log_stds[0]), actor.std.detach(), rtol=1e-6)
    assert_allclose(through_litert(model, obs, tmp_path)["action"], means, atol=1e-5)


@pytest.mark.slow
def test_a_subclassed_keras_q_network_reaches_torch_and_litert(tmp_path):
    space = spaces.Box(0, 255, (12, 10, 3), np.uint8)
    obs = sample(space)
    network = trained(KerasQNetwork(), obs)
    model, notes = twinrl.import_native(network, space, spaces.Discrete(5), head="q", backend="torch")
    assert (isinstance(model, nn.Module), notes) == (True, [])
    assert_allclose(model(obs)["q_values"].detach(), output(network, obs), atol=1e-5)
    q_values = through_litert(model, obs.astype(np.uint8), tmp_path)["q_values"]
    assert_allclose(q_values, output(network, obs), atol=1e-5)


def test_a_torch_module_is_left_as_it_was():
    def forward(self, x):
        self.calls += 1
        self.last = x
        return self.net(x)

    network = Function(
        forward, net=nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    )
    network.register_buffer("calls", torch.zeros(()))
    network.net[2].eval()
    network.net[0].weight.grad = torch.ones(4, 4)
    before, rng_state = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    twinrl.import_native(network, VECTOR, TWO, backend="torch")
    assert [module.training for module in network.modules()] == [True, True, True, True, False, True]
    assert [x.grad is None for x in network.parameters()] == [False] + [True] * 5
    assert (network.net[0].weight.grad == 1).all() and not hasattr(network, "last")
    assert all(torch.equal(x, before[name]) for name, x in network.state_dict().items())
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_a_keras_model_is_left_as_it_was(tmp_path):
    layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.5), keras.layers.Dense(2)]
    network = trained(keras.Sequential(layers), sample(VECTOR))
    before = [x.numpy() for x in network.variables]
    twinrl.import_native(network, VECTOR, TWO, backend="numpy")
    for variable, value in zip(network.variables, before, strict=True):
        assert_array_equal(variable.numpy(), value)
    assert not any("call" in vars(layer) for layer in layers)


def test_what_is_assumed_or_lost_is_noted():
    network = Function(lambda self, x: self.fc(x.detach()), fc=nn.Linear(4, 2))
    model, notes = twinrl.import_native(network, VECTOR, TORQUES, backend="torch")
    assert [note.split(",")[0] for note in notes] == [
        "No log_std was given",
        "Function stops or changes a gradient",
    ]
    assert model.metadata["import_notes"] == notes


def test_inference_mode_only_rules_out_the_gradients():
    with torch.inference_mode():
        _, notes = twinrl.import_native(nn.Linear(4, 2), VECTOR, TWO, backend="torch")
    assert notes == ["Gradients were not compared: torch is in inference mode."]


def test_large_unscaled_inputs_are_judged_by_their_own_rounding():
    space = spaces.Box(1000, 1001, (300,))
    network = trained(nn.Sequential(nn.Linear(300, 30), nn.Tanh(), nn.Linear(30, 2)))
    with torch.no_grad():
        network[0].weight *= 0.2
        network[0].weight -= network[0].weight.mean(1, keepdim=True)
    model, _ = twinrl.import_native(network, space, TWO, backend="numpy")
    obs = sample(space)
    assert_allclose(twinrl.predict(model, obs)["dist_inputs"], output(network, obs), atol=2e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"network": lambda x: x}, "network: expected a torch module or a Keras model"),
        ({"network": nn.Module()}, "has no forward"),
        ({"network": nn.LazyLinear(2)}, "has not made its weights"),
        ({"network": KerasQNetwork()}, "has not made its weights"),
        ({"network": nn.Linear(4, 2).half()}, "float16"),
        ({"network": nn.Linear(5, 2)}, r"cannot take float32 observations of shape \(\d+, 4\): RuntimeError"),
        ({"network": nn.Linear(4, 3)}, r"gives 3 numbers for each observation, but Discrete\(2\) needs 2"),
        ({"network": Function(lambda self, x: x.argmax(1))}, "must give floats"),
        ({"network": Function(lambda self, x: None)}, "gives no tensor"),
        ({"network": twinrl.build({}, VECTOR, TWO, "torch")}, "twinrl.convert"),
        ({"head": "critic"}, "head: "),
        ({"head": "q", "value": nn.Linear(4, 1)}, "a Q network takes no separate value"),
        ({"head": "q", "action_space": TORQUES}, "a Q head needs a Discrete"),
        ({"value": nn.Linear(4, 2)}, "value: expected one number"),
        ({"head": None, "value": nn.Linear(4, 1)}, "takes no value"),
        ({"head": None, "spec": {"head": "policy"}}, "the spec has a head"),
        ({"network": Function(lambda self, x: (x[:, :2] - 4).log())}, "gives a NaN for nearly every"),
        ({"log_std": 0.0}, "no Gaussian"),
        ({"log_std": [0, 0, 0], "action_space": TORQUES}, "one number, or 2"),
        ({"log_std": np.nan, "action_space": TORQUES}, "from -20 to 20"),
        ({"observation_space": spaces.Box(0, 1, (4000, 4000))}, "over the limit of 10,000,000"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    good = {"network": nn.Linear(4, 2), "observation_space": VECTOR, "action_space": TWO, "backend": "numpy"}
    with pytest.raises(twinrl.TwinRLError, match=message):
        twinrl.import_native(**good | arguments)


def test_too_many_parameters_are_refused(monkeypatch):
    monkeypatch.setattr(importing, "MAX_PARAMETERS", 9)
    with pytest.raises(twinrl.TwinRLError, match="10 parameters is over the limit"):
        twinrl.import_native(nn.Linear(4, 2), VECTOR, TWO)
