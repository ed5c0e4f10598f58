"""Turn what a caller passes into checked tensors."""

from collections.abc import Sequence

import numpy as np

from twinrl.core.errors import InputError, InputTypeError
from twinrl.core.graph.call import Call
from twinrl.core.ops import Dim, Ops, Tensor, is_boolean
from twinrl.core.spaces.field import Field, constant
from twinrl.core.spaces.layout import Layout, numbers


def as_tensor(ops: Ops, value: object, name: str, shape: Sequence[Dim | str] | None = None) -> Tensor:
    """Return `value` as a tensor, in the dtype that it has.

    Args:
        ops: The backend's tensor operations.
        value: A number, nested lists, an array, a tensor, or a list of tensors.
        name: What an error calls it.
        shape: The shape that it must have, if any. An entry that is not an int matches any size.
    """
    if isinstance(value, (list, tuple)) and _are_stackable_tensors(value):
        # Through NumPy they would lose their gradients.
        value = ops.stack([ops.tensor(row) for row in value])
    if not hasattr(value, "shape") or (isinstance(value, (np.ndarray, np.generic)) and not ops.tracing()):
        value = numbers(value, name)
    x = ops.tensor(value)
    if shape is not None and not shapes_match(x.shape, shape):
        raise InputError(f"{name}: expected the shape {_describe_shape(shape)}, got {tuple(x.shape)}.")
    return x


def _are_stackable_tensors(rows: Sequence[Tensor]) -> bool:
    if not rows:
        return False
    if not all(hasattr(row, "dtype") and not isinstance(row, (np.ndarray, np.generic)) for row in rows):
        return False
    return all(row.shape == rows[0].shape and row.dtype == rows[0].dtype for row in rows)


def _describe_shape(shape: Sequence[Dim | str]) -> str:
    sizes = [str(size) if isinstance(size, (int, str)) else "any" for size in shape]
    return f"({sizes[0]},)" if len(sizes) == 1 else f"({', '.join(sizes)})"


def shapes_match(given: Sequence[Dim], wanted: Sequence[Dim | str]) -> bool:
    """Return whether two shapes have one rank, and are equal wherever both sizes are ints."""
    if len(given) != len(wanted):
        return False
    for size, wanted_size in zip(given, wanted, strict=True):
        if isinstance(size, int) and isinstance(wanted_size, int) and size != wanted_size:
            return False
    return True


def refuse_rng_in_graph(ops: Ops, rng: object) -> np.random.Generator:
    """Return `rng`, if it is a NumPy generator and no graph is being traced."""
    if ops.tracing():
        raise InputError(
            "a NumPy generator cannot be used inside a traced graph: its draw would become a constant. "
            "Pass the noise as tensors, or let the framework draw it."
        )
    if not isinstance(rng, np.random.Generator):
        raise InputTypeError(f"rng: expected a numpy.random.Generator, got {type(rng).__name__}.")
    return rng


def keep_or_fill(ops: Ops, x: Tensor, keep: Tensor | None, fill: Tensor | float) -> Tensor:
    """Return `x` where `keep` is true, and `fill` elsewhere.

    Args:
        ops: The backend's tensor operations.
        x: A tensor of any kind, booleans included.
        keep: Booleans in the shape of the leading axes of `x`, such as `[N]`. None keeps everything.
        fill: A number, or a tensor that broadcasts to `x`.
    """
    if keep is None:
        return x
    own_axes = [slice(None)] * len(keep.shape)
    new_axes = [None] * (len(x.shape) - len(keep.shape))
    keep = keep[(*own_axes, *new_axes)]
    if not is_boolean(x):
        return ops.where(keep, x, fill)
    # ONNX Runtime has no `where` for booleans.
    if fill is False:
        return x & keep
    if fill is True:
        return x | ~keep
    return (x & keep) | (fill & ~keep)


def read_fields(
    call: Call, layout: Layout, values: Sequence[Tensor], valid: Tensor | None = None
) -> dict[str, Tensor]:
    """Refuse wrong values, and return each field by name: ints if it is discrete, and else floats.

    Padding may hold anything, and a harmless value takes its place.

    Args:
        call: The forward pass.
        layout: The fields to read.
        values: A tensor `[N, *field.shape]` for each of them.
        valid: Booleans `[N]`, false for rows that are padding. None if there is none.
    """
    read: dict[str, Tensor] = {}
    for field, x in zip(layout.fields, values, strict=True):
        keep = valid
        if field.length is not None:
            # This covers `valid` too: the length was read first, and is 0 in a row of padding.
            lengths = read[field.length.name]
            keep = call.ops.arange(field.shape[0]) < lengths[:, None]
        if field.discrete or field.binary:
            read[field.name] = _read_choices(call, field, x, keep)
        else:
            read[field.name] = _read_floats(call, field, x, keep)
    return read


def _read_choices(call: Call, field: Field, x: Tensor, keep: Tensor | None) -> Tensor:
    ops = call.ops
    bad = field.outside(ops, x)
    call.refuse(keep_or_fill(ops, bad, keep, False), x, field.name, field.expected)
    if field.binary:
        return keep_or_fill(ops, ops.cast(x), keep, 0.0)
    x = ops.cast(x, "int")
    if keep is None and ops.has_values():
        return x
    # Padding, and wrong values that a graph could not refuse, must still be safe as indices.
    unusable = keep_or_fill(ops, bad, keep, True)
    return ops.where(unusable, constant(ops, field.compact_low, "int"), x)


def _read_floats(call: Call, field: Field, x: Tensor, keep: Tensor | None) -> Tensor:
    ops = call.ops
    x = ops.cast(x)
    if keep is not None:
        x = keep_or_fill(ops, x, keep, constant(ops, field.filler))
    if call.finite:
        call.refuse_unless_finite(x, field.name)
    return x
