"""Bring the several ways of writing one layer into one form."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from twinrl.core.foreign.graph import ZERO, Node, gather, in_order, move, positions

_LINEAR = ("dense", "conv1d", "conv2d")


def simplify(outputs: Iterable[Node]) -> None:
    """Change a graph in place. Its outputs keep their values."""
    for node in in_order(outputs):
        if node.kind == "move":
            _merge_moves(node)
            _merge_parallel_layers(node)
        elif node.kind in ("conv1d", "conv2d"):
            _absorb_padding(node)
        elif node.kind == "pointwise" and node.settings["function"] == "add":
            _absorb_bias(node)


def unmoved(node: Node) -> tuple[Node, np.ndarray]:
    """Return the node whose values `node` holds, and their positions there. That may be `node` itself."""
    if node.kind == "move" and len(node.inputs) == 1:
        return node.inputs[0], node.settings["index"]
    return node, positions([node])[0]


def _merge_moves(node: Node) -> None:
    """Let a move read what the moves before it read."""
    if all(each.kind != "move" for each in node.inputs):
        return
    sources_of = [each.inputs if each.kind == "move" else (each,) for each in node.inputs]
    sources = list(dict.fromkeys(source for each in sources_of for source in each))
    where = dict(zip(sources, positions(sources), strict=True))
    indices = [
        gather([where[source] for source in each.inputs], each.settings["index"], ZERO)
        if each.kind == "move"
        else where[each]
        for each in node.inputs
    ]
    node.inputs = tuple(sources)
    node.settings = {"index": gather(indices, node.settings["index"], ZERO)}


def _merge_parallel_layers(node: Node) -> None:
    """Dense layers that read one input, and whose outputs are joined, are one wider layer."""
    layers = node.inputs
    if len(layers) < 2 or any(each.kind != "dense" or each.inputs != layers[0].inputs for each in layers):
        return
    biases = [each.weights.get("bias", np.zeros(each.shape[-1])) for each in layers]
    wide = dataclasses.replace(
        layers[0],
        value=np.concatenate([each.value for each in layers], -1),
        weights={
            "kernel": np.concatenate([each.weights["kernel"] for each in layers], -1),
            "bias": np.concatenate(biases),
        },
    )
    ends = np.cumsum([each.shape[-1] for each in layers])
    parts = np.split(positions([wide])[0], ends[:-1], -1)
    node.become(move([wide], gather(parts, node.settings["index"], ZERO), node.place, node.operation))


def _absorb_padding(conv: Node) -> None:
    """Zeros around a convolution's input are part of its padding."""
    (padded,) = conv.inputs
    if padded.kind != "move":
        return
    index = padded.settings["index"]
    real = np.nonzero(index != ZERO)
    if real[0].size in (0, index.size):
        return
    inner = [slice(int(axis.min()), int(axis.max()) + 1) for axis in real[1:-1]]
    padding = tuple(
        (before + kept.start, after + size - kept.stop)
        for (before, after), kept, size in zip(
            conv.settings["padding"], inner, index.shape[1:-1], strict=True
        )
    )
    conv.settings = conv.settings | {"padding": padding}
    conv.inputs = (move(padded.inputs, index[:, *inner], padded.place, padded.operation),)


def _absorb_bias(add: Node) -> None:
    """A constant for each unit, added to a linear layer that has no bias, is its bias."""
    if len(add.variables()) != 1:
        return
    (x,) = add.variables()
    (added,) = (each.value for each in add.inputs if each is not x)
    layer, index = unmoved(x)
    if layer.kind not in _LINEAR or "bias" in layer.weights or add.shape != x.shape or (index == ZERO).any():
        return
    units = index % layer.shape[-1]
    bias = np.zeros(layer.shape[-1], layer.value.dtype)
    bias[units] = added
    if np.array_equal(bias[units], np.broadcast_to(added, x.shape).astype(bias.dtype)):
        biased = dataclasses.replace(layer, value=layer.value + bias, weights=layer.weights | {"bias": bias})
        add.become(move([biased], index, layer.place, layer.operation))
