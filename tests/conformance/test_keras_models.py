"""What Keras does to its own models works on a twinrl model, or is refused. A new case is one entry of `CASES`."""

import copy
import functools
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import twinrl
from tests.conformance.native_models import NETWORKS, Case, Subject, build, check

make_ours = functools.partial(build, backend="tf")


def make_plain(network, seed):
    _, space, batch_shape = NETWORKS[network]
    stacks = {
        "norms": lambda: [
            layers.Dense(6),
            layers.BatchNormalization(momentum=0.9, epsilon=1e-5),
            layers.Dense(6),
            layers.LayerNormalization(epsilon=1e-5),
        ],
        "conv": lambda: [layers.Conv2D(3, 3), layers.Flatten()],
        "lstm": lambda: [layers.Dense(6), layers.LSTM(3, return_sequences=True)],
    }
    plain = keras.Sequential([keras.Input((*batch_shape[1:], *space.shape)), *stacks[network]()])
    plain.set_weights(make_ours(network, seed).get_weights())
    return plain


def features(outputs):
    return outputs["features"] if isinstance(outputs, dict) else outputs


def first(model, kind):
    return next(layer for layer in model.layers if isinstance(layer, kind))


def run(s, model=None):
    return [features((s.model if model is None else model)(s.x))]


def after(change):
    """Return the case that runs the model after `change(model)`."""

    def do(s):
        change(s.model)
        return run(s)

    return do


def set_on(kind, **settings):
    return lambda model: [setattr(first(model, kind), name, value) for name, value in settings.items()]


def inside_a_functional(s, *before):
    entry = x = keras.Input(s.x.shape[1:])
    for layer in before:
        x = layer(x)
    return keras.Model(entry, features(s.model(x)))


def reloaded(s, model, name="model.keras"):
    model.save(s.folder / name)
    return keras.models.load_model(s.folder / name, compile=False)


def through_weights(name):
    def do(s):
        s.model.save_weights(s.folder / name)
        another = s.another()
        another.load_weights(s.folder / name)
        return run(s, another)

    return do


def through_a_checkpoint(s):
    path = tf.train.Checkpoint(model=s.model).write(str(s.folder / "checkpoint"))
    another = s.another()
    tf.train.Checkpoint(model=another).read(path).assert_consumed()
    return run(s, another)


def rebuilt(rebuild):
    def do(s):
        another = rebuild(s.model)
        another.set_weights(s.model.get_weights())
        return run(s, another)

    return do


def exported(s):
    s.model(s.x)
    s.model.export(s.folder / "export", verbose=False)
    loaded = tf.saved_model.load(s.folder / "export")
    return [features(loaded.serve(s.x))]


def saved_model(s):
    tf.saved_model.save(s.model, s.folder / "saved")
    loaded = tf.saved_model.load(s.folder / "saved")
    return list(loaded.signatures["serving_default"](tf.constant(s.x)).values())


def fit_after(change, through_a_file=False):
    def do(s):
        change(s.model)
        outer = inside_a_functional(s, layers.Dense(4, kernel_initializer="identity"))
        outer = reloaded(s, outer) if through_a_file else outer
        outer.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
        outer.fit(s.x, np.ones_like(outer(s.x)), shuffle=False, verbose=0)
        return [outer(s.x), len(outer.trainable_weights)]

    return do


def trained_after(change, copy_of=lambda s: s.model):
    def do(s):
        change(s.model)
        model = copy_of(s)
        outputs = features(model(s.x, training=True))
        return [outputs, *run(s, model), len(model.trainable_weights), model.trainable]

    return do


def masked(steps, call=lambda model, x: model(x)):
    """Return the case in which each row has padding at some `steps`."""

    def do(s):
        s.x[::2, steps] = 0
        model = inside_a_functional(s, layers.Masking())
        return [np.asarray(call(model, s.x))[s.x.any(-1)]]

    return do


def freeze(model):
    model.trainable = False


def quantise(model):
    model.quantize("int8")


def slow(case):
    return pytest.param(case, marks=pytest.mark.slow)


CASES = {
    "a call": Case(run),
    "a call on images": Case(run, "conv"),
    "a call on sequences": Case(run, "lstm"),
    "predict": Case(lambda s: [features(s.model.predict(s.x, batch_size=3, verbose=0))]),
    # Copies and files
    "deepcopy": Case(lambda s: run(s, copy.deepcopy(s.model))),
    "pickle": Case(lambda s: run(s, pickle.loads(pickle.dumps(s.model))), "lstm"),
    "clone_model": Case(rebuilt(keras.models.clone_model)),
    "to_json": Case(rebuilt(lambda model: keras.models.model_from_json(model.to_json()))),
    ".keras": Case(lambda s: run(s, reloaded(s, s.model)), "lstm"),
    ".h5": Case(lambda s: run(s, reloaded(s, s.model, "model.h5")), "lstm"),
    ".h5 inside a functional model": Case(lambda s: run(s, reloaded(s, inside_a_functional(s), "model.h5"))),
    ".weights.h5": Case(through_weights("model.weights.h5")),
    "tf.train.Checkpoint": Case(through_a_checkpoint),
    "tf.train.Checkpoint with memory": Case(through_a_checkpoint, "lstm"),
    "export": slow(Case(exported)),
    "export with memory": slow(Case(exported, "lstm")),
    "tf.saved_model.save": slow(Case(saved_model, "conv")),
    # Learning, and freezing
    "fit": slow(Case(fit_after(lambda model: None))),
    "fit of a frozen model from a file": slow(Case(fit_after(freeze, through_a_file=True))),
    "fit of a frozen layer from a file": slow(Case(fit_after(set_on(layers.Dense, trainable=False), True))),
    "training mode": Case(trained_after(lambda model: None)),
    "training mode when frozen": Case(trained_after(freeze)),
    "a frozen model in a file": pytest.param(
        Case(trained_after(freeze, lambda s: reloaded(s, s.model))),
        marks=pytest.mark.xfail(
            keras.__version__.startswith("3.12."), reason="this Keras loads a frozen Sequential as trainable"
        ),
    ),
    "a frozen batch norm in an .h5 file": Case(
        trained_after(
            set_on(layers.BatchNormalization, trainable=False), lambda s: reloaded(s, s.model, "m.h5")
        )
    ),
    # Masks
    "Masking at the end": slow(Case(masked([3, 4]), "lstm")),
    "Masking at the start and inside": slow(Case(masked([0, 2]), "lstm")),
    "Masking in a graph": slow(Case(masked([0, 3], lambda model, x: model.predict(x, verbose=0)), "lstm")),
    "Masking with no memory": Case(
        lambda s: run(s, inside_a_functional(s, layers.Masking())), refusal="Keras mask"
    ),
    # Settings
    "momentum": Case(trained_after(set_on(layers.BatchNormalization, momentum=0.3))),
    "momentum in a file": Case(
        trained_after(set_on(layers.BatchNormalization, momentum=0.3), lambda s: reloaded(s, s.model))
    ),
    "epsilon": Case(after(set_on(layers.LayerNormalization, epsilon=0.5)), leaves_the_spec=True),
    "activation": Case(after(set_on(layers.Dense, activation=keras.activations.relu)), leaves_the_spec=True),
    "activation in a file": Case(
        trained_after(
            set_on(layers.Dense, activation=keras.activations.relu), lambda s: reloaded(s, s.model)
        ),
        refusal="`activation` has been changed",
    ),
    "a cell's activation": Case(
        after(lambda model: setattr(first(model, layers.LSTM).cell, "activation", keras.activations.relu)),
        "lstm",
        refusal="`activation` has been changed",
    ),
    "the model's dtype_policy": Case(
        after(lambda model: setattr(model, "dtype_policy", "mixed_float16")), refusal="keeps the float type"
    ),
    "a layer's dtype_policy": Case(
        after(set_on(layers.Conv2D, dtype_policy="mixed_float16")), "conv", leaves_the_spec=True
    ),
    "quantize": slow(Case(after(quantise), leaves_the_spec=True)),
    "quantize in a file": slow(
        Case(trained_after(quantise, lambda s: reloaded(s, s.model)), refusal="has been quantised")
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_agrees_with_a_plain_model_or_is_refused(case, tmp_path):
    ours = Subject(make_ours, case.network, tmp_path / "ours")
    check(case, ours, Subject(make_plain, case.network, tmp_path / "plain"))


def test_padded_steps_leave_the_state_alone_and_stay_masked():
    model = make_ours("lstm", 0)
    real = np.random.default_rng(0).normal(size=(1, 2, 4)).astype(np.float32)
    padded = np.zeros((1, 5, 4), np.float32)
    padded[:, [1, 3]] = real
    found, expected = model(layers.Masking()(padded)), model(real)
    assert_close = functools.partial(np.testing.assert_allclose, atol=1e-6)
    tf.nest.map_structure(assert_close, found["state"], expected["state"])
    assert_close(layers.GlobalAveragePooling1D()(found["features"]), np.mean(expected["features"], axis=1))


def test_a_save_that_is_refused_leaves_the_earlier_file(tmp_path):
    model = make_ours("norms", 0)
    model.save(tmp_path / "model.keras")
    before = (tmp_path / "model.keras").read_bytes()
    first(model, layers.LayerNormalization).epsilon = 0.5
    with pytest.raises(twinrl.TwinRLError, match="`epsilon` has been changed"):
        model.save(tmp_path / "model.keras")
    assert (tmp_path / "model.keras").read_bytes() == before
