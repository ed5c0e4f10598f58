from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import twinrl
from tests.models import THREE, VECTOR, build, call, normal
from tests.parity.catalogue import ENTRIES
from twinrl import backends

SPEC = {"encoder": {"type": "mlp", "hidden": [4]}}


@pytest.mark.parametrize("name", ["gru", "lstm", "norms", "routed", "embedding", "multi_input"])
def test_one_seed_gives_the_same_weights_and_a_round_trip_is_exact(name):
    first = twinrl.get_weights(twinrl.build(*ENTRIES[name], "numpy", seed=3))
    model = start = build(*ENTRIES[name], dtype="float32")
    for backend in ("torch", "tf", "numpy"):
        np.testing.assert_equal(twinrl.get_weights(twinrl.build(*ENTRIES[name], backend, seed=3)), first)
        model = twinrl.convert(model, backend)
    np.testing.assert_equal(twinrl.get_weights(model), twinrl.get_weights(start))
    other = twinrl.get_weights(twinrl.build(*ENTRIES[name], "numpy", seed=4))
    assert all(not np.array_equal(other[key], first[key]) for key in first if key.endswith("kernel"))


def test_weights_are_copies_and_one_part_can_be_set(backend):
    model, donor = (
        build(SPEC, backend=backend),
        twinrl.get_weights(build({**SPEC, "head": {"type": "q"}}, seed=1)),
    )
    before = twinrl.get_weights(model)
    twinrl.get_weights(model)["head.value.output.bias"][...] = 9
    twinrl.set_weights(model, donor, only=["encoder"])
    expected = {name: donor[name].copy() if name.startswith("encoder.") else x for name, x in before.items()}
    donor["encoder.layers.0.bias"][...] = 9
    np.testing.assert_equal(twinrl.get_weights(model), expected)


@pytest.mark.parametrize(
    ("change", "only", "message"),
    [
        ({"head.value.output.bias": None}, None, "the weight head.value.output.bias is missing"),
        (
            {"head.value.output.bias": np.zeros(2)},
            None,
            r"head.value.output.bias: expected the shape \(1,\), got \(2,\)",
        ),
        ({"head.value.output.bias": [np.nan]}, None, "holds a NaN"),
        ({"head.value.output.bias": ["x"]}, None, "expected numbers"),
        ({"head.extra": np.zeros(2)}, None, "has no weight head.extra"),
        ({}, ["encodr"], "Did you mean 'encoder'"),
    ],
)
def test_a_failed_set_weights_changes_nothing(backend, change, only, message):
    model = build(SPEC, backend=backend)
    before = twinrl.get_weights(model)
    given = {name: x for name, x in ({n: x + 1 for n, x in before.items()} | change).items() if x is not None}
    with pytest.raises(twinrl.TwinRLError, match=message):
        twinrl.set_weights(model, given, only)
    np.testing.assert_equal(twinrl.get_weights(model), before)


def test_inputs_take_the_models_dtype_without_passing_through_another(backend):
    spec, x = {"encoder": {"type": "mlp", "hidden": []}, "head": None}, normal(2, 4)
    for dtype in ("float32", "float64"):
        found = call(twinrl.build(spec, VECTOR, THREE, backend, dtype=dtype), x[::-1])["features"]
        np.testing.assert_array_equal(found, x[::-1].astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("typed", "meant"), [("TF", "tf"), ("tensorflow", "tf"), ("tf2", "tf"), ("PyTorch", "torch")]
)
def test_backend_names(monkeypatch, typed, meant):
    assert backends.resolve(typed) == meant
    monkeypatch.setenv("TWINRL_BACKEND", typed)
    assert backends.runtime(twinrl.build({}, VECTOR, THREE)).name == meant


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "mxnet"}, "no backend 'mxnet'"),
        ({"dtype": "int8"}, "dtype"),
        ({"seed": -1}, "seed"),
        ({"device": "tpu"}, "device"),
    ],
)
def test_wrong_build_arguments(arguments, message):
    with pytest.raises(twinrl.TwinRLError, match=message):
        twinrl.build({}, VECTOR, THREE, **{"backend": "numpy", **arguments})


def test_a_missing_device_is_an_error_and_auto_falls_back(backend):
    with pytest.raises(twinrl.TwinRLError, match="device gpu:99"):
        twinrl.build({}, VECTOR, THREE, backend, device="gpu:99")
    assert twinrl.predict(twinrl.build({}, VECTOR, THREE, backend, device="auto"), normal(1, 4))[
        "value"
    ].shape == (1,)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda m: twinrl.predict(m, normal(2, 3, 4), state=np.zeros((2, 3))), "state: expected the dict"),
        (lambda m: m(normal(2, 3, 4), mask=0), "unknown argument 'mask'"),
        (lambda m: twinrl.initial_state(m, None), "batch_size"),
        (lambda m: twinrl.update_statistics(m, normal(2, 3, 4), lengths=[1]), "lengths: expected the shape"),
        (
            lambda m: twinrl.predict(twinrl.convert(m, "numpy", dtype="float16"), normal(2, 3, 4)),
            "Use float32",
        ),
        (
            lambda m: twinrl.distribution(m, m(normal(2, 3, 4))).kl(
                twinrl.distribution(m, m(normal(3, 2, 4)))
            ),
            "two batches of one shape",
        ),
    ],
)
def test_wrong_calls(use, message):
    with pytest.raises(twinrl.TwinRLError, match=message):
        use(build({"preprocessors": ["normalize"], "memory": {"type": "gru", "size": 3}}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_that_require_a_gradient_count_as_arrays(backend, dtype):
    model = twinrl.build(SPEC | {"preprocessors": ["normalize"]}, VECTOR, THREE, backend)
    halves = {name: np.full(x.shape, 0.5, np.float32) for name, x in twinrl.get_weights(model).items()}
    twinrl.set_weights(
        model, {name: torch.tensor(x, dtype=dtype, requires_grad=True) for name, x in halves.items()}
    )
    np.testing.assert_equal(twinrl.get_weights(model), halves)

    obs = torch.ones((2, 4), dtype=dtype, requires_grad=True)
    np.testing.assert_equal(twinrl.predict(model, obs), twinrl.predict(model, np.ones((2, 4))))
    assert twinrl.Policy(model).act(obs[0]) in THREE
    twinrl.update_statistics(model, obs)
    np.testing.assert_allclose(twinrl.get_weights(model)["preprocessors.0.mean"], 0.9)


@pytest.mark.slow
def test_statistics_keep_moving_when_each_update_is_below_float32s_rounding():
    model = twinrl.build({"preprocessors": ["normalize"]}, spaces.Box(0, np.inf, (1,)), THREE, "numpy")
    for value in np.linspace(1e6, 1e6 + 100, 5000):
        twinrl.update_statistics(model, [[value]])
    weights = twinrl.get_weights(model)
    assert weights["preprocessors.0.mean"] == 1_000_050
    assert weights["preprocessors.0.variance"].round() == 834

    # Weights that are set afterwards replace the digits that were kept, too.
    twinrl.set_weights(model, weights | {"preprocessors.0.mean": [0.0], "preprocessors.0.count": 1.0})
    twinrl.update_statistics(model, [[4.0]])
    assert twinrl.get_weights(model)["preprocessors.0.mean"] == 2


def test_builds_with_no_seed_are_identical_and_the_docstring_and_manual_warn_of_it():
    first, second = (twinrl.get_weights(twinrl.build(SPEC, VECTOR, THREE, "numpy")) for _ in range(2))
    np.testing.assert_equal(first, second)
    manual = (Path(__file__).parents[1] / "docs/reference/model.md").read_text()
    for text in (twinrl.build.__doc__, manual):
        assert "two builds of one spec are identical" in " ".join(text.split())
