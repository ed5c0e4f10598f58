"""One entry for each type that a spec can name, and for the options that change the wiring."""

import itertools

import numpy as np
from gymnasium import spaces

from examples import autoregressive, full_gaussian  # noqa: F401  They register themselves.
from tests.models import IMAGE, THREE, VECTOR
from tests.parity import catalogue_graphs, catalogue_heads, catalogue_towers
from twinrl.core.graph.activations import ACTIVATIONS

SMALL = {"type": "mlp", "hidden": [5]}
BOUNDED = spaces.Box(np.float32([[-1, 0], [2, -3]]), np.float32([[1, 4], [3, 3]]))
MULTI = spaces.MultiDiscrete([2, 4, 3], start=[1, -2, 0])
NESTED_ACTIONS = spaces.Dict(a=spaces.Tuple([THREE, BOUNDED]), b=spaces.MultiBinary([2, 2]), c=MULTI)
ITEMS = spaces.Sequence(spaces.Dict(kind=spaces.Discrete(3, start=1), place=VECTOR))
MIXED = spaces.Dict(
    image=IMAGE,
    legal=spaces.MultiBinary(3),
    more=spaces.Tuple([spaces.Discrete(4, start=-1), MULTI, VECTOR]),
    task=spaces.Discrete(2),
)
CANDIDATES = spaces.Dict(items=ITEMS, state=VECTOR)


def stack(*layers, space=VECTOR, **options):
    return {"encoder": {"type": "stack", "layers": list(layers), **options}}, space, THREE


def head(actions, **options):
    return {"encoder": SMALL, "head": options}, VECTOR, actions


def memory(kind, **options):
    return {"encoder": SMALL, "memory": {"type": kind, "size": 4, **options}}, VECTOR, THREE


def conv(**options):
    return {"type": "conv2d", "channels": 3, **options}


DENSE = {"type": "dense", "units": 5}
RAINBOW = {"type": "q", "hidden": [4], "dueling": True, "noisy": True, "num_atoms": 5, "layer_norm": True}
COLUMNS = [{"center": 1}, {"kind": "skewed"}, {"kind": "category", "codes": 2}, {"flag_missing": True}]
SERIES = spaces.Box(-2, 2, (8, 2))
NOISY_STACK = stack(DENSE, "batch_norm", "dropout")[0]["encoder"]
ATTENTION = {
    "type": "set",
    "max_length": 3,
    "element": {"type": "mlp", "hidden": [4]},
    "attention": {"layers": 2},
}
ENTRIES = {
    **catalogue_graphs.ENTRIES,
    **catalogue_heads.ENTRIES,
    **catalogue_towers.ENTRIES,
    "activations": stack(*(layer for name in ACTIVATIONS for layer in (DENSE, name))),
    "conv": stack(
        conv(kernel=[3, 2], stride=2, padding="same"), conv(kernel=2, bias=False), "flatten", space=IMAGE
    ),
    "pools": stack(
        conv(),
        {"type": "max_pool", "kernel": 3, "stride": 2, "padding": "same"},
        {"type": "avg_pool", "kernel": 2, "stride": 1, "padding": "same"},
        {"type": "avg_pool"},
        space=IMAGE,
    ),
    "norms": stack(
        conv(), "batch_norm", "layer_norm", DENSE, "batch_norm", "dropout", "layer_norm", space=IMAGE
    ),
    "series": stack(
        {"type": "conv1d", "channels": 4, "stride": 2, "padding": "same", "activation": "tanh"},
        {"type": "group_norm", "groups": 2},
        {"type": "conv1d", "channels": 3, "kernel": 2, "bias": False},
        "rms_norm",
        DENSE,
        "group_norm",
        space=SERIES,
    ),
    "ported": stack(
        {"type": "rescale", "center": 0.5, "factor": [2, -1, 0.5]},
        conv(stride=2, padding=1),
        {"type": "leaky", "slope": 0.3},
        {"type": "max_pool", "kernel": 3, "stride": 2, "padding": [1, [0, 2]]},
        {"type": "avg_pool", "kernel": 2, "stride": 1, "padding": [[1, 0], 1]},
        {"type": "dense", "units": 8},
        {"type": "reshape", "shape": [2, 4], "axes": [1, 0]},
        {"type": "conv1d", "channels": 2, "padding": [2, 0]},
        "gelu_tanh",
        {"type": "clip", "low": -0.1, "high": 1},
        space=spaces.Box(-2, 2, (6, 6, 3)),
    ),
    "set attention": ({"encoder": ATTENTION}, ITEMS, THREE),
    "shared": (
        {
            "encoder": {"type": "multi_input", "inputs": {"c": NOISY_STACK}, "share": [["c", "a"]]},
            "memory": {"type": "gru", "size": 2},
        },
        spaces.Dict(a=VECTOR, b=THREE, c=VECTOR),
        THREE,
    ),
    "residual": stack({"type": "residual", "layers": ["relu", conv(padding="same")]}, space=IMAGE),
    "embedding": stack({"type": "embedding", "size": 3}, space=MULTI),
    "embedded grid": stack(
        {"type": "embedding", "size": 2}, conv(), space=spaces.Box(0, 5, (2, 4, 4), np.int32)
    ),
    "cnn": (
        {"encoder": {"type": "cnn", "filters": [[2, 3, 2]], "hidden": [4]}},
        spaces.Box(0, 1, (2, 7, 7)),
        THREE,
    ),
    "multi_input": (
        {"mask_key": "legal", "value_tower": "separate", "preprocessors": ["normalize"]},
        MIXED,
        THREE,
    ),
    **{
        f"set {pool}": (
            {"encoder": {"type": "set", "max_length": 3, "element": SMALL, "pool": pool}},
            ITEMS,
            THREE,
        )
        for pool in ("mean", "sum", "max")
    },
    "scale_features": (
        {
            "preprocessors": [{"type": "scale_features", "columns": COLUMNS}],
            "encoder": {
                "type": "stack",
                "layers": [{"type": "scale_features", "columns": [{"scale": 2}] * 6}],
            },
        },
        VECTOR,
        THREE,
    ),
    "features": ({"encoder": SMALL, "head": None}, VECTOR, THREE),
    "frozen": ({**stack(DENSE, "batch_norm")[0], "freeze": ["encoder"]}, VECTOR, THREE),
    "product": head(NESTED_ACTIONS, type="policy", hidden=[4], layer_norm=True),
    "gaussian": head(BOUNDED, distribution={"type": "gaussian", "log_std": "network", "max_log_std": 0.2}),
    "given bounds": head(
        BOUNDED, distribution={"type": "squashed_deterministic", "bounds": [-1, [1, 2, 3, 4]]}
    ),
    **{name: head(BOUNDED, distribution=name) for name in ("squashed_gaussian", "beta", "deterministic")},
    **{
        f"q dueling={d} atoms={a} noisy={n} norm={ln}": head(
            THREE, type="q", hidden=[4], dueling=d, num_atoms=a, noisy=n, layer_norm=ln
        )
        for d, a, n, ln in itertools.product((False, True), (1, 5), (False, True), (False, True))
    },
    "q joint": head(MULTI, **RAINBOW),
    "q direct": (
        {**stack({"type": "dense", "units": 3})[0], "head": {"type": "q", "output_layer": False}},
        VECTOR,
        THREE,
    ),
    "parametric_q": (
        {"head": {**RAINBOW, "type": "parametric_q", "candidates_key": "items"}},
        CANDIDATES,
        THREE,
    ),
    "lstm": memory("lstm", layers=2, prev_actions=2, prev_rewards=3),
    "gru": memory("gru", layers=2, prev_actions=1),
    "gtrxl over zeros": memory("gtrxl", heads=2, window=3, zero_padding=True, norm_epsilon=1e-3),
    "rescaled actions": (
        {
            "preprocessors": [{"type": "normalize", "one_hot": True}],
            "encoder": SMALL,
            "memory": {"type": "gru", "size": 3, "prev_actions": 1, "scale_actions": True},
            "head": {"type": "policy", "distribution": {"type": "gaussian", "rescale": True}},
        },
        spaces.Tuple([VECTOR, MULTI, spaces.MultiBinary(2)]),
        BOUNDED,
    ),
    "clipped mode": head(
        BOUNDED, type="policy", distribution={"type": "squashed_gaussian", "squash_mode": False}
    ),
    "norm last": head(THREE, type="q", hidden=[4], layer_norm=True, norm_last=True, norm_epsilon=1e-3),
    "gtrxl": memory("gtrxl", layers=2, heads=2, window=2, prev_rewards=1),
    "routed": (
        {
            "mask_key": "legal",
            "memory": {"type": "gtrxl", "size": 4, "window": 3, "prev_actions": 2},
            "head": {
                "type": "routed",
                "tag": {"key": "task"},
                "routes": {0: RAINBOW, 1: {**RAINBOW, "hidden": []}},
            },
        },
        MIXED,
        THREE,
    ),
    "own layer": stack(DENSE, {"type": "gain", "start": 0.5}),
    "own model": ({"encoder": "two_paths", "preprocessors": [{"type": "shift", "by": 2}]}, VECTOR, THREE),
    "full covariance": head(BOUNDED, distribution="full_gaussian"),
    "chained": head(spaces.Dict(a=spaces.Tuple([THREE, THREE]), b=VECTOR), distribution={"a": "chained"}),
}
