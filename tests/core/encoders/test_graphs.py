"""The `graph` encoder and its layers, against torch's own and hand-worked values."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose
from torch.nn import functional as F

import twinrl
from tests.models import THREE
from tests.parity.catalogue_graphs import ENTRIES, apply, layer
from twinrl.core.spaces.layout import Layout
from twinrl.training.setup.preprocessing import default_preprocessors

RNG = np.random.default_rng(0)


def build(layers, space, backend="numpy", **options):
    spec = {"encoder": {"type": "graph", "layers": layers, **options}, "head": None}
    return twinrl.build(spec, space, THREE, backend, dtype="float64")


def run(layers, backend, options=None, **obs):
    """Return the features and the weights of a graph over a `Dict` with these batches."""
    obs = {key: np.asarray(x, np.float64) for key, x in obs.items()}
    space = spaces.Dict({key: spaces.Box(-99, 99, x.shape[1:], np.float64) for key, x in obs.items()})
    model = build(layers, space, backend, **options or {})
    weights = {name: x + 0.1 * RNG.standard_normal(x.shape) for name, x in twinrl.get_weights(model).items()}
    twinrl.set_weights(model, weights)
    named = {name.removeprefix("encoder.layers."): torch.tensor(x) for name, x in weights.items()}
    return twinrl.predict(model, obs)["features"], named


A, B = [[[1, -2], [3, 4]]], [[10, 20]]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (layer("add", source=["obs.a", "obs.b", 1]), [12, 19, 14, 25]),
        (layer("multiply", source=["obs.b", "obs.a"]), [10, -40, 30, 80]),
        (layer("gate", source=["obs.b", "obs.a"], activation="relu"), [10, 0, 30, 80]),
        (layer("gate", source="obs.a", activation="relu"), [0, 12]),
        (layer("concat", source=["obs.a", "obs.a"]), [1, -2, 1, -2, 3, 4, 3, 4]),
        (layer("matmul", source=["obs.a", "obs.a"]), [-5, -10, 15, 10]),
        (layer("transpose", source="obs.a", axes=[1, 0]), [1, 3, -2, 4]),
        (layer("slice", source="obs.a", start=-1), [-2, 4]),
        (layer("take", source="obs.a", axis=0, indices=[1, 1, 0]), [3, 4, 3, 4, 1, -2]),
        (layer("pad", source="obs.a", before=1), [0, 1, -2, 0, 3, 4]),
        (layer("cumsum", source="obs.a", axis=0), [1, -2, 4, 2]),
        (layer("reduce", source="obs.a"), [2, 1]),
        (layer("reduce", source="obs.a", function="sum", axes=[0, 1]), [6]),
        (layer("reduce", source="obs.a", function="max", axes=[-1]), [1, 4]),
        (layer("softmax", source="obs.b", log=True), [-10 - np.log1p(np.exp(-10)), -np.log1p(np.exp(-10))]),
        (apply("subtract", source=[1, "obs.b"]), [-9, -19]),
        (apply("power", source=["obs.a", 2]), [1, 4, 9, 16]),
        (apply("where", source=["obs.a", "obs.b", 7]), [10, 20, 10, 20]),
    ],
)
def test_values(written, expected, backend):
    assert_allclose(run([written], backend, a=A, b=B)[0], [expected], atol=1e-12)


@pytest.mark.parametrize("function", ["abs", "exp", "sin", "cos", "floor", "trunc"])
def test_functions_of_one_input_are_numpys(function):
    x = np.array([[-2.5, -1, 0, 0.5, 3]])
    assert_allclose(run([apply(function)], "numpy", x=x)[0], getattr(np, function)(x))


@pytest.mark.parametrize(
    "function",
    ["divide", "maximum", "minimum", "equal", "not_equal", "greater", "greater_equal", "less", "less_equal"],
)
def test_functions_of_two_inputs_are_numpys(function):
    x = np.array([[-2.5, 1, 3]])
    assert_allclose(run([apply(function, source=["obs", 1])], "numpy", x=x)[0], getattr(np, function)(x, 1))


@pytest.mark.parametrize(("function", "expected"), [("mean", [2, -3]), ("sum", [4, -6]), ("max", [3, -2])])
def test_a_masked_entry_does_not_count(function, expected, backend):
    x, exists = [[[1, -2], [50, 50], [3, -4]]] * 2, [[1, 0, 1], [0, 0, 0]]
    found, _ = run(
        [layer("reduce", source=["obs.x", "obs.exists"], function=function)], backend, x=x, exists=exists
    )
    assert_allclose(found, [expected, [0, 0]])


@pytest.mark.parametrize(
    "options",
    [
        {"groups": 2},
        {"groups": 4, "stride": 2, "padding": 1},
        {"groups": 4, "dilation": 2, "stride": (1, 2)},
        {"dilation": (2, 3), "padding": "same"},
        {"dilation": 2, "stride": 2, "groups": 2, "padding": 2},
    ],
)
def test_groups_and_dilations_are_torchs(options, backend):
    x = RNG.standard_normal((2, 4, 9, 9))
    found, w = run([layer("conv2d", "c", channels=8, **options)], backend, x=x)
    expected = F.conv2d(torch.tensor(x), w["c.kernel"].permute(3, 2, 0, 1), w["c.bias"], **options)
    assert_allclose(found, expected.movedim(1, -1).flatten(1), atol=1e-12)


def test_a_series_takes_groups_and_a_dilation_too(backend):
    x, options = RNG.standard_normal((2, 9, 4)), {"groups": 4, "dilation": 3, "stride": 2, "padding": 1}
    found, w = run([layer("conv1d", "c", channels=4, **options)], backend, x=x)
    expected = F.conv1d(torch.tensor(x).mT, w["c.kernel"].permute(2, 1, 0), w["c.bias"], **options)
    assert_allclose(found, expected.mT.flatten(1), atol=1e-12)


def test_a_shortcut_projects(backend):
    x = RNG.standard_normal((2, 3))
    block = layer(
        "residual", "r", layers=[layer("dense", units=2), "tanh"], shortcut=[layer("dense", units=2)]
    )
    found, w = run([block], backend, x=x)
    body, shortcut = (
        torch.tensor(x) @ w[f"r.{key}.0.kernel"] + w[f"r.{key}.0.bias"] for key in ("layers", "shortcut")
    )
    assert_allclose(found, body.tanh() + shortcut, atol=1e-12)


@pytest.mark.parametrize(("is_masked", "causal"), [(False, False), (True, False), (True, True)])
def test_attention_is_torchs(is_masked, causal, backend):
    x, memory = RNG.standard_normal((2, 2, 3, 4))
    exists = np.array([[1, 1, 0], [1, 0, 1]]) | (not is_masked)
    sources = ["obs.x", "obs.memory", *["obs.exists"] * is_masked]
    written = layer("multi_head_attention", "a", sources, heads=2, causal=causal)
    found, w = run([written], backend, x=x, memory=memory, exists=exists)

    source = torch.nn.MultiheadAttention(4, 2, batch_first=True, dtype=torch.float64)
    source.in_proj_weight.data = torch.cat([w[f"a.{key}.kernel"].T for key in ("query", "key", "value")])
    source.in_proj_bias.data = torch.cat([w["a.query.bias"], torch.ones(4), w["a.value.bias"]])
    source.out_proj.weight.data, source.out_proj.bias.data = w["a.output.kernel"].T, w["a.output.bias"]
    later = torch.ones(3, 3).triu(1).bool() if causal else None
    expected, _ = source(*map(torch.tensor, (x, memory, memory, exists == 0)), attn_mask=later)
    assert_allclose(found, expected.detach().flatten(1), atol=1e-12)


def test_a_query_that_sees_no_key_gives_zeros(backend):
    layers = [
        apply("where", "hidden", ["obs.exists", 0, -np.inf]),
        layer("dot_product_attention", source=["obs.x", "obs.x", "obs.x", "hidden"]),
    ]
    assert_allclose(run(layers, backend, x=A * 2, exists=[[0, 1], [0, 0]])[0], [[3, 4, 3, 4], [0, 0, 0, 0]])


def test_each_entry_gets_the_same_weights_and_a_constant_is_the_same_for_each_row():
    layers = [
        layer("each", "e", layers=[layer("dense", units=1, bias=False)]),
        layer("constant", "token", shape=[1, 1]),
        layer("concat", source=["token", "e"], axis=0),
    ]
    found, w = run(layers, "numpy", x=A * 2)
    assert_allclose(found, [[w["token.value"].item(), *(A[0] @ w["e.layers.0.kernel"].numpy())[:, 0]]] * 2)


def test_layers_may_come_in_any_order_and_parts_are_read_as_in_a_stack():
    space = spaces.Dict(
        {"a.b": spaces.Tuple([spaces.Discrete(3, start=1)]), "c": spaces.Box(0, 4, (1, 2), np.uint8)}
    )
    layers = [
        layer("concat", "both", ["flat", "number"]),
        layer("flatten", "flat", "obs.c"),
        layer("as_number", "number", "obs.a%2Eb.0"),
        layer("concat", source=["both", "obs.a%2Eb"]),
    ]
    found = twinrl.predict(build(layers, space), {"a.b": ([2],), "c": [[[1, 4]]]})["features"]
    assert_allclose(found, [[0.25, 1, 2, 0, 1, 0]])


def test_only_an_image_that_reaches_a_layer_for_images_is_turned():
    image = spaces.Box(0, 1, (2, 5, 5))
    layers = [
        layer("rescale", source="obs.a", factor=2),
        layer("max_pool", "a"),
        layer("transpose", source="obs.b", axes=[1, 2, 0]),
        layer("max_pool", "b"),
        layer("add", source=["a", "b"]),
    ]
    assert build(layers, spaces.Dict(a=image, b=image)).spec.encoder.channels == {"obs.a": "first"}


def test_a_graph_is_saved_whole(tmp_path):
    model = twinrl.build(*ENTRIES["graph of attention"], "numpy")
    twinrl.save(model, tmp_path / "model")
    assert twinrl.load(tmp_path / "model", "numpy").spec == model.spec
    assert "encoder.layers.own.query.kernel" in twinrl.get_weights(model)


def dense(name, source=None, units=2):
    return layer("dense", name, source, units=units)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([dense("a", "b"), dense("b"), dense("c")], r"layers\.a: it is part of a cycle, a -> b -> a"),
        ([dense("a", "a")], r"layers\.a: it is part of a cycle"),
        ([dense("first"), dense("b", "frist")], r"layers\.b: unknown input 'frist'.*first"),
        ([dense("a", "obs.z")], r"layers\.a\.input: the space has no part 'z'"),
        ([dense("a"), dense("b", "obs")], r"layers\.a: no layer reads it"),
        ([dense("a"), dense("a")], "both called 'a'"),
        ([dense("obs")], "`obs` is the observation"),
        (
            [dense("a"), layer("add", "b", ["a", "obs.x"])],
            r"layers\.b: the shapes \(2,\) and \(4, 3\) do not join",
        ),
        ([dense("a"), layer("concat", "b", ["a", "obs.x"])], r"layers\.b: the shapes .* do not join"),
        ([layer("matmul", "a", ["obs.x", "obs.x"])], r"layers\.a: the shapes .* do not join"),
        ([layer("add", "a")], r"layers\.a: takes 2 or more inputs, and has 1"),
        ([dense("a", ["obs", "obs"])], "dense takes one input, and has 2"),
        ([dense("a"), layer("concat", source=["a", 0])], r"layers\[1\]: concat takes no number"),
        ([layer("add", source=[1, 2])], "must name a layer"),
        ([layer("add", source=["obs", float("nan")])], "or a number, got nan"),
        ([layer("constant", source="obs", shape=[1])], "reads no input"),
        ([layer("constant", shape=[10**5, 10**5])], "which is the limit"),
        ([layer("pad", before=10**9)], "which is the limit"),
        ([layer("slice", stop=9)], "0:9 is no part of the 3 entries"),
        ([layer("take", indices=[3])], "the index 3 is past"),
        ([layer("cumsum", axis=2)], "has no axis 2"),
        ([layer("conv1d", channels=4, groups=2)], "2 groups must divide both the 3 channels"),
        ([layer("conv1d", channels=4, dilation=2)], "a kernel of 5 does not fit"),
        ([layer("multi_head_attention", heads=2)], "2 heads do not divide the 3 features"),
        ([dense("a"), layer("multi_head_attention", source=["obs", "a"], heads=1)], "2 flags, for 4 tokens"),
        ([layer("residual", layers=[dense("a", "obs")])], "only a layer of a graph has an `input`"),
    ],
)
def test_a_bad_graph_is_refused_with_the_layers_name(layers, message):
    with pytest.raises(twinrl.SpecError, match=message):
        build(layers, spaces.Dict(x=spaces.Box(-1, 1, (4, 3))))


def test_a_users_own_names_keep_their_meaning(own_registries):
    class Mine(twinrl.Layer):
        input: float = 1.0

        def build(self, scope, shape):
            return lambda call, x: x + self.input, shape

    twinrl.register_layer("relu6", Mine)
    assert_allclose(run([{"type": "relu6", "input": 100}], "numpy", x=B)[0], [[110, 120]])


@pytest.mark.slow
def test_a_graph_learns_in_a_run(framework, tmp_path):
    layers = [
        layer("reshape", shape=[4, 1]),
        layer("dense", "tokens", units=8, flatten=False),
        layer("constant", "places", shape=[4, 8]),
        layer("add", source=["tokens", "places"]),
        layer("residual", "block", layers=[layer("multi_head_attention", heads=2)]),
        layer("conv1d", "thin", channels=8, groups=8, kernel=2, dilation=2, activation="hardswish"),
    ]
    config = {
        "env": "CartPole-v1",
        "steps": 1024,
        "algorithm": "ppo",
        "model": {"encoder": {"type": "graph", "layers": layers}},
    }
    model = twinrl.train(config, framework, out=tmp_path / "run", progress=False)
    first = model.plan.initial_weights(0)
    moved = {name: np.abs(x - first[name]).max() for name, x in twinrl.get_weights(model).items()}
    assert all(
        0 < size < 0.1 for name, size in moved.items() if name.startswith("encoder.") and "bias" in name
    )
    assert all(size > 0 for name, size in moved.items() if name.startswith("encoder."))


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_run_does_not_normalise_a_mask(is_nested):
    space = spaces.Dict(x=spaces.Box(-9, 9, (4, 3)), flags=spaces.Box(0, 1, (4, 1)))
    layers = [layer("flatten", "mask", "obs.flags"), layer("reduce", source=["obs.x", "mask"])]
    encoder = {"type": "graph", "layers": layers}
    if is_nested:
        space, encoder = spaces.Dict(units=space), {"type": "multi_input", "inputs": {"units": encoder}}
    (normalize,) = default_preprocessors(twinrl.ModelSpec(encoder=encoder), Layout(space))
    assert normalize["keys"] == [["units"] * is_nested + ["x"]]
