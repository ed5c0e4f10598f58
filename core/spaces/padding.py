"""One space that holds the members of several unlike ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import SpecError
from twinrl.core.ops import Array, Shape
from twinrl.core.spaces import tree
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.tree import Path, Space

_CONTAINERS = (spaces.Dict, spaces.Tuple)
_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def common_space(owners: Mapping[str, Space], root: str) -> Space:
    """Return a space with every part of each owner's, in which each array is as large as the largest of them.

    A smaller array lies in the `corner` of the common one. Observations are padded with zeros.

    Args:
        owners: Each agent's space, by its name.
        root: `obs` or `action`.

    Raises:
        SpecError: If two agents have parts of different kinds, or of different ranks, under one key.
    """

    def merged(parts: Mapping[str, Space], path: Path) -> Space:
        kind = _one_kind(parts, tree.dotted(root, path))
        if kind in _LEAVES:
            fields = [Field(root, path, part) for part in parts.values()]
            if len(parts) == len(owners) and all(field.space == fields[0].space for field in fields):
                return fields[0].space
            return _common_leaf(kind, fields, holds_zeros=root == "obs", is_in_all=len(parts) == len(owners))
        by_key: dict[Any, dict[str, Space]] = {}
        for name, part in parts.items():
            for key, child in tree.children(part) or ():
                by_key.setdefault(key, {})[name] = child
        children = [(key, merged(each, (*path, key))) for key, each in by_key.items()]
        return spaces.Dict(children) if kind is spaces.Dict else spaces.Tuple([part for _, part in children])

    for space in owners.values():
        tree.check_depth(space)
    return merged(owners, ())


def corner(shape: Shape) -> tuple[slice, ...]:
    """Return where an array of this shape lies in a larger one."""
    return tuple(slice(size) for size in shape)


def _one_kind(parts: Mapping[str, Space], place: str) -> type:
    """Return the class of space that all `parts` are."""

    def form(name: str) -> tuple[type, int]:
        part = parts[name]
        for kind in (*_CONTAINERS, *_LEAVES):
            if isinstance(part, kind):
                return kind, len(part.shape or ())
        raise SpecError(f"{place}: {name} has a {type(part).__name__}, which several agents cannot share.")

    first, *others = parts
    for other in others:
        if form(other) != form(first):
            raise SpecError(
                f"{place}: {first} has {parts[first]!s:.120} and {other} has {parts[other]!s:.120}, which cannot be "
                "padded to one space. Put the two under different keys of a Dict."
            )
    return form(first)[0]


def _common_leaf(kind: type, fields: Sequence[Field], holds_zeros: bool, is_in_all: bool) -> Space:
    """Return the leaf whose shape and bounds hold all `fields`; and with `holds_zeros`, a `Box`'s padding."""
    shape = tuple(map(max, zip(*(field.shape for field in fields), strict=True)))
    dtype = np.result_type(*(field.dtype for field in fields))
    lows, highs = [], []
    for field in fields:
        lows.append(_in_corner(field.low, shape))
        highs.append(_in_corner(field.high, shape))
    if holds_zeros and kind is spaces.Box:
        lows = [*map(_zero_for_nan, lows), *[np.zeros(shape)] * (not is_in_all)]
        highs = [*map(_zero_for_nan, highs), *[np.zeros(shape)] * (not is_in_all)]
    low, high = np.fmin.reduce(lows), np.fmax.reduce(highs)
    # Beside a wide array and a tall one, a corner belongs to no agent.
    low, high = np.where(np.isnan(low), 0, low), np.where(np.isnan(high), 1, high)

    if kind is spaces.Box:
        bound_type = np.float64 if dtype.kind in "iu" else dtype  # A Box of whole numbers may be unbounded.
        return spaces.Box(np.asarray(low, bound_type), np.asarray(high, bound_type), shape, dtype.type)
    if kind is spaces.MultiBinary:
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    start, counts = low.astype(np.int64), (high - low + 1).astype(np.int64)
    return (
        spaces.MultiDiscrete(counts, start=start) if shape else spaces.Discrete(int(counts), start=int(start))
    )


def _in_corner(bound: Array, shape: Shape) -> Array:
    padded = np.full(shape, np.nan)
    padded[corner(bound.shape)] = bound
    return padded


def _zero_for_nan(bound: Array) -> Array:
    return np.where(np.isnan(bound), 0.0, bound)
