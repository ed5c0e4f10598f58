"""A nested space as a flat list of named arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import InputError, InputTypeError, SpecError
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.tree import Padded, Path, Space, Unread

_PADDED = {"values", "length"}


def numbers(value: Any, name: str) -> Array:
    """`value` as a numeric array. `name` is what an error calls it."""
    try:
        if hasattr(
            value, "detach"
        ):  # NumPy cannot read such a tensor on a GPU, with a gradient, or in bfloat16.
            value = value.detach().cpu()
            value = value.float() if "bfloat16" in str(value.dtype) else value
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name}: cannot be read as one array of numbers: {error}") from None
    if array.dtype.kind not in "fiub":
        raise InputTypeError(f"{name}: expected numbers, got {value!r:.80}.")
    if array.itemsize > 8 or not array.dtype.isnative:  # No framework takes these.
        return array.astype(np.float64 if array.itemsize > 8 else array.dtype.newbyteorder("="))
    return array


class Layout:
    """The `fields` of a space, in order: a `Dict`'s by sorted key, a `Sequence`'s length before its values."""

    def __init__(self, space: Space, root: str = "obs") -> None:
        self.space, self.root = space, root
        self._fields: list[Field] = []
        self._sequences: list[tuple[Path, Padded, Layout]] = []
        self._tuples: list[tuple[Path, int]] = []
        self._template = self._add(space, (), None)
        self.fields = tuple(self._fields)
        self.width = sum(field.width for field in self.fields)
        if len({field.name for field in self.fields}) < len(self.fields):
            raise SpecError(f"{root}: two keys of one Dict are the same when written as text. Rename one.")

    def _add(self, space: Space, path: Path, length: Field | None) -> Any:
        """Collect the fields under `path`; return their positions, nested as values are."""
        if isinstance(space, Unread):
            return None
        if isinstance(space, Padded) and length is None:
            if not any(tree.leaves(space.feature_space)):
                raise SpecError(
                    f"{tree.dotted(self.root, path)}: the items of this Sequence hold nothing to read."
                )
            if space.stack and {key for key, _ in tree.children(space.feature_space) or ()} == _PADDED:
                raise SpecError(
                    f"{tree.dotted(self.root, path)}: stacked items with just the keys values and length look "
                    "like a padded Sequence. Rename one."
                )
            counted = self._add(spaces.Discrete(space.max_length + 1), (*path, "length"), None)
            values = self._add(space.feature_space, (*path, "values"), self._fields[counted])
            self._sequences.append((path, space, Layout(space.feature_space, tree.dotted(self.root, path))))
            return {"length": counted, "values": values}
        parts = tree.children(space)
        if parts is None:
            self._fields.append(Field(self.root, path, space, length))
            return len(self._fields) - 1
        inner = {key: self._add(part, (*path, key), length) for key, part in parts}
        if isinstance(space, spaces.Dict):
            return inner
        if any(position is not None for position in inner.values()):
            self._tuples.append((path, len(parts)))
        return tuple(inner.values())

    def nest(self, values: Sequence[Any]) -> Any:
        """One value for each field, nested as the space is. A `Sequence` stays padded."""
        return _fill(self._template, values)

    def flatten(self, nested: Any, depth: int = 1) -> list[Any]:
        """The value of each field, as given. Each has `depth` leading axes: 0 for one observation.

        A `Sequence` that comes as Gymnasium gives it is padded.
        """
        if isinstance(self._template, int):
            return [nested]
        if (
            depth == 0
            and isinstance(nested, np.ndarray)
            and nested.ndim
            and isinstance(self.space, spaces.Tuple)
        ):
            nested = tuple(nested)
        for path, space, element in self._sequences:
            value = tree.get(nested, path, self.root)
            if not (isinstance(value, Mapping) and set(value) == _PADDED):
                nested = tree.put(nested, path, _pad(value, depth, space, element))
        for path, size in self._tuples:
            value = tree.get(nested, path, self.root)
            # With as many rows as parts, such a list would be read transposed.
            if depth and isinstance(value, list) and value and all(isinstance(row, tuple) for row in value):
                raise InputError(
                    f"{tree.dotted(self.root, path)}: expected a tuple with one batch for each part, got a list "
                    "of tuples. If those are rows, pass tuple(zip(*rows))."
                )
            if isinstance(value, (tuple, list)) and len(value) != size:
                where = tree.dotted(self.root, path)
                raise InputError(f"{where}: expected a tuple of {size} parts, got {len(value)}.")
        return [tree.get(nested, field.path, self.root) for field in self.fields]

    def encode(self, ops: Ops, nested: Any, scale: bool = True) -> Tensor:
        """A batch as floats `[N, width]`: discrete leaves one-hot, the rest flattened."""
        parts = [field.encode(ops, tree.get(nested, field.path, self.root), scale) for field in self.fields]
        return ops.concat(parts)


def _fill(template: Any, values: Sequence[Any]) -> Any:
    if isinstance(template, int):
        return values[template]
    if isinstance(template, dict):
        return {key: _fill(part, values) for key, part in template.items()}
    return None if template is None else tuple(_fill(part, values) for part in template)


def _pad(batch: Any, depth: int, space: Padded, element: Layout) -> dict[str, Any]:
    length, *values = _pad_rows(batch, depth, space, element)
    return {"length": length, "values": element.nest(values)}


def _pad_rows(batch: Any, depth: int, space: Padded, element: Layout) -> list[Array]:
    if depth == 0:
        return _pad_one(batch, space, element)
    if isinstance(batch, Mapping) or not hasattr(batch, "__len__") or len(batch) == 0:
        raise InputError(f"{element.root}: expected one sequence a row, or a dict of values and length.")
    rows = [_pad_rows(row, depth - 1, space, element) for row in batch]
    return [numbers(column, element.root) for column in zip(*rows, strict=True)]


def _pad_one(sequence: Any, space: Padded, element: Layout) -> list[Array]:
    if not hasattr(sequence, "__len__"):
        raise InputError(f"{element.root}: expected a sequence, got {sequence!r:.80}.")
    if len(sequence) and (space.stack or isinstance(sequence, (Mapping, np.ndarray))):
        columns = element.flatten(sequence)
    else:
        items = [element.flatten(item, 0) for item in sequence]
        columns = [[item[index] for item in items] for index in range(len(element.fields))]
    arrays = [numbers(column, field.name) for column, field in zip(columns, element.fields, strict=True)]
    length = len(arrays[0]) if arrays[0].ndim else 0
    if length > space.max_length:
        raise InputError(
            f"{element.root}: a sequence of {length} is over max_length {space.max_length}. "
            "Raise the set encoder's max_length, or for candidates the size of the action space."
        )
    padded = [np.asarray(length, np.int64)]
    for array, field in zip(arrays, element.fields, strict=True):
        if array.size and array.shape != (length, *field.shape):
            raise InputError(
                f"{field.name}: expected {length} items of shape {field.shape}, got {array.shape}."
            )
        padded.append(np.zeros((space.max_length, *field.shape), array.dtype if length else field.dtype))
        padded[-1][:length] = array.reshape(length, *field.shape)
    return padded
