"""One array of a space: its shape, its range, and its encoding as floats."""

import math
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import SpecError
from twinrl.core.ops import Array, Kind, Ops, Shape, Tensor, is_floating
from twinrl.core.spaces.tree import Path, Space, dotted

MAX_WIDTH = 100_000_000
Compact: TypeAlias = Any
"""An array, or one Python number in place of an array whose entries are all equal."""


def compact(values: Array) -> Compact:
    """Return one Python number if all of `values` are equal, since that costs no tensor. Else return `values`."""
    if values.size and np.all(values == values.flat[0]):
        return values.flat[0].item()
    return values


def constant(ops: Ops, value: Compact, kind: Kind = "float") -> Tensor:
    """Return a result of `compact` in a form that combines with a tensor of `kind`."""
    return value if isinstance(value, (int, float)) else ops.asarray(value, kind)


class Field:
    """One array of a space: a `Box`, `Discrete`, `MultiDiscrete` or `MultiBinary` leaf.

    Attributes:
        name: Its dotted name, such as `obs.camera`.
        path: Where it is in the whole space.
        length: Inside a `Sequence`, the field that holds the true number of items. Otherwise None.
        leaf_shape: The shape of one value of the leaf, and `size` the number of its components.
        shape: The shape of one row: `leaf_shape`, after the padded length inside a `Sequence`.
        discrete: Whether it is a `Discrete` or a `MultiDiscrete`.
        binary: Whether it is a `MultiBinary`.
        low: The lowest value of each component, and `compact_low` the same made compact. Likewise `high`.
        filler: A value within the bounds, which stands in for padding.
        counts: For a discrete leaf, how many choices each component has. Otherwise it is empty.
        expected: For a discrete or binary leaf, how an error describes a right value.
        width: The number of floats that `encode` gives.
        scaled: Whether it is a `uint8` image, which `scale` brings to [0, 1].
        centre: For a `Box` of actions, the middle of its bounds, and `radius` half of their distance.
        log_radii: For a `Box` of actions, the log of each radius, and `log_radius` their sum.
    """

    def __init__(self, root: str, path: Path, space: Space, length: "Field | None" = None) -> None:
        """`root` is what the whole space is called: `obs` or `action`."""
        self.name = dotted(root, path)
        self.path = path
        self.space = space
        self.length = length
        if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            remedy = (
                "" if root == "action" else " To leave it out, give it `ignore` in a multi_input encoder."
            )
            raise SpecError(f"{self.name}: {type(space).__name__} spaces are not supported here.{remedy}")

        self.leaf_shape: Shape = tuple(int(size) for size in space.shape or ())
        self.shape: Shape = (length.compact_high, *self.leaf_shape) if length else self.leaf_shape
        self.size = math.prod(self.leaf_shape)
        if self.size == 0:
            raise SpecError(f"{self.name}: the shape {self.leaf_shape} holds no values.")
        self.dtype = np.dtype(space.dtype)
        self.discrete = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        self.binary = isinstance(space, spaces.MultiBinary)

        self.low, self.high = _bounds(space)
        self.compact_low: Compact = compact(self.low)
        self.compact_high: Compact = compact(self.high)
        self._starts_at_zero = isinstance(self.compact_low, int) and self.compact_low == 0
        self.filler = compact(np.asarray(np.clip(0.0, self.low, self.high), np.float64))
        self.counts: tuple[int, ...] = ()
        if self.discrete:
            self.counts = tuple((self.high - self.low + 1).ravel().tolist())
        self.expected = ""
        if self.discrete or self.binary:
            self.expected = f"a whole number from {self.compact_low} to {self.compact_high}"

        self.width = sum(self.counts) or self.size
        values_per_row = math.prod(self.shape) * max(self.counts, default=1)
        if values_per_row > MAX_WIDTH:
            raise SpecError(f"{self.name}: {values_per_row:,} values is over the limit of {MAX_WIDTH:,}.")

        self.scaled = isinstance(space, spaces.Box) and self.dtype == np.uint8 and len(self.leaf_shape) > 1
        if self.scaled:
            self._span = compact(np.maximum(self.high.astype(np.float64) - self.low, 1))
        if root == "action" and isinstance(space, spaces.Box):
            self._measure_box()
        if len(self.counts) > 1:
            self._plan_one_hot()

    def _measure_box(self) -> None:
        self._float_low = np.asarray(self.low, np.float64)
        self._float_high = np.asarray(self.high, np.float64)
        # Infinite bounds give NaNs here, and only bounded components are used.
        with np.errstate(all="ignore"):
            radius = (self._float_high - self.low) / 2
            self.centre = compact(self.low + radius)
            self.radius = compact(radius)
            log_radii = np.log(radius)
            self.log_radii = compact(log_radii)
            self.log_radius = float(log_radii.sum())

    def _plan_one_hot(self) -> None:
        """Note, for each column of the one-hot encoding, its component and the value that makes it 1."""
        self._column_component = np.repeat(np.arange(self.size), self.counts)
        first_columns = np.cumsum([0, *self.counts[:-1]])
        self._column_value = (
            np.arange(self.width) + (self.low.ravel() - first_columns)[self._column_component]
        )

    def index(self, ops: Ops, x: Tensor) -> Tensor:
        """Return the discrete values `x [..., *leaf_shape]` as ints counted from 0."""
        x = ops.cast(x, "int")
        return x if self._starts_at_zero else x - constant(ops, self.compact_low, "int")

    def value(self, ops: Ops, index: Tensor) -> Tensor:
        """Return the discrete values that `index`, counted from 0, stands for."""
        return index if self._starts_at_zero else index + constant(ops, self.compact_low, "int")

    def outside(self, ops: Ops, x: Tensor) -> Tensor:
        """Return booleans in the shape of `x`: true where a value is no choice of this discrete or binary leaf."""
        whole = ops.cast(x, "int")
        bad = (whole < constant(ops, self.compact_low, "int")) | (
            whole > constant(ops, self.compact_high, "int")
        )
        if is_floating(x):
            bad = bad | (ops.floor(x) != x)
        return bad

    def scale(self, ops: Ops, x: Tensor) -> Tensor:
        """Return `x` as floats of the same shape. A `uint8` image goes from its bounds to [0, 1]."""
        x = ops.cast(x)
        if not self.scaled:
            return x
        if not self._starts_at_zero:
            x = x - constant(ops, self.compact_low)
        return x / constant(ops, self._span)

    def encode(self, ops: Ops, x: Tensor, scale: bool = True) -> Tensor:
        """Return `x [N, *leaf_shape]` as floats `[N, width]`: one-hot if it is discrete, and else flattened.

        With `scale`, a `uint8` image is scaled to [0, 1].
        """
        if self.discrete and self.size > 1:
            components = ops.reshape(ops.cast(x, "int"), (-1, self.size))
            by_column = ops.take(components, ops.asarray(self._column_component, "int"), axis=1)
            return ops.cast(by_column == ops.asarray(self._column_value, "int"))
        if self.discrete:
            x = ops.one_hot(self.index(ops, x), self.width)
        else:
            x = self.scale(ops, x) if scale else ops.cast(x)
        return x if len(x.shape) == 2 else ops.reshape(x, (-1, self.width))

    def nearest(self, ops: Ops, x: Tensor) -> Tensor:
        """Return the points of a `Box` of actions that are nearest to `x`, as floats on any backend."""
        if self.dtype.kind != "f":
            x = ops.floor(x + 0.5)
        return ops.clip(x, ops.asarray(self._float_low), ops.asarray(self._float_high))

    def clip_to_space(self, x: Array) -> Array:
        """Return the values of the space that are nearest to the array `x`, in the space's dtype."""
        if self.discrete or self.binary:
            return x.astype(self.dtype, copy=False)
        if self.dtype.kind != "f":
            rounded = np.floor(x.astype(np.float64) + 0.5)
            # float64 rounds the bounds of int64 outwards, where a cast would wrap around.
            x = np.clip(rounded, np.maximum(self.low, -(2.0**62)), 2.0**62)
        return np.asarray(np.minimum(np.maximum(x, self.low), self.high), self.dtype)


def _bounds(
    space: "spaces.Box | spaces.Discrete[Any] | spaces.MultiDiscrete | spaces.MultiBinary",
) -> tuple[Array, Array]:
    """Return the lowest and the highest value of each component."""
    if isinstance(space, spaces.Box):
        return np.asarray(space.low), np.asarray(space.high)
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, np.int64), np.ones(space.shape, np.int64)
    low = np.asarray(space.start, np.int64)
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return low, np.asarray(low + np.asarray(counts, np.int64) - 1)
