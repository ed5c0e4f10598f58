import json

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import twinrl
from tests.models import RAW, THREE, VECTOR, build, call, features, normal
from tests.parity.catalogue import ITEMS, MIXED, NESTED_ACTIONS
from twinrl.core.spaces.serial import space_from_json, space_to_json

BLACKJACK = spaces.Tuple([spaces.Discrete(32), spaces.Discrete(11), spaces.Discrete(2)])


@pytest.mark.parametrize("dtype", [None, np.uint8, np.int32, np.uint64, np.float32])
def test_discrete_leaves_are_one_hot_in_any_dtype(backend, dtype):
    obs = tuple([value] if dtype is None else np.array([value], dtype) for value in (14, 10, 1))
    found = features(RAW, BLACKJACK, obs, backend)
    assert found.shape == (1, 45)
    assert_array_equal(np.flatnonzero(found), [14, 42, 44])


def test_start_and_shape(backend):
    assert_array_equal(features(RAW, spaces.Discrete(3, start=-1), [-1], backend), [[1, 0, 0]])
    space = spaces.MultiDiscrete([[2], [3]], start=[[5], [-1]])
    assert_array_equal(features(RAW, space, [[[6], [-1]]], backend), [[0, 1, 1, 0, 0]])


def test_a_dict_is_read_in_sorted_key_order_whatever_its_keys(backend):
    scalar = spaces.Box(0, 9, ())
    space = spaces.Dict([("é b/c", scalar), ("a.b", scalar), (3, scalar)])
    model = twinrl.build({"encoder": "multi_input", "head": None}, space, THREE, backend)
    assert_array_equal(call(model, {"a.b": [2], "é b/c": [3], 3: [1]})["features"], [[1, 2, 3]])


@pytest.mark.parametrize(
    ("space", "obs", "message"),
    [
        (spaces.Discrete(4), [0, 4], "obs.leaf: row 1 holds 4; expected a whole number from 0 to 3"),
        (spaces.Discrete(4), [1.5], "obs.leaf: row 0 holds 1.5"),
        (spaces.Discrete(4), [np.nan], "obs.leaf: row 0 holds nan"),
        (spaces.MultiBinary(2), [[0, 2]], "obs.leaf: row 0 holds 2"),
        (VECTOR, np.zeros((1, 5)), r"obs.leaf: expected the shape \(batch, 4\), got \(1, 5\)"),
        (VECTOR, np.zeros(4), r"obs.leaf: expected the shape \(batch, 4\), got \(4,\)"),
        (VECTOR, [[0, 0, 0, 0], [0, 0, np.nan, 0]], "obs.leaf: row 1 holds nan"),
        (VECTOR, [[1e300, 0, 0, 0]], "obs.leaf: row 0 holds inf"),
        (VECTOR, [["a"] * 4], "obs.leaf: expected numbers"),
    ],
)
def test_a_wrong_observation_names_its_leaf(backend, space, obs, message):
    model = twinrl.build({}, spaces.Dict(leaf=space), THREE, backend)
    with pytest.raises(twinrl.TwinRLError, match=message):
        twinrl.predict(model, {"leaf": obs})


def test_wrong_structure():
    with pytest.raises(twinrl.TwinRLError, match="expected a dict with the key 'leaf'"):
        twinrl.predict(build({}, spaces.Dict(leaf=THREE)), {"lead": [0]})
    with pytest.raises(twinrl.TwinRLError, match="a tuple of 3 parts, got 4"):
        twinrl.predict(build({}, BLACKJACK), ([0], [0], [0], [0]))
    with pytest.raises(twinrl.TwinRLError, match=r"obs.1: expected the shape \(2,\)"):
        twinrl.predict(build({}, BLACKJACK), ([0, 0], [0], [0]))


def test_the_native_call_raises_a_plain_message(backend):
    with pytest.raises(twinrl.TwinRLError) as caught:
        build({}, THREE, backend=backend)(np.array([3]))
    assert str(caught.value) == "obs: row 0 holds 3; expected a whole number from 0 to 2."


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_images_are_scaled_by_their_bounds_once(backend, dtype):
    image, planes = (spaces.Box(0, high, (2, 2, 1), np.uint8) for high in (255, 1))
    pixels = np.full((1, 2, 2, 1), 51, dtype)
    assert_allclose(features(RAW, image, pixels, backend), 0.2)
    inside = {"type": "multi_input", "inputs": {"a": RAW, "b": RAW}}
    found = features(inside, spaces.Dict(a=image, b=planes), {"a": pixels, "b": pixels // 51}, backend)
    assert_allclose(found, [[0.2] * 4 + [1] * 4])
    assert pixels.max() == 51


@pytest.mark.parametrize(
    "shape",
    [
        (7, 7, 3),
        (16, 16, 3),
        (3, 64, 64),
        (84, 84, 4),
        (1, 1, 1),
        (2, 50, 3),
        (210, 160, 3),
        (40, 40),
        (4, 36, 36, 3),
    ],
)
def test_the_empty_spec_gives_any_image_convolutions(shape):
    space = spaces.Box(0, 255, shape, np.uint8)
    model = twinrl.build({}, space, THREE, "numpy")
    assert model.spec.encoder.type == "cnn"
    assert THREE.contains(twinrl.Policy(model).act(space.sample()))


def test_channels_first_is_the_same_picture(backend):
    encoder, x = {"type": "cnn", "filters": [[2, 3, 1]]}, normal(2, 5, 5, 3)
    last = features(encoder, spaces.Box(-9, 9, (5, 5, 3)), x, backend)
    assert_allclose(features(encoder, spaces.Box(-9, 9, (3, 5, 5)), x.transpose(0, 3, 1, 2), backend), last)


def test_other_spaces_are_refused_by_name_unless_ignored(backend, tmp_path):
    space = spaces.Dict(mission=spaces.Text(5), graph=spaces.OneOf([THREE]), x=VECTOR)
    with pytest.raises(twinrl.SpecError, match=r"obs\.graph: OneOf spaces are not supported"):
        twinrl.build({}, space, THREE, backend)
    with pytest.raises(twinrl.SpecError, match="action: Text spaces"):
        twinrl.build({}, VECTOR, spaces.Text(3), backend)
    spec = {"encoder": {"type": "multi_input", "inputs": {"mission": "ignore", "graph": "ignore"}}}
    twinrl.save(twinrl.build(spec, space, THREE, backend), tmp_path / "m")
    outputs = call(twinrl.load(tmp_path / "m", backend), {"mission": ("go",), "x": np.zeros((1, 4))})
    assert outputs["value"].shape == (1,)


def test_deep_nesting_works_up_to_its_limit(tmp_path):
    space, obs = THREE, 1
    for _ in range(60):
        space, obs = spaces.Tuple([space]), (obs,)
    twinrl.save(twinrl.build({}, space, THREE, "numpy"), tmp_path / "m")
    assert THREE.contains(twinrl.Policy(twinrl.load(tmp_path / "m", "numpy")).act(obs))
    for _ in range(60):
        space = spaces.Tuple([space])
    with pytest.raises(twinrl.SpecError, match="nested more than 100"):
        twinrl.build({}, space, THREE, "numpy")


@pytest.mark.parametrize(
    "space",
    [
        MIXED,
        NESTED_ACTIONS,
        ITEMS,
        spaces.Box(np.float32([-np.inf, 0.1]), np.float32([3, np.inf])),
        spaces.Box(-(2**62) - 1, 2**62 + 1, (2,), np.int64),
        spaces.Box(0, 1, (2,), bool),
        spaces.Dict([(2, THREE), (1, spaces.Text(4))]),
    ],
)
def test_spaces_survive_json(space):
    assert space_from_json(json.loads(json.dumps(space_to_json(space), allow_nan=False))) == space


def test_a_key_that_a_module_also_has_and_arrays_of_any_byte_order(backend):
    model = build({"preprocessors": ["normalize"]}, spaces.Dict(training=VECTOR), backend=backend)
    expected = twinrl.predict(model, {"training": normal(2, 4)})["value"]
    for dtype in (">f8", np.longdouble):
        assert_allclose(call(model, {"training": normal(2, 4).astype(dtype)})["value"], expected)


@pytest.mark.parametrize(
    ("encoder", "space"),
    [
        ({"type": "set", "max_length": 10**6}, spaces.Sequence(spaces.Box(0, 1, (84, 84, 4)))),
        (
            {"type": "stack", "layers": [{"type": "max_pool", "kernel": 10**5, "padding": "same"}]},
            MIXED["image"],
        ),
        (RAW, spaces.MultiDiscrete([10**5] + [2] * 20_000)),
    ],
    ids=["sequence", "pool", "components"],
)
def test_what_one_row_could_not_hold_is_refused(encoder, space):
    with pytest.raises(twinrl.SpecError, match="over the limit"):
        twinrl.build({"encoder": encoder}, space, THREE, "numpy")


def test_a_list_of_rows_is_never_read_as_a_tuples_parts():
    pair = spaces.Tuple([spaces.Discrete(5)] * 2)
    model, rows = twinrl.build({}, pair, pair, "numpy"), [(1, 2), (3, 4)]
    outputs = model(tuple(zip(*rows, strict=True)))
    for use in (model, twinrl.distribution(model, outputs).log_prob):
        with pytest.raises(twinrl.TwinRLError, match="got a list of tuples"):
            use(rows)


def test_stacked_items_may_not_look_like_padding():
    items = spaces.Sequence(spaces.Dict(values=spaces.Discrete(2), length=spaces.Discrete(2)), stack=True)
    with pytest.raises(twinrl.SpecError, match="Rename one"):
        twinrl.build({}, items, spaces.Discrete(2), "numpy")


def test_truth_values_as_keys_and_a_multi_discrete_of_no_shape(tmp_path):
    space, actions = (
        spaces.Dict({True: spaces.Discrete(2), False: spaces.Discrete(3)}),
        spaces.MultiDiscrete(3),
    )
    twinrl.save(twinrl.build({"encoder": "multi_input"}, space, actions, "numpy"), tmp_path / "m")
    assert twinrl.Policy(twinrl.load(tmp_path / "m", "numpy")).act({True: 1, False: 2}) in actions
