"""One call that a backend has seen a network make, and the nodes that it may turn out to be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from twinrl.core.foreign.graph import Node, Place, rearranged
from twinrl.core.ops import Array


@dataclass
class Operation:
    """A call of a layer or of an operator. `graph.py` lists the kinds of node, and their settings.

    Attributes:
        name: What its framework calls it.
        inputs: The nodes of its tensors. The first is the data.
        value: Its first result.
        place: Where it ran.
    """

    name: str
    inputs: list[Node]
    value: Array
    place: Place

    @property
    def x(self) -> Node:
        return self.inputs[0]

    def has_fixed_weights(self) -> bool:
        """Return whether only its first input depends on the observation."""
        return all(node.kind == "constant" for node in self.inputs[1:])

    def as_layer(self, kind: str, weights: dict[str, Array] | None = None, **settings: object) -> Node:
        """Return it as a layer whose input and output are in twinrl's layout already."""
        return Node(kind, self.value, (self.x,), self.place, self.name, settings, weights or {})

    def along(
        self, axes: Sequence[int], kind: str, weights: dict[str, Array] | None = None, **settings: object
    ) -> Node:
        """Return it as a layer that reads its features or channels along `axes`, and gives them there.

        Around the layer's own node, those axes are moved to the end and merged, and then put back.
        """
        last = list(range(-len(axes), 0))

        def features_last(array: Array) -> Array:
            moved = np.moveaxis(array, axes, last)
            return moved.reshape(*moved.shape[: last[0]], math.prod(moved.shape[last[0] :]))

        x = rearranged(self.x, features_last)
        layer = Node(kind, features_last(self.value), (x,), self.place, self.name, settings, weights or {})
        unmerged = np.moveaxis(self.value, axes, last).shape
        return rearranged(layer, lambda array: np.moveaxis(array.reshape(unmerged), last, axes))

    def pointwise(self, function: str, *operands: Node) -> Node:
        return Node("pointwise", self.value, operands, self.place, self.name, {"function": function})

    def unknown(self, detail: str = "") -> Node:
        """Return it as what twinrl lacks. `detail` is the option that makes it so."""
        operation = f"{self.name} with {detail}" if detail else self.name
        return Node("unknown", self.value, tuple(self.inputs), self.place, operation)
