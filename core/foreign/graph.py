"""What a network computed in one call, as a graph of operations that holds their values.

Layers have twinrl's own layouts: channels are last, and weights are canonical. A framework's other layouts
become moves around the layer.

| kind | settings | gives |
|---|---|---|
| `input` | `position` | one array of the observation |
| `constant` | `learned` | what does not depend on the observation; `learned` if it comes from a weight that trains |
| `reshape`, `transpose`, `concat` | `shape`; `axes`; `axis` | as in NumPy |
| `take` | `axis`, `indices` | the entries along one axis, with zeros where an index is `ZERO` |
| `pointwise` | `function` | a function of its inputs, value by value |
| `dense` | | along the last axis |
| `matmul` | | the product of two inputs that each have two axes or more |
| `attention` | `scale` | from queries, keys, values, and perhaps a bias of the scores |
| `conv1d`, `conv2d` | `stride`, `padding`, `dilation`, `groups` | `padding` is `(before, after)` for each axis |
| `max_pool`, `avg_pool` | `kernel`, `stride`, `padding` | over images; padding never counts |
| `layer_norm`, `rms_norm`, `batch_norm` | `epsilon`; `momentum` | along the last axis |
| `group_norm` | `groups`, `epsilon` | |
| `mean`, `sum`, `max`, `min` | `axes` | |
| `dropout` | `rate` | its input, as in evaluation mode |
| `embedding`, `one_hot`, `lstm`, `gru` | | |
| `softmax`, `log_softmax`, `cumsum` | | along the last axis |
| `unknown` | | anything else; `operation` says what |
"""

from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.graph.ordering import inputs_first
from twinrl.core.ops import Array

MOVES = ("reshape", "transpose", "take", "concat")
BRANCH = "a branch on the values of a tensor, as by `if` or `item()`,"
"""The `operation` of the unknown node in which the output of such a network ends."""


class Place(NamedTuple):
    """Where an operation ran.

    Attributes:
        name: The layer's name in its network. It is empty in the network's own `forward` or `call`.
        owner: Equal for two operations of one and the same layer, even in two networks.
        within: If it has no `name`, that of the block of layers in whose own `forward` it ran.
    """

    name: str = ""
    owner: Hashable = None
    within: str = ""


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


def constant(value: object, weight: Place | None = None) -> Node:
    """Return the node of a constant. `weight` is the place of the trainable weight that it comes from, if any."""
    return Node(
        "constant", np.asarray(value), place=weight or Place(), settings={"learned": weight is not None}
    )


def in_order(outputs: Iterable[Node], leaves: Collection[str] = ()) -> list[Node]:
    """Return `outputs` and all that they depend on, each after its inputs, and with no constants.

    Args:
        outputs: Where the search starts.
        leaves: The kinds of node whose inputs are left out.
    """
    return inputs_first(outputs, lambda node: [] if node.kind in leaves else node.variables())
