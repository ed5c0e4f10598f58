"""A nested space as a flat list of named arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import InputError, InputTypeError, SpecError
from twinrl.core.ops import Array, Nest, Ops, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.tree import Padded, Path, Space, Unread

_PADDED_KEYS = {"values", "length"}


def numbers(value: Any, name: str) -> Array:
    """Return a number, nested lists, an array or a tensor as a numeric array. `name` is what an error calls it."""
    try:
        # NumPy cannot read a torch tensor that is on a GPU, has a gradient, or is in bfloat16.
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            if "bfloat16" in str(value.dtype):
                value = value.float()
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name}: cannot be read as one array of numbers: {error}") from None
    if array.dtype.kind not in "fiub":
        raise InputTypeError(f"{name}: expected numbers, got {value!r:.80}.")
    # No framework takes long doubles, nor another byte order than the machine's.
    if array.itemsize > 8:
        return array.astype(np.float64)
    if not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="))
    return array


class _SequencePart(NamedTuple):
    """A `Sequence` in a layout, and the layout of one of its items."""

    path: Path
    space: Padded
    item: "Layout"


class Layout:
    """A nested space as a flat list of fields.

    Attributes:
        space: The whole space.
        root: What it is called in the names of fields: `obs` or `action`.
        fields: Its arrays, in order: a `Dict`'s by sorted key, and a `Sequence`'s length before its values.
        width: The number of floats that `encode` gives.
    """

    def __init__(self, space: Space, root: str = "obs") -> None:
        self.space = space
        self.root = root
        self._fields: list[Field] = []
        self._sequences: list[_SequencePart] = []
        self._tuple_sizes: dict[Path, int] = {}
        self._positions = self._add(space, (), None)
        self.fields = tuple(self._fields)
        self.width = sum(field.width for field in self.fields)
        if len({field.name for field in self.fields}) < len(self.fields):
            raise SpecError(f"{root}: two keys of one Dict are the same when written as text. Rename one.")

    def _add(self, space: Space, path: Path, length: Field | None) -> Nest:
        """Collect the fields under `path`, and return their positions in `fields`, nested as values are."""
        if isinstance(space, Unread):
            return None
        if isinstance(space, Padded) and length is None:
            return self._add_sequence(space, path)
        parts = tree.children(space)
        if parts is None:
            self._fields.append(Field(self.root, path, space, length))
            return len(self._fields) - 1
        positions = {key: self._add(part, (*path, key), length) for key, part in parts}
        if isinstance(space, spaces.Dict):
            return positions
        if any(position is not None for position in positions.values()):
            self._tuple_sizes[path] = len(parts)
        return tuple(positions.values())

    def _add_sequence(self, space: Padded, path: Path) -> Nest:
        name = tree.dotted(self.root, path)
        item_space = space.feature_space
        if not any(tree.leaves(item_space)):
            raise SpecError(f"{name}: the items of this Sequence hold nothing to read.")
        item_keys = {key for key, _ in tree.children(item_space) or ()}
        if space.stack and item_keys == _PADDED_KEYS:
            raise SpecError(
                f"{name}: stacked items with just the keys values and length look "
                "like a padded Sequence. Rename one."
            )
        length_position = self._add(spaces.Discrete(space.max_length + 1), (*path, "length"), None)
        value_positions = self._add(item_space, (*path, "values"), self._fields[length_position])
        self._sequences.append(_SequencePart(path, space, Layout(item_space, name)))
        return {"length": length_position, "values": value_positions}

    def nest(self, values: Sequence[Tensor]) -> Nest:
        """Return `values`, one for each field, nested as the space is. A `Sequence` stays padded."""
        return _fill(self._positions, values)

    def flatten(self, nested: Nest, depth: int = 1) -> list[Tensor]:
        """Return the value of each field as it was given, except that a `Sequence` is padded.

        Args:
            nested: Values nested as the space is. A `Sequence` is padded already, or as Gymnasium gives it.
            depth: How many leading axes each value has: 0 for one observation, 1 for a batch.
        """
        if isinstance(self._positions, int):
            return [nested]
        if (
            depth == 0
            and isinstance(nested, np.ndarray)
            and nested.ndim
            and isinstance(self.space, spaces.Tuple)
        ):
            nested = tuple(nested)
        for sequence in self._sequences:
            value = tree.get(nested, sequence.path, self.root)
            is_padded = isinstance(value, Mapping) and set(value) == _PADDED_KEYS
            if not is_padded:
                lengths, *columns = _pad_batch(value, depth, sequence)
                padded = {"length": lengths, "values": sequence.item.nest(columns)}
                nested = tree.put(nested, sequence.path, padded)
        for path, size in self._tuple_sizes.items():
            self._check_tuple(tree.get(nested, path, self.root), path, size, depth)
        return [tree.get(nested, field.path, self.root) for field in self.fields]

    def _check_tuple(self, value: object, path: Path, size: int, depth: int) -> None:
        # With as many rows as parts, a list of rows would be read transposed.
        if depth and isinstance(value, list) and value and all(isinstance(row, tuple) for row in value):
            raise InputError(
                f"{tree.dotted(self.root, path)}: expected a tuple with one batch for each part, got a list "
                "of tuples. If those are rows, pass tuple(zip(*rows))."
            )
        if isinstance(value, (tuple, list)) and len(value) != size:
            raise InputError(
                f"{tree.dotted(self.root, path)}: expected a tuple of {size} parts, got {len(value)}."
            )

    def encode(self, ops: Ops, nested: Nest, scale: bool = True) -> Tensor:
        """Return a batch as floats `[N, width]`: the `Field.encode` of each field, side by side."""
        parts = [field.encode(ops, tree.get(nested, field.path, self.root), scale) for field in self.fields]
        return ops.concat(parts)


def _fill(positions: Nest, values: Sequence[Tensor]) -> Nest:
    if isinstance(positions, int):
        return values[positions]
    if isinstance(positions, dict):
        return {key: _fill(part, values) for key, part in positions.items()}
    if positions is None:
        return None
    return tuple(_fill(part, values) for part in positions)


def _pad_batch(batch: Nest, depth: int, sequence: _SequencePart) -> list[Array]:
    """Return the lengths, then each field of the items padded, for sequences under `depth` leading axes."""
    if depth == 0:
        return _pad_one(batch, sequence)
    name = sequence.item.root
    if isinstance(batch, Mapping) or not hasattr(batch, "__len__") or len(batch) == 0:
        raise InputError(f"{name}: expected one sequence for each row, or a dict of values and length.")
    rows = [_pad_batch(row, depth - 1, sequence) for row in batch]
    return [numbers(column, name) for column in zip(*rows, strict=True)]


def _pad_one(items: Nest, sequence: _SequencePart) -> list[Array]:
    """Return the length of one sequence, then each field of its items as `[max_length, *shape]`."""
    layout = sequence.item
    max_length = sequence.space.max_length
    if not hasattr(items, "__len__"):
        raise InputError(f"{layout.root}: expected a sequence, got {items!r:.80}.")
    is_stacked = sequence.space.stack or isinstance(items, (Mapping, np.ndarray))
    if len(items) and is_stacked:
        columns = layout.flatten(items)
    else:
        rows = [layout.flatten(item, 0) for item in items]
        columns = [[row[index] for row in rows] for index in range(len(layout.fields))]
    arrays = [numbers(column, field.name) for column, field in zip(columns, layout.fields, strict=True)]

    length = len(arrays[0]) if arrays[0].ndim else 0
    if length > max_length:
        raise InputError(
            f"{layout.root}: a sequence of {length} is over max_length {max_length}. "
            "Raise the set encoder's max_length, or for candidates the size of the action space."
        )
    result: list[Array] = [np.asarray(length, np.int64)]
    for array, field in zip(arrays, layout.fields, strict=True):
        if array.size and array.shape != (length, *field.shape):
            raise InputError(
                f"{field.name}: expected {length} items of shape {field.shape}, got {array.shape}."
            )
        padded = np.zeros((max_length, *field.shape), array.dtype if length else field.dtype)
        padded[:length] = array.reshape(length, *field.shape)
        result.append(padded)
    return result
