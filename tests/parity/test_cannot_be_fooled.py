"""Models that a check could mistake for equal, and equal ones that it could mistake for different."""

import collections
import dataclasses
import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Categorical

import twinrl
from tests.interop.native.networks import Function
from tests.models import RAW, THREE, VECTOR, build
from twinrl import backends

LEGAL = spaces.Dict(state=VECTOR, legal=spaces.MultiBinary(3), task=spaces.Discrete(2))
VECTORS = list(np.random.default_rng(0).standard_normal((32, 4)))

Outputs = collections.namedtuple("Outputs", ["mu", "v"])
OutputFields = dataclasses.make_dataclass("OutputFields", ["mu", "v"])


class OwnMask(twinrl.Head):
    outputs = ("dist_inputs", "value")

    def build(self, scope, context):
        policy = scope.dense("policy", context.feature_size, context.score_size)
        value = scope.dense("value", context.value_feature_size, 1)

        def forward(call, inputs):
            logits = policy(call, inputs.features) - 1e9 * (1 - inputs.obs["legal"])
            return {"dist_inputs": logits, "value": value(call, inputs.value_features)[:, 0]}

        return forward


class Detached(twinrl.Layer):
    def build(self, scope, shape):
        dense = scope.dense("dense", shape[0], shape[0])
        return lambda call, x: dense(call, x) * call.ops.stop_gradient(call.ops.tanh(dense(call, x))), shape


class AddsInPlace(twinrl.Layer):
    def build(self, scope, shape):
        def forward(call, x):
            h = x * 1.0
            skip = h
            h += 1
            return h + skip

        return forward, shape


class DiffersWhenRecorded(twinrl.Layer):
    def build(self, scope, shape):
        return lambda call, x: x * (1.0 if call.ops.has_values() else 1.001), shape


twinrl.register_head("own_mask", OwnMask)


def stack(*layers, **rest):
    return {"encoder": {"type": "stack", "layers": list(layers)}, **rest}


def changed(model, factors, backend=None):
    """A twin in which some weights are multiplied."""
    twin = twinrl.convert(model, backend or backends.runtime(model).name)
    weights = twinrl.get_weights(model)
    twinrl.set_weights(twin, weights | {name: weights[name] * factor for name, factor in factors.items()})
    return twin


@pytest.fixture
def rows_against(cli, tmp_path):
    def check(model, file):
        twinrl.save(model, tmp_path / "model")
        status, out, err = cli("parity", tmp_path / "model", "--against", file, "--json")
        assert status in (0, 1), err
        return status, {row["quantity"]: row["ok"] for row in json.loads(out)["comparisons"]}

    return check


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "space", "kernel"),
    [
        ({"head": "own_mask", "mask_key": None}, LEGAL, "head.policy.kernel"),
        ({}, VECTOR, "head.policy.output.kernel"),
    ],
    ids=["a fill of -1e9", "the default spec"],
)
def test_a_file_fails_in_its_actions_once_the_models_kernel_is_negated(
    rows_against, tmp_path, spec, space, kernel
):
    model = twinrl.build(spec, space, THREE, "numpy")
    twinrl.export(model, tmp_path / "p.onnx", "onnx")
    rows = {"action": True, "probabilities": True, "dist_inputs": True, "value": True}
    assert rows_against(model, tmp_path / "p.onnx") == (0, rows)
    rows |= {"action": False, "probabilities": False, "dist_inputs": False}
    assert rows_against(changed(model, {kernel: -1}), tmp_path / "p.onnx") == (1, rows)


@pytest.mark.parametrize("scale", [1e-12, 1e-6, 1e7])
def test_two_q_models_of_opposite_sign_fail_at_any_scale(scale):
    model = changed(twinrl.build({"head": "q"}, VECTOR, THREE, "torch"), {"head.q.output.kernel": scale})
    assert twinrl.check_parity(model, twinrl.convert(model, "torch")).ok
    report = twinrl.check_parity(model, changed(model, {"head.q.output.kernel": -1}))
    assert report.first_difference == "head.q.output"
    assert {"outputs", "actions"} <= {each.quantity for each in report.comparisons if not each.ok}


def scaled(*factors):
    torch.manual_seed(0)
    return Function(lambda self, x: self.fc(x) * torch.tensor(factors), fc=nn.Linear(4, 2))


@pytest.mark.parametrize(("large", "small"), [(1e6, 1.0), (1.0, 1e-7), (1e7, 1e-7)])
def test_a_large_output_does_not_hide_the_one_beside_it(large, small):
    assert twinrl.check_parity(scaled(large, small), scaled(large, small), observations=VECTORS).ok
    for wrong in (-small, 1.001 * small):
        assert not twinrl.check_parity(scaled(large, small), scaled(large, wrong), observations=VECTORS).ok


@pytest.mark.slow
def test_a_routed_head_with_a_fill_holds_against_finite_differences():
    head = {"type": "routed", "tag": {"key": "task"}, "routes": ["own_mask"] * 2}
    spec = {"head": head, "mask_key": None, "value_tower": "separate"}
    model = build(spec, LEGAL, backend="torch", dtype="float32")
    # The value tower's gradients are then so small that a sum with the fill would lose them.
    model = changed(model, {"head.routes.0.value.kernel": 1e-3, "head.routes.1.value.kernel": 1e-3})
    report = twinrl.check_parity(model, twinrl.convert(model, "numpy"))
    assert (report.ok, report.notes) == (True, ()), str(report)
    assert "torch vs finite differences" in str(report)


@pytest.mark.slow
def test_a_piece_that_stops_a_gradient_holds_with_one_framework(monkeypatch):
    monkeypatch.setattr(backends, "installed", lambda: ["torch", "numpy"])
    model = build(stack({"type": "dense", "units": 3}, Detached), backend="torch", dtype="float32")
    report = twinrl.check_parity(model)
    assert (report.ok, report.notes) == (True, ()), str(report)
    # The differences still see a gradient that only the framework stops.
    model.get_submodule("encoder.layers.0").register_forward_hook(lambda _, __, y: 0.9 * y + 0.1 * y.detach())
    assert twinrl.check_parity(model).first_difference == "encoder.layers.0.kernel"


class Total(twinrl.Memory):
    """Counts its steps, and stops counting at `limit`."""

    limit: float = 1e6

    def build(self, scope, inputs):
        dense = scope.dense("dense", inputs + 1, self.size)

        def step(call, x, state):
            steps = call.ops.minimum(state["steps"] + 1, self.limit)
            return dense(call, call.ops.concat([x, steps])), {"steps": steps}

        return step, {"steps": (1,)}


twinrl.register_memory("total", Total)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [5, 30])
def test_a_file_whose_memory_goes_wrong_late_fails(rows_against, tmp_path, limit):
    right, wrong = (
        build({"encoder": RAW, "memory": {"type": "total", "size": 2, "limit": each}}, dtype="float32")
        for each in (1e6, limit)
    )
    twinrl.export(wrong, tmp_path / "p.onnx", "onnx")
    assert rows_against(wrong, tmp_path / "p.onnx")[0] == 0
    status, rows = rows_against(right, tmp_path / "p.onnx")
    assert (status, rows["next_state_memory_steps"]) == (1, False)


def test_a_change_in_place_that_acting_would_not_see_is_refused():
    model = twinrl.build(stack(AddsInPlace), VECTOR, THREE, "numpy")
    with pytest.raises(twinrl.TwinRLError, match=r"test_cannot_be_fooled.py, line \d+: an operator in place"):
        twinrl.Policy(model).act(np.full(4, 0.3, np.float32))
    report = twinrl.check_parity(model, twinrl.convert(model, "numpy"))
    assert [each.pair for each in report.comparisons if not each.ok] == ["numpy vs its recorded form"] * 2
    assert "an operator in place" in str(report)


def test_a_change_to_the_callers_observation_is_refused():
    class ChangesItsInput(twinrl.Layer):
        def build(self, scope, shape):
            def forward(call, x):
                x += 1
                return x

            return forward, shape

    model = twinrl.build(stack(ChangesItsInput), VECTOR, THREE, "numpy")
    with pytest.raises(twinrl.TwinRLError, match="the caller's input"):
        twinrl.Policy(model).act(np.zeros(4, np.float32))


@pytest.mark.parametrize("backend", ["numpy", "tf"])
def test_a_recorded_form_that_differs_fails(backend):
    model = twinrl.build(stack(DiffersWhenRecorded), VECTOR, THREE, backend)
    report = twinrl.check_parity(model, twinrl.convert(model, backend))
    assert {each.pair for each in report.comparisons if not each.ok} == {f"{backend} vs its recorded form"}


@pytest.mark.slow
def test_a_gradient_is_judged_at_its_own_scale_beside_a_large_output():
    model = build({"value_tower": "separate"}, backend="torch", dtype="float32")
    model = changed(model, {"head.value.output.kernel": 1e7, "head.policy.output.kernel": 1e-7})
    twin = twinrl.convert(model, "torch")
    twin.get_submodule("encoder.layers.0").register_forward_hook(
        lambda _, __, y: 0.99 * y + 0.01 * y.detach()
    )
    assert twinrl.check_parity(model, twin).first_difference == "encoder.layers.0.kernel"


def test_scores_within_the_tolerance_that_lead_to_other_actions_fail():
    model = twinrl.build({"encoder": RAW, "head": "q"}, VECTOR, spaces.Discrete(2), "numpy")
    weights = {"head.q.output.kernel": np.zeros((4, 2)), "head.q.output.bias": np.array([1000, 1000.009])}
    twinrl.set_weights(model, weights)
    network = Function(lambda self, x: 0 * x[:, :2] + torch.tensor([1000.009, 1000]))
    report = twinrl.check_parity(model, network)
    assert (report.ok, "lead to different actions" in str(report)) == (False, True)


def test_a_named_output_is_never_paired_by_its_values():
    model = build({"encoder": RAW, "head": None, "aux": {"x": {"type": "dense", "size": 4}}}, dtype="float32")
    weights = {name: torch.tensor(x) for name, x in twinrl.get_weights(model).items()}
    kernel, bias = weights.values()

    def network(*names):
        return Function(lambda self, obs: dict(zip(names, (obs, obs @ kernel + bias), strict=True)))

    assert twinrl.check_parity(model, network("features", "x")).ok
    assert not twinrl.check_parity(model, network("x", "features")).ok


def linear_policy(actions, gain=1.0):
    """A model with no hidden layer, and its policy's and its value's layers as functions."""
    model = build({"encoder": RAW}, VECTOR, actions, dtype="float32")
    model = changed(model, {"head.policy.output.kernel": gain})
    weights = {name: torch.tensor(x) for name, x in twinrl.get_weights(model).items()}

    def layer(name):
        return lambda x: x @ weights[f"head.{name}.output.kernel"] + weights[f"head.{name}.output.bias"]

    return model, layer("policy"), layer("value")


@pytest.mark.parametrize("container", [dict, Outputs, OutputFields])
def test_outputs_with_the_usual_names_are_held_to_their_meaning(container):
    model, policy, value = linear_policy(spaces.Box(-1, 1, (1,)))
    right = Function(lambda self, x: container(mu=policy(x), v=value(x)))
    swapped = Function(lambda self, x: container(mu=value(x), v=policy(x)))
    assert (twinrl.check_parity(model, right).ok, twinrl.check_parity(model, swapped).ok) == (True, False)


def test_an_action_that_leaves_the_space_is_not_the_models():
    model, policy, _ = linear_policy(spaces.Box(-1, 1, (2,)), gain=10)
    assert twinrl.check_parity(model, Function(lambda self, x: {"action": policy(x).clamp(-1, 1)})).ok
    assert not twinrl.check_parity(model, Function(lambda self, x: {"action": policy(x)})).ok


def test_the_report_says_if_the_actions_were_not_compared():
    model, _, value = linear_policy(THREE)
    (note,) = twinrl.check_parity(model, Function(lambda self, x: value(x))).notes
    assert note.startswith("Not checked: the model's actions")


def test_an_output_that_is_no_tensor_is_refused_by_name():
    model, policy, value = linear_policy(THREE)
    network = Function(lambda self, x: (Categorical(logits=-policy(x)), value(x)))
    with pytest.raises(twinrl.TwinRLError, match=r"output\[0\], a Categorical, cannot be paired"):
        twinrl.check_parity(model, network)


def test_two_ways_to_normalise_large_logits_agree():
    model, policy, _ = linear_policy(spaces.Discrete(2), gain=20)
    by_sum = Function(lambda self, x: Categorical(logits=policy(x)).logits)
    assert twinrl.check_parity(model, by_sum).ok
    assert twinrl.check_parity(
        Function(lambda self, x: policy(x).log_softmax(-1)), by_sum, observations=VECTORS
    ).ok


def test_two_networks_whose_close_scores_lead_to_other_actions_fail():
    a = Function(lambda self, x: 0 * x[:, :2] + torch.tensor([1000.009, 1000]))
    b = Function(lambda self, x: 0 * x[:, :2] + torch.tensor([1000, 1000.009]))
    assert "lead to different actions" in str(twinrl.check_parity(a, b, observations=VECTORS))


def test_an_output_with_no_counterpart_is_refused_by_name():
    both = Function(lambda self, x: {"mean": 2 * x, "risk": x.sum(1)})
    one = Function(lambda self, x: {"mean": 2 * x})
    for pair in ((both, one), (one, both)):
        with pytest.raises(
            twinrl.TwinRLError, match=r"output\[risk\] cannot be paired.* agrees: output\[mean\]"
        ):
            twinrl.check_parity(*pair, observations=VECTORS)


def test_outputs_that_hold_nothing_never_pass():
    empty = Function(lambda self, x: x[:, :0])
    with pytest.raises(twinrl.TwinRLError, match="no output"):
        twinrl.check_parity(empty, empty, observations=VECTORS)


def test_a_network_that_has_lost_its_digits_does_not_pass_for_a_steady_one():
    chaotic = Function(lambda self, x: x + torch.sin(1e8 * x))
    assert not twinrl.check_parity(Function(lambda self, x: x * 1), chaotic, observations=VECTORS).ok


def test_two_policies_that_are_lost_in_rounding_do_not_hold():
    """The norm leaves nothing of inputs that differ only in their last bit, so each backend acts in its own way."""
    space = spaces.Box(-np.inf, np.inf, (7,))
    observations = list(
        np.float32(3e6) + np.random.default_rng(0).integers(2, size=(64, 7)).astype(np.float32) / 4
    )
    model = build(stack("layer_norm"), space, backend="torch", dtype="float32")
    assert not twinrl.check_parity(model, twinrl.convert(model, "numpy"), observations=observations).ok
