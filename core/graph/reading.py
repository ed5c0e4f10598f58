"""Turn what a caller passes into checked tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from twinrl.core.errors import InputError, InputTypeError
from twinrl.core.graph.call import Call
from twinrl.core.ops import Ops, Tensor
from twinrl.core.spaces.field import Field, constant
from twinrl.core.spaces.layout import Layout, numbers


def as_tensor(ops: Ops, value: Any, name: str, shape: Sequence[Any] | None = None) -> Tensor:
    """`value` in its own dtype. In `shape`, whatever is not an int matches any size."""
    if isinstance(value, (list, tuple)) and _are_alike_tensors(
        value
    ):  # Through NumPy they would lose their gradients.
        value = ops.stack([ops.tensor(row) for row in value])
    if not hasattr(value, "shape") or (isinstance(value, (np.ndarray, np.generic)) and not ops.tracing()):
        value = numbers(value, name)
    x = ops.tensor(value)
    if shape is not None and not fits(x.shape, shape):
        wanted = ", ".join(str(size) if isinstance(size, (int, str)) else "any" for size in shape)
        raise InputError(
            f"{name}: expected the shape ({wanted}{',' * (len(shape) == 1)}), got {tuple(x.shape)}."
        )
    return x


def _are_alike_tensors(rows: Sequence[Any]) -> bool:
    tensors = len(rows) > 0 and all(
        hasattr(row, "device") and not isinstance(row, (np.ndarray, np.generic)) for row in rows
    )
    return tensors and all((row.shape, row.dtype) == (rows[0].shape, rows[0].dtype) for row in rows)


def fits(given: Sequence[Any], wanted: Sequence[Any]) -> bool:
    return len(given) == len(wanted) and all(
        not (isinstance(a, int) and isinstance(b, int)) or a == b for a, b in zip(given, wanted, strict=True)
    )


def refuse_rng_in_graph(ops: Ops, rng: Any) -> np.random.Generator:
    if ops.tracing():
        raise InputError(
            "a NumPy generator cannot be used inside a traced graph: its draw would freeze. "
            "Pass the noise as tensors, or pass none and the framework draws it."
        )
    if not isinstance(rng, np.random.Generator):
        raise InputTypeError(f"rng: expected a numpy.random.Generator, got {type(rng).__name__}.")
    return rng


def masked_fill(ops: Ops, x: Tensor, keep: Tensor | None, filler: Any = 0) -> Tensor:
    """`x` with `filler` wherever `keep`, which has its leading axes, is false."""
    if keep is None:
        return x
    keep = keep[(*[slice(None)] * len(keep.shape), *[None] * (len(x.shape) - len(keep.shape)))]
    if "bool" not in str(x.dtype):
        return ops.where(keep, x, filler)
    # ONNX Runtime cannot choose between bools.
    return x & keep if filler is False else x | ~keep if filler is True else (x & keep) | (filler & ~keep)


def read_fields(
    call: Call, layout: Layout, values: Sequence[Tensor], valid: Tensor | None = None
) -> list[Tensor]:
    """Rows `[N, *shape]` as ints for discrete fields and floats for the rest, with wrong values refused.

    Padding, and rows that are not `valid`, may hold anything; a harmless value takes its place.
    """
    ops = call.ops
    read: dict[str, Tensor] = {}
    for field, x in zip(layout.fields, values, strict=True):
        keep = valid
        if field.length is not None:  # The length of a row that is not valid is 0 by now.
            keep = ops.arange(field.shape[0]) < read[field.length.name][:, None]
        read[field.name] = _read_field(call, field, x, keep)
    return list(read.values())


def _read_field(call: Call, field: Field, x: Tensor, keep: Tensor | None) -> Tensor:
    ops = call.ops
    if field.discrete or field.binary:
        bad = field.outside(ops, x)
        call.refuse(masked_fill(ops, bad, keep, False), x, field.name, field.expected)
        if field.binary:
            return masked_fill(ops, ops.cast(x), keep, 0.0)
        x = ops.cast(x, "int")
        if keep is None and ops.has_values():
            return x
        return ops.where(masked_fill(ops, bad, keep, True), constant(ops, field.lowest, "int"), x)
    x = ops.cast(x) if keep is None else masked_fill(ops, ops.cast(x), keep, constant(ops, field.filler))
    if call.finite:
        call.refuse_unless_finite(x, field.name)
    return x
