"""Faults of observations: parts that leave their space, and parts that never change."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import InputError
from twinrl.core.ops import Array
from twinrl.core.spaces import tree
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.tree import Path, Space
from twinrl.envs import batches
from twinrl.envs.checking.report import Finding, Kind
from twinrl.envs.copies import Outcome, Stacked

ROOT = "observation"
_MOST_NAMED = 8
_LONGEST_LIST_OF_FEATURES = 64
_SHARE_OF_REST = 0.6
"""A component that has one value for this share of the time is a flag, a contact or a pixel."""


class Extent:
    """The lowest and the highest value of each component of one array in the observation.

    Args:
        path: Where the array is, or the `Sequence` that holds it.
        inner_path: Where it is within an item of that `Sequence`.
    """

    def __init__(
        self, path: Path, space: Space, holder: spaces.Sequence | None, inner_path: Path = ()
    ) -> None:
        self.path = path
        self.field = Field(ROOT, (*path, *inner_path), space)
        self._holder = holder
        self._inner_path = inner_path
        self._count = 0
        self._sample: list[Array] = []
        """The first observations of a vector, flattened."""
        self._is_vector = sum(size > 1 for size in self.field.shape) == 1 and self.field.dtype != np.uint8

    def add(self, batch: Any) -> None:
        """Take in the value at `path` of a batch of observations."""
        rows = (batch if self._holder is None else self._items(batch)).reshape(-1, self.field.size)
        if not len(rows):
            return
        if not self._count:
            self._lowest, self._highest = rows[0].copy(), rows[0].copy()
        for row in (rows.min(axis=0), rows.max(axis=0)) if len(rows) > 1 else rows:
            np.minimum(self._lowest, row, out=self._lowest)
            np.maximum(self._highest, row, out=self._highest)
        if self._is_vector and self._count * self.field.size < 1_000_000:
            self._sample.append(rows)
        self._count += len(rows)

    def _items(self, sequences: Sequence[Any]) -> Array:
        assert self._holder is not None
        stacks = sequences if self._holder.stack else [item for items in sequences for item in items]
        values = [np.ravel(tree.get(each, self._inner_path)) for each in stacks]
        return np.concatenate([np.zeros(0), *values]).astype(self.field.dtype)

    @property
    def is_constant(self) -> bool:
        """Whether no component has changed."""
        return not self._count or bool((self._lowest == self._highest).all())

    def outside_space(self) -> Iterator[Finding]:
        if not self._count:
            return
        low, high = self.field.low.ravel(), self.field.high.ravel()
        outside = np.flatnonzero((self._lowest < low) | (self._highest > high))
        for index in outside[: _MOST_NAMED if self._is_vector else 1]:
            value = self._lowest[index] if self._lowest[index] < low[index] else self._highest[index]
            message = (
                f"It reached {value!s}, but its space goes from {low[index]!s} to {high[index]!s}. Widen the "
                "space, or clip the value."
            )
            if len(outside) > (_MOST_NAMED if self._is_vector else 1):
                message += f" In all, {len(outside):,} values of {self.field.name} left their bounds."
            yield Finding("outside_space", self._name(index), message)

    def never_changing(self) -> Iterator[Finding]:
        """An image or a row of bits counts only as a whole, since blind play leaves much of one untouched."""
        may_change = (self.field.low < self.field.high).ravel()
        if not self._count or not may_change.any():
            return
        remedy = "Check that it is filled in at each step, or leave it out."
        if self.is_constant:
            same = f"always {self._lowest[0]!s}" if self.field.size == 1 else "the same"
            message = f"It was {same} in all {self._count:,} observations. {remedy}"
            yield Finding("never_changes", self.field.name, message)
        elif self._is_vector and not self.field.binary:
            stuck = np.flatnonzero((self._lowest == self._highest) & may_change).tolist()
            suspects = [index for index in stuck if not self._may_be_unreached(index)]
            for index in suspects[:_MOST_NAMED]:
                message = f"It was {self._lowest[index]!s} in all {self._count:,} observations. {remedy}"
                yield Finding("never_changes", self._name(index), message)

    def _may_be_unreached(self, index: int) -> bool:
        """Return whether a constant component lies among flags, such as the entries of a one-hot code."""
        if len(self._sample) > 1:
            self._sample = [np.concatenate(self._sample)]
        (sample,) = self._sample
        value = self._lowest[index]
        changing = np.flatnonzero(self._lowest < self._highest)
        if self.field.size > _LONGEST_LIST_OF_FEATURES:  # It may be a flattened image.
            common = np.median(sample[:200], axis=0)
            return bool(((sample[:200] == common).mean(axis=0) >= _SHARE_OF_REST)[changing].any())
        is_at_bound = value in (self.field.low.flat[index], self.field.high.flat[index])
        for neighbour in (*changing[changing < index][-1:], *changing[changing > index][:1]):
            values = sample[:, neighbour]
            share = (values == value).mean()
            if share >= _SHARE_OF_REST or (is_at_bound and share and len(np.unique(values)) == 2):
                return True
        return False

    def _name(self, index: int) -> str:
        if self.field.size == 1:
            return self.field.name
        return f"{self.field.name}[{', '.join(map(str, np.unravel_index(index, self.field.shape)))}]"


def extents_of(space: Space) -> list[Extent]:
    """Return an empty extent for each array in the observation."""
    extents = []
    for path, leaf in tree.leaves(space):
        if _is_array(leaf):
            extents.append(Extent(path, leaf, None))
        elif isinstance(leaf, spaces.Sequence):
            items = tree.leaves(leaf.feature_space)
            extents += [Extent(path, item, leaf, inner) for inner, item in items if _is_array(item)]
    return extents


def _is_array(space: Space) -> bool:
    kinds = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    return isinstance(space, kinds) and 0 not in (space.shape or ())


def malformed_part(space: Space, outcome: Outcome) -> Finding | None:
    """Return the first part of the observations in `outcome` that a run would refuse."""
    given = outcome.observations
    final = [ending.obs for ending in outcome.endings if ending.obs is not None]
    for path, leaf in tree.leaves(space):
        name = tree.dotted(ROOT, path)
        try:
            if isinstance(given, Stacked):
                values = list(tree.get(given.batch, path, ROOT))
            else:
                values = [tree.get(obs, path, ROOT) for obs in given]
            values += [tree.get(obs, path, ROOT) for obs in final]
        except (InputError, TypeError):
            return Finding("outside_space", name, f"the observation lacks {name}, which its space has.")
        for value in values:
            try:
                batches.Stacker(leaf, name)([value])
            except ValueError as error:
                return _malformed(name, value, f"{error}.")
    return None


def _malformed(name: str, value: Any, message: str) -> Finding:
    kind: Kind = "outside_space"
    if any(x.dtype.kind == "f" and not np.isfinite(x).all() for x in batches.leaves(value)):
        kind = "not_finite"
        if isinstance(value, np.ndarray) and value.size > 1:
            name += str(np.argwhere(~np.isfinite(value))[0].tolist())
    return Finding(kind, name, message)
