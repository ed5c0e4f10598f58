"""Between one value per environment and a batch, nested as Gymnasium's vector environments nest it."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from twinrl.core.errors import InputError
from twinrl.core.ops import Array

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def stack(space: Space[Any], items: Sequence[Any], name: str = "observation") -> Any:
    """A batch that shares no memory with `items`. A wrong shape, a NaN or an unknown choice is a `ValueError`."""
    if isinstance(space, _ARRAY_SPACES):
        return _stack_arrays(space, items, name)
    if isinstance(space, spaces.Dict):
        return {key: stack(part, _parts(items, key, name), f"{name}.{key}") for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(stack(part, _parts(items, i, name), f"{name}[{i}]") for i, part in enumerate(space))
    for leaf in leaves(items):
        _check_finite(leaf, name)
    return tuple(copy.deepcopy(item) for item in items)


def _parts(items: Sequence[Any], key: Any, name: str) -> list[Any]:
    try:
        return [item[key] for item in items]
    except (LookupError, TypeError):
        raise ValueError(f"{name} lacks the part {key!r} that its space has") from None


def _stack_arrays(space: Space[Any], items: Sequence[Any], name: str) -> Array:
    batch = np.array(items)
    if batch.shape[1:] != space.shape:
        raise ValueError(f"{name} has the shape {batch.shape[1:]}, but its space has {space.shape}")
    _check_finite(batch, name)
    if batch.dtype != space.dtype:
        batch = _cast(space, batch, name)
    if not isinstance(space, spaces.Box):
        _check_choices(space, batch, name)
    return batch


def _check_choices(space: Any, batch: Array, name: str) -> None:
    """The model checks these too, but a final observation first meets it in a loss, as a NaN."""
    if isinstance(space, spaces.Discrete):
        values = batch.tolist()
        inside = space.start <= min(values) and max(values) < int(space.start) + int(space.n)
    else:
        lowest, count = (0, 2) if isinstance(space, spaces.MultiBinary) else (space.start, space.nvec)
        inside = ((batch >= lowest) & (batch - lowest < count)).all()
    if not inside:
        raise ValueError(f"{name} is {batch[0].tolist()!s:.80}, which is not in its space, {space!s:.80}")


def _cast(space: Space[Any], batch: Array, name: str) -> Array:
    if batch.dtype.kind not in "biuf":
        raise ValueError(f"{name} is not made of numbers: {batch.tolist()[0]!r:.60}")
    with np.errstate(over="ignore", invalid="ignore"):
        cast = batch.astype(space.dtype)
    if not (np.isfinite(cast) if cast.dtype.kind == "f" else cast == batch).all():
        raise ValueError(f"{name} holds a value that does not fit its space's type, {space.dtype}")
    return cast


def _check_finite(array: Array, name: str) -> None:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError(f"{name} holds {'a NaN' if np.isnan(array).any() else 'an infinity'}")


def unstack(space: Space[Any], batch: Any) -> list[Any]:
    """Each environment's action, in the space's own type, and clipped to a Box's bounds."""
    if isinstance(space, spaces.Discrete):
        return list(np.array(batch, dtype=space.dtype))
    if isinstance(space, spaces.Box):
        rows = np.minimum(np.maximum(batch, space.low), space.high).astype(space.dtype, copy=False)
        return [rows[row, ...] for row in range(len(rows))]
    if isinstance(space, spaces.Dict):
        columns = [unstack(part, batch[key]) for key, part in space.items()]
        return [dict(zip(space.keys(), row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(space, spaces.Tuple):
        return list(zip(*(unstack(part, batch[i]) for i, part in enumerate(space)), strict=True))
    return list(np.array(batch, dtype=space.dtype))


def leaves(value: Any) -> Iterator[Array]:
    """Every array in a nested value, in a fixed order."""
    if isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from leaves(value[key])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    elif value is not None:
        yield np.asarray(value)


def keyed_by_position(space: Space[Any], batch: Any) -> Any:
    """A batch with lists in place of dicts, since JSON keeps only keys that are text."""
    if isinstance(space, spaces.Dict):
        return [keyed_by_position(part, batch[key]) for key, part in space.items()]
    if isinstance(space, spaces.Tuple):
        return [keyed_by_position(part, batch[i]) for i, part in enumerate(space)]
    return batch


def keyed_by_name(space: Space[Any], batch: Any) -> Any:
    """The inverse of `keyed_by_position`."""
    if isinstance(space, spaces.Dict):
        return {key: keyed_by_name(part, batch[i]) for i, (key, part) in enumerate(space.items())}
    if isinstance(space, spaces.Tuple):
        return [keyed_by_name(part, batch[i]) for i, part in enumerate(space)]
    return batch


def flat_mask(mask: Any) -> Array:
    """One `info["action_mask"]` as booleans."""
    flags: Array = stack_masks([mask])[0, ...]
    return flags


def stack_masks(masks: Sequence[Any]) -> Array:
    """Gymnasium gives a MultiDiscrete space's mask as a tuple; a model takes the parts end to end."""
    try:
        values = np.array([np.concatenate([*leaves(x)], None) if isinstance(x, tuple) else x for x in masks])
    except ValueError:
        values = np.array(None)
    if values.dtype.kind == "b":
        return values
    # A mask that is added to the logits, with 0 for an allowed action, would read as its opposite.
    if values.dtype.kind not in "iuf" or (values != (flags := values.astype(bool))).any():
        raise InputError(
            "info['action_mask'] must be an array, or a tuple of arrays, with 1 for an allowed action and 0 for "
            f"a masked one; got {masks[0]!r:.80}."
        )
    return flags
