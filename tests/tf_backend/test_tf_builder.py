"""A built model is an ordinary Keras model."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from numpy.testing import assert_allclose

import twinrl
from tests.models import THREE, VECTOR, build, call, normal
from tests.parity.catalogue import ENTRIES
from twinrl.parity.samples import sample_call
from twinrl.tf_backend import build as tf_build


def test_every_weight_is_tracked_and_the_summary_counts_them():
    spec = {**ENTRIES["multi_input"][0], "memory": {"type": "gru", "size": 3}, "freeze": ["encoder"]}
    model = tf_build(spec, *ENTRIES["multi_input"][1:])
    sizes = [
        sum(p.size for p in model.plan.parameters.values() if p.trainable == learns)
        for learns in (True, False)
    ]
    assert [
        sum(int(np.prod(v.shape)) for v in group)
        for group in (model.trainable_variables, model.non_trainable_variables)
    ] == sizes
    assert any(isinstance(layer, keras.layers.GRU) for layer in model.layers)
    lines = []
    model.summary(print_fn=lambda text, **_: lines.append(text))
    assert f"Total params: {sum(sizes):,}" in "".join(lines)


@pytest.mark.slow
@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    "name", ["routed", "lstm", "norms", "parametric_q", "product", "graph of convolutions"]
)
def test_compiled_outputs_and_gradients_equal_eager_ones(name, jit):
    model = build(*ENTRIES[name], "tf")
    arguments = sample_call(model.plan, np.random.default_rng(0), True)

    def run(arguments):
        with tf.GradientTape() as tape:
            dist = twinrl.distribution(model, model(**arguments))
            loss = tf.reduce_sum(
                dist.entropy() + dist.log_prob(tf.nest.map_structure(tf.stop_gradient, dist.mode()))
            )
        return [loss, *(g for g in tape.gradient(loss, model.trainable_variables) if g is not None)]

    for found, expected in zip(tf.function(run, jit_compile=jit)(arguments), run(arguments), strict=True):
        assert_allclose(found, expected, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gtrxl", "gru"])
def test_one_graph_serves_any_batch_and_time(name):
    model = build(*ENTRIES[name], "tf")
    signature = [
        tf.TensorSpec((None, None, 4), tf.float64),
        tf.TensorSpec((None, None), tf.int64),
        tf.TensorSpec((None,), tf.int64),
    ]

    def run(x, before, lengths):
        state = twinrl.initial_state(model, tf.shape(x)[0])
        return model(
            x, state=state, prev_action=before, prev_reward=before, lengths=lengths, episode_start=before == 2
        )

    compiled = tf.function(run, input_signature=signature)
    for batch, steps in ((1, 1), (3, 40)):
        given = (
            normal(batch, steps, 4),
            np.random.default_rng(0).integers(3, size=(batch, steps)),
            steps - np.arange(batch),
        )
        tf.nest.map_structure(lambda a, b: assert_allclose(a, b, atol=1e-12), compiled(*given), run(*given))


@pytest.mark.parametrize("jit", [False, True])
def test_in_a_graph_noise_is_fresh_and_a_wrong_value_gives_nan(jit):
    head = {"type": "routed", "tag": {"key": "task"}, "routes": [{"type": "q", "noisy": True}] * 2}
    model = build({"head": head}, spaces.Dict(task=THREE, x=THREE), backend="tf")
    compiled = tf.function(lambda obs: model(obs, training=True)["q_values"], jit_compile=jit)
    first, second = (
        compiled({"task": np.array([0, 2, 1, 1]), "x": np.array([0, 0, 0, 3])}).numpy() for _ in range(2)
    )
    assert np.isnan(first).all(1).tolist() == np.isnan(first).any(1).tolist() == [False, True, False, True]
    assert not np.array_equal(first[0], second[0])


def test_a_numpy_generator_is_refused_in_a_graph():
    model, rng = build({}, backend="tf"), np.random.default_rng(0)
    for use in (lambda x: model(x, noise=rng), lambda x: twinrl.distribution(model, model(x)).sample(rng)):
        with pytest.raises(twinrl.TwinRLError, match="would become a constant"):
            tf.function(use)(normal(1, 4))


def test_it_takes_its_mode_from_an_outer_keras_model():
    inner = tf_build({"encoder": {"type": "stack", "layers": ["dropout"]}, "head": None}, VECTOR, THREE)
    entry = keras.Input((4,))
    outer, ones = keras.Model(entry, inner(entry)["features"]), np.ones((50, 4), np.float32)
    assert set(np.unique(outer(ones))) == {1}
    assert set(np.unique(outer(ones, training=True))) == {0, 2}


@pytest.mark.parametrize("name", ["routed", "gru", "norms", "frozen"])
def test_it_survives_the_keras_format(name, tmp_path):
    model = build(*ENTRIES[name], "tf", "float32")
    model.save(tmp_path / "x.keras")
    loaded, arguments = (
        keras.models.load_model(tmp_path / "x.keras"),
        sample_call(model.plan, np.random.default_rng(0), False),
    )
    np.testing.assert_equal(twinrl.get_weights(loaded), twinrl.get_weights(model))
    np.testing.assert_equal(call(loaded, **arguments), call(model, **arguments))


def test_keras_on_another_backend_is_explained(monkeypatch):
    monkeypatch.setattr(keras.config, "backend", lambda: "jax")
    with pytest.raises(twinrl.TwinRLError, match="Keras is set to the jax backend"):
        tf_build({}, VECTOR, THREE)


def test_a_clone_has_fresh_weights_that_keras_seeds():
    model = tf_build({}, VECTOR, THREE)

    def kernel_of_a_clone(seed):
        keras.utils.set_random_seed(seed)
        return twinrl.get_weights(keras.models.clone_model(model))["encoder.layers.1.kernel"]

    first, again, other = map(kernel_of_a_clone, (1, 1, 2))
    assert_allclose(first @ first.T, 2 * np.eye(64), atol=1e-5)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_batch_norm_that_is_not_trainable_keeps_its_statistics():
    model = build({"encoder": {"type": "stack", "layers": ["batch_norm"]}}, backend="tf")
    before, x, model.trainable = twinrl.get_weights(model), normal(6, 4), False
    assert_allclose(call(model, x, training=True)["value"], call(model, x)["value"])
    np.testing.assert_equal(twinrl.get_weights(model), before)


@pytest.mark.slow
@pytest.mark.parametrize("alter", [lambda m: m.quantize("int8"), lambda m: m.layers[0].enable_lora(2)])
def test_a_quantised_or_adapted_model_is_not_saved_as_floats(alter, tmp_path):
    alter(model := tf_build({}, VECTOR, THREE))
    with pytest.raises(twinrl.TwinRLError, match=r"encoder\.layers\.0 has been quantised"):
        twinrl.save(model, tmp_path / "m")


def test_a_list_of_tensors_keeps_its_gradient():
    model, x = build({}, backend="tf"), tf.constant(normal(4))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        listed, stacked = model([x, x])["value"], model(tf.stack([x, x]))["value"]
    assert_allclose(tape.gradient(listed, x), tape.gradient(stacked, x))


def test_in_a_graph_a_row_with_no_choice_gets_no_valid_action():
    model = tf_build({}, VECTOR, spaces.MultiDiscrete([2, 2], start=[0, 5]))

    @tf.function
    def draw(mask):
        return twinrl.distribution(model, model(tf.zeros((2, 4)), action_mask=mask)).sample_and_log_prob()

    actions, log_prob = draw(tf.constant([[1, 0, 0, 1], [1, 1, 0, 0]]))
    assert actions.numpy().tolist() == [[0, 6], [-1, 4]]
    np.testing.assert_equal(log_prob.numpy(), [0, np.nan])
