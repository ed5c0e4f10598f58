"""What the suites for native models share: do one thing to a twinrl model, and to a plain model of its framework."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from gymnasium import spaces

import twinrl

VECTOR = spaces.Box(-np.inf, np.inf, (4,))
IMAGE = spaces.Box(-np.inf, np.inf, (7, 7, 2))
_DENSE = {"type": "dense", "units": 6, "activation": "linear"}
_CONV = {"type": "conv", "channels": 3, "kernel": 3, "stride": 1, "padding": "valid", "activation": "linear"}
NETWORKS = {
    "norms": (
        {"encoder": {"type": "stack", "layers": [_DENSE, "batch_norm", _DENSE, "layer_norm"]}},
        VECTOR,
        (8,),
    ),
    "conv": ({"encoder": {"type": "stack", "layers": [_CONV], "channels": "last"}}, IMAGE, (8,)),
    "lstm": (
        {"encoder": {"type": "stack", "layers": [_DENSE]}, "memory": {"type": "lstm", "size": 3}},
        VECTOR,
        (8, 5),
    ),
}
"""A spec, its observation space, and the leading axes of a batch. Each suite has a plain twin of each."""


class Case(NamedTuple):
    """One thing that a framework does to its models.

    Attributes:
        do: `do(subject)` does it, and returns arrays that show the result.
        network: A key of `NETWORKS`.
        refusal: If twinrl refuses it, a part of the error's message.
        leaves_the_spec: Whether the model then computes what its spec does not say, so that it cannot be saved.
    """

    do: Callable
    network: str = "norms"
    refusal: str | None = None
    leaves_the_spec: bool = False


class Subject:
    """A model, a batch `x` for it, a `folder` for files, and `another()`, which makes one with other weights."""

    def __init__(self, make, network, folder):
        _, space, batch_shape = NETWORKS[network]
        self.model = make(network, 0)
        self.another = lambda: make(network, 1)
        self.x = np.random.default_rng(0).normal(size=(*batch_shape, *space.shape)).astype(np.float32)
        self.folder = folder
        folder.mkdir()


def build(network, seed, backend):
    spec, space, _ = NETWORKS[network]
    model = twinrl.build({**spec, "head": None}, space, spaces.Discrete(2), backend)
    rng = np.random.default_rng(seed)
    weights = {name: rng.uniform(-0.7, 0.7, x.shape) for name, x in twinrl.get_weights(model).items()}
    twinrl.set_weights(
        model, {name: 1 + x if name.endswith("variance") else x for name, x in weights.items()}
    )
    return model


def check(case, ours, plain):
    """The results agree, or ours is refused. And no change is lost in silence when the model is converted."""
    expected = case.do(plain)
    if case.refusal:
        with pytest.raises(twinrl.TwinRLError, match=case.refusal):
            case.do(ours)
        return
    for found, wanted in zip(case.do(ours), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-5)

    if case.leaves_the_spec:
        for send, target in ((twinrl.convert, "numpy"), (twinrl.save, ours.folder / "saved")):
            with pytest.raises(twinrl.TwinRLError, match=r"has been (changed|quantised)"):
                send(ours.model, target)
        return
    own, converted = (
        twinrl.predict(each, ours.x) for each in (ours.model, twinrl.convert(ours.model, "numpy"))
    )
    np.testing.assert_allclose(converted["features"], own["features"], atol=2e-5)
