"""A tensor of the source, as a view of the output of one of twinrl's layers.

The two hold the same values, but the source may have its channels first, or its batch in the middle of an axis,
as attention has. A reshape or a transpose of the source changes only the view. A layer that moves values is written
only where the next one needs them in another order, so the transposes around each convolution cancel.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from twinrl.core.layers.shapes import Reshape, Transpose
from twinrl.core.ops import Array, Shape
from twinrl.interop.native.steps import Step, Steps

_BATCH = 0
"""The stride of the run that goes through the rows of the batch."""


class Run(NamedTuple):
    """One factor of an axis: `size` values, which lie `stride` apart in a row of the step's output."""

    size: int
    stride: int


class Rows(NamedTuple):
    """Where a tensor has its batch: `count` rows, along `axis`, where `inner` entries in a row belong to one.

    The axis is counted back from the end, which broadcasting leaves alone.
    """

    count: int  # type: ignore[assignment]
    axis: int
    inner: int = 1


class View(NamedTuple):
    """The tensor whose values `step` holds. Each of its `axes` is a list of runs, the slowest first."""

    step: Step
    axes: tuple[tuple[Run, ...], ...]

    @classmethod
    def of(cls, step: Step, shape: Shape, rows: Rows, order: Sequence[int] | None = None) -> "View":
        """Return the tensor of `shape` whose axes `step` holds in `order`, or else in their own."""
        sizes = row_sizes(shape, rows)
        strides = {}
        stride = 1
        for axis in reversed(range(-len(shape), 0) if order is None else order):
            strides[axis] = stride
            stride *= sizes[axis]
        axes = []
        for axis in range(-len(shape), 0):
            stride = strides.get(axis, 1)
            runs = [Run(sizes[axis], stride)]
            if axis == rows.axis:
                outer = Run(sizes[axis] // rows.inner, stride * rows.inner)
                runs = [outer, Run(rows.count, _BATCH), Run(rows.inner, stride)]
            axes.append(tuple(run for run in runs if run.size > 1))
        return cls(step, tuple(axes))

    @property
    def shape(self) -> Shape:
        return tuple(_size(runs) for runs in self.axes)

    @property
    def rows(self) -> Rows:
        return next(
            Rows(run.size, axis, _size(runs[index + 1 :]))
            for axis, runs in enumerate(self.axes, -len(self.axes))
            for index, run in enumerate(runs)
            if run.stride == _BATCH
        )

    def own_order(self) -> list[int]:
        """Return the `row_axes` in the order in which the step holds them, as far as it has one."""
        axes = row_axes(self.shape, self.rows)
        strides = {axis: max((run.stride for run in self.axes[axis]), default=_BATCH) for axis in axes}
        by_stride = iter(sorted((axis for axis in axes if strides[axis]), key=lambda axis: -strides[axis]))
        return [next(by_stride) if strides[axis] else axis for axis in axes]

    def positions(self, axis: int) -> Array:
        """Return where each entry along `axis` lies in a row of the step's output."""
        found = np.zeros(1, int)
        for run in self.axes[axis]:
            found = (found[:, None] + run.stride * np.arange(run.size)).ravel()
        return found

    def with_features(self, step: Step) -> "View":
        """Return the output of `step`, which has replaced the features along the last axis of both."""
        old, new = self.step.shape[-1], step.shape[-1]
        others = [tuple(Run(run.size, run.stride // old * new) for run in runs) for runs in self.axes[:-1]]
        return View(step, (*others, (Run(new, 1),) * (new > 1)))

    def has_features_last(self) -> bool:
        """Return whether the tensor's last axis is the step's own."""
        size = self.step.shape[-1]
        return _joined(self.axes[-1]) == [Run(size, 1)] * (size > 1)

    def transposed(self, axes: Sequence[int]) -> "View":
        return self._replace(axes=tuple(self.axes[axis] for axis in axes))

    def reshaped(self, steps: Steps, shape: Shape) -> "View | None":
        """Return the tensor in `shape`. None if that cuts through the batch."""
        axes = _regrouped(self.axes, shape)
        if axes is not None:
            return self._replace(axes=axes)
        in_order = View.of(self.arranged(steps, row_axes(self.shape, self.rows)), self.shape, self.rows)
        axes = _regrouped(in_order.axes, shape)
        return None if axes is None else in_order._replace(axes=axes)

    def arranged(self, steps: Steps, order: Sequence[int]) -> Step:
        """Return a step whose rows have the tensor's axes in `order`. An axis that it lacks has the size 1."""
        axes = [
            [run for run in self.axes[axis] if run.stride != _BATCH] if axis >= -len(self.axes) else []
            for axis in order
        ]
        shape = tuple(_size(runs) for runs in axes) or (1,)
        runs = _joined([run for each in axes for run in each])
        if len(runs) < 2:
            return steps.reshaped(self.step, shape)
        if (permutation := _permutation(self.step.shape, axes)) is not None:
            return steps.add(Transpose(axes=tuple(permutation)), [self.step], shape)
        as_held = sorted(runs, key=lambda run: -run.stride)
        layer = Reshape(shape=tuple(run.size for run in as_held), axes=tuple(map(as_held.index, runs)))
        return steps.reshaped(steps.add(layer, [self.step], tuple(run.size for run in runs)), shape)


def row_sizes(shape: Shape, rows: Rows) -> list[int]:
    """Return how many entries along each axis of a tensor belong to one row."""
    return [size // rows.count if axis == rows.axis else size for axis, size in enumerate(shape, -len(shape))]


def row_axes(shape: Shape, rows: Rows) -> list[int]:
    """Return the axes of a tensor, counted back from the end, but for one that holds only the batch."""
    return [axis for axis in range(-len(shape), 0) if axis != rows.axis or shape[axis] > rows.count]


def _size(runs: Sequence[Run]) -> int:
    return math.prod(run.size for run in runs)


def _joined(runs: Sequence[Run]) -> list[Run]:
    """Return `runs` with each two as one, where the first steps over just the whole of the second."""
    joined: list[Run] = []
    for run in runs:
        if joined and run.stride != _BATCH and joined[-1].stride == run.size * run.stride:
            run = Run(joined.pop().size * run.size, run.stride)
        joined.append(run)
    return joined


def _regrouped(axes: Sequence[Sequence[Run]], shape: Shape) -> tuple[tuple[Run, ...], ...] | None:
    """Return the runs of `axes` as axes of `shape`. None if that cuts a run unevenly, or cuts the batch."""
    pending = _joined([run for runs in axes for run in runs])[::-1]
    regrouped = []
    for wanted in shape:
        runs = []
        while wanted > 1:
            run = pending.pop()
            if wanted % run.size:
                if run.size % wanted or run.stride == _BATCH:
                    return None
                pending.append(Run(run.size // wanted, run.stride))
                run = Run(wanted, run.stride * run.size // wanted)
            runs.append(run)
            wanted //= run.size
        regrouped.append(tuple(runs))
    return tuple(regrouped)


def _permutation(held: Shape, axes: Sequence[Sequence[Run]]) -> list[int] | None:
    """Return the transpose that gives `axes` from rows of the shape `held`, if one does."""
    own = [[Run(size, math.prod(held[axis + 1 :]))] * (size > 1) for axis, size in enumerate(held)]
    permutation: list[int] = []
    for runs in axes:
        permutation += [
            axis for axis, each in enumerate(own) if each == _joined(runs) and axis not in permutation
        ][:1]
    return permutation if len(permutation) == len(axes) == len(held) else None
