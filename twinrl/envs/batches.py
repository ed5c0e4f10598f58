"""Turn one value per environment into a batch, and back. Batches nest as in Gymnasium's vector environments."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from twinrl.core.errors import InputError
from twinrl.core.ops import Array
from twinrl.core.spaces.tree import Space
from twinrl.envs.isolation import copy_value

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Stacker:
    """Stacks members of a space into one checked batch, which shares no memory with them.

    Args:
        space: The space of one item.
        name: What an error calls an item.
    """

    def __init__(self, space: Space, name: str = "observation") -> None:
        self._space = space
        self._name = name
        # Given arrays to fill, `concatenate` would cast the values before they are checked.
        self._no_arrays: Any = create_empty_array(space, 1, _no_array)

    def __call__(self, items: Sequence[Any]) -> Any:
        """Return `B` items as arrays `[B, ...]` in the space's number types, nested like the space.

        Raises:
            ValueError: For a missing part, a wrong shape, a NaN or an unknown choice.
        """
        if isinstance(self._space, _ARRAY_SPACES):
            # `concatenate` takes as long as a simple environment's step.
            return _checked_array(self._space, np.array(items), self._name)
        try:
            batch = concatenate(self._space, items, self._no_arrays)
        except KeyError as error:
            raise ValueError(f"{self._name} lacks the part {error} that its space has") from None
        except (IndexError, TypeError):
            raise ValueError(f"{self._name} lacks a part of its space, {self._space!s:.200}") from None
        return _checked(self._space, batch, self._name)


def checked_copy(space: Space, batch: Any, count: int) -> Any:
    """Return a copy of `count` observations that a vector environment has already stacked, checked as by `Stacker`."""
    try:
        own = _checked(space, copy_value(batch), "observation")
    except (KeyError, IndexError):
        raise ValueError(f"observation lacks a part of its space, {space!s:.200}") from None
    if isinstance(space, _ARRAY_SPACES) and len(own) != count:
        raise ValueError(f"{len(own)} observations for {count} copies. Each step must step them all")
    return own


def copy_of_actions(space: Space, batch: Any) -> Any:
    """Return a copy of a batch of actions `[B, ...]`: in the number types of `space`, and within its bounds."""
    if isinstance(space, spaces.Box):
        return np.minimum(np.maximum(batch, space.low), space.high).astype(space.dtype, copy=False)
    if isinstance(space, spaces.Dict):
        return {key: copy_of_actions(part, batch[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(copy_of_actions(part, batch[i]) for i, part in enumerate(space))
    return np.array(batch, dtype=space.dtype)


def _no_array(shape: Any, dtype: Any) -> Any:
    return None


def _checked(space: Space, batch: Any, name: str) -> Any:
    if isinstance(space, _ARRAY_SPACES):
        return _checked_array(space, np.asarray(batch), name)
    if isinstance(space, spaces.Dict):
        return {key: _checked(part, batch[key], f"{name}.{key}") for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_checked(part, batch[i], f"{name}[{i}]") for i, part in enumerate(space))
    # The members of any other space, such as a Sequence, stay a tuple of the items themselves.
    for array in leaves(batch):
        _check_finite(array, name)
    return tuple(copy.deepcopy(item) for item in batch)


def _checked_array(space: Space, batch: Array, name: str) -> Array:
    if batch.shape[1:] != space.shape:
        raise ValueError(f"{name} has the shape {batch.shape[1:]}, but its space has {space.shape}")
    _check_finite(batch, name)
    if batch.dtype != space.dtype:
        batch = _cast(space, batch, name)
    if not isinstance(space, spaces.Box):
        _check_choices(space, batch, name)
    return batch


def _check_choices(space: Space, batch: Array, name: str) -> None:
    """Refuse a discrete value outside its space. In a final observation, it would only show as a NaN loss."""
    if isinstance(space, spaces.Discrete):
        values = batch.tolist()
        inside = space.start <= min(values) and max(values) < int(space.start) + int(space.n)
    elif isinstance(space, spaces.MultiDiscrete):
        inside = ((batch >= space.start) & (batch - space.start < space.nvec)).all()
    else:
        inside = ((batch == 0) | (batch == 1)).all()
    if not inside:
        raise ValueError(f"{name} is {batch[0].tolist()!s:.80}, which is not in its space, {space!s:.80}")


def _cast(space: Space, batch: Array, name: str) -> Array:
    if batch.dtype.kind not in "biuf":
        raise ValueError(f"{name} is not made of numbers: {batch.tolist()[0]!r:.60}")
    with np.errstate(over="ignore", invalid="ignore"):
        cast = batch.astype(space.dtype)
    fits = np.isfinite(cast) if cast.dtype.kind == "f" else cast == batch
    if not fits.all():
        raise ValueError(f"{name} holds a value that does not fit its space's type, {space.dtype}")
    return cast


def _check_finite(array: Array, name: str) -> None:
    # On small arrays, counting takes half the time of `all`.
    if array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size:
        raise ValueError(f"{name} holds {'a NaN' if np.isnan(array).any() else 'an infinity'}")


def unstack(space: Space, batch: Any, count: int | None = None) -> list[Any]:
    """Split a batch of actions `[B, ...]` into `B` members of `space`: in its number type, and within its bounds.

    If a `count` is given, any other `B` is refused.
    """
    rows = _rows(space, batch)
    if count is not None and len(rows) != count:
        raise InputError(f"expected {count} actions, one for each environment, got {len(rows)}.")
    return rows


def _rows(space: Space, batch: Any) -> list[Any]:
    if isinstance(space, spaces.Discrete):
        choices = np.asarray(batch, dtype=space.dtype)
        # Iterating over an array ends in a costly IndexError.
        return [choices[row] for row in range(len(choices))]
    if isinstance(space, spaces.Box):
        rows = copy_of_actions(space, batch)
        return [rows[row, ...] for row in range(len(rows))]
    if isinstance(space, spaces.Dict):
        columns = [_rows(part, batch[key]) for key, part in space.items()]
        return [dict(zip(space.keys(), row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(space, spaces.Tuple):
        return list(zip(*(_rows(part, batch[i]) for i, part in enumerate(space)), strict=True))
    return list(np.array(batch, dtype=space.dtype))


def leaves(value: Any) -> Iterator[Array]:
    """Yield every array in a nested value, in a fixed order."""
    if isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from leaves(value[key])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    elif value is not None:
        yield np.asarray(value)


def keyed_by_position(space: Space, batch: Any) -> Any:
    """Return `batch` with lists in place of its dicts, since JSON keeps only keys that are text."""
    if isinstance(space, spaces.Dict):
        return [keyed_by_position(part, batch[key]) for key, part in space.items()]
    if isinstance(space, spaces.Tuple):
        return [keyed_by_position(part, batch[i]) for i, part in enumerate(space)]
    return batch


def keyed_by_name(space: Space, batch: Any) -> Any:
    """The inverse of `keyed_by_position`."""
    if isinstance(space, spaces.Dict):
        return {key: keyed_by_name(part, batch[i]) for i, (key, part) in enumerate(space.items())}
    if isinstance(space, spaces.Tuple):
        return [keyed_by_name(part, batch[i]) for i, part in enumerate(space)]
    return batch


def flat_mask(mask: Any) -> Array:
    """Return one `info["action_mask"]` as `[choices]` booleans."""
    flags: Array = stack_masks([mask])[0, ...]
    return flags


def stack_masks(masks: Sequence[Any]) -> Array:
    """Return `B` values of `info["action_mask"]` as `[B, choices]` booleans.

    Raises:
        InputError: If they differ in shape, or hold anything but 0 and 1.
    """
    try:
        values = np.array([_joined(mask) if isinstance(mask, tuple) else mask for mask in masks])
    except ValueError:
        raise _not_a_mask(masks[0]) from None
    if values.dtype.kind == "b":
        return values
    if values.dtype.kind not in "iuf":
        raise _not_a_mask(masks[0])
    flags = values.astype(bool)
    # A mask that is added to the logits, with 0 for an allowed action, would read as its opposite.
    if (values != flags).any():
        raise _not_a_mask(masks[0])
    return flags


def _joined(parts: tuple[Any, ...]) -> Array:
    """Put end to end the masks that Gymnasium gives for the components of a MultiDiscrete space."""
    return np.concatenate(list(leaves(parts)), axis=None)


def _not_a_mask(value: Any) -> InputError:
    return InputError(
        "info['action_mask'] must be an array, or a tuple of arrays, with 1 for an allowed action and 0 for "
        f"a masked one; got {value!r:.80}."
    )
