"""Action masks: one flag for each choice of each `Discrete` or `MultiDiscrete` component, in order."""

import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from twinrl.core.errors import InputError
from twinrl.core.graph.call import Call, row_name
from twinrl.core.graph.reading import as_tensor, fits, masked_fill
from twinrl.core.ops import Ops, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Path


class MaskRule:
    """`leaves` holds the path of each discrete leaf, and its components' numbers of choices.

    `refusal` says why this model takes no mask, if so.
    """

    def __init__(self, leaves: Mapping[Path, Sequence[int]], refusal: str = "") -> None:
        self.leaves = {path: tuple(counts) for path, counts in leaves.items() if counts}
        self.counts = tuple(count for counts in self.leaves.values() for count in counts)
        self.size = sum(self.counts)
        self.refusal = refusal or (
            "" if self.size else "the action space has no Discrete or MultiDiscrete part"
        )

    def parts(self, mask: Any, depth: int) -> list[tuple[Any, int]]:
        """Each array of a mask, with the flags that it must hold. One array holds all; a nest mirrors the actions."""
        if not _is_nest(mask, depth):
            return [(mask, self.size)]
        found = []
        for path, counts in self.leaves.items():
            part = tree.get(mask, path, "action_mask")
            components = _arrays(part, depth)
            if len(components) not in (1, len(counts)) or isinstance(part, Mapping):
                raise InputError(
                    f"{tree.dotted('action_mask', path)}: expected one array, or a tuple with one for each of the "
                    f"{len(counts)} components."
                )
            found += list(zip(components, counts if len(components) > 1 else [sum(counts)], strict=True))
        if sum(part is not None for part, _ in found) != sum(x is not None for x in _arrays(mask, depth)):
            raise InputError(
                "action_mask: has a part that is not a Discrete or MultiDiscrete of the action space."
            )
        return found

    def gather(self, ops: Ops, mask: Any, batch_shape: tuple[Any, ...]) -> Tensor:
        """A mask `[*lead, size]`. As in Gymnasium's `sample`, a part that is None allows everything."""
        if self.refusal:
            raise InputError(f"action_mask: this model takes none: {self.refusal}.")
        parts = []
        for part, width in self.parts(mask, len(batch_shape)):
            x = (
                ~ops.zeros((*batch_shape, width), "bool")
                if part is None
                else as_tensor(ops, part, "action_mask")
            )
            rows, flags = tuple(x.shape)[: len(batch_shape)], tuple(x.shape)[len(batch_shape) :]
            if not flags or math.prod(flags) != width or not fits(rows, batch_shape):
                each = f" for each of {' x '.join(map(str, batch_shape))} rows" if batch_shape else ""
                raise InputError(
                    f"action_mask: expected {width} flags{each}, got the shape {tuple(x.shape)}."
                )
            parts.append(x if len(flags) == 1 else ops.reshape(x, (*batch_shape, width)))
        return parts[0] if len(parts) == 1 else ops.concat([ops.cast(x) for x in parts])

    def read(self, call: Call, mask: Tensor, name: str) -> Tensor:
        """Rows `[N, size]` as bools. A row of padding allows everything."""
        ops = call.ops
        if "bool" not in str(mask.dtype):
            mask = masked_fill(ops, ops.cast(mask), call.valid, 1.0)
            call.refuse(
                (mask != 0) & (mask != 1), mask, name, "1 for an allowed action and 0 for a masked one"
            )
            return mask != 0
        return masked_fill(ops, mask, call.valid, True)

    def leaves_a_choice(self, ops: Ops, mask: Tensor) -> Tensor:
        """Bools `[...]`: whether a row of `mask [..., size]` allows a choice in each component."""
        return functools.reduce(operator.and_, [ops.any(part, -1) for part in ops.split(mask, self.counts)])

    def refuse_empty_rows(self, ops: Ops, mask: Tensor | None) -> None:
        if mask is None or not ops.has_values():
            return
        flags = ops.to_numpy(mask)
        rows = flags.reshape(-1, self.size)
        for start, end in itertools.pairwise([0, *itertools.accumulate(self.counts)]):
            allowed = rows[:, start:end].any(1)
            if not allowed.all():
                which = f" among the flags {start} to {end - 1}" if len(self.counts) > 1 else ""
                row = row_name(int(allowed.argmin()), flags.shape[:-1])
                raise InputError(f"action_mask: {row} masks every action{which}, so there is none to choose.")


def _is_nest(mask: Any, depth: int) -> bool:
    """A tuple of rows is one array; a tuple of batches is several."""
    return isinstance(mask, Mapping) or (
        isinstance(mask, tuple) and any(item is None or _rank(item) > depth for item in mask)
    )


def _arrays(mask: Any, depth: int) -> list[Any]:
    if not _is_nest(mask, depth):
        return [mask]
    return [
        x for item in (mask.values() if isinstance(mask, Mapping) else mask) for x in _arrays(item, depth)
    ]


def _rank(value: Any) -> int:
    if isinstance(value, Mapping):
        return 1 + _rank(next(iter(value.values()), 0))
    if isinstance(value, (list, tuple)):
        return 1 + (_rank(value[0]) if value else 0)
    return len(getattr(value, "shape", ()))
