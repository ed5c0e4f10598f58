"""How a distribution squashes unbounded values into a `Box`, with `tanh`."""

import functools
import math
from collections.abc import Callable
from typing import Annotated, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces
from pydantic import AfterValidator

from twinrl.core.distributions.bounded import bounded_components, can_squash, require_bounds
from twinrl.core.distributions.discrete import require_space
from twinrl.core.errors import SpecError
from twinrl.core.graph.distribution import Distribution
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.core.spaces.field import Compact, Field, compact, constant
from twinrl.core.spaces.tree import Space

_Bound: TypeAlias = float | tuple[float, ...]


def _ordered(bounds: tuple[_Bound, _Bound]) -> tuple[_Bound, _Bound]:
    low, high = map(np.asarray, bounds)
    if low.ndim and high.ndim and low.size != high.size:
        raise ValueError(f"low has {low.size} numbers, and high has {high.size}.")
    if not np.all((low <= high) & (low < np.inf) & (high > -np.inf)):
        raise ValueError(f"expected [low, high], with no low above its high, got {list(bounds)!s:.80}.")
    return bounds


Bounds = Annotated[tuple[_Bound, _Bound], AfterValidator(_ordered)]
"""`[low, high]`. Each is one number, or one for each component of the flattened action."""


def squashing_box(space: spaces.Box, bounds: Bounds | None) -> spaces.Box:
    """Return the `Box` that is squashed into: `space`, or one of its shape that has `bounds`."""
    if bounds is None:
        return space
    size = math.prod(space.shape)
    for bound in bounds:
        if isinstance(bound, tuple) and len(bound) != size:
            raise SpecError(f"bounds: got {len(bound)} numbers for an action of {size} components.")
    low, high = (np.broadcast_to(bound, size).reshape(space.shape) for bound in bounds)
    return spaces.Box(low, high, space.shape, np.float64)


def require_squashable(name: str, space: Space, bounds: Bounds | None) -> None:
    """Refuse any space but a `Box` of which some component has bounds. `name` is what needs one."""
    require_space(name, space, spaces.Box)
    assert isinstance(space, spaces.Box)
    box = squashing_box(space, bounds)
    if not can_squash(box):
        require_bounds(name, box)


class Squashing(NamedTuple):
    """How each component of a `Box` is squashed: `centre + radius * tanh(x)`.

    Attributes:
        centre: One number, or one for each component. So is `radius`, which is 1 where there is no range.
        unbounded: Marks the components that are not squashed. None if there are none.
        fixed: Marks the components whose bounds are equal. None if there are none.
    """

    centre: Compact
    radius: Compact
    unbounded: Array | None
    fixed: Array | None


@functools.lru_cache(maxsize=64)
def squashing_of(action: Field, bounds: Bounds | None) -> Squashing:
    """Return how a `Box` of actions is squashed into `bounds`, or with None into its own."""
    assert isinstance(action.space, spaces.Box)
    box = squashing_box(action.space, bounds)
    field = Field("action", action.path, box)
    bounded = bounded_components(box)
    if bounded.all():
        return Squashing(field.centre, field.radius, None, None)
    fixed = np.asarray(field.low == field.high)
    unbounded = ~(bounded | fixed)
    radius = np.where(bounded, field.radius, 1.0)
    return Squashing(
        centre=compact(np.where(unbounded, 0.0, field.centre)),
        radius=compact(radius),
        unbounded=unbounded if unbounded.any() else None,
        fixed=fixed if fixed.any() else None,
    )


def unit_encoder(field: Field) -> Callable[[Ops, Tensor], Tensor]:
    """Return a function from one leaf of the actions, `[N, *field.shape]`, to floats `[N, field.width]`.

    A discrete leaf becomes one-hot. In a `Box`, a bounded component goes to [-1, 1], a fixed one to 0, and any
    other stays as it is.
    """
    if not isinstance(field.space, spaces.Box):
        return field.encode
    box = squashing_of(field, None)
    centre = compact(np.ravel(box.centre))
    radius = compact(np.ravel(box.radius))

    def encode(ops: Ops, action: Tensor) -> Tensor:
        return (field.encode(ops, action, scale=False) - constant(ops, centre)) / constant(ops, radius)

    return encode


class Squashed(Distribution):
    """A distribution whose actions are squashed into its `Box`, or into the `bounds` of its options.

    An unbounded component is left as it is, and one whose bounds are equal always takes that value.
    """

    @property
    def _box(self) -> Squashing:
        return squashing_of(self.layout.fields[0], self.options.bounds)

    def _fill_components(self, components: Array | None, replacement: Tensor | float, x: Tensor) -> Tensor:
        """Return `x [N, ...]` with `replacement` in the marked components."""
        if components is None:
            return x
        return self.ops.where(self.ops.asarray(components, "bool"), replacement, x)

    def _squash(self, x: Tensor) -> Tensor:
        return self._stretch(x, self.ops.tanh(x))

    def _stretch(self, x: Tensor, unit: Tensor) -> Tensor:
        """Return `unit`, which is `x` brought into [-1, 1], stretched over the bounds."""
        ops = self.ops
        box = self._box
        unit = self._fill_components(box.unbounded, x, unit)
        unit = self._fill_components(box.fixed, 0.0, unit)
        return constant(ops, box.centre) + constant(ops, box.radius) * unit
