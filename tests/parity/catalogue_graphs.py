"""The catalogue's entries for the `graph` encoder, and for the layers that came with it."""

from gymnasium import spaces

from tests.models import THREE

TOKENS = spaces.Dict(tokens=spaces.Box(-2, 2, (4, 3)), exists=spaces.MultiBinary(4), kind=THREE)


def graph(space, *layers, **options):
    return {"encoder": {"type": "graph", "layers": list(layers), **options}}, space, THREE


def layer(kind, name=None, source=None, **options):
    wiring = {key: x for key, x in (("name", name), ("input", source)) if x is not None}
    return {"type": kind, **wiring, **options}


def apply(function, name=None, source=None):
    return layer("apply", name, source, function=function)


def conv(name=None, source=None, **options):
    return layer("conv2d", name, source, **{"channels": 4, "activation": "tanh"} | options)


ENTRIES = {
    "graph of convolutions": graph(
        spaces.Box(-2, 2, (2, 8, 9)),
        conv(dilation=[2, 1], padding="same", groups=2),
        layer(
            "residual",
            layers=[conv(channels=8, groups=4, stride=2, padding=1)],
            shortcut=[conv(channels=8, kernel=1, stride=2)],
        ),
        conv("wide", channels=8, groups=8, dilation=2, stride=[1, 2], padding="same"),
        layer("reduce"),
        layer("dense", "excite", units=8),
        layer("gate", source=["wide", "excite"]),
        layer("each", layers=[layer("conv1d", channels=4, kernel=2, dilation=2, groups=2), "batch_norm"]),
        layer("gate", activation="silu"),
        layer("pad", axis=0, before=1),
        *("hardswish", "softsign", "hardsigmoid", "relu6"),
        layer("transpose", axes=[2, 0, 1]),
        layer("take", axis=1, indices=[4, 0, 1, 1]),
    ),
    "graph of attention": graph(
        TOKENS,
        layer("dense", "tokens", "obs.tokens", units=4, flatten=False),
        layer("constant", "places", shape=[4, 4], init="normal"),
        layer("embedding", "kind", "obs.kind", size=4),
        layer("add", "x", ["tokens", "places", "kind"]),
        layer("multi_head_attention", "own", ["x", "obs.exists"], heads=2, causal=True),
        layer("constant", "query", shape=[1, 4], init="normal"),
        layer("multi_head_attention", "pooled", ["query", "own"], heads=3, head_size=2),
        layer("concat", "all", ["pooled", "own"], axis=0),
        apply("where", "hidden", ["obs.exists", 0, "-inf"]),
        layer("dot_product_attention", source=["all", "x", "own", "hidden"]),
        layer("slice", "rest", axis=0, start=1),
        layer("reduce", source=["rest", "obs.exists"], function="max"),
    ),
    "graph of functions": graph(
        TOKENS,
        layer("dense", "x", "obs.tokens", units=3, flatten=False),
        layer("transpose", "turned", axes=[1, 0]),
        layer("matmul", source=["x", "turned"]),
        layer("softmax"),
        layer("cumsum", "sums", axis=0),
        apply("sqrt", "roots"),
        apply("sin", "sines", "sums"),
        apply("power", "squares", ["sines", 2]),
        apply("divide", "ratio", ["squares", "roots"]),
        layer("as_number", "number", "obs.kind"),
        apply("greater", "is_late", ["number", 0.5]),
        layer("embedding", count=2, size=4),
        layer("broadcast", "looked_up", shape=[4, 4]),
        layer("multiply", "product", ["ratio", "looked_up", 0.5]),
        apply("maximum", source=[-0.1, "product"]),
    ),
}
