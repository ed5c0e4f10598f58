"""A built model is a layer of a functional Keras model, with every argument that an eager call takes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from numpy.testing import assert_allclose

import twinrl
from tests.models import THREE, VECTOR, build, normal
from tests.parity.catalogue import ENTRIES
from twinrl.parity.samples import sample_call


def functional(model, arguments, **constants):
    """`model` called on a `keras.Input` for each array of `arguments`; and those arrays, in order."""
    arrays = tf.nest.flatten(arguments)
    inputs = [keras.Input(x.shape[1:], dtype=x.dtype.name) for x in arrays]
    return keras.Model(inputs, model(**tf.nest.pack_sequence_as(arguments, inputs), **constants)), arrays


def test_a_mask_counts():
    model = build({"head": {"type": "q"}}, backend="tf", dtype="float32")
    outer, arrays = functional(model, {"obs": normal(20, 4), "action_mask": np.tile([1, 0, 0], (20, 1))})
    assert np.argmax(model(normal(20, 4))["q_values"], 1).any()
    assert not np.argmax(outer(arrays)["q_values"], 1).any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm", "multi_input", "parametric_q", "set max", "norms"])
def test_every_argument_counts_as_in_an_eager_call_and_after_saving(name, tmp_path):
    model = build(*ENTRIES[name], "tf", "float32")
    arguments = sample_call(model.plan, np.random.default_rng(0), training=True)
    training = arguments.pop("training") and name == "norms"
    if not training:  # A noisy layer's draw has no batch axis, so no `keras.Input` can stand for it.
        del arguments["noise"]
    outer, arrays = functional(model, arguments)
    outer.save(tmp_path / "outer.keras")
    expected = tf.nest.flatten(model(**arguments, training=training))
    for each in (outer, keras.models.load_model(tmp_path / "outer.keras")):
        for found, wanted in zip(tf.nest.flatten(each(arrays, training=training)), expected, strict=True):
            assert_allclose(found, wanted, atol=1e-5)


def test_a_tuple_of_inputs_and_a_constant_mask():
    model = build({"head": {"type": "q"}}, spaces.Tuple([VECTOR, THREE]), backend="tf", dtype="float32")
    obs, mask = (normal(2, 4), np.array([0, 2])), np.array([[0, 1, 0], [0, 0, 1]])
    outer, arrays = functional(model, {"obs": obs}, action_mask=mask)
    assert np.argmax(outer(arrays)["q_values"], 1).tolist() == [1, 2]


def test_fit_trains_it_through_a_functional_model():
    model = build({}, backend="tf", dtype="float32")
    obs, mask = keras.Input((4,)), keras.Input((3,))
    outer = keras.Model([obs, mask], model(obs, action_mask=mask)["value"])
    outer.compile("sgd", "mse")
    losses = outer.fit([normal(8, 4), np.ones((8, 3))], np.ones(8), epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"action_masks": 1}, "Did you mean 'action_mask'"), ({"noise": np.random.default_rng(0)}, "generator")],
)
def test_a_wrong_argument_is_refused(arguments, message):
    with pytest.raises(twinrl.TwinRLError, match=message):
        build({}, backend="tf")(keras.Input((4,)), **arguments)
