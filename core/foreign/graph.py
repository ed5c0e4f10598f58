"""What a network computed in one call, as a graph of operations that holds their values.

Layers have twinrl's own layouts: channels are last, and weights are canonical. A framework's other layouts
become `move` nodes around the layer.

| kind | settings | gives |
|---|---|---|
| `input` | `position` | one array of the observation |
| `constant` | | what does not depend on the observation |
| `move` | `index` | values of its inputs, in another shape or order |
| `pointwise` | `function` | a function of its inputs, value by value |
| `dense` | | along the last axis |
| `conv1d`, `conv2d` | `stride`, `padding` | `padding` is `(before, after)` for each axis |
| `max_pool`, `avg_pool` | `kernel`, `stride`, `padding` | over images; padding never counts |
| `layer_norm`, `rms_norm`, `batch_norm` | `epsilon`; `momentum` | along the last axis |
| `group_norm` | `groups`, `epsilon` | |
| `mean`, `max` | `axes` | |
| `dropout` | `rate` | its input, as in evaluation mode |
| `embedding`, `one_hot`, `lstm`, `gru`, `softmax`, `log_softmax` | | |
| `unknown` | | anything else; `operation` says what |
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.ops import Array

ZERO = -1
"""In a move's `index`, a place that is filled with zero."""


class Place(NamedTuple):
    """Where an operation ran.

    Attributes:
        name: The layer's name in its network. It is empty in the network's own `forward` or `call`.
        owner: Equal for two operations of one and the same layer, even in two networks.
    """

    name: str = ""
    owner: Hashable = None


@dataclass(eq=False, repr=False)
class Node:
    """One operation and its result.

    Attributes:
        kind: One of those in this module's table.
        value: The result, with the whole batch.
        inputs: The nodes that it reads.
        place: Where it ran.
        operation: What its framework calls it.
        settings: As in this module's table.
        weights: By their short keys, such as `kernel`.
    """

    kind: str
    value: Array
    inputs: tuple["Node", ...] = ()
    place: Place = field(default_factory=Place)
    operation: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Array] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def name(self) -> str:
        """Its layer's name; for a bare function, its own and that of the layer before it."""
        if self.place.name:
            return self.place.name
        before = self
        while before.variables() and not before.place.name:
            before = before.variables()[0]
        return f"{self.operation} after {before.place.name or 'the input'}"

    def variables(self) -> list["Node"]:
        """Return the inputs that depend on the observation."""
        return [node for node in self.inputs if node.kind != "constant"]

    def become(self, other: "Node") -> None:
        """Take the place of `other`, which gives the same values, for every node that reads this one."""
        vars(self).update(vars(other))


def constant(value: object) -> Node:
    return Node("constant", np.asarray(value))


def positions(nodes: Sequence[Node]) -> list[Array]:
    """Return, in the shape of each node, where its values lie when all are flattened and joined."""
    ends = np.cumsum([node.value.size for node in nodes])
    return [
        np.arange(end - node.value.size, end).reshape(node.shape)
        for node, end in zip(nodes, ends, strict=True)
    ]


def gather(arrays: Sequence[Array], index: Array, filler: float) -> Array:
    """Return what a move with this `index` makes of `arrays`, with `filler` in the place of its zeros."""
    joined = np.concatenate([*(x.ravel() for x in arrays), np.array([filler], arrays[0].dtype)])
    return np.asarray(joined[index])


def move(inputs: Sequence[Node], index: Array, place: Place, operation: str) -> Node:
    """Return the node that holds, in each place of `index`, the value of `inputs` at that one of `positions`."""
    value = gather([node.value for node in inputs], index, 0)
    return Node("move", value, tuple(inputs), place, operation, {"index": index})


def rearranged(node: Node, rearrange: Callable[[Array], Array]) -> Node:
    """Return `node` with a NumPy function applied that only moves values, such as a transpose."""
    return move([node], rearrange(positions([node])[0]), node.place, node.operation)


def axis_moved(node: Node, source: int, destination: int) -> Node:
    return rearranged(node, lambda x: np.moveaxis(x, source, destination))


def reshaped(node: Node, shape: Sequence[int]) -> Node:
    return rearranged(node, lambda x: x.reshape(shape))


def in_order(outputs: Iterable[Node], leaves: Sequence[str] = ()) -> list[Node]:
    """Return `outputs` and all that they depend on, each after its inputs, and with no constants.

    Args:
        outputs: Where the search starts.
        leaves: The kinds of node whose inputs are left out.
    """
    ordered: dict[Node, None] = {}
    pending = list(outputs)[::-1]
    while pending:
        node = pending[-1]
        inputs = [] if node.kind in leaves else node.variables()
        missing = [each for each in inputs if each not in ordered]
        if missing:
            pending += missing[::-1]
        else:
            ordered[pending.pop()] = None
    return list(ordered)
