"""Layers that only move values. An axis is counted from 0 without the batch axis, or from -1 at the end."""

import math
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from twinrl.core.errors import SpecError
from twinrl.core.graph.call import Call
from twinrl.core.graph.layer import (
    LAYERS,
    BuiltLayer,
    Join,
    Layer,
    check_input_count,
    check_row_size,
    flatten,
)
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Shape, Tensor
from twinrl.core.specs.options import Count, Integer, Size

MAX_RANK = 8


def axis_of(axis: int, shape: Shape) -> int:
    """Return `axis` counted from 0, if rows of `shape` have it."""
    if not -len(shape) <= axis < len(shape):
        raise SpecError(
            f"the shape {shape} that reaches it has no axis {axis}. The batch axis does not count."
        )
    return axis % len(shape)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return check_row_size((*shape[:axis], size, *shape[axis + 1 :]))


@LAYERS.register("flatten")
class Flatten(Layer):
    """Makes each row a vector. Images are flattened with their channels last."""

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        return lambda call, x: flatten(call, x, shape), (math.prod(shape),)


@LAYERS.register("reshape")
class Reshape(Layer):
    """Gives each row the `shape`, and then puts its axes in the order `axes`."""

    shape: Annotated[tuple[Size, ...], Field(min_length=1, max_length=MAX_RANK)]
    axes: tuple[Count, ...] | None = None
    """Left out, they stay in order."""

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        if math.prod(self.shape) != math.prod(shape):
            raise SpecError(
                f"cannot reshape its input {shape} to {self.shape}: they hold different numbers of values."
            )
        if self.axes is None:
            return lambda call, x: call.ops.reshape(x, (-1, *self.shape)), self.shape
        transpose, output_shape = Transpose(axes=self.axes).build(scope, self.shape)
        return lambda call, x: transpose(call, call.ops.reshape(x, (-1, *self.shape))), output_shape


@LAYERS.register("transpose")
class Transpose(Layer):
    """Puts the axes of each row in the order `axes`."""

    axes: tuple[Count, ...]

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        if sorted(self.axes) != list(range(len(shape))):
            raise SpecError(f"axes must list each number from 0 to {len(shape) - 1} once, got {self.axes}.")
        with_batch_axis = (0, *(axis + 1 for axis in self.axes))
        return lambda call, x: call.ops.transpose(x, with_batch_axis), tuple(
            shape[axis] for axis in self.axes
        )


@LAYERS.register("slice")
class Slice(Layer):
    """Keeps `start:stop:step` along `axis`, as Python does. The axis stays, even with one entry."""

    axis: Integer = -1
    start: Integer = 0
    stop: Integer | None = None
    step: Size = 1

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        axis = axis_of(self.axis, shape)
        kept = range(shape[axis])[self.start : self.stop : self.step]
        if not kept or max(abs(self.start), abs(self.stop or 0)) > shape[axis]:
            raise SpecError(
                f"{self.start}:{self.stop} is no part of the {shape[axis]} entries along axis {axis}."
            )
        index = (*[slice(None)] * (axis + 1), slice(kept.start, kept.stop, min(kept.step, shape[axis])))
        return lambda call, x: x[index], _resized(shape, axis, len(kept))


@LAYERS.register("take")
class Take(Layer):
    """Gives the entries at `indices` along `axis`. They may come in any order, and more than once."""

    indices: Annotated[tuple[Count, ...], Field(min_length=1)]
    axis: Integer = -1

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        axis = axis_of(self.axis, shape)
        if max(self.indices) >= shape[axis]:
            raise SpecError(
                f"the index {max(self.indices)} is past the {shape[axis]} entries along axis {axis}."
            )

        def forward(call: Call, x: Tensor) -> Tensor:
            return call.ops.take(x, call.ops.asarray(self.indices, "int"), axis + 1)

        return forward, _resized(shape, axis, len(self.indices))


@LAYERS.register("broadcast")
class Broadcast(Layer):
    """Repeats each row along its axes of size 1, so that it has `shape`."""

    shape: Annotated[tuple[Size, ...], Field(min_length=1, max_length=MAX_RANK)]

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        fits = len(shape) == len(self.shape) and all(
            a in (1, b) for a, b in zip(shape, self.shape, strict=True)
        )
        if not fits:
            raise SpecError(
                f"cannot repeat its input {shape} to {self.shape}: only an axis of size 1 can grow."
            )

        def forward(call: Call, x: Tensor) -> Tensor:
            return call.ops.broadcast_to(x, (call.ops.shape(x)[0], *self.shape))

        return forward, check_row_size(self.shape)


@LAYERS.register("pad")
class Pad(Layer):
    """Adds zeros `before` and `after` the entries along `axis`."""

    axis: Integer = -1
    before: Count = 0
    after: Count = 0

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        axis = axis_of(self.axis, shape)
        output_shape = _resized(shape, axis, self.before + shape[axis] + self.after)
        as_image = (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))

        def forward(call: Call, x: Tensor) -> Tensor:
            ops = call.ops
            padded = ops.pad_image(ops.reshape(x, (-1, *as_image)), (0, 0), (self.before, self.after))
            return ops.reshape(padded, (-1, *output_shape))

        return forward, output_shape


@LAYERS.register("concat")
class Concat(Join):
    """Joins its inputs along `axis`. Their other sizes must be equal."""

    axis: Integer = -1

    def join(self, scope: Scope, shapes: Sequence[Shape]) -> BuiltLayer:
        check_input_count(shapes, 2)
        axis = axis_of(self.axis, shapes[0])
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
            raise SpecError(
                f"the shapes {' and '.join(map(str, shapes))} do not join along axis {axis}, since they differ "
                "along another. Flatten or reshape them first."
            )
        output_shape = _resized(shapes[0], axis, sum(shape[axis] for shape in shapes))
        return lambda call, xs: call.ops.concat(xs, axis + 1), output_shape
