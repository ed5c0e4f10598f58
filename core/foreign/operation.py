"""One call that a backend has seen a network make, and the nodes that it may turn out to be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from twinrl.core.foreign.graph import Node, Place
from twinrl.core.foreign.moves import axes_moved, rearranged, reshaped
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
        last = range(-len(axes), 0)

        def merged(shape: Sequence[int]) -> tuple[int, ...]:
            return (*shape[: last[0]], math.prod(shape[last[0] :]))

        x = axes_moved(self.x, axes, last)
        y = np.moveaxis(self.value, axes, last)
        inputs = (reshaped(x, merged(x.shape)),)
        layer = Node(kind, y.reshape(merged(y.shape)), inputs, self.place, self.name, settings, weights or {})
        return axes_moved(reshaped(layer, y.shape), last, axes)

    def as_move(self, index: Array, source: Node | None = None) -> Node:
        """Return it as the moves that give `index` for the `positions` of `source`, which is by default `x`."""
        moved = rearranged(source or self.x, index, self.place, self.name)
        return moved or self.unknown("an order that mixes the rows of a batch")

    def product(self, left: Node, right: Node) -> Node:
        """Return `left @ right`, as NumPy means it. With one fixed matrix on the right, that is a dense layer."""
        is_the_call = self.inputs == [left, right]
        value = self.value if is_the_call else left.value @ right.value
        rows = reshaped(left, (1, *left.shape)) if len(left.shape) == 1 else left
        columns = reshaped(right, (*right.shape, 1)) if len(right.shape) == 1 else right
        if columns.kind == "constant" and math.prod(columns.shape[:-2]) == 1:
            kernel = columns.value.reshape(columns.shape[-2:])
            y = value.reshape(*rows.shape[:-1], -1)
            place = columns.place if columns.place.name and not self.place.name else self.place
            return reshaped(Node("dense", y, (rows,), place, self.name, {}, {"kernel": kernel}), value.shape)
        leading = np.broadcast_shapes(rows.shape[:-2], columns.shape[:-2])
        y = value.reshape(*leading, rows.shape[-2], columns.shape[-1])
        return reshaped(Node("matmul", y, (rows, columns), self.place, self.name), value.shape)

    def pointwise(self, function: str, *operands: Node, value: Array | None = None) -> Node:
        """Return it as a `function` of `operands`. With a `value`, return a step on the way that gives that."""
        return Node(
            "pointwise",
            self.value if value is None else value,
            operands,
            self.place,
            self.name,
            {"function": function},
        )

    def unknown(self, detail: str = "") -> Node:
        """Return it as what twinrl lacks. `detail` is the option that makes it so."""
        operation = f"{self.name} with {detail}" if detail else self.name
        return Node("unknown", self.value, tuple(self.inputs), self.place, operation)
