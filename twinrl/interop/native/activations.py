"""Tell activations by what they compute, however many operations they were written as."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from twinrl.core.foreign.graph import Node, in_order
from twinrl.core.graph.activations import ACTIVATIONS
from twinrl.core.graph.layer import Layer
from twinrl.core.layers.basic import Activate
from twinrl.core.layers.pointwise import Leaky
from twinrl.core.ops import Array
from twinrl.numpy_backend.ops import NumpyOps

_OPS = NumpyOps("float64")
_MAX_OPERATIONS = 24
_SIZES = np.concatenate([np.linspace(0.01, 12, 120), np.logspace(1.25, 30, 40)])
_PROBE = np.concatenate([[-1.0, 0.0], -_SIZES, _SIZES])
"""It reaches far out, so that a ReLU with a cap is not taken for a plain one."""


def _activation(name: str) -> Callable[[Array], Array]:
    return lambda x: ACTIVATIONS[name](_OPS, x)


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: _activation(name) for name in ACTIVATIONS},
    **{
        name: getattr(np, name)
        for name in ("add", "maximum", "minimum", "abs", "exp", "log", "square", "clip")
    },
    **{name: getattr(np, name) for name in ("where", "greater", "greater_equal", "less", "less_equal")},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "neg": np.negative,
    "erf": _OPS.erf,
    "erfc": np.vectorize(math.erfc),
    "leaky": lambda x, slope: np.where(x > 0, x, slope * x),
}


def shortest(number: float) -> float:
    """Return the float with the fewest digits that is the same in float32, so that 0.2 is not 0.20000000298."""
    return float(str(np.float32(number)))


def name_activations(outputs: Sequence[Node]) -> None:
    """Turn each run of pointwise operations that is an activation into one node of the kind `activation`.

    Its setting `layer` is the layer that computes the same, or None if the run changes nothing.
    """
    nodes = in_order(outputs)
    order = {node: index for index, node in enumerate(nodes)}
    for node in reversed(nodes):
        for start, run in reversed(list(_runs_that_end_at(node, order))):
            layer = _recognise(_evaluate(start, run))
            if layer is not None:
                node.kind = "activation"
                node.inputs = (start,)
                node.settings = {"layer": None if layer == Activate(activation="linear") else layer}
                break


def _is_plain(node: Node) -> bool:
    """Return whether `node` is a known function of its variables, with the same constants for every value."""
    return (
        node.kind == "pointwise"
        and node.settings["function"] in _FUNCTIONS
        and all(
            each.shape == node.shape
            if each.kind != "constant"
            else each.value.size == 1 and not each.settings["learned"]
            for each in node.inputs
        )
    )


def _runs_that_end_at(end: Node, order: dict[Node, int]) -> Iterator[tuple[Node, list[Node]]]:
    """Yield each node of which `end` is a pointwise function, the nearest first, with the operations between."""
    run: list[Node] = []
    frontier = {end}
    while frontier and len(run) < _MAX_OPERATIONS:
        latest = max(frontier, key=order.__getitem__)
        if not _is_plain(latest):
            return
        run.insert(0, latest)
        frontier = (frontier - {latest}) | set(latest.variables())
        if len(frontier) == 1:
            yield next(iter(frontier)), list(run)


def _evaluate(start: Node, run: Sequence[Node]) -> Array:
    values = {start: _PROBE}
    with np.errstate(all="ignore"):
        for node in run:
            operands = [values[each] if each in values else float(each.value.item()) for each in node.inputs]
            values[node] = _FUNCTIONS[node.settings["function"]](*operands)
    return np.asarray(values[run[-1]], np.float64)


def _recognise(values: Array) -> Layer | None:
    """Return the layer that gives `values` for the probe."""

    def equals(expected: Array) -> bool:
        # At 0 nothing is allowed for, so that an epsilon which guards a division is not lost.
        return np.allclose(values, expected, rtol=2e-7, atol=np.where(_PROBE == 0, 0, 1e-7))

    for name in ACTIVATIONS:
        if equals(_FUNCTIONS[name](_PROBE)):
            return Activate(activation=name)
    slope = -values[0]
    return Leaky(slope=shortest(slope)) if equals(_FUNCTIONS["leaky"](_PROBE, slope)) else None
