"""One array of a space: its shape, its range, and its encoding as floats."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import SpecError
from twinrl.core.ops import Array, Ops, Shape, Tensor
from twinrl.core.spaces.tree import Path, Space, dotted

MAX_WIDTH = 100_000_000


def compact(values: Array) -> Any:
    """One Python number if all of `values` are the same: it costs no tensor."""
    return values.flat[0].item() if values.size and np.all(values == values.flat[0]) else values


def constant(ops: Ops, value: Any, kind: Any = "float") -> Tensor:
    """The result of `compact`, ready to combine with a tensor."""
    return value if isinstance(value, (int, float)) else ops.asarray(value, kind)


class Field:
    """A `Box`, `Discrete`, `MultiDiscrete` or `MultiBinary` leaf.

    Inside a `Sequence`, `shape` starts with the padded length, and `length` is the field that holds the true one.
    """

    lowest: Any
    highest: Any

    def __init__(self, root: str, path: Path, space: Space, length: "Field | None" = None) -> None:
        self.name, self.path, self.space, self.length = dotted(root, path), path, space, length
        if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            remedy = (
                " To leave it out, give it `ignore` in a multi_input encoder." if root != "action" else ""
            )
            raise SpecError(f"{self.name}: {type(space).__name__} spaces are not supported here.{remedy}")
        self.leaf_shape: Shape = tuple(int(size) for size in space.shape or ())
        self.shape: Shape = (length.highest, *self.leaf_shape) if length else self.leaf_shape
        self.dtype = np.dtype(space.dtype)
        self.size = math.prod(self.leaf_shape)
        if self.size == 0:
            raise SpecError(f"{self.name}: the shape {self.leaf_shape} holds no values.")
        self.discrete = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        self.binary = isinstance(space, spaces.MultiBinary)
        self.low, self.high = _bounds(space)
        self.lowest, self.highest = compact(self.low), compact(self.high)
        self.filler = compact(np.asarray(np.clip(0.0, self.low, self.high), np.float64))
        """A value within the bounds, to stand in for padding."""
        self.counts: tuple[int, ...] = ()
        """For a discrete leaf, how many choices each component has."""
        if self.discrete:
            self.counts = tuple((self.high - self.low + 1).ravel().tolist())
        self.expected = (
            f"a whole number from {self.lowest} to {self.highest}" if self.discrete or self.binary else ""
        )
        self.width = sum(self.counts) or self.size
        held = self.size * max(self.counts, default=1) * (length.highest if length else 1)
        if held > MAX_WIDTH:
            raise SpecError(f"{self.name}: {held:,} values is over the limit of {MAX_WIDTH:,}.")
        self.scaled = isinstance(space, spaces.Box) and self.dtype == np.uint8 and len(self.leaf_shape) > 1
        if self.scaled:
            self._span = compact(np.maximum(self.high.astype(np.float64) - self.low, 1))
        if root == "action" and isinstance(space, spaces.Box):
            with np.errstate(all="ignore"):  # Only a bounded Box uses these.
                radius = (self.high.astype(np.float64) - self.low) / 2
                self.centre, self.radius = compact(self.low + radius), compact(radius)
                self._float_bounds = [np.asarray(bound, np.float64) for bound in (self.low, self.high)]
                self.log_radius = float(np.log(radius).sum())
        if len(self.counts) > 1:
            self._owner = np.repeat(np.arange(self.size), self.counts)
            starts = np.cumsum([0, *self.counts[:-1]])
            self._choices = np.arange(self.width) + (self.low.ravel() - starts)[self._owner]

    def index(self, ops: Ops, x: Tensor) -> Tensor:
        """Discrete values, counted from 0."""
        x = ops.cast(x, "int")
        return (
            x if isinstance(self.lowest, int) and self.lowest == 0 else x - constant(ops, self.lowest, "int")
        )

    def value(self, ops: Ops, index: Tensor) -> Tensor:
        """The inverse of `index`."""
        if isinstance(self.lowest, int) and self.lowest == 0:
            return index
        return index + constant(ops, self.lowest, "int")

    def outside(self, ops: Ops, x: Tensor) -> Tensor:
        """Where the values of a discrete or binary leaf are not among its choices."""
        whole = ops.cast(x, "int")
        bad = (whole < constant(ops, self.lowest, "int")) | (whole > constant(ops, self.highest, "int"))
        return bad | (ops.floor(x) != x) if "float" in str(x.dtype) else bad

    def scale(self, ops: Ops, x: Tensor) -> Tensor:
        """Floats in the leaf's shape; a `uint8` image goes from its bounds to [0, 1]."""
        x = ops.cast(x)
        if not self.scaled:
            return x
        if not (isinstance(self.lowest, int) and self.lowest == 0):
            x = x - constant(ops, self.lowest)
        return x / constant(ops, self._span)

    def encode(self, ops: Ops, x: Tensor, scale: bool = True) -> Tensor:
        """`[N, *leaf_shape]` as floats `[N, width]`: one-hot if discrete, else flattened."""
        if self.discrete and self.size > 1:
            flat = ops.reshape(ops.cast(x, "int"), (-1, self.size))
            owners = ops.take(flat, ops.asarray(self._owner, "int"), axis=1)
            return ops.cast(owners == ops.asarray(self._choices, "int"))
        if self.discrete:
            x = ops.one_hot(self.index(ops, x), self.width)
        else:
            x = self.scale(ops, x) if scale else ops.cast(x)
        return (
            x
            if len(x.shape) == 2 and not (self.discrete and self.leaf_shape)
            else ops.reshape(x, (-1, self.width))
        )

    def nearest(self, ops: Ops, x: Tensor) -> Tensor:
        """As `member`, for a `Box`, in floats on any backend."""
        low, high = (ops.asarray(bound) for bound in self._float_bounds)
        return ops.clip(x if self.dtype.kind == "f" else ops.floor(x + 0.5), low, high)

    def member(self, x: Array) -> Array:
        """The nearest values that belong to the space, in its dtype."""
        if self.discrete or self.binary:
            return x.astype(self.dtype, copy=False)
        if self.dtype.kind != "f":
            # float64 rounds the bounds of int64 outwards, where a cast would wrap around.
            x = np.clip(np.floor(x.astype(np.float64) + 0.5), np.maximum(self.low, -(2.0**62)), 2.0**62)
        return np.asarray(np.minimum(np.maximum(x, self.low), self.high), self.dtype)


def _bounds(space: Any) -> tuple[Array, Array]:
    if isinstance(space, spaces.Box):
        return np.asarray(space.low), np.asarray(space.high)
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, np.int64), np.ones(space.shape, np.int64)
    low = np.asarray(space.start, np.int64)
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return low, np.asarray(low + np.asarray(counts, np.int64) - 1)
