"""Several networks of one shape, with independent weights, that run side by side as batched products.

Each weight has a leading axis of `E` members. So has each activation, unless there is only one member.
"""

import functools
from collections.abc import Sequence

import numpy as np

from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.initializers import Initializer
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Array, Shape, Tensor


class _ForEachMember(Initializer):
    """Draws each member's kernel as if it stood alone."""

    def draw(self, rng: np.random.Generator, shape: Shape) -> Array:
        members, *kernel_shape = shape
        draw_one = super().draw
        return np.stack([draw_one(rng, tuple(kernel_shape)) for _ in range(members)])


def build_ensemble(
    scope: Scope,
    members: int,
    inputs: int,
    hidden: Sequence[int],
    activation: str,
    layer_norm: bool,
    init: Initializer,
) -> Forward:
    """Declare MLPs that each give one number, and return them as one function from `[N, inputs]` to `[N, E]`.

    Args:
        scope: Their place.
        members: How many there are, `E`.
        inputs: The width of the input, which all share.
        hidden: The size of each hidden layer.
        activation: The name of the activation after each of those.
        layer_norm: Whether a layer norm comes between each hidden layer and its activation.
        init: The initialiser of one member's kernels.
    """
    dense = functools.partial(_dense, members)
    make_norm = functools.partial(_layer_norm, members)
    body, width = scope.hidden(inputs, hidden, activation, init, layer_norm, dense, make_norm=make_norm)
    output = dense(scope, "output", width, 1, init)

    def forward(call: Call, x: Tensor) -> Tensor:
        ops = call.ops
        if members > 1:
            x = ops.broadcast_to(x[None], (members, ops.shape(x)[0], inputs))
        x = output(call, body(call, x))
        if members > 1:
            return ops.transpose(ops.reshape(x, (members, -1)), (1, 0))
        return x

    return forward


def _dense(members: int, scope: Scope, name: str, inputs: int, outputs: int, init: Initializer) -> Forward:
    """Declare a linear layer from `[E, N, inputs]` to `[E, N, outputs]`."""
    scope = scope.child(name)
    kernel = scope.weight("kernel", (members, inputs, outputs), _ForEachMember(**dict(init)))
    bias = scope.weight("bias", (members, outputs))
    scope.add_to_summary("dense", (members, outputs))
    if members > 1:
        return lambda call, x: x @ kernel(call) + bias(call)[:, None]

    def sole_member(call: Call, x: Tensor) -> Tensor:
        """A plain layer is one operation, and so faster than a batched product and a sum."""
        matrix = call.ops.reshape(kernel(call), (inputs, outputs))
        return call.ops.linear(x, matrix, call.ops.reshape(bias(call), (outputs,)))

    return sole_member


def _layer_norm(members: int, scope: Scope, name: str, size: int, epsilon: float) -> Forward:
    """Declare a layer norm over the last axis of `[E, N, size]`."""
    scope = scope.child(name)
    scale = scope.weight("scale", (members, size), 1.0)
    offset = scope.weight("offset", (members, size))
    scope.add_to_summary("layer_norm", (members, size))

    def forward(call: Call, x: Tensor) -> Tensor:
        zeros = call.ops.zeros((size,))
        standardized = call.ops.layer_norm(x, zeros + 1.0, zeros, epsilon)
        if members > 1:
            return standardized * scale(call)[:, None] + offset(call)[:, None]
        return standardized * scale(call) + offset(call)

    return forward
