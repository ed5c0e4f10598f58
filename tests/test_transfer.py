import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import twinrl
from tests.models import VECTOR, build, normal

TWO = spaces.Box(-1, 1, (2,))


def dense(units=5, name=None):
    return {"type": "dense", "units": units, "activation": "tanh", "name": name}


def stack(*layers):
    return {"encoder": {"type": "stack", "layers": list(layers)}}


def residual(*layers):
    return {"type": "residual", "layers": list(layers)}


def origins(old_spec, new_spec, **options):
    """Return, for each kernel of the new encoder, the old one whose values it has after a transfer."""
    old, new = build(old_spec), build(new_spec, seed=1)
    before = twinrl.get_weights(new)
    moved = twinrl.transfer_weights(old, new, **options)
    old_weights, after = twinrl.get_weights(old), twinrl.get_weights(new)
    assert sorted(moved.copied + moved.fresh) == sorted(after)
    assert len(moved.copied) + len(moved.unused) == len(old_weights)
    for name in moved.fresh:
        assert_array_equal(after[name], before[name])

    def short(name):
        return name.removeprefix("encoder.layers.").removesuffix(".kernel")

    return {
        short(name): short(source)
        for name, x in after.items()
        for source, y in old_weights.items()
        if name.startswith("encoder") and name.endswith("kernel") and np.array_equal(x, y)
    }


def test_a_layer_without_weights_shifts_nothing_on_any_backend(backend):
    old = build(stack(dense(), dense(), dense()), backend="torch")
    new = build(stack(dense(), "dropout", dense(), dense()), backend=backend, dtype="float32", seed=1)
    moved = twinrl.transfer_weights(old, new)
    assert (moved.fresh, moved.unused) == ([], [])
    for name, x in twinrl.predict(old, normal(3, 4)).items():
        assert_allclose(twinrl.predict(new, normal(3, 4))[name], x, atol=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ([dense()] * 3, [dense(), "layer_norm", dense(), dense()], {"0": "0", "2": "1", "3": "2"}),
        ([dense(), "layer_norm", dense(), dense()], [dense()] * 3, {"0": "0", "1": "2", "2": "3"}),
        ([dense()] * 2, [dense(), dense(name="x"), dense()], {"0": "0", "2": "1"}),
        ([dense(), dense(name="x"), dense()], [dense()] * 2, {"0": "0", "1": "2"}),
        ([dense()] * 2, [dense(), dense(name="x"), dense(7)], {"0": "0"}),
        ([dense()] * 2, [dense(), dense(), dense(7)], {"0": "0", "1": "1"}),
        ([dense()] * 3, [dense(7), dense(), dense()], {"2": "2"}),
        ([dense()] * 2, [dense(name="a"), dense(name="b")], {"a": "0", "b": "1"}),
        ([dense(), dense(name="a")], [dense(), dense(name="b")], {"0": "0"}),
        (
            [dense(), dense(name="a"), dense(name="b")],
            [dense(), dense(name="b"), dense(), dense(name="a")],
            {"0": "0", "a": "a", "b": "b"},
        ),
        (
            [dense(), dense(name="a"), dense()],
            [dense(), dense(), dense(name="a"), dense()],
            {"0": "0", "a": "a", "3": "2"},
        ),
        (
            [dense(), residual(dense(), dense())],
            [dense(), dense(), residual(dense(), "layer_norm", dense())],
            {"0": "0", "2.layers.0": "1.layers.0", "2.layers.2": "1.layers.1"},
        ),
    ],
)
def test_each_layer_goes_where_it_belongs(old, new, expected):
    assert origins(stack(*old), stack(*new)) == expected


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (stack(*[dense()] * 2), stack(*[dense()] * 3)),
        (stack(*[dense()] * 3), stack(*[dense()] * 2)),
        (stack(*[dense()] * 2), stack(*[dense(name=name) for name in "abc"])),
        (stack(dense(), dense(), "layer_norm"), stack(dense(), "layer_norm", dense())),
        (stack(dense(), residual(dense())), stack(dense(), residual(dense()), residual(dense()))),
        ({"head": {"hidden": [64]}}, {"head": {"hidden": [64, 64]}}),
    ],
)
def test_an_ambiguous_match_is_refused_and_nothing_changes(old, new):
    model = build(new, seed=1)
    before = twinrl.get_weights(model)
    with pytest.raises(twinrl.SpecError, match=r"ambiguous: the old (encoder\.layers|head\.policy\.hidden)"):
        twinrl.transfer_weights(build(old), model)
    for name, x in twinrl.get_weights(model).items():
        assert_array_equal(x, before[name])


def test_only_settles_a_tie_or_leaves_it_out():
    old, new = stack(*[dense()] * 2), stack(*[dense()] * 3)
    assert origins(old, new, only=["encoder.layers.0", "encoder.layers.1"]) == {"0": "0", "1": "1"}
    assert origins(old, new, only=["encoder.layers.0"]) == {"0": "0"}
    assert origins(old, new, only="head") == {}
    with pytest.raises(twinrl.TwinRLError, match="no weights at 'encodr'"):
        origins(old, new, only="encodr")


def test_a_resized_layer_and_a_resized_normaliser_start_afresh_as_a_whole():
    spec = {"preprocessors": ["normalize"], "head": None}
    moved = twinrl.transfer_weights(build(spec), build(spec, TWO))
    assert moved.copied == ["encoder.layers.1.kernel", "encoder.layers.1.bias"]
    assert moved.fresh == moved.unused
    assert {"preprocessors.0.count", "encoder.layers.0.bias"} < set(moved.fresh)


def test_an_encoder_brings_its_statistics_past_an_inserted_preprocessor():
    old, new = (
        build({"preprocessors": ["normalize"]}),
        build({"preprocessors": ["shift", "normalize"]}, seed=1),
    )
    moved = twinrl.transfer_weights(old, new, only=["encoder"])
    assert all(name.startswith("head") for name in moved.fresh)
    assert_array_equal(
        twinrl.get_weights(new)["preprocessors.1.mean"], twinrl.get_weights(old)["preprocessors.0.mean"]
    )


def test_another_kind_of_memory_starts_afresh():
    lstm, gru = ({"memory": {"type": kind, "size": 3}} for kind in ("lstm", "gru"))
    assert {name.split(".")[0] for name in twinrl.transfer_weights(build(lstm), build(gru)).fresh} == {
        "memory"
    }


def test_parts_of_a_space_go_by_their_keys_even_if_those_are_numbers():
    def model(*keys):
        encoder = {"type": "multi_input", "inputs": dict.fromkeys(keys, "mlp")}
        return build({"encoder": encoder}, spaces.Dict(dict.fromkeys(keys, TWO)), seed=len(keys))

    old, new = model("1", "2"), model("0", "1", "2")
    moved = twinrl.transfer_weights(old, new)
    assert {name.split(".")[2] for name in moved.copied} == {"1", "2"}
    for name in moved.copied:
        assert_array_equal(twinrl.get_weights(new)[name], twinrl.get_weights(old)[name])


@pytest.mark.parametrize(
    ("space", "message"),
    [(spaces.Dict(b=TWO, c=VECTOR), r"obs\.b, obs\.c"), (spaces.Dict(a=VECTOR, b=TWO), r"obs\.a \(4\)")],
)
def test_inputs_that_would_change_places_are_refused(space, message):
    old = build({}, spaces.Dict(a=TWO, b=VECTOR))
    with pytest.raises(twinrl.SpecError, match=f"the new one reads {message}"):
        twinrl.transfer_weights(old, build({}, space))
    assert twinrl.transfer_weights(old, build({}, space), only="head").copied


def test_a_native_piece_moves_with_its_layer_but_not_to_another_framework():
    import keras
    import torch

    class Piece(twinrl.Layer):
        def build(self, scope, shape):
            makers = {"torch": lambda: torch.nn.Linear(4, 4), "tf": lambda: keras.layers.Dense(4)}
            return scope.native("own", shape, **makers), (4,)

    old = twinrl.build(stack(Piece()), VECTOR, TWO, "torch")
    new = twinrl.build(stack("dropout", Piece()), VECTOR, TWO, "torch", seed=1)
    assert not twinrl.transfer_weights(old, new).fresh
    assert_array_equal(*(twinrl.predict(model, normal(2, 4))["value"] for model in (old, new)))
    moved = twinrl.transfer_weights(old, twinrl.build(stack(Piece()), VECTOR, TWO, "tf"))
    assert all(name.startswith("head") for name in moved.copied)
