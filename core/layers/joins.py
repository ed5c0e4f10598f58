"""Layers that combine tensors: sums, products, gates and other functions, and matrix products."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Annotated, Literal, TypeAlias

import numpy as np

from twinrl.core.errors import SpecError
from twinrl.core.graph.activations import ACTIVATIONS, Activation
from twinrl.core.graph.call import Call
from twinrl.core.graph.layer import LAYERS, BuiltLayer, Join, check_input_count, check_row_size
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Ops, Shape, Tensor
from twinrl.core.specs.options import AnyCase


def joint_shape(shapes: Sequence[Shape]) -> Shape:
    """Return the shape to which rows of `shapes` broadcast, lined up at their last axes as in NumPy."""
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(shape) for shape in shapes if shape)
        raise SpecError(
            f"the shapes {listed} do not join. From the last axis back, their sizes must be equal or 1."
        ) from None
    return check_row_size(shape)


def with_rank(ops: Ops, x: Tensor, shape: Shape, rank: int) -> Tensor:
    """Return `x [N, *shape]` with axes of size 1 after the batch axis, so that its rows have `rank` axes."""
    return x if len(shape) == rank else ops.reshape(x, (-1, *[1] * (rank - len(shape)), *shape))


def _value_by_value(function: Callable[..., Tensor], shapes: Sequence[Shape]) -> BuiltLayer:
    """Return the layer that gives `function(ops, *xs)`, for inputs that broadcast."""
    output_shape = joint_shape(shapes)

    def forward(call: Call, xs: Sequence[Tensor]) -> Tensor:
        ops = call.ops
        operands = [
            with_rank(ops, x, shape, len(output_shape))
            if shape
            else ops.asarray(min(max(x, ops.lowest), -ops.lowest))
            for x, shape in zip(xs, shapes, strict=True)
        ]
        return function(ops, *operands)

    return forward, output_shape


@LAYERS.register("add")
class Add(Join):
    """The sum of its inputs."""

    takes_numbers = True

    def join(self, scope: Scope, shapes: Sequence[Shape]) -> BuiltLayer:
        check_input_count(shapes, 2)
        return _value_by_value(lambda ops, *xs: functools.reduce(operator.add, xs), shapes)


@LAYERS.register("multiply")
class Multiply(Join):
    """The product of its inputs, value by value."""

    takes_numbers = True

    def join(self, scope: Scope, shapes: Sequence[Shape]) -> BuiltLayer:
        check_input_count(shapes, 2)
        return _value_by_value(lambda ops, *xs: functools.reduce(operator.mul, xs), shapes)


@LAYERS.register("gate")
class Gate(Join):
    """Gives `x * activation(gate)`. The two are its inputs, or the halves of one input's last axis, as in a GLU."""

    activation: Activation = "sigmoid"

    def join(self, scope: Scope, shapes: Sequence[Shape]) -> BuiltLayer:
        check_input_count(shapes, 1, 2)
        activate = ACTIVATIONS[self.activation]
        if len(shapes) == 2:
            return _value_by_value(lambda ops, x, gate: x * activate(ops, gate), shapes)
        *positions, size = shapes[0]
        if size % 2:
            raise SpecError(
                f"cannot halve the {size} features that reach it. Give it an even number, or two inputs."
            )

        def forward(call: Call, xs: Sequence[Tensor]) -> Tensor:
            x, gate = call.ops.split(xs[0], [size // 2] * 2)
            return x * activate(call.ops, gate)

        return forward, (*positions, size // 2)


def _floor(ops: Ops, x: Tensor) -> Tensor:
    """Its slope is 0. TensorFlow's own has none at all."""
    return ops.floor(ops.stop_gradient(x))


Function: TypeAlias = Literal[
    "abs", "exp", "log", "sqrt", "sin", "cos", "erf", "floor", "trunc", "subtract", "divide", "power", "maximum",
    "minimum", "equal", "not_equal", "greater", "greater_equal", "less", "less_equal", "where",
]  # fmt: skip
JUMPS = ("floor", "trunc", "equal", "not_equal", "greater", "greater_equal", "less", "less_equal")
"""The functions whose result can change by 1 with the last digit of their input."""
_FUNCTIONS: dict[Function, tuple[int, Callable[..., Tensor]]] = {
    "abs": (1, lambda ops, x: ops.abs(x)),
    "exp": (1, lambda ops, x: ops.exp(x)),
    "log": (1, lambda ops, x: ops.log(x)),
    "sqrt": (1, lambda ops, x: ops.sqrt(x)),
    "sin": (1, lambda ops, x: ops.sin(x)),
    "cos": (1, lambda ops, x: ops.cos(x)),
    "erf": (1, lambda ops, x: ops.erf(x)),
    "floor": (1, _floor),
    "trunc": (1, lambda ops, x: ops.where(x < 0, -_floor(ops, -x), _floor(ops, x))),
    "subtract": (2, lambda ops, a, b: a - b),
    "divide": (2, lambda ops, a, b: a / b),
    "power": (2, lambda ops, a, b: a**b),
    "maximum": (2, lambda ops, a, b: ops.maximum(a, b)),
    "minimum": (2, lambda ops, a, b: ops.minimum(a, b)),
    "equal": (2, lambda ops, a, b: ops.cast(a == b)),
    "not_equal": (2, lambda ops, a, b: ops.cast(a != b)),
    "greater": (2, lambda ops, a, b: ops.cast(a > b)),
    "greater_equal": (2, lambda ops, a, b: ops.cast(a >= b)),
    "less": (2, lambda ops, a, b: ops.cast(a < b)),
    "less_equal": (2, lambda ops, a, b: ops.cast(a <= b)),
    "where": (3, lambda ops, flags, a, b: ops.where(flags != 0, a, b)),
}
"""The number of inputs of each function, and `function(ops, *inputs)`."""


@LAYERS.register("apply")
class Apply(Join):
    """Applies a `function` value by value. It is named as in NumPy, and a comparison gives 1 or 0."""

    takes_numbers = True

    function: Annotated[Function, AnyCase]

    def join(self, scope: Scope, shapes: Sequence[Shape]) -> BuiltLayer:
        count, function = _FUNCTIONS[self.function]
        check_input_count(shapes, count, count)
        scope.add_to_summary(self.function, joint_shape(shapes))
        return _value_by_value(function, shapes)


def broadcast_leading(ops: Ops, x: Tensor, shape: Shape, leading: Shape) -> Tensor:
    """Return the matrices `x [N, *shape]` as `[N, *leading, rows, columns]`. Not every runtime's product does so."""
    x = with_rank(ops, x, shape, len(leading) + 2)
    if math.prod(shape[:-2]) == math.prod(leading):
        return x
    return ops.broadcast_to(x, (ops.shape(x)[0], *leading, *shape[-2:]))


@LAYERS.register("matmul")
class Matmul(Join):
    """The matrix product of two inputs, `(..., m, k)` and `(..., k, n)`. Their leading axes broadcast."""

    def join(self, scope: Scope, shapes: Sequence[Shape]) -> BuiltLayer:
        check_input_count(shapes, 2, 2)
        left, right = shapes
        if min(len(left), len(right)) < 2 or left[-1] != right[-2]:
            raise SpecError(
                f"the shapes {left} and {right} do not join: it takes (..., m, k) and (..., k, n)."
            )
        leading = joint_shape([left[:-2], right[:-2]])

        def forward(call: Call, xs: Sequence[Tensor]) -> Tensor:
            ops = call.ops
            return broadcast_leading(ops, xs[0], left, leading) @ broadcast_leading(
                ops, xs[1], right, leading
            )

        return forward, check_row_size((*leading, left[-2], right[-1]))
