import warnings

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import twinrl
from tests.models import RAW, THREE, VECTOR, build, call, gradients, normal

LOWEST = np.finfo(np.float64).min


def linear(weights, name, x):
    return x @ weights[f"{name}.kernel"] + weights[f"{name}.bias"]


def test_dueling_centres_the_advantages(backend):
    model = twinrl.build({"encoder": RAW, "head": {"type": "q", "dueling": True}}, VECTOR, THREE, backend)
    biases = {"head.q.output.bias": [1, 2, 6], "head.value.output.bias": [10]}
    twinrl.set_weights(model, biases, only=list(biases))
    outputs = call(model, np.zeros((1, 4)))
    assert_allclose(outputs["q_values"], [[8, 9, 13]])
    assert_allclose(outputs["value"], [10])


def test_with_atoms_dueling_combines_the_logits_before_the_softmax(backend):
    head = {
        "type": "q",
        "dueling": True,
        "num_atoms": 4,
        "v_min": -1,
        "v_max": 2,
        "hidden": [5],
        "layer_norm": True,
    }
    model, x = build({"encoder": RAW, "head": head}, backend=backend), normal(2, 4)
    w = twinrl.get_weights(model)

    def stream(name):
        h = linear(w, f"{name}.hidden.0", x)
        h = (h - h.mean(1, keepdims=True)) / np.sqrt(h.var(1, keepdims=True) + 1e-5)
        h = h * w[f"{name}.hidden.0.norm.scale"] + w[f"{name}.hidden.0.norm.offset"]
        return linear(w, f"{name}.output", np.maximum(h, 0))

    advantages = stream("head.q").reshape(2, 3, 4)
    logits = stream("head.value")[:, None] + advantages - advantages.mean(1, keepdims=True)
    outputs = call(model, x)
    assert_allclose(outputs["atom_logits"], logits)
    assert_allclose(outputs["q_values"], softmax(logits, -1) @ [-1, 0, 1, 2])


def test_noisy_layers_are_the_papers(backend):
    spec = {"encoder": RAW, "head": {"type": "q", "noisy": True, "sigma0": 0.4}}
    assert_allclose(
        twinrl.get_weights(twinrl.build(spec, VECTOR, THREE, backend))["head.q.output.kernel_sigma"], 0.2
    )
    model, x, z = build(spec, backend=backend), normal(2, 4), normal(7, seed=1)
    w = {name.removeprefix("head.q.output."): value for name, value in twinrl.get_weights(model).items()}
    before, after = np.split(np.sign(z) * np.sqrt(np.abs(z)), [4])
    expected = (
        x @ (w["kernel"] + w["kernel_sigma"] * np.outer(before, after)) + w["bias"] + w["bias_sigma"] * after
    )
    assert_allclose(call(model, x, training=True, noise={"head.q.output.factors": z})["q_values"], expected)
    assert_allclose(call(model, x)["q_values"], x @ w["kernel"] + w["bias"])
    assert not np.allclose(*(call(model, x, training=True)["q_values"] for _ in range(2)))


def test_a_separate_tower_keeps_the_values_gradient_out_of_the_policy(framework):
    model = build({"value_tower": "separate", "memory": {"type": "gru", "size": 3}}, backend=framework)
    found = gradients(model, lambda: model(normal(2, 3, 4))["value"])
    reached = {name for name, gradient in found.items() if gradient.any()}
    assert reached == {name for name in found if name.startswith(("value_tower.", "head.value."))}


@pytest.mark.parametrize(("head", "key"), [({}, "dist_inputs"), ({"type": "q", "dueling": True}, "q_values")])
def test_both_masks_apply_and_the_encoder_sees_neither(backend, head, key):
    space, x = spaces.Tuple([spaces.MultiBinary(3), VECTOR]), normal(1, 4)
    model = build({"mask_key": 0, "head": head}, space, backend=backend)
    free = call(model, ([[1, 1, 1]], x))[key][0]
    outputs = call(model, ([[1, 0, 1]], x), action_mask=[[True, True, False]])
    assert_array_equal(outputs[key], [[free[0], LOWEST, LOWEST]])
    assert_array_equal(outputs["action_mask"], [[True, False, False]])


@pytest.mark.parametrize("head", [{}, {"type": "q"}])
def test_multi_discrete_masks(backend, head):
    model = build({"head": head}, action_space=spaces.MultiDiscrete([2, 3], start=[1, -1]), backend=backend)
    policy = twinrl.Policy(model, temperature=5.0 if head else None)
    decision = policy.step(normal(200, 4), action_mask=np.tile([0, 1, 1, 0, 1], (200, 1)))
    assert {tuple(action) for action in decision.action} == {(2, -1), (2, 1)}
    per_component = (np.int8([1, 0]), np.int8([0, 1, 0]))
    assert_array_equal(policy.act(np.zeros(4), deterministic=True, action_mask=per_component), [1, 0])
    with pytest.raises(twinrl.TwinRLError, match="row 0 masks every action"):
        policy.act(np.zeros(4), action_mask=[1, 1, 0, 0, 0])


@pytest.mark.parametrize(
    ("actions", "mask", "message"),
    [
        (THREE, [[1, 1]], "expected 3 flags"),
        (THREE, [[0, -1e9, 0]], "holds -1000000000"),
        (VECTOR, [[1]], "takes none"),
    ],
)
def test_a_wrong_mask_is_refused(actions, mask, message):
    with pytest.raises(twinrl.TwinRLError, match=message):
        twinrl.predict(build({}, action_space=actions), np.zeros((1, 4)), action_mask=mask)


def test_parametric_q_scores_each_candidate_and_masks_the_padding(backend):
    space = spaces.Dict(items=spaces.Sequence(spaces.Box(-9, 9, (2,))), state=VECTOR)
    head = {"type": "parametric_q", "candidates_key": "items", "hidden": [3], "dueling": True}
    model = build({"encoder": RAW, "head": head}, space, spaces.Discrete(4), backend)
    w, state, items = twinrl.get_weights(model), normal(1, 4), normal(2, 2, seed=1)

    def stream(name, x):
        return linear(w, f"{name}.output", np.maximum(linear(w, f"{name}.hidden.0", x), 0))[:, 0]

    advantages = stream("head.q", np.c_[state.repeat(2, 0), items])
    outputs = twinrl.predict(model, {"items": [items], "state": state})
    assert_allclose(
        outputs["q_values"][0],
        [*(stream("head.value", state) + advantages - advantages.mean()), LOWEST, LOWEST],
    )
    assert twinrl.Policy(model).act({"items": items, "state": state[0]}) == advantages.argmax()
    assert np.isfinite(twinrl.predict(model, {"items": [()], "state": state})["value"]).all()


def test_with_no_output_layer_the_encoder_gives_the_scores(backend):
    model = build(
        {"encoder": RAW, "head": {"type": "q", "output_layer": False}}, VECTOR, spaces.Discrete(4), backend
    )
    assert_array_equal(call(model, [[1.0, 2, 0, 1]])["q_values"], [[1, 2, 0, 1]])


ROUTES = {0: {"hidden": [3]}, 1: {}, 5: {"hidden": [2, 2]}}
ROUTED = {"head": {"type": "routed", "tag": {"index": -1}, "routes": ROUTES}}


def tagged(*tags):
    return np.c_[normal(len(tags), 3), tags]


def test_each_row_equals_its_own_route_run_alone(backend):
    model, x = build(ROUTED, action_space=VECTOR, backend=backend), tagged(0, 1, 0, 5)
    outputs, weights = call(model, x), twinrl.get_weights(model)
    for row, tag in enumerate([0, 1, 0, 5]):
        alone = build({"head": ROUTES[tag]}, action_space=VECTOR)
        twinrl.set_weights(
            alone, {n: weights[n.replace("head.", f"head.routes.{tag}.")] for n in twinrl.get_weights(alone)}
        )
        for key, value in call(alone, x[row : row + 1]).items():
            assert_allclose(outputs[key][row], value[0])


def test_a_route_with_no_rows_gets_a_zero_gradient(framework):
    model = build(ROUTED, backend=framework)
    found = gradients(model, lambda: model(tagged(0, 5))["value"])
    assert all(np.all(gradient == 0) for name, gradient in found.items() if ".routes.1." in name)
    assert all(found[name].any() for name in ("encoder.layers.0.kernel", "head.routes.5.value.output.kernel"))


@pytest.mark.parametrize("tag", [2.0, 0.5])
def test_an_unknown_tag_is_named_with_its_row(backend, tag):
    model = build(ROUTED, backend=backend)
    for run in (model, lambda x: twinrl.predict(model, x)):
        with pytest.raises(
            twinrl.TwinRLError, match=f"row 1 holds {tag}; expected the tag of a route: 0, 1, 5"
        ):
            run(tagged(0, tag))


def test_the_tag_is_read_before_preprocessing_and_even_if_the_encoder_ignores_it():
    shifted = build({**ROUTED, "preprocessors": [{"type": "shift", "by": 0.25}]})
    assert call(shifted, tagged(0, 1))["value"].shape == (2,)
    head = {"type": "routed", "tag": {"key": "task"}, "routes": [{}, {}]}
    encoder = {"type": "multi_input", "inputs": {"task": "ignore"}}
    model = build({"encoder": encoder, "head": head}, spaces.Dict(task=spaces.Discrete(2), x=VECTOR))
    assert twinrl.get_weights(model)["head.routes.0.value.output.kernel"].shape == (4, 1)
    assert np.ptp(call(model, {"task": [0, 1], "x": np.ones((2, 4))})["value"]) > 0


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        ([{"type": "q"}, {}], "one type of head"),
        ([{"type": "q"}, {"type": "q", "num_atoms": 3}], "num_atoms differs"),
        ({0: {}, "0": {}}, "given twice"),
    ],
)
def test_routes_must_share_their_outputs(routes, message):
    with pytest.raises(twinrl.SpecError, match=message):
        build({"head": {"type": "routed", "tag": {"index": 0}, "routes": routes}})


PAIR = spaces.Dict(a=spaces.Discrete(2), b=spaces.MultiDiscrete([2, 3]), c=VECTOR)


def test_a_nested_mask_mirrors_the_action_space(backend):
    policy = twinrl.Policy(build({}, action_space=PAIR, backend=backend))
    action = policy.act(np.zeros(4), action_mask={"b": ([0, 1], [0, 0, 1]), "a": [1, 0], "c": None})
    assert (action["a"], *action["b"]) == (0, 1, 2)
    outputs = call(policy.model, np.zeros((1, 4)), action_mask={"a": None, "b": [[0, 1, 1, 0, 0]]})
    assert_array_equal(outputs["action_mask"], [[1, 1, 0, 1, 1, 0, 0]])


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"a": [1, 0], "B": [1] * 5}, "with the key 'b'"),
        ({"a": [1, 0], "b": ([1, 1, 1], [1, 1])}, "expected 2 flags"),
        ({"a": [1, 0], "b": [1] * 5, "d": [1]}, "not a Discrete or MultiDiscrete"),
    ],
)
def test_a_mask_nested_another_way_is_refused(mask, message):
    with pytest.raises(twinrl.TwinRLError, match=message):
        twinrl.Policy(build({}, action_space=PAIR)).act(np.zeros(4), action_mask=mask)


def test_a_nested_mask_in_the_observation_must_mirror_it_too():
    def space(**flags):
        return spaces.Dict(
            x=VECTOR, legal=spaces.Dict({key: spaces.MultiBinary(n) for key, n in flags.items()})
        )

    policy = twinrl.Policy(build({"mask_key": "legal"}, space(a=2, b=5), PAIR))
    action = policy.act({"x": np.zeros(4), "legal": {"a": [0, 1], "b": [1, 0, 0, 1, 0]}})
    assert (action["a"], *action["b"]) == (1, 0, 1)
    for wrong in (space(a=5, b=2), space(first=2, second=5)):
        with pytest.raises(twinrl.SpecError, match="mask_key"):
            build({"mask_key": "legal"}, wrong, PAIR)


def test_tags_that_the_float_type_cannot_tell_apart_are_refused():
    spec = {"head": {"type": "routed", "tag": {"index": 0}, "routes": {2**24: "q", 2**24 + 1: "q"}}}
    with pytest.raises(twinrl.TwinRLError, match="cannot tell tags"):
        twinrl.predict(build(spec, spaces.Box(0, 2**30, (1,), np.int64), dtype="float32"), [[2**24]])


def test_a_mask_that_is_read_as_features_gets_a_warning_unless_the_spec_says_so(tmp_path):
    space = spaces.Dict(action_mask=spaces.MultiBinary(3), observation=VECTOR)
    with pytest.warns(UserWarning, match="give the model mask_key: action_mask"):
        twinrl.save(build(twinrl.ModelSpec().replace(memory="gru"), space), tmp_path / "m")
    with warnings.catch_warnings(action="error"):
        for spec in ({"mask_key": None}, {"mask_key": "action_mask"}, {"head": None}):
            build(spec, space)
        twinrl.load(tmp_path / "m", "numpy")
