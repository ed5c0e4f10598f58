"""Parity with networks that twinrl did not build."""

import json

import keras
import numpy as np
import pytest
import torch
from gymnasium import spaces
from keras import layers as L
from torch import nn

import twinrl
from tests.interop.native.networks import Function, sample, trained

IMAGE = spaces.Box(0, 255, (8, 8, 2), np.uint8)
THREE = spaces.Discrete(3)
OBSERVATIONS = list(sample(IMAGE, 6).astype(np.uint8))


def original():
    def forward(self, x):
        x = self.conv(x.permute(0, 3, 1, 2) / 255).relu()
        return self.out(self.norm(self.fc(x.flatten(1))).tanh())

    layers = {
        "conv": nn.Conv2d(2, 3, 3, 2, 1),
        "fc": nn.Linear(48, 5),
        "norm": nn.LayerNorm(5),
        "out": nn.Linear(5, 3),
    }
    return trained(Function(forward, **layers))


def ported_weights(source, reorders=True):
    weights = {name: x.numpy() for name, x in source.state_dict().items()}
    fc = weights["fc.weight"].T
    if reorders:
        fc = fc.reshape(3, 4, 4, 5).transpose(1, 2, 0, 3).reshape(48, 5)
    conv = [weights["conv.weight"].transpose(2, 3, 1, 0), weights["conv.bias"]]
    norm = [weights["norm.weight"], weights["norm.bias"]]
    return [*conv, fc, weights["fc.bias"], *norm, weights["out.weight"].T, weights["out.bias"]]


def keras_port(source, epsilon=1e-5, reorders=True, padding="valid", activation="relu", scale=1 / 255):
    layers = [
        keras.Input(IMAGE.shape),
        L.Rescaling(scale, name="scaling"),
        L.ZeroPadding2D(int(padding == "valid")),
        L.Conv2D(3, 3, 2, padding, activation=activation, name="features"),
        L.Flatten(),
        L.Dense(5, name="hidden"),
        L.LayerNormalization(epsilon=epsilon, name="ln"),
        L.Activation("tanh"),
        L.Dense(3),
    ]
    port = keras.Sequential(layers)
    port.set_weights(ported_weights(source, reorders))
    return port


def twinrl_port(
    source, backend="numpy", epsilon=1e-5, reorders=True, padding=1, activation="relu", scale=1 / 255
):
    layers = [
        {"type": "conv2d", "channels": 3, "stride": 2, "padding": padding, "activation": activation},
        {"type": "dense", "units": 5},
        {"type": "layer_norm", "epsilon": epsilon},
        "tanh",
    ]
    spec = {"encoder": {"type": "stack", "layers": layers, "scale_images": scale != 1}, "head": "q"}
    port = twinrl.build(spec, IMAGE, THREE, backend)
    twinrl.set_weights(port, dict(zip(port.plan.parameters, ported_weights(source, reorders), strict=True)))
    return port


def test_a_right_port_passes_on_either_side(backend):
    source = original()
    for report in (
        twinrl.check_parity(source, twinrl_port(source, backend)),
        twinrl.check_parity(twinrl_port(source, backend), keras_port(source), observations=OBSERVATIONS),
    ):
        assert (report.ok, report.notes) == (True, ()), str(report)
        assert [comparison.quantity for comparison in report.comparisons] == ["outputs", "gradients"]


def test_two_hand_written_networks_agree_even_on_blank_images():
    source = original()
    report = twinrl.check_parity(
        keras_port(source), source, observations=[*OBSERVATIONS, 0 * OBSERVATIONS[0]]
    )
    assert report.ok, str(report)
    assert report.comparisons[0].pair == "Sequential vs Function"


@pytest.mark.parametrize(
    ("fault", "in_source", "in_keras", "in_twinrl", "cause"),
    [
        (
            {"epsilon": 1e-3},
            "norm",
            "ln",
            "encoder.layers.2",
            "The epsilon differs: 1e-05 in Function, and 0.001",
        ),
        ({"reorders": False}, "fc", "hidden", "encoder.layers.1", "The flatten order differs"),
        (
            {"padding": "same"},
            "conv",
            "features",
            "encoder.layers.0",
            "The padding differs: [[1, 1], [1, 1]]",
        ),
        ({"activation": "elu"}, "relu after conv", "features", "encoder.layers.0", "Function applies relu"),
        ({"scale": 1}, "div after the input", "scaling", "the input", "255 times as large"),
    ],
)
def test_a_fault_is_located_and_explained(fault, in_source, in_keras, in_twinrl, cause):
    source = original()
    for port, place in ((keras_port, f"{in_keras} in Sequential"), (twinrl_port, f"{in_twinrl} in twinrl")):
        report = twinrl.check_parity(source, port(source, **fault), observations=OBSERVATIONS)
        assert report.first_difference == f"{in_source} in Function, {place}"
        assert cause in str(report)
        assert cause in json.loads(json.dumps(report.to_dict()))["comparisons"][0]["cause"]


def test_a_wrong_epsilon_fails_even_if_the_output_layer_hides_it():
    source = original()
    source.out.weight.data *= 1e-4
    report = twinrl.check_parity(twinrl_port(source, epsilon=1e-3), source)
    assert [(each.quantity, each.ok) for each in report.comparisons] == [("outputs", True), ("layers", False)]


def linear(change=lambda x: x):
    return trained(Function(lambda self, x: self.fc(change(x)), fc=nn.Linear(3, 3)))


VECTORS = list(np.random.default_rng(0).standard_normal((4, 3)))


def test_a_value_tower_is_not_blamed_for_the_policys_fault():
    def mlp(activation, outputs):
        return trained(nn.Sequential(nn.Linear(3, 4), activation, nn.Linear(4, outputs)))

    space = spaces.Box(-3, 3, (3,))
    model, _ = twinrl.import_native(mlp(nn.ELU(), 3), space, THREE, value=mlp(nn.Tanh(), 1), backend="numpy")
    report = twinrl.check_parity(model, mlp(nn.ReLU(), 3))
    assert report.first_difference == "1 in Sequential, encoder.layers.0 in twinrl"
    assert "Sequential applies relu, and twinrl applies elu" in str(report)


def test_a_transposed_kernel_is_named():
    port = linear()
    port.fc.weight.data = port.fc.weight.data.T.clone()
    report = twinrl.check_parity(linear(), port, observations=VECTORS)
    assert report.first_difference == "fc in the first Function, fc in the second Function"
    assert "The kernel is transposed." in str(report)


@pytest.mark.slow
def test_a_wrong_gate_order_is_named():
    source = trained(nn.GRU(3, 2, batch_first=True))
    port = keras.Sequential([keras.Input((None, 3)), L.GRU(2, return_sequences=True)])
    weights = [x.detach().numpy() for x in source.parameters()]
    port.set_weights([weights[0].T, weights[1].T, np.stack(weights[2:])])
    report = twinrl.check_parity(source, port, observations=[np.array(VECTORS)])
    assert "The gate order differs" in str(report)
    assert report.notes == ("GRU's output[1] has no counterpart.",)


def test_equal_outputs_with_other_gradients_fail():
    port = linear(lambda x: 0.9 * x + 0.1 * x.detach())
    report = twinrl.check_parity(linear(), port, observations=VECTORS)
    assert [(each.quantity, each.ok) for each in report.comparisons] == [
        ("outputs", True),
        ("gradients", False),
    ]


def test_a_kink_is_no_difference():
    port = linear(lambda x: torch.maximum(x, torch.zeros(())))
    assert twinrl.check_parity(linear(torch.relu), port, observations=[np.zeros(3), *VECTORS]).ok


def test_a_random_network_is_never_excused():
    noisy = linear(lambda x: x + 1e-3 * torch.tensor(np.random.default_rng().random(x.shape)).float())
    assert not twinrl.check_parity(noisy, noisy, observations=VECTORS).ok


def test_operations_that_twinrl_lacks_and_nested_observations_are_compared_too():
    def network(factor):
        return trained(
            Function(
                lambda self, obs: {"q": self.fc(torch.sin(factor * obs["a"]) + obs["b"][0])},
                fc=nn.Linear(3, 2),
            )
        )

    observations = [{"b": (x,), "a": 2 * x} for x in VECTORS]
    assert twinrl.check_parity(network(1), network(1), observations=observations).ok
    assert (
        "mul after the input"
        in twinrl.check_parity(network(1), network(2), observations=observations).first_difference
    )


@pytest.mark.parametrize(
    ("twin", "observations", "message"),
    [
        (linear(), None, "give a list of them"),
        (linear(), [], "one or more observations"),
        (linear(), [np.zeros(3), np.zeros(4)], "differ in their shapes"),
        (linear(), [np.full(3, np.nan)], "holds a NaN"),
        (nn.Linear(4, 3), VECTORS, "Linear cannot take float32 observations"),
        ("a model", VECTORS, "twin: expected a torch module or a Keras model"),
        (
            twinrl.build({}, spaces.Box(-9, 9, (3,)), spaces.Discrete(4), "numpy"),
            None,
            r"no output of Function can be paired.* output \[\?, 3\].* dist_inputs \[\?, 4\]",
        ),
    ],
)
def test_bad_arguments_are_refused(twin, observations, message):
    with pytest.raises(twinrl.TwinRLError, match=message):
        twinrl.check_parity(linear(), twin, observations=observations)
