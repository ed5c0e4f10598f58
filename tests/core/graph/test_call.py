import numpy as np
import pytest

import twinrl
from twinrl.core.graph.call import BoundLayers
from twinrl.numpy_backend.ops import NUMPY_OPS

OPTIONS = {"training": True, "updating": True, "exploring": True, "finite": True, "with_value": False}


@pytest.mark.parametrize("name", [*OPTIONS, "batch_shape", "valid"])
def test_a_part_cannot_change_the_call(name):
    with pytest.raises(AttributeError):
        setattr(twinrl.Call(NUMPY_OPS, None), name, None)


def test_a_call_for_other_rows_is_the_same_pass():
    call = twinrl.Call(NUMPY_OPS, BoundLayers(NUMPY_OPS, {}), batch_shape=(2,), trace={}, **OPTIONS)
    inner = call.with_rows((2,), valid=np.array([True, False]))
    inner.state["h"] = 1.0
    inner.record("layer", 2.0)

    assert {name: getattr(inner, name) for name in OPTIONS} == OPTIONS
    assert call.valid is None
    assert call.state == {"h": 1.0}
    assert call.trace == {"layer": 2.0}
    assert inner.bad_rows is call.bad_rows
