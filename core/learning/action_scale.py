"""Continuous actions in units that do not depend on the environment: from -1 to 1, where they are bounded."""

import numpy as np

from twinrl.core.ops import Array, Nest, Ops, Tensor
from twinrl.core.spaces.layout import Layout

_STANDS_FOR_INFINITY = 1e30


class ActionScale:
    """The `centre` and `radius` of each component of the flattened action, both `[A]`.

    They are 0 and 1 where a component is unbounded. A `fixed` one is its own centre, with radius 1.
    """

    def __init__(self, actions: Layout) -> None:
        self._fields = actions.fields
        low = np.concatenate([field.low for field in actions.fields], axis=None, dtype=np.float64)
        high = np.concatenate([field.high for field in actions.fields], axis=None, dtype=np.float64)
        # A `Box` with an infinite bound may be under a plain Gaussian, to which no component is fixed.
        fixed = [(f.low == f.high) & np.isfinite([f.low, f.high]).all() for f in actions.fields]
        self.fixed: Array = np.concatenate(fixed, axis=None)
        """True for a component that has only one value."""

        bounded = (low < high) & (low > -_STANDS_FOR_INFINITY) & (high < _STANDS_FOR_INFINITY)
        origin = np.where(self.fixed, low, 0.0)
        low = np.where(bounded, low, origin - 1)
        high = np.where(bounded, high, origin + 1)
        self.centre: Array = (low + high) / 2
        self.radius: Array = (high - low) / 2

    def to_unit(self, ops: Ops, flat_action: Tensor) -> Tensor:
        """Return actions `[..., A]` scaled to [-1, 1]."""
        return (flat_action - ops.asarray(self.centre)) / ops.asarray(self.radius)

    def from_unit(self, ops: Ops, scaled: Tensor) -> list[Tensor]:
        """Return each field of the actions for `scaled [..., A]`, clipped to the action space."""
        flat = scaled * ops.asarray(self.radius) + ops.asarray(self.centre)
        columns = ops.split(flat, [field.size for field in self._fields]) if len(self._fields) > 1 else [flat]
        pairs = zip(self._fields, columns, strict=True)
        return [field.nearest(ops, ops.reshape(x, (*scaled.shape[:-1], *field.shape))) for field, x in pairs]

    def uniform(self, rng: np.random.Generator, count: int) -> list[Array]:
        """Return each field of `count` actions, drawn uniformly from `centre - radius` to `centre + radius`."""
        return self.split(self.centre + self.radius * rng.uniform(-1, 1, (count, len(self.radius))))

    def split(self, flat: Array) -> list[Array]:
        """Return each field of the flattened actions `[B, A]`."""
        ends = np.cumsum([field.size for field in self._fields])
        columns = np.split(flat, ends[:-1], axis=1)
        return [x.reshape(len(flat), *field.shape) for field, x in zip(self._fields, columns, strict=True)]


def as_columns(ops: Ops, actions: Layout, action: Nest) -> Tensor:
    """Return nested continuous actions, with any leading axes, as floats `[..., A]`."""
    columns = []
    for field, x in zip(actions.fields, actions.flatten(action), strict=True):
        leading_axes = x.shape[: len(x.shape) - len(field.shape)]
        columns.append(x if len(field.shape) == 1 else ops.reshape(x, (*leading_axes, field.size)))
    return ops.concat([ops.cast(x) for x in columns])


def is_continuous(actions: Layout) -> bool:
    """Return whether every part of the action is a `Box`."""
    return not any(field.discrete or field.binary for field in actions.fields)
