import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import twinrl
from tests.interop.export.test_formats import EVERY_ACTION, PER_LEAF
from tests.models import RAW, THREE, VECTOR, build, normal
from tests.parity.catalogue import BOUNDED, SMALL
from twinrl import backends
from twinrl.core.model.plan import Plan
from twinrl.core.model.serving import Serving

UNIT = spaces.Box(-1, 1, (1,))


def serve(model, inputs, **options):
    runtime = backends.runtime(model)
    return Serving(model.plan, sample=True, **options)(runtime.ops, runtime.layers, inputs)


def with_scores(head, action_space, scores):
    """A model whose head gives `scores` for the observation 0."""
    model = twinrl.build({"encoder": RAW, "head": head}, UNIT, action_space, "numpy")
    (bias,) = [name for name in twinrl.get_weights(model) if name.endswith("bias")]
    twinrl.set_weights(model, twinrl.get_weights(model) | {bias: np.float32(scores)})
    return model


@pytest.mark.parametrize(
    ("head", "action_space", "temperature"),
    [({"distribution": PER_LEAF}, EVERY_ACTION, None), ("q", spaces.MultiDiscrete([2, 3]), 0.5)],
)
def test_a_sample_and_its_log_prob_are_the_policys(head, action_space, temperature):
    model, obs = build({"encoder": SMALL, "head": head}, VECTOR, action_space), normal(50, 4)
    serving = Serving(model.plan, temperature=temperature, sample=True)
    flat = model.plan.draw_action_noise(np.random.default_rng(7), (50,))
    sizes = [port.shape[0] for port in serving.inputs[1:]]
    noise = dict(zip(serving.noise, np.split(np.float64(flat), np.cumsum(sizes)[:-1], axis=1), strict=True))
    found = serve(model, {"obs": obs, **noise}, temperature=temperature)
    decision = twinrl.Policy(model, seed=7, temperature=temperature).step(obs)
    actions = model.plan.actions.flatten(decision.action)
    for name, action in zip(serving.action_names.values(), actions, strict=True):
        assert_allclose(found[name], action, atol=1e-6)
    assert_allclose(found["log_prob"], decision.log_prob, rtol=1e-4)


def test_each_part_that_draws_has_a_noise_input():
    def noise_ports(head, action_space):
        serving = Serving(Plan({"head": head}, VECTOR, action_space), sample=True)
        return {port.name: port.shape for port in serving.inputs[1:]}

    assert noise_ports("policy", THREE) == {"noise": (3,)}
    space = spaces.Dict({"Left Arm": spaces.Box(-1, 1, (2, 2)), "a": spaces.Tuple([THREE, THREE]), "b": UNIT})
    head = {"distribution": {"a": "chained", "b": "deterministic"}}
    assert noise_ports(head, space) == {"noise_left_arm": (4,), "noise_a": (6,)}


def test_a_clipped_sample_has_the_log_prob_of_the_bound():
    model = with_scores("policy", UNIT, [0.5])
    found = serve(model, {"obs": np.zeros((2, 1), np.float32), "noise": np.float32([[-1], [3]])})
    assert_allclose(found["action"], [[-0.5], [1]])
    assert_allclose(found["log_prob"], stats.norm.logpdf([-0.5, 1], loc=0.5), rtol=1e-6)


def test_a_squashed_sample_on_its_bound_keeps_its_exact_log_prob():
    head = {"type": "policy", "distribution": "squashed_gaussian"}
    model = with_scores(head, spaces.Box(0.1, 1000, (1,)), [-12, 0])
    found = serve(model, {"obs": np.zeros((1, 1), np.float32), "noise": np.float32([[0]])})
    assert found["action"] == np.float32(0.1)
    assert_allclose(found["log_prob"], stats.norm.logpdf(0) + np.log(np.cosh(12) ** 2 / 499.95), rtol=1e-6)


def test_infinite_noise_picks_no_masked_action_and_nan_noise_picks_none():
    inputs = {
        "obs": np.zeros((2, 1), np.float32),
        "action_mask": np.array([[False, True, False]] * 2),
        "noise": np.float32([[np.inf, -np.inf, 0], [0, np.nan, 0]]),
    }
    found = serve(with_scores("policy", THREE, [1, 2, 3]), inputs, action_mask=True)
    assert_array_equal(found["action"], [1, -1])
    assert_array_equal(found["log_prob"], [0, np.nan])


def test_action_only_keeps_a_value_tower_that_feeds_the_q_values():
    spec = {"memory": {"type": "gru", "size": 2}, "value_tower": "separate"}
    for head, keeps_it in [("actor_critic", False), ({"type": "q", "dueling": True}, True)]:
        serving = Serving(Plan({**spec, "head": head}, VECTOR, THREE), action_only=True)
        assert ("state_value_tower_memory_h" in [port.name for port in serving.inputs]) == keeps_it


@pytest.mark.parametrize(
    ("spec", "action_space", "options", "message"),
    [
        ({"head": "q"}, THREE, {"sample": True}, "To sample, give a temperature above 0"),
        ({"head": "q"}, THREE, {"action_only": True, "temperature": 1.0}, "which action_only leaves out"),
        ({"head": {"distribution": "deterministic"}}, BOUNDED, {"sample": True}, "nothing to sample"),
        ({"head": "value"}, THREE, {"sample": True}, "gives value, and no actions"),
        ({"head": None}, THREE, {"action_only": True}, "gives features and no actions"),
        ({"aux": {"log_prob": "features"}}, THREE, {"sample": True}, "two tensors named log_prob"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(spec, action_space, options, message):
    with pytest.raises(twinrl.TwinRLError, match=message):
        Serving(Plan(spec, VECTOR, action_space), **options)
