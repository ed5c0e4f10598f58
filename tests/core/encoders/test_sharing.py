"""`share` on a `multi_input`."""

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import twinrl
from tests.models import RAW, THREE, VECTOR, build, call, normal

SPACE = spaces.Dict(left=VECTOR, middle=spaces.Box(-2, 2, (1,)), right=VECTOR)
SMALL = {"type": "mlp", "hidden": [2]}


def sharing(share, inputs, space=SPACE, backend="numpy"):
    encoder = {"type": "multi_input", "inputs": inputs, "share": share}
    return build({"encoder": encoder, "head": None}, space, THREE, backend)


def test_the_parts_use_one_set_of_weights_and_keep_their_places(backend):
    model = sharing([["left", "right"]], {"right": SMALL}, backend=backend)
    weights = twinrl.get_weights(model)
    assert list(weights) == ["encoder.inputs.left.layers.0.kernel", "encoder.inputs.left.layers.0.bias"]
    kernel, bias = weights.values()
    obs = {"left": normal(3, 4), "middle": normal(3, 1), "right": normal(3, 4, seed=1)}
    expected = np.c_[
        np.tanh(obs["left"] @ kernel + bias), obs["middle"], np.tanh(obs["right"] @ kernel + bias)
    ]
    assert_allclose(call(model, obs)["features"], expected)


def test_sequences_in_a_tuple_share_a_set_and_its_max_length(tmp_path):
    encoder = {"type": "set", "max_length": 2, "element": RAW, "pool": "sum"}
    twinrl.save(sharing([0, 1], {0: encoder}, spaces.Tuple([spaces.Sequence(VECTOR)] * 2)), tmp_path / "m")
    first, second = normal(1, 2, 4), normal(1, 2, 4, seed=1)
    obs = ({"values": first, "length": [2]}, {"values": second, "length": [1]})
    assert_allclose(
        call(twinrl.load(tmp_path / "m", "numpy"), obs)["features"], np.c_[first.sum(1), second[:, 0]]
    )


def test_each_part_gets_its_own_dropout():
    model = sharing([["left", "right"]], {"left": {"type": "stack", "layers": ["dropout"]}})
    obs = {"left": np.ones((8, 4)), "middle": np.ones((8, 1)), "right": np.ones((8, 4))}
    features = call(model, obs, training=True, noise=np.random.default_rng(0))["features"]
    assert (features[:, :4] != features[:, 5:]).any()


@pytest.mark.parametrize(
    ("share", "inputs", "message"),
    [
        ([["left", "middle"]], {}, "need one space, but 'left' is"),
        ([["left", "rigth"]], {}, "Did you mean 'right'"),
        ([["left"]], {}, "two parts or more"),
        ([["left", "left"]], {}, "'left' is listed twice"),
        ([["left", "right"]], {"right": "ignore"}, "'right' is ignored"),
        ([["left", "right"]], {"left": RAW, "right": SMALL}, "different encoders"),
    ],
)
def test_what_cannot_be_shared_is_refused_with_its_place(share, inputs, message):
    with pytest.raises(twinrl.SpecError, match=rf"encoder.share\[0\]: .*{message}"):
        sharing(share, inputs)
