from typing import ClassVar

import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import twinrl
from tests.models import THREE, VECTOR, call, normal


def stack(*layers):
    return {"encoder": {"type": "stack", "layers": list(layers)}, "head": None}


def dense(name=None):
    return {"type": "dense", "units": 4, "bias": False, "name": name}


def weight_names(spec, space=VECTOR):
    return list(twinrl.get_weights(twinrl.build(spec, space, THREE, "numpy")))


def test_a_name_takes_the_place_of_the_index():
    block = {"type": "residual", "name": "block", "layers": [dense("first"), dense()]}
    assert weight_names(stack(dense("first"), "relu", dense(), block)) == [
        "encoder.layers.first.kernel",
        "encoder.layers.2.kernel",
        "encoder.layers.block.layers.first.kernel",
        "encoder.layers.block.layers.1.kernel",
    ]


def test_an_embedding_has_its_name_too():
    spec = stack({"type": "embedding", "size": 2, "name": "words"})
    (name,) = weight_names(spec, spaces.Discrete(5))
    assert name.startswith("encoder.layers.words.")


def test_names_are_saved_and_work_on_every_backend(backend, tmp_path):
    # A torch module has the first two as attributes, and Keras spells the last two alike.
    block = {"type": "residual", "name": "a", "layers": [dense("b")]}
    spec = stack(dense("training"), dense("forward"), dense("my-layer"), dense(), block, dense("a_layers_b"))
    model, x = twinrl.build(spec, VECTOR, THREE, "numpy"), normal(2, 4)
    twinrl.save(model, tmp_path / "model")
    loaded = twinrl.load(tmp_path / "model", backend)
    assert_allclose(call(loaded, x)["features"], call(model, x)["features"], rtol=1e-4, atol=1e-5)
    layers = loaded.spec.to_dict()["encoder"]["layers"]
    assert layers[0]["name"] == "training"
    assert "name" not in layers[3]


def test_two_layers_cannot_share_a_name():
    with pytest.raises(twinrl.SpecError, match="encoder: layers 0 and 2 are both called 'a'"):
        weight_names(stack(dense("a"), dense(), {"type": "flatten", "name": "a"}))


@pytest.mark.parametrize("name", ["", "1", "a.b", "a/b", "a b", "a\n", "é", "a" * 201, 3])
def test_an_unusable_name_is_refused(name):
    with pytest.raises(twinrl.SpecError, match=r"layers\[0\].*name: "):
        weight_names(stack(dense(name)))


class Weighted(twinrl.Layer):
    def build(self, scope, shape):
        gain = scope.weight("gain", shape, len(self.name))
        return lambda call, x: x * gain(call), shape


class WithOption(Weighted):
    name: str = "one.two"


class WithConstant(Weighted):
    name: ClassVar[str] = "one.two"


class WithProperty(Weighted):
    @property
    def name(self):
        return "one.two"


class Inheriting(WithProperty):
    pass


@pytest.mark.parametrize("layer", [WithOption, WithConstant, WithProperty, Inheriting])
def test_a_name_of_a_users_own_keeps_its_meaning(layer, own_registries, tmp_path):
    twinrl.save(twinrl.build(stack(layer, layer), VECTOR, THREE, "numpy"), tmp_path / "model")
    weights = twinrl.get_weights(twinrl.load(tmp_path / "model", "numpy"))
    assert list(weights) == ["encoder.layers.0.gain", "encoder.layers.1.gain"]
    assert_allclose(weights["encoder.layers.0.gain"], 7)
