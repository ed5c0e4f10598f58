"""Turn Python values into Arrow columns: the path for what Arrow's own readers refuse."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from twinrl.core.errors import FormatError
from twinrl.core.spaces.raw_features import is_sequence
from twinrl.core.specs.log_schema import category_text, feature_path
from twinrl.offline.logs.cells import Locate, from_numpy

MAX_DEPTH = 32
MAX_COLUMNS = 10_000
_SHAPES = {"map": "a map", "list": "a list", "value": "a single value"}


def table_of(records: Sequence[Any], locate: Locate) -> Any:
    """A table with a column for each key that any record has."""
    for row, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise FormatError(f"{locate(row)}: expected an object with a row's fields, got {record!r:.60}.")
    names = _keys(records, locate(0)) if records else []
    return pa.table(
        {str(name): column_of([r.get(name) for r in records], str(name), locate) for name in names}
    )


def column_of(values: Any, name: str, locate: Locate, depth: int = 1) -> Any:
    """Single values of mixed kinds become text. Lists, maps and single values may not mix."""
    values = _untensored(values)
    if isinstance(values, np.ndarray) and values.dtype != object:
        return from_numpy(values)
    if depth > MAX_DEPTH:
        raise FormatError(f"{locate(0)}: {name:.40}: nested more than {MAX_DEPTH} levels deep, the limit.")
    values = list(map(_untensored, values))
    shapes = [_shape(value) for value in values]
    shape = max(_SHAPES, key=shapes.count)
    for row, found in enumerate(shapes):
        if found not in (None, shape):
            raise FormatError(
                f"{locate(row)}: {name}: expected {_SHAPES[shape]} as in other rows, got {values[row]!r:.60}."
            )
    values = [None if found is None else value for value, found in zip(values, shapes, strict=True)]
    if not any(shapes):
        return pa.nulls(len(values))
    if shape == "value":
        return _single_values(values)
    return (_maps if shape == "map" else _lists)(values, name, locate, depth)


def _untensored(value: Any) -> Any:
    """A framework's tensor as an array."""
    if not hasattr(value, "numpy"):
        return value
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def _shape(value: Any) -> str | None:
    if (
        value is None
        or (isinstance(value, str) and not value)
        or (isinstance(value, float) and value != value)
    ):
        return None
    if isinstance(value, Mapping):
        return "map"
    return "list" if is_sequence(value) else "value"


def _single_values(values: list[Any]) -> Any:
    values = [value.item() if isinstance(value, np.generic | np.ndarray) else value for value in values]
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError):
        texts = (None if value is None else category_text(value) for value in values)
        return pa.array([text and text.encode(errors="replace").decode() for text in texts], pa.string())


def _keys(maps: Iterable[Any], place: str) -> list[Any]:
    keys = list(dict.fromkeys(key for entry in maps for key in entry or ()))
    if len(keys) > MAX_COLUMNS:
        raise FormatError(f"{place}: {len(keys):,} different keys is over the limit of {MAX_COLUMNS:,}.")
    return keys


def _maps(values: list[Any], name: str, locate: Locate, depth: int) -> Any:
    keys = _keys(values, f"{locate(0)}: {name}")
    if not keys:
        return pa.array(values, pa.struct([]))
    children = [
        column_of([v.get(key) if v else None for v in values], feature_path(name, key), locate, depth + 1)
        for key in keys
    ]
    return pa.StructArray.from_arrays(
        children, list(map(str, keys)), mask=pa.array([v is None for v in values])
    )


def _lists(values: list[Any], name: str, locate: Locate, depth: int) -> Any:
    if all(isinstance(v, np.ndarray) and v.dtype != object and v.shape == values[0].shape for v in values):
        return from_numpy(np.stack(values))
    offsets = np.cumsum([0, *(0 if value is None else len(value) for value in values)])
    items = column_of(
        [item for value in values if value is not None for item in value],
        name,
        lambda item: locate(int(np.searchsorted(offsets, item, side="right")) - 1),
        depth + 1,
    )
    return pa.ListArray.from_arrays(
        offsets.astype(np.int32), items, mask=pa.array([v is None for v in values])
    )


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} is given twice")
    return mapping


DECODER = json.JSONDecoder(object_pairs_hook=_unique)
