import pytest

import twinrl
from tests.models import build
from twinrl.testing import assert_parity


def test_twins_pass_and_a_changed_weight_fails_with_its_layer():
    model = build({})
    twin = twinrl.convert(model, "numpy")
    assert_parity(model, twin)
    name = "encoder.layers.1.bias"
    twinrl.set_weights(twin, {name: twinrl.get_weights(twin)[name] + 1}, only=[name])
    with pytest.raises(AssertionError, match=r"(?s)first at encoder\.layers\.1.*Parity FAILS"):
        assert_parity(model, twin)
