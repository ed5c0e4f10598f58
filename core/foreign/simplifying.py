"""Bring the several ways of writing one layer into one form."""

import dataclasses
from collections import Counter
from collections.abc import Collection

import numpy as np

from twinrl.core.foreign.graph import Node, in_order
from twinrl.core.foreign.moves import (
    ZERO,
    moves_before,
    origin,
    origin_positions,
    rearranged,
    replay,
    transposed,
    with_origin,
)

_LINEAR = ("dense", "conv1d", "conv2d")


def simplify(outputs: Collection[Node]) -> None:
    """Change a graph in place. Its outputs keep their values."""
    nodes = in_order(outputs)
    readers = Counter([*outputs, *(each for node in nodes for each in node.inputs)])

    def is_read_once(node: Node) -> bool:
        """A layer that others read too must stay as it is, or its weights would be there twice."""
        return all(readers[each] <= 1 for each in (origin(node), *moves_before(node)))

    for node in nodes:
        if node.kind in ("conv1d", "conv2d"):
            _absorb_padding(node)
        elif node.kind == "concat" and all(map(is_read_once, node.inputs)):
            _merge_parallel_layers(node)
        elif node.settings.get("function") == "add" and all(map(is_read_once, node.variables())):
            _absorb_bias(node)


def _merge_parallel_layers(concat: Node) -> None:
    """Dense layers that read one input, and whose outputs are joined, are one wider layer."""
    layers = [origin(each) for each in concat.inputs]
    if any(each.kind != "dense" or each.inputs != layers[0].inputs for each in layers):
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
    parts = []
    first_unit = 0
    for part, layer in zip(concat.inputs, layers, strict=True):
        index = origin_positions(part)
        row, unit = np.divmod(index, layer.shape[-1])
        parts.append(np.where(index == ZERO, ZERO, row * wide.shape[-1] + first_unit + unit))
        first_unit += layer.shape[-1]
    if merged := rearranged(wide, replay(concat, parts), concat.place, concat.operation):
        concat.become(merged)


def _absorb_padding(conv: Node) -> None:
    """Zeros around a convolution's input are part of its padding."""
    (x,) = conv.inputs
    axes = list(range(len(x.shape)))  # Which axis of `x` each one of the convolution's is.
    padding = list(conv.settings["padding"])
    sides = range(len(axes) - 1 - len(padding), len(axes) - 1)
    for move in reversed(moves_before(x)):
        if move.kind == "transpose":
            axes = [move.settings["axes"][axis] for axis in axes]
        elif move.kind == "take" and (axis := axes.index(move.settings["axis"])) in sides:
            indices = move.settings["indices"]
            size = move.inputs[0].shape[move.settings["axis"]]
            before = int(np.argmax(indices != ZERO))
            after = len(indices) - before - size
            if after < 0 or indices.tolist() != [*[ZERO] * before, *range(size), *[ZERO] * after]:
                return
            own_before, own_after = padding[sides.index(axis)]
            padding[sides.index(axis)] = own_before + before, own_after + after
            conv.settings = conv.settings | {"padding": tuple(padding)}
            conv.inputs = (transposed(move.inputs[0], axes),)
        else:
            return


def _absorb_bias(add: Node) -> None:
    """A constant for each unit, added to a linear layer that has no bias, is its bias."""
    if len(add.variables()) != 1:
        return
    (x,) = add.variables()
    added = next(each.value for each in add.inputs if each is not x)
    layer = origin(x)
    if layer.kind not in _LINEAR or "bias" in layer.weights or add.shape != x.shape:
        return
    index = origin_positions(x)
    if added.size != layer.shape[-1] or (index == ZERO).any() or not np.isfinite(added).all():
        return
    units = index % layer.shape[-1]
    entries = np.arange(added.size).reshape(added.shape)
    entry_of_unit = np.zeros(layer.shape[-1], int)
    entry_of_unit[units] = entries
    if (entry_of_unit[units] == entries).all():
        bias = added.ravel()[entry_of_unit].astype(layer.value.dtype)
        biased = dataclasses.replace(layer, value=layer.value + bias, weights=layer.weights | {"bias": bias})
        add.become(with_origin(x, biased))
