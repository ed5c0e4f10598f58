"""The inputs of an operation that has several, as steps whose axes line up. Constants are among them."""

from collections.abc import Sequence

import numpy as np

from twinrl.core.errors import UnsupportedError
from twinrl.core.foreign.graph import Node
from twinrl.core.layers.basic import Constant
from twinrl.core.layers.joins import Apply
from twinrl.core.ops import Array
from twinrl.interop.native.activations import shortest
from twinrl.interop.native.steps import Step, Steps
from twinrl.interop.native.views import Rows, View

_HIGHEST = float(np.finfo(np.float32).max)
_MASKING = 1e37
"""A number of this size masks, and is no weight."""


def mixes_rows(node: Node) -> UnsupportedError:
    """Return the error for an operation after which a row of the batch depends on more than its own observation."""
    return UnsupportedError(
        f"{node.name} mixes the rows of a batch, or treats them unlike. In twinrl each row stands by itself."
    )


def common_rows(node: Node, views: Sequence[View]) -> Rows:
    """Return where the inputs of `node` have their batch, which must be one place."""
    if any(view.rows != views[0].rows for view in views):
        raise mixes_rows(node)
    return views[0].rows


def one_row(node: Node, constant: Node, rows: Rows, order: Sequence[int]) -> Array:
    """Return what each row of `node` reads of a `constant`, with its axes in `order`."""
    rank = max(-rows.axis, len(constant.shape), *(-axis for axis in order))
    value = constant.value.reshape((1,) * (rank - len(constant.shape)) + constant.shape)
    if value.shape[rows.axis] > 1:
        along_batch = np.moveaxis(value, rows.axis, 0)
        by_row = along_batch.reshape(-1, rows.count, rows.inner, *along_batch.shape[1:])
        if not (by_row == by_row[:, :1]).all():
            raise mixes_rows(node)
        value = np.moveaxis(by_row[:, 0].reshape(-1, *along_batch.shape[1:]), 0, rows.axis)
    shape = [value.shape[axis] for axis in order] or [1]
    return np.moveaxis(value, order, range(len(order))).reshape(shape).astype(np.float64)


def squeezed(value: Array, is_learned: bool) -> Array:
    """Return the smallest array that broadcasts to `value`. Equal weights stay apart, since training parts them."""
    for axis in () if is_learned else range(value.ndim):
        first = value.take([0], axis)
        value = first if (value == first).all() else value
    while value.ndim > 1 and len(value) == 1:
        value = value[0]
    return value


def number(value: float) -> float:
    """Return `value` as an `input` of a layer."""
    return -np.inf if value <= -_HIGHEST else min(shortest(min(value, _HIGHEST)), _HIGHEST)


def constant_step(steps: Steps, constant: Node, value: Array) -> Step:
    """Return the step that gives `value`, which is `one_row` of `constant`."""
    is_learned = constant.settings["learned"]
    is_masked = np.abs(value) > _MASKING
    if is_masked.any():  # A weight is finite, and may be changed a little by a check.
        fill = value[is_masked][0]
        is_kept = value != fill
        rest = constant_step(steps, constant, np.where(is_kept, value, 0.0))
        flags = steps.add(
            Constant(shape=value.shape, learned=False), [], value.shape, {"value": is_kept * 1.0}
        )
        return steps.add(Apply(function="where"), [flags, rest, number(fill)], value.shape)
    layer = Constant(shape=value.shape, learned=is_learned)
    return steps.add(layer, [], value.shape, {"value": value}, constant.place)
