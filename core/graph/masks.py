"""Action masks: one flag for each choice of each discrete component, in order.

A bit of a `MultiBinary` is a component with the two choices 0 and 1, as in sb3-contrib.
"""

import functools
import itertools
import math
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from twinrl.core.errors import InputError
from twinrl.core.graph.call import Call, row_name
from twinrl.core.graph.reading import as_tensor, keep_or_fill, shapes_match
from twinrl.core.ops import BatchShape, Nest, Ops, Tensor, is_boolean
from twinrl.core.spaces import tree
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.tree import Path


class EmptyMaskError(InputError):
    """An action is wanted where the mask allows none."""


class MaskPart(NamedTuple):
    """One array of a mask as it was given, and how many flags each of its rows must hold."""

    flags: Tensor | None
    width: int


class MaskRule:
    """The form of a model's action mask. A true flag allows a choice.

    Attributes:
        leaves: By the path of each discrete leaf of the action space, how many choices its components have.
        counts: Those numbers for all components, in order.
        size: How many flags a whole mask holds.
        sizes: The sizes that a flat mask may have. Beside other discrete leaves, it may leave out all the bits.
        refusal: Why this model takes no mask. It is empty if the model takes one.
        binary: Which of the `leaves` are a `MultiBinary`.
        depends_on: For each leaf whose flags depend on another's choice, that other. See `ObservedMask`.
    """

    def __init__(
        self, leaves: Mapping[Path, Sequence[int]], refusal: str = "", binary: Collection[Path] = ()
    ) -> None:
        self.leaves = {path: tuple(counts) for path, counts in leaves.items() if counts}
        self.counts = tuple(count for counts in self.leaves.values() for count in counts)
        self.size = sum(self.counts)
        self.binary = frozenset(binary)
        self.depends_on: Mapping[Path, Path] = {}
        without_bits = self.size - sum(sum(self.leaves[path]) for path in binary)
        self.sizes = (self.size, without_bits) if 0 < without_bits < self.size else (self.size,)
        if not refusal and not self.size:
            refusal = "the action space has no Discrete, MultiDiscrete or MultiBinary part"
        self.refusal = refusal

    @classmethod
    def over(cls, fields: Iterable[Field], refusal: str = "") -> "MaskRule":
        """Return the rule for these fields of an action space."""
        by_path = {field.path: field for field in fields}
        leaves = {path: (2,) * each.size if each.binary else each.counts for path, each in by_path.items()}
        return cls(leaves, refusal, [path for path, field in by_path.items() if field.binary])

    def describe(self) -> str:
        """Return how many flags a mask holds, for an error."""
        for_bits = ", two for each bit of a MultiBinary" if self.binary else ""
        return f"{self.size} flags{for_bits}"

    def parts(self, mask: Nest, batch_rank: int) -> list[MaskPart]:
        """Return the arrays of `mask`, in the order of the flags.

        Args:
            mask: One array with all the flags, or arrays nested as the action space is.
            batch_rank: How many leading axes each array has.
        """
        if not _is_nested(mask, batch_rank):
            given_size = math.prod(_shape(mask)[batch_rank:]) if len(self.sizes) > 1 else self.size
            return [MaskPart(mask, given_size if given_size in self.sizes else self.size)]
        parts = []
        for path, counts in self.leaves.items():
            leaf_mask = self._leaf_mask(mask, path)
            if path in self.depends_on and isinstance(leaf_mask, Mapping):  # Its key names the earlier part.
                (leaf_mask,) = leaf_mask.values()
            arrays = _arrays(leaf_mask, batch_rank)
            if len(arrays) not in (1, len(counts)) or isinstance(leaf_mask, Mapping):
                raise InputError(
                    f"{tree.dotted('action_mask', path)}: expected one array, or a tuple with one for each of the "
                    f"{len(counts)} components."
                )
            widths = counts if len(arrays) > 1 else [sum(counts)]
            parts += [MaskPart(array, width) for array, width in zip(arrays, widths, strict=True)]

        used = sum(part.flags is not None for part in parts)
        given = sum(array is not None for array in _arrays(mask, batch_rank))
        if used != given:
            raise InputError(
                "action_mask: has a part that is not a Discrete, MultiDiscrete or MultiBinary of the action space."
            )
        return parts

    def _leaf_mask(self, mask: Nest, path: Path) -> Nest:
        try:
            return tree.get(mask, path, "action_mask")
        except InputError:
            if path in self.binary and len(self.sizes) > 1:
                return None
            raise

    def _widened(self, ops: Ops, mask: Tensor) -> Tensor:
        """Return a flat `mask` that may leave out the bits as `[..., size]`, with each such bit free."""
        if len(self.sizes) == 1 or mask.shape[-1] == self.size:
            return mask
        widths = {path: sum(counts) for path, counts in self.leaves.items()}
        given_widths = [width for path, width in widths.items() if path not in self.binary]
        given = iter(ops.split(ops.cast(mask), given_widths))
        leading = ops.shape(mask)[:-1]
        return ops.concat(
            [
                ops.zeros((*leading, n)) + 1 if path in self.binary else next(given)
                for path, n in widths.items()
            ]
        )

    def gather(self, ops: Ops, mask: Nest, batch_shape: BatchShape) -> Tensor:
        """Return a caller's mask as one tensor `[*batch_shape, size]`. Its shape is checked, but not its values.

        As in Gymnasium's `sample`, a part that is None allows everything.
        """
        if self.refusal:
            raise InputError(f"action_mask: this model takes none: {self.refusal}.")
        tensors = [_gather_part(ops, part, batch_shape) for part in self.parts(mask, len(batch_shape))]
        if len(tensors) == 1:
            return self._widened(ops, tensors[0])
        return ops.concat([ops.cast(flags) for flags in tensors])

    def read(self, call: Call, mask: Tensor, name: str) -> Tensor:
        """Return `mask [N, size]` as booleans, and refuse any value but 0 and 1. Padding allows everything."""
        ops = call.ops
        mask = self._widened(ops, mask)
        if is_boolean(mask):
            return keep_or_fill(ops, mask, call.valid, True)
        mask = keep_or_fill(ops, ops.cast(mask), call.valid, 1.0)
        bad = (mask != 0) & (mask != 1)
        call.refuse(bad, mask, name, "1 for an allowed action and 0 for a masked one")
        return mask != 0

    def by_leaf(self, ops: Ops, mask: Tensor) -> dict[Path, Tensor]:
        """Return the flags of each leaf in `mask [N, size]`, by the leaf's path."""
        widths = [sum(counts) for counts in self.leaves.values()]
        return dict(zip(self.leaves, ops.split(mask, widths), strict=True))

    def allows_an_action(self, ops: Ops, mask: Tensor) -> Tensor:
        """Return booleans `[...]`: whether `mask [..., size]` allows a choice in every component."""
        by_component = [ops.any(flags, axis=-1) for flags in ops.split(mask, self.counts)]
        return functools.reduce(operator.and_, by_component)

    def refuse_empty_rows(self, ops: Ops, mask: Tensor | None) -> None:
        """Raise an `InputError` if a row of `mask [..., size]` allows no action. In a graph, do nothing."""
        if mask is None or not ops.has_values():
            return
        flags = ops.to_numpy(mask)
        rows = flags.reshape(-1, self.size)
        for start, end in itertools.pairwise([0, *itertools.accumulate(self.counts)]):
            has_choice = rows[:, start:end].any(axis=1)
            if not has_choice.all():
                which = f" among the flags {start} to {end - 1}" if len(self.counts) > 1 else ""
                row = row_name(int(has_choice.argmin()), flags.shape[:-1])
                raise EmptyMaskError(
                    f"action_mask: {row} masks every action{which}, so there is none to choose."
                )


def _gather_part(ops: Ops, part: MaskPart, batch_shape: BatchShape) -> Tensor:
    """Return one part of a mask as `[*batch_shape, part.width]`."""
    if part.flags is None:
        return ~ops.zeros((*batch_shape, part.width), "bool")
    flags = as_tensor(ops, part.flags, "action_mask")
    shape = tuple(flags.shape)
    leading = shape[: len(batch_shape)]
    trailing = shape[len(batch_shape) :]
    if not trailing or math.prod(trailing) != part.width or not shapes_match(leading, batch_shape):
        each = f" for each of {' x '.join(map(str, batch_shape))} rows" if batch_shape else ""
        raise InputError(f"action_mask: expected {part.width} flags{each}, got the shape {shape}.")
    if len(trailing) == 1:
        return flags
    return ops.reshape(flags, (*batch_shape, part.width))


def _is_nested(mask: Nest, batch_rank: int) -> bool:
    """Return whether `mask` holds several arrays. A tuple of batches does; a tuple of rows is one array."""
    if isinstance(mask, Mapping):
        return True
    return isinstance(mask, tuple) and any(item is None or _rank(item) > batch_rank for item in mask)


def _arrays(mask: Nest, batch_rank: int) -> list[Tensor]:
    if not _is_nested(mask, batch_rank):
        return [mask]
    items = mask.values() if isinstance(mask, Mapping) else mask
    return [array for item in items for array in _arrays(item, batch_rank)]


def _shape(value: Nest) -> tuple[int, ...]:
    """Return the shape of a tensor, or of nested lists."""
    if isinstance(value, (list, tuple)):
        return (len(value), *_shape(value[0])) if value else (0,)
    return tuple(getattr(value, "shape", ()))


def _rank(value: Nest) -> int:
    """Return the number of axes of `value`. Each level of lists, tuples or dicts counts as one."""
    if isinstance(value, Mapping):
        return 1 + _rank(next(iter(value.values()), 0))
    if isinstance(value, (list, tuple)):
        return 1 + (_rank(value[0]) if value else 0)
    return len(getattr(value, "shape", ()))
