import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import twinrl
from tests.models import RAW, THREE, build, call, features, normal
from tests.parity.catalogue import ITEMS


@pytest.mark.parametrize("pool", ["mean", "sum", "max"])
def test_each_sequence_equals_itself_run_alone_whatever_the_padding(backend, pool):
    spec = {"encoder": {"type": "set", "max_length": 5, "pool": pool}, "head": None}
    model = build(spec, ITEMS, backend=backend)
    kind, place, length = np.full((3, 4), 99), np.full((3, 4, 4), np.nan), np.array([0, 1, 3])
    rows = []
    for row, count in enumerate(length):
        kind[row, :count], place[row, :count] = 2, normal(count, 4, seed=row)
        rows.append(tuple({"kind": 2, "place": item} for item in place[row, :count]))
    padded = {"values": {"kind": kind, "place": place}, "length": length}
    alone = np.concatenate([twinrl.predict(model, [row])["features"] for row in rows])
    assert_allclose(call(model, padded)["features"], alone, atol=1e-12)
    assert_allclose(twinrl.predict(model, padded)["features"], alone, atol=1e-12)
    assert_array_equal(alone[0], 0)


@pytest.mark.parametrize(("pool", "expected"), [("mean", -2), ("sum", -4), ("max", -1)])
@pytest.mark.parametrize("stack", [False, True])
def test_pools_by_hand(pool, expected, stack):
    space = spaces.Sequence(spaces.Box(-9, 9, (1,)), stack=stack)
    assert (
        features({"type": "set", "element": RAW, "pool": pool}, space, [np.array([[-1], [-3]])]) == expected
    )


def test_a_long_sequence_is_never_cut(backend):
    model = build({"encoder": {"type": "set", "max_length": 2}}, spaces.Sequence(THREE), backend=backend)
    with pytest.raises(twinrl.TwinRLError, match="a sequence of 3 is over max_length 2"):
        twinrl.Policy(model).act((0, 1, 2))
    with pytest.raises(twinrl.TwinRLError, match=r"obs\.length: row 0 holds 3"):
        model({"values": np.zeros((1, 3), int), "length": [3]})
    with pytest.raises(twinrl.TwinRLError, match="over the 1 items"):
        model({"values": np.zeros((1, 1), int), "length": [2]})


def test_a_fraction_in_a_short_padded_sequence_is_refused():
    with pytest.raises(twinrl.TwinRLError, match=r"holds 1\.5"):
        twinrl.predict(build({}, spaces.Sequence(THREE)), {"values": [[1.5, 0]], "length": [1]})
