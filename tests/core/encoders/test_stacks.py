import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import twinrl
from tests.models import VECTOR, build, call, features, normal


def stack(*layers):
    return {"encoder": {"type": "stack", "layers": list(layers)}, "head": None}


def test_each_component_has_its_own_embedding_rows(backend):
    model = build(
        stack({"type": "embedding", "size": 2}), spaces.MultiDiscrete([2, 3], start=[1, 0]), backend=backend
    )
    table = twinrl.get_weights(model)["encoder.layers.0.table"]
    assert_allclose(call(model, [[2, 1]])["features"], [[*table[1], *table[3]]])
    grid = build(stack({"type": "embedding", "size": 2}), spaces.Box(0, 3, (2,), int), backend=backend)
    with pytest.raises(twinrl.TwinRLError, match="row 0 holds 4"):
        twinrl.predict(grid, [[0, 4]])


def test_a_shorthand_is_its_stack():
    layers = [{"type": "dense", "units": 5, "activation": "tanh"}]
    x = normal(2, 4)
    assert_array_equal(
        features({"type": "mlp", "hidden": [5]}, VECTOR, x), features(stack(*layers)["encoder"], VECTOR, x)
    )
