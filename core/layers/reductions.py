"""Layers that work across the entries of an axis: pooling along any axes, running sums, and the softmax."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from twinrl.core.errors import SpecError
from twinrl.core.graph.call import Call
from twinrl.core.graph.layer import LAYERS, BuiltLayer, Join, Layer, check_input_count
from twinrl.core.graph.scope import Scope
from twinrl.core.layers.shapes import axis_of
from twinrl.core.ops import Ops, Shape, Tensor
from twinrl.core.specs.options import AnyCase, Integer


@LAYERS.register("reduce")
class Reduce(Join):
    """The mean, sum or maximum over `axes`. A second input is a mask over the first's leading axes.

    Where the mask is 0, an entry does not count. If none counts, the result is 0.
    """

    function: Annotated[Literal["mean", "sum", "max"], AnyCase] = "mean"
    axes: Annotated[tuple[Integer, ...], Field(min_length=1)] | None = None
    """Left out, they are all but the last: the tokens of a sequence, or the pixels of an image."""
    keepdims: bool = False

    def join(self, scope: Scope, shapes: Sequence[Shape]) -> BuiltLayer:
        check_input_count(shapes, 1, 2)
        shape, mask_shape = shapes[0], shapes[-1]
        axes = {axis_of(axis, shape) for axis in self.axes or range(len(shape) - 1)}
        if not axes:
            raise SpecError(
                f"the shape {shape} that reaches it has only features. To reduce those, give axes: [-1]."
            )
        if shape[: len(mask_shape)] != mask_shape:
            raise SpecError(f"the mask's shape {mask_shape} must be the start of its input's, {shape}.")
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        dropped = tuple(size for axis, size in enumerate(shape) if axis not in axes)
        output_shape = kept if self.keepdims else dropped or (1,)
        over = tuple(axis + 1 for axis in sorted(axes))
        scope.add_to_summary(self.function, output_shape)

        def forward(call: Call, xs: Sequence[Tensor]) -> Tensor:
            ops = call.ops
            if len(xs) == 1:
                reduced = self._over_all(ops, xs[0], over)
            else:
                counts = ops.reshape(xs[1], (-1, *mask_shape, *[1] * (len(shape) - len(mask_shape)))) != 0
                reduced = self._over_masked(ops, xs[0], counts, over)
            return ops.reshape(reduced, (-1, *output_shape))

        return forward, output_shape

    def _over_all(self, ops: Ops, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        if self.function == "max":
            return ops.max(x, axes, keepdims=True)
        return (ops.mean if self.function == "mean" else ops.sum)(x, axes, keepdims=True)

    def _over_masked(self, ops: Ops, x: Tensor, counts: Tensor, axes: tuple[int, ...]) -> Tensor:
        reduced = self._over_all(
            ops, ops.where(counts, x, ops.lowest if self.function == "max" else 0.0), axes
        )
        share = ops.mean(ops.cast(counts), axes, keepdims=True)
        if self.function == "mean":
            return reduced / ops.where(share > 0, share, 1.0)
        return ops.where(share > 0, reduced, 0.0)


@LAYERS.register("cumsum")
class Cumsum(Layer):
    """The running sum along `axis`."""

    axis: Integer = -1

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        axis = axis_of(self.axis, shape) + 1
        return lambda call, x: call.ops.cumsum(x, axis), shape


@LAYERS.register("softmax")
class Softmax(Layer):
    """The softmax along the last axis, or with `log` its logarithm."""

    log: bool = False

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        return lambda call, x: call.ops.log_softmax(x) if self.log else call.ops.softmax(x), shape
