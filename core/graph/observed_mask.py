"""The mask in an observation, in which one part's flags may depend on the choice for another part.

Such a later part has a *table*: one row of flags for each choice of the earlier part.
"""

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gymnasium import spaces

from twinrl.core.errors import SpecError
from twinrl.core.graph.masks import MaskRule
from twinrl.core.ops import Ops, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Key, Path, Space


class Allowed(NamedTuple):
    """What all masks together allow.

    Attributes:
        flags: Booleans `[N, size]`: true for each choice that belongs to some legal action.
        tables: By the path of each later part, booleans `[N, choices of the earlier part, flags of the later]`.
    """

    flags: Tensor
    tables: Mapping[Path, Tensor]


class ObservedMask(MaskRule):
    """The form of the mask in an observation. Flat, it holds each table row by row, in the place of its part.

    Args:
        plain: The form of a mask that has no tables.
        depends_on: For each part with a table, the part that it depends on. Earlier parts come first.
    """

    def __init__(self, plain: MaskRule, depends_on: Mapping[Path, Path]) -> None:
        rows = {later: plain.leaves[earlier][0] for later, earlier in depends_on.items()}
        leaves = {path: counts * rows.get(path, 1) for path, counts in plain.leaves.items()}
        super().__init__(leaves, plain.refusal, plain.binary - depends_on.keys())
        self.plain = plain
        self.depends_on = depends_on

    @classmethod
    def at(cls, observation_space: Space, key: Key | None, actions: Layout) -> "ObservedMask":
        """Return the form of the mask at `key` in an observation, for these actions. With None, it has no tables."""
        plain = MaskRule.over(actions.fields)
        return cls(plain, {} if key is None else _find_tables(tree.find(observation_space, key)[1], plain))

    def by_leaf(self, ops: Ops, mask: Tensor) -> dict[Path, Tensor]:
        flags = super().by_leaf(ops, mask)
        for later, earlier in self.depends_on.items():
            shape = (-1, *self.plain.leaves[earlier], sum(self.plain.leaves[later]))
            flags[later] = ops.reshape(flags[later], shape)
        return flags

    def combine(self, ops: Ops, observed: Tensor | None, others: Sequence[Tensor]) -> Allowed:
        """Return what every mask allows. A choice that leaves a later part without one is masked too.

        Args:
            ops: The backend's tensor operations.
            observed: Booleans `[N, size]`. None if the observation holds no mask.
            others: Further masks, each booleans `[N, plain.size]`.
        """
        if observed is None or not self.depends_on:
            masks = others if observed is None else [observed, *others]
            return Allowed(functools.reduce(operator.and_, masks), {})

        flags = self.by_leaf(ops, observed)
        tables = {later: flags[later] for later in self.depends_on}
        flags |= {later: ops.any(table, axis=1) for later, table in tables.items()}
        for other in others:
            flags = {path: flags[path] & x for path, x in self.plain.by_leaf(ops, other).items()}

        for later, earlier in reversed(list(self.depends_on.items())):
            tables[later] = tables[later] & flags[later][:, None]
            one_row = MaskRule({later: self.plain.leaves[later]})
            flags[earlier] = flags[earlier] & one_row.allows_an_action(ops, tables[later])
        for later, earlier in self.depends_on.items():
            flags[later] = ops.any(tables[later] & flags[earlier][..., None], axis=1)
        return Allowed(ops.concat(list(flags.values())), tables)


def _find_tables(space: Space, rule: MaskRule) -> dict[Path, Path]:
    """Return the `depends_on` of a mask.

    The length of a table's first axis tells which part that is. A `Dict` around the table may name it.

    Args:
        space: That of the part of the observation which is the mask.
        rule: The form of a mask for the actions.
    """
    depends_on = {}
    for later in rule.leaves if len(rule.leaves) > 1 else ():
        try:
            _, part = tree.find(space, later)
        except SpecError:  # The mask is flat, or `check_mask` says what it lacks.
            continue
        if (earlier := _earlier_part(later, part, rule)) is not None:
            depends_on[later] = earlier
    return {path: depends_on[path] for path in earlier_first(depends_on, depends_on) if path in depends_on}


def earlier_first(paths: Iterable[Path], depends_on: Mapping[Path, Path]) -> list[Path]:
    """Return `paths` in their order, except that the part which one depends on moves ahead of it."""
    ordered: dict[Path, None] = {}
    for path in paths:
        chain = [path]
        while chain[-1] in depends_on:
            if depends_on[chain[-1]] in chain:
                names = " and ".join(tree.dotted("action", each) for each in chain)
                raise SpecError(f"the masks of {names} depend on each other in a circle.")
            chain.append(depends_on[chain[-1]])
        ordered |= dict.fromkeys(reversed(chain))
    return list(ordered)


def _earlier_part(later: Path, part: Space, rule: MaskRule) -> Path | None:
    """Return the part for whose choices `part`, the mask of `later`, has rows. None if it is no table."""
    width = sum(rule.leaves[later])
    name = tree.dotted("action", later)
    choices = {
        path: counts[0]
        for path, counts in rule.leaves.items()
        if len(counts) == 1 and path != later and path not in rule.binary
    }
    if isinstance(part, spaces.Dict) and len(part) == 1:
        ((key, table),) = part.items()
        named = [path for path in choices if _written(path) == str(key)]
        if not named:
            raise SpecError(
                f"the mask of {name} depends on {key!r}, which is no other Discrete of the action."
            )
        shape = table.shape or ()
        if shape[:1] != (choices[named[0]],) or math.prod(shape[1:]) != width:
            raise SpecError(f"the mask of {name} needs the shape {(choices[named[0]], width)}, got {shape}.")
        return named[0]

    shape = part.shape or ()
    if len(shape) < 2 or shape[0] == 1 or math.prod(shape[1:]) != width:
        return None
    fitting = [path for path, count in choices.items() if count == shape[0]]
    if len(fitting) > 1:
        raise SpecError(
            f"the mask of {name} has {shape[0]} rows, which fit {' and '.join(map(_written, fitting))}. "
            f"Name the part that it depends on, as in Dict({{{_written(fitting[0])!r}: {part!s:.80}}})."
        )
    return fitting[0] if fitting else None


def _written(path: Path) -> str:
    return ".".join(map(str, path))
