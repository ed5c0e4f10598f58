import warnings

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal

import twinrl
from tests.models import THREE, VECTOR, build, call, normal

LOWEST = np.finfo(np.float64).min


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
        ({"a": [1, 0], "b": [1] * 5, "d": [1]}, "not a Discrete, MultiDiscrete or MultiBinary"),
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


def test_a_mask_that_is_read_as_features_gets_a_warning_unless_the_spec_says_so(tmp_path):
    space = spaces.Dict(action_mask=spaces.MultiBinary(3), observation=VECTOR)
    with pytest.warns(UserWarning, match="give the model mask_key: action_mask"):
        twinrl.save(build(twinrl.ModelSpec().replace(memory="gru"), space), tmp_path / "m")
    with warnings.catch_warnings(action="error"):
        for spec in ({"mask_key": None}, {"mask_key": "action_mask"}, {"head": None}):
            build(spec, space)
        twinrl.load(tmp_path / "m", "numpy")
