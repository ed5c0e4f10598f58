"""Action masks: one flag for each choice of each `Discrete` or `MultiDiscrete` component, in order."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from twinrl.core.errors import InputError
from twinrl.core.networks.call import Call, row_name
from twinrl.core.networks.reading import as_tensor, blank
from twinrl.core.ops import Ops, Tensor
from twinrl.core.spaces.tree import sorted_keys


class MaskRule:
    """`counts` are the choices of each component. `refusal` says why this model takes no mask, if so."""

    def __init__(self, counts: Sequence[int], refusal: str = "") -> None:
        self.counts, self.size = tuple(counts), sum(counts)
        self.refusal = refusal or ("" if counts else "the action space has no Discrete or MultiDiscrete part")

    def gather(self, ops: Ops, mask: Any, lead: tuple[Any, ...]) -> Tensor:
        """A mask `[*lead, size]` from one array, or from a tuple or dict of them as Gymnasium's `sample` takes."""
        if self.refusal:
            raise InputError(f"action_mask: this model takes none: {self.refusal}.")
        parts = [as_tensor(ops, part, "action_mask") for part in mask_parts(mask, len(lead))]
        widths = [math.prod(part.shape[len(lead) :]) for part in parts]
        if sum(widths) != self.size or any(len(part.shape) <= len(lead) for part in parts):
            shapes = " and ".join(str(tuple(part.shape)) for part in parts)
            raise InputError(
                f"action_mask: expected {self.size} flags for each row of the batch, got {shapes}."
            )
        if len(parts) > 1 or len(parts[0].shape) > len(lead) + 1:
            flat = zip(parts, widths, strict=True)
            parts = [ops.cast(ops.reshape(x, (*ops.shape(x)[: len(lead)], width))) for x, width in flat]
        return as_tensor(ops, ops.concat(parts), "action_mask", (*lead, self.size))

    def read(self, call: Call, mask: Tensor, name: str) -> Tensor:
        """Rows `[N, size]` as bools. A row of padding allows everything."""
        ops = call.ops
        if "bool" not in str(mask.dtype):
            mask = blank(ops, ops.cast(mask), call.valid, 1.0)
            call.refuse(
                (mask != 0) & (mask != 1), mask, name, "1 for an allowed action and 0 for a masked one"
            )
            return mask != 0
        return blank(ops, mask, call.valid, True)

    def refuse_empty_rows(self, ops: Ops, mask: Tensor | None) -> None:
        if mask is None or ops.tracing():
            return
        flags = ops.to_numpy(mask)
        rows = flags.reshape(-1, self.size)
        for start, end in itertools.pairwise([0, *itertools.accumulate(self.counts)]):
            allowed = rows[:, start:end].any(1)
            if not allowed.all():
                which = f" among the flags {start} to {end - 1}" if len(self.counts) > 1 else ""
                row = row_name(int(allowed.argmin()), flags.shape[:-1])
                raise InputError(f"action_mask: {row} masks every action{which}, so there is none to choose.")


def mask_parts(mask: Any, depth: int) -> list[Any]:
    """The arrays in a nested mask. A tuple of rows is one array; a tuple of batches is several."""
    if isinstance(mask, Mapping):
        return [part for key in sorted_keys(mask) for part in mask_parts(mask[key], depth)]
    if isinstance(mask, tuple) and mask and _rank(mask[0]) > depth:
        return [part for item in mask for part in mask_parts(item, depth)]
    return [mask]


def _rank(value: Any) -> int:
    if isinstance(value, Mapping):
        return 1 + _rank(next(iter(value.values()), 0))
    if isinstance(value, (list, tuple)):
        return 1 + (_rank(value[0]) if value else 0)
    return len(getattr(value, "shape", ()))
