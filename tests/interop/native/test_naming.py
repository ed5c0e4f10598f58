"""A network's outputs mean what their names and their last operations say, whatever their order."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose
from torch import nn

import twinrl
from tests.interop.native.networks import Function, sample, trained

VECTOR = spaces.Box(-3, 3, (4,))
ONE = spaces.Box(-1, 1, (1,))
TORQUES = spaces.Box(-2, 2, (2,))
CAR = spaces.Dict([("steer", ONE), ("gas", ONE)])
OBS = sample(VECTOR)


def constant(*values):
    layer = nn.Linear(4, len(values))
    nn.init.zeros_(layer.weight)
    layer.bias.data = torch.tensor(values)
    return layer


def imported(network, actions, space=VECTOR, **options):
    return twinrl.import_native(network, space, actions, backend="numpy", **options)[0]


def best(model, obs=OBS):
    return twinrl.Policy(model).step(obs, deterministic=True).action


def car(function):
    return Function(lambda self, x: function(self.a(x), self.b(x)), a=constant(-0.5), b=constant(0.75))


@pytest.mark.parametrize("spec", [None, {"encoder": {"type": "stack", "layers": []}}])
def test_each_part_of_a_dict_action_is_found_under_its_name(spec):
    action = best(imported(car(lambda a, b: {"steer": a, "gas": b}), CAR, spec=spec))
    assert (action["steer"][0], action["gas"][0]) == (-0.5, 0.75)


def test_nested_parts_are_found_beside_a_value():
    actions = spaces.Dict(car=CAR, gas=spaces.Discrete(2))

    def forward(self, x):
        return {"gas": self.c(x), "car": {"steer": self.a(x), "gas": self.b(x)}}, self.v(x)

    layers = {"a": constant(-0.5), "b": constant(0.75), "c": constant(0.0, 1.0), "v": constant(7.0)}
    model = imported(Function(forward, **layers), actions)
    action = best(model)
    assert (action["car"]["steer"][0], action["car"]["gas"][0], action["gas"][0]) == (-0.5, 0.75, 1)
    assert twinrl.predict(model, OBS)["value"][0] == 7


@pytest.mark.parametrize(
    ("function", "actions", "message"),
    [
        (lambda a, b: {"steering": a, "gas": b}, CAR, r"action\.steer needs 1 numbers under its own key"),
        (lambda a, b: {"left": a, "forward": b}, CAR, r"action\.gas needs 1 numbers under its own key"),
        (lambda a, b: (a, b), CAR, r"have no names.*\(steer, gas\) or sorted"),
        (lambda a, b: torch.cat([a, b], 1), CAR, "have no names"),
        (
            lambda a, b: {"hidden": a, "out": b},
            ONE,
            r"either of Function's output\[hidden\] and output\[out\]",
        ),
    ],
)
def test_outputs_that_only_luck_would_match_are_refused(function, actions, message):
    with pytest.raises(twinrl.TwinRLError, match=message):
        imported(car(function), actions)


def test_the_scores_are_found_by_name_and_a_number_of_another_name_is_no_value():
    def forward(self, x):
        return {"features": self.a(x), "entropy": self.c(x), "logits": self.b(x)}

    network = Function(forward, a=constant(1.0, 0.0), b=constant(0.0, 1.0), c=constant(3.0))
    outputs = twinrl.predict(imported(network, spaces.Discrete(2)), OBS)
    assert outputs["dist_inputs"][0].tolist() == [0, 1]
    assert "value" not in outputs


def test_a_dict_observation_comes_in_the_order_of_its_space():
    space = spaces.Dict([("position", TORQUES), ("goal", TORQUES)])
    network = trained(Function(lambda self, x: self.fc(torch.cat(list(x.values()), 1)), fc=nn.Linear(4, 2)))
    obs = sample(space)
    expected = network({key: torch.tensor(x) for key, x in obs.items()}).detach()
    model = imported(network, spaces.Discrete(2), space)
    assert_allclose(twinrl.predict(model, obs)["dist_inputs"], expected, atol=1e-5)


@pytest.mark.parametrize("spec", [None, {"encoder": {"type": "stack", "layers": []}}])
@pytest.mark.parametrize("sigmoid", [torch.sigmoid, lambda x: 0.5 + 0.5 * torch.tanh(x / 2)])
def test_a_last_sigmoid_gives_the_probabilities_of_binary_actions(sigmoid, spec):
    network = Function(lambda self, x: sigmoid(self.fc(x)), fc=constant(-6.2, 6.2, -6.2))
    model = imported(network, spaces.MultiBinary(3), spec=spec)
    assert best(model)[0].tolist() == [0, 1, 0]
    assert_allclose(twinrl.predict(model, OBS)["dist_inputs"][0], [-6.2, 6.2, -6.2], atol=1e-5)


def sac_actor(low, high, pack=lambda mean, log_std: (mean, log_std)):
    def forward(self, x):
        x = self.fc(x).relu()
        return pack(self.mean(x), self.log_std(x).clamp(low, high))

    actor = trained(Function(forward, fc=nn.Linear(4, 5), mean=nn.Linear(5, 2), log_std=nn.Linear(5, 2)))
    actor.log_std.weight.data *= 30
    return actor


def squashed(**options):
    head = {"type": "policy", "distribution": {"type": "squashed_gaussian", **options}}
    return {"encoder": {"type": "mlp", "hidden": [5], "activation": "relu"}, "head": head}


@pytest.mark.parametrize("bounds", [(-20, 2), (-5, 1)])
@pytest.mark.parametrize(
    "pack", [lambda *parts: parts, lambda mean, log_std: {"log_std": log_std, "mu": mean}]
)
def test_a_sac_actor_that_clamps_its_log_std_imports_with_a_squashed_spec(bounds, pack):
    actor = sac_actor(*bounds, pack)
    model = imported(actor, TORQUES, spec=squashed())
    mean = actor.mean(actor.fc(torch.tensor(OBS)).relu()).detach()
    assert_allclose(best(model), 2 * np.tanh(mean.numpy()), atol=1e-5)
    options = model.spec.head.distribution.options
    assert (options.min_log_std, options.max_log_std) == bounds


def test_a_sac_actor_is_refused_with_no_spec_or_with_other_bounds():
    with pytest.raises(twinrl.TwinRLError, match=r"output\[1\] may be a log-std.*squashed_gaussian"):
        imported(sac_actor(-20, 2), TORQUES)
    with pytest.raises(twinrl.TwinRLError, match="min_log_std is -10, but the source clamps at -5"):
        imported(sac_actor(-5, 2), TORQUES, spec=squashed(min_log_std=-10))
