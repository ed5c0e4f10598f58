import keras
import numpy as np
import pydantic
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose

import twinrl
from tests.models import THREE, VECTOR, WITH_NATIVE_PIECES, Gain, TwoPaths, build, call, gradients, normal


def stack(*layers):
    return {"encoder": {"type": "stack", "layers": list(layers)}, "head": None}


@pytest.mark.parametrize("given", [{"type": "gain", "start": 3}, {"type": Gain, "start": 3}, Gain(start=3)])
def test_a_layer_by_name_by_class_or_as_an_instance(backend, given):
    model, x = twinrl.build(stack(given), VECTOR, THREE, backend, dtype="float64"), normal(2, 4)
    assert_allclose(call(model, x)["features"], np.tanh(3 * x))
    assert model.spec.to_dict()["encoder"]["layers"] == [{"type": "gain", "start": 3.0}]


def test_options_are_validated():
    with pytest.raises(twinrl.SpecError, match=r"encoder: unknown key 'widht'. Did you mean 'width'\?"):
        build({"encoder": {"type": "two_paths", "widht": 2}})
    with pytest.raises(twinrl.SpecError, match="width: expected a valid integer"):
        TwoPaths(width="wide")


def test_a_piece_that_was_never_registered_saves_and_loads_in_this_process(tmp_path):
    class Unlisted(Gain):
        pass

    twinrl.save(build(stack(Unlisted)), tmp_path / "m")
    assert isinstance(twinrl.load(tmp_path / "m", "numpy").spec.encoder.layers[0], Unlisted)


def test_a_wrong_promise_of_shape_is_caught():
    class Liar(twinrl.Layer):
        def build(self, scope, shape):
            return lambda call, x: x, (7,)

    with pytest.raises(twinrl.SpecError, match=r"promised rows of shape \(7,\), but `forward` gave \(4,\)"):
        build(stack(Liar))(normal(1, 4))


@pytest.mark.parametrize(
    ("name", "cls", "message"),
    [
        ("twinrl.dense", Gain, "taken by a built-in"),
        ("Swish", Gain, "taken by a built-in"),
        ("x", torch.nn.ReLU, "scope.native"),
    ],
)
def test_wrong_registrations(name, cls, message):
    with pytest.raises(twinrl.TwinRLError, match=message):
        twinrl.register_layer(name, cls)


def torch_module():
    module = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.BatchNorm1d(2))
    torch.nn.init.constant_(module[0].weight, 0.5)
    return module


def keras_layer():
    dense = keras.layers.Dense(2, kernel_initializer=keras.initializers.Constant(0.5))
    return keras.Sequential([dense, keras.layers.BatchNormalization()])


class Pretrained(twinrl.Encoder):
    framework: str

    def build(self, scope, space):
        factory = {"torch": torch_module, "tf": keras_layer}[self.framework]
        return scope.native("net", space.shape, **{self.framework: factory}), 2


@WITH_NATIVE_PIECES
def test_a_native_piece_keeps_its_weights_learns_and_saves(framework, tmp_path):
    model, x = (
        twinrl.build({"encoder": Pretrained(framework=framework)}, VECTOR, THREE, framework),
        normal(5, 4),
    )
    before = twinrl.get_weights(model)
    kernel = next(name for name, value in before.items() if value.size == 8)
    assert np.all(before[kernel] == 0.5)
    assert gradients(model, lambda model: model(x)["value"])[kernel].any()
    np.testing.assert_equal(twinrl.get_weights(model), before)
    model(x, training=True)
    twinrl.save(model, tmp_path / "m")
    loaded = twinrl.load(tmp_path / "m", framework)
    np.testing.assert_equal(twinrl.get_weights(loaded), twinrl.get_weights(model))
    assert any(not np.array_equal(value, before[name]) for name, value in twinrl.get_weights(loaded).items())


@WITH_NATIVE_PIECES
def test_other_backends_refuse_a_native_piece_by_name(framework):
    model = twinrl.build({"encoder": Pretrained(framework=framework)}, VECTOR, THREE, framework)
    for other in {"torch", "tf", "numpy"} - {framework}:
        with pytest.raises(
            twinrl.TwinRLError, match=f"encoder.net is native to {framework}, so the {other} backend"
        ):
            twinrl.convert(model, other)


class ForBothFrameworks(twinrl.Encoder):
    def build(self, scope, space):
        return scope.native("net", space.shape, torch=torch_module, tf=keras_layer), 2


@WITH_NATIVE_PIECES
def test_a_native_piece_for_both_frameworks_still_has_no_twin(framework, tmp_path):
    model = twinrl.build({"encoder": ForBothFrameworks()}, VECTOR, THREE, framework)
    twinrl.save(model, tmp_path / "m")
    (other,) = {"torch", "tf"} - {framework}
    for attempt in (
        lambda: twinrl.check_parity(model),
        lambda: twinrl.convert(model, other),
        lambda: twinrl.load(tmp_path / "m", other),
    ):
        with pytest.raises(twinrl.TwinRLError, match=r"encoder\.net is a native piece, which has no twin"):
            attempt()


@WITH_NATIVE_PIECES
def test_a_frozen_native_piece_stays(framework):
    spec = {"encoder": Pretrained(framework=framework), "freeze": ["encoder"]}
    model = twinrl.build(spec, VECTOR, spaces.Discrete(2), framework)
    before = twinrl.get_weights(model)
    assert all(
        name.startswith("head.")
        for name in gradients(model, lambda model: model(normal(5, 4), training=True)["value"])
    )
    np.testing.assert_equal(twinrl.get_weights(model), before)


def test_classes_of_one_name_stay_apart_and_an_infinite_option_survives(tmp_path):
    def times(factor):
        class Same(twinrl.Layer):
            cap: float = np.inf

            def build(self, scope, shape):
                return lambda call, x: call.ops.minimum(x * factor, self.cap), shape

        return Same

    twinrl.save(build(stack(times(2), times(3))), tmp_path / "m")
    build(stack(times(5)))
    assert_allclose(call(twinrl.load(tmp_path / "m", "numpy"), np.ones((1, 4)))["features"], 6)


def layer_that(declare):
    class Own(twinrl.Layer):
        def build(self, scope, shape):
            return declare(scope, shape)

    return Own


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda scope, shape: scope.dense("d", 4, 2), "Own.build must return a function"),
        (lambda scope, shape: (scope.dense("d", 4, 2), 2.5), "and its output's shape"),
        (lambda scope, shape: scope.dense("d", 4, 0), "outputs: expected greater than or equal to 1"),
        (lambda scope, shape: scope.mlp("d", 4, [3], 2, "rellu"), "Did you mean 'relu'"),
        (lambda scope, shape: scope.weight("w", shape, [1, 2]), r"has the shape \(4,\)"),
        (lambda scope, shape: scope.noise("n", "gaussian", shape), "kind: expected 'normal' or 'uniform'"),
        (lambda scope, shape: [scope.noise("n", "normal", shape) for _ in "ab"], "two draws are called"),
        (lambda scope, shape: scope.native("n", shape, pytorch=torch_module), "Did you mean 'torch'"),
        (lambda scope, shape: scope.native("n", shape, torch=torch_module()), "makes a new module"),
        (lambda scope, shape: scope.native("n", shape, tf=keras_layer()), "makes a new module"),
    ],
)
def test_a_misuse_of_the_scope_is_named_with_its_place(declare, message):
    with pytest.raises(twinrl.SpecError, match=rf"encoder.layers\[0\]: .*{message}"):
        build(stack(layer_that(declare)))


def test_the_scope_takes_names_and_sizes_as_a_spec_does():
    def declare(scope, shape):
        first, weight = (
            scope.dense("d", 4, np.int64(2), "Zeros"),
            scope.weight("w", 2, {"type": "constant", "gain": 3}),
        )
        return lambda call, x: first(call, x) + weight(call), 2

    model = twinrl.build(stack(layer_that(declare)), VECTOR, THREE, "numpy")
    assert_allclose(call(model, normal(5, 4))["features"], np.full((5, 2), 3))


@pytest.mark.parametrize(("kind", "mean"), [("normal", 0), ("uniform", 0.5)])
def test_noise_is_its_mean_in_evaluation_mode(backend, kind, mean):
    noisy = layer_that(lambda scope, shape: (scope.noise("n", kind, shape), shape))
    model, x = twinrl.build(stack(noisy), VECTOR, THREE, backend), normal(2, 4)
    assert_allclose(twinrl.predict(model, x)["features"], np.full((2, 4), mean))
    assert np.unique(call(model, x, training=True)["features"]).size == 8


def test_a_class_named_as_an_activation_is_not_taken_for_it(tmp_path):
    class Mish(Gain):
        pass

    twinrl.save(build(stack(Mish)), tmp_path / "m")
    assert isinstance(twinrl.load(tmp_path / "m", "numpy").spec.encoder.layers[0], Mish)


@pytest.mark.filterwarnings("ignore:Field name")
@pytest.mark.parametrize("option", ["type", "resolve"])
def test_an_option_may_not_hide_a_member(option):
    cls = pydantic.create_model("Clash", __base__=twinrl.Encoder, **{option: (int, 1)})
    with pytest.raises(twinrl.TwinRLError, match=f"needs the name '{option}' itself"):
        twinrl.register_model("clash", cls)


@pytest.mark.parametrize(
    ("shapes", "noise", "message"),
    [
        ({"a": "three"}, {}, "must give a dict of shapes"),
        ({"a": 3}, {"z": ("gauss", 3)}, "unknown kind 'gauss'"),
    ],
)
def test_a_distribution_that_declares_wrongly(shapes, noise, message):
    members = {"parameters": staticmethod(lambda *_: shapes), "noise": staticmethod(lambda *_: noise)}
    with pytest.raises(twinrl.SpecError, match=message):
        build({"head": {"distribution": type("Wrong", (twinrl.Distribution,), members)}})


@WITH_NATIVE_PIECES
def test_statistics_follow_a_native_preprocessor(framework):
    class Doubled(twinrl.Preprocessor):
        def build(self, scope, space):
            makers = {"torch": lambda: torch.nn.LeakyReLU(2), "tf": lambda: keras.layers.LeakyReLU(2)}
            return scope.native("net", space.shape, **makers), space

    model = twinrl.build({"preprocessors": [Doubled, "normalize"]}, VECTOR, THREE, framework)
    twinrl.update_statistics(model, np.full((3, 4), -0.25))
    assert_allclose(twinrl.get_weights(model)["preprocessors.1.mean"], np.full(4, -0.5))


def test_an_option_that_json_would_change_is_not_saved(tmp_path):
    class Loose(Gain):
        table: dict

    class Exact(Gain):
        table: dict[int, float]

    with pytest.raises(twinrl.SpecError, match="would not read back"):
        twinrl.save(build(stack(Loose(table={1: 3}))), tmp_path / "m")
    twinrl.save(build(stack(Exact(table={1: 3}))), tmp_path / "m")
    assert twinrl.load(tmp_path / "m", "numpy").spec.encoder.layers[0].table == {1: 3}


def test_a_numpy_constant_leaves_the_float_type_alone():
    halved = layer_that(lambda scope, shape: (lambda call, x: x / np.sqrt(4), shape))
    assert call(build(stack(halved), dtype="float32"), normal(2, 4))["features"].dtype == np.float32
