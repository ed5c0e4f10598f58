"""Users' own heads: what they get for free, and what is refused."""

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import twinrl
from examples.iqn import Iqn
from tests.core.heads.own_heads import Dynamics, TwoHot
from tests.models import RAW, THREE, VECTOR, build, call, normal
from twinrl.core.model.spec import ModelSpec

STEER = spaces.Box(-1, 1, (2,))


def own_head(names, give, extra=None):
    """A head that lists `names`, and gives `give(ops, features)`."""

    class Mine(twinrl.Head):
        outputs = names

        def extra_inputs(self, action_space):
            return extra or {}

        def build(self, scope, context):
            return lambda call, inputs: give(call.ops, inputs.features)

    return Mine


@pytest.mark.parametrize(
    ("head", "kind"),
    [
        ("policy", "policy"),
        ("actor_critic", "actor_critic"),
        ({"type": "q", "dueling": True}, "q"),
        ({"type": "parametric_q", "candidates_key": "items"}, "q"),
        ({"type": "routed", "tag": {}, "routes": ["policy"]}, "policy"),
        ("critic", None),
        ("value", None),
        (Iqn, "q"),
        (TwoHot, "actor_critic"),
        (Dynamics, None),
    ],
)
def test_a_head_knows_its_kind_before_it_is_resolved(head, kind):
    assert ModelSpec.read({"head": head}).head.kind() == kind


def test_own_q_values_get_masks_routing_and_a_policy(backend):
    def route(sign):
        return {"type": Signed, "sign": sign}

    class Signed(twinrl.Head):
        outputs = ("q_values",)
        sign: float

        def shared_options(self):
            return {}

        def build(self, scope, context):
            return lambda call, inputs: {"q_values": self.sign * inputs.features[:, :3]}

    head = {"type": "routed", "tag": {"index": 3}, "routes": [route(1), route(-1)]}
    policy = twinrl.Policy(build({"encoder": RAW, "head": head}, backend=backend))
    obs = np.float32([[0.1, 0.3, 0.2, 0], [0.1, 0.3, 0.2, 1]])
    assert policy.step(obs).action.tolist() == [1, 0]
    assert policy.step(obs, action_mask=[[1, 0, 1], [0, 1, 1]]).action.tolist() == [2, 2]


def test_routes_of_an_own_head_share_every_option_by_default():
    head = {"type": "routed", "tag": {"index": 0}, "routes": [Iqn, {"type": Iqn, "samples": 3}]}
    with pytest.raises(twinrl.SpecError, match=r"routes\.1: samples differs"):
        build({"head": head})


def test_an_own_policy_gets_its_free_parameters_and_its_distribution():
    model = build({"encoder": RAW, "head": TwoHot}, VECTOR, STEER)
    weights, x = twinrl.get_weights(model), normal(3, 4)
    mean = x @ weights["head.policy.kernel"] + weights["head.policy.bias"]
    assert_allclose(model(x)["dist_inputs"], np.c_[mean, np.tile(weights["head.policy.log_std"], (3, 1))])

    model = build({"head": {"type": TwoHot, "distribution": "beta"}}, VECTOR, STEER)
    assert type(twinrl.distribution(model, model(x)).parts[0]).__name__ == "Beta"


def test_acting_leaves_out_the_value():
    runtime = build({"head": TwoHot, "value_tower": "separate"}).twinrl_runtime
    inputs = {"obs": normal(2, 4)}
    acting = runtime.predict(inputs, with_value=False)
    assert list(acting) == ["dist_inputs"]
    assert_allclose(acting["dist_inputs"], runtime.predict(inputs)["dist_inputs"])


def test_extra_inputs_reach_the_head(backend):
    model = build({"encoder": RAW, "head": Dynamics}, backend=backend)
    weights, x = twinrl.get_weights(model), normal(2, 4)
    rate = np.c_[x, np.eye(3)[[2, 0]]] @ weights["head.rate.kernel"] + weights["head.rate.bias"]
    assert_allclose(call(model, x, action=[2, 0], duration=[0.5, 0.25])["change"], rate * [[0.5], [0.25]])


@pytest.mark.parametrize(
    ("names", "give", "message"),
    [
        (("q_values",), lambda ops, x: {"q_values": x}, r"q_values must have the shape \[N, 3\]"),
        (("dist_inputs",), lambda ops, x: {"dist_inputs": x}, r"dist_inputs must have the shape \[N, 3\]"),
        (("value",), lambda ops, x: {"value": x[:, :1]}, r"value must have the shape \[N\]"),
        (
            ("total",),
            lambda ops, x: {"total": ops.sum(x, axis=0)},
            r"total must have the shape \[N, \.\.\.\]",
        ),
        (("total",), lambda ops, x: {"total": 3}, "total must be a tensor"),
        (("a",), lambda ops, x: {"a": x, "b": x}, r"outputs \['a'\], but gave \['a', 'b'\]"),
        (("a",), lambda ops, x: x, "must give a dict"),
        (("state",), None, "'state' is reserved"),
        (("action",), None, "'action' is reserved"),
        (("Q values",), None, "cannot name an output"),
        ("q_values", None, "must list what it gives"),
        ((), None, "must list what it gives"),
        (("q_values", "dist_inputs"), None, "cannot give both"),
    ],
)
def test_wrong_outputs_are_refused_when_the_model_is_built(names, give, message):
    with pytest.raises(twinrl.SpecError, match=f"^head: .*{message}"):
        twinrl.build({"encoder": RAW, "head": own_head(names, give)}, VECTOR, THREE, "numpy")


def test_a_wrong_route_is_named():
    wrong = own_head(("q_values",), lambda ops, x: {"q_values": x})
    head = {"type": "routed", "tag": {"index": 0}, "routes": {5: wrong}}
    with pytest.raises(twinrl.SpecError, match=r"^head\.routes\.5: "):
        twinrl.build({"encoder": RAW, "head": head}, VECTOR, THREE, "numpy")


@pytest.mark.parametrize(
    ("extra", "message"),
    [({"lengths": THREE}, "'lengths' is reserved"), ({"goal": (3,)}, "a Gymnasium space for each name")],
)
def test_wrong_extra_inputs_are_refused(extra, message):
    with pytest.raises(twinrl.SpecError, match=f"^head: .*{message}"):
        twinrl.build({"head": own_head(("a",), None, extra)}, VECTOR, THREE, "numpy")


def test_a_policy_that_reads_the_values_features_is_refused():
    class Swapped(twinrl.Head):
        outputs = ("dist_inputs", "value")

        def build(self, scope, context):
            return lambda call, inputs: {
                "dist_inputs": inputs.value_features[:, :3],
                "value": inputs.features[:, 0],
            }

    with pytest.raises(twinrl.SpecError, match="head: Swapped's dist_inputs depends on value_features"):
        build({"head": Swapped, "value_tower": "separate"})
