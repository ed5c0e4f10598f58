"""Split columns of lists and maps into one column for each value inside them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from twinrl.core.ops import Array
from twinrl.logs.columns.cells import Cells, is_list, plain
from twinrl.logs.columns.rows import MAX_COLUMNS

NamedColumns = Iterator[tuple[str, Any]]


def has_list(cells: Cells) -> Array:
    """Return `[rows]` booleans: true where a column of lists holds one that is not empty."""
    return np.asarray(pc.list_value_length(cells.values).fill_null(0).to_numpy() > 0)


def shape_and_items(cells: Cells) -> tuple[tuple[int, ...], Cells]:
    """Return the shape that a column's nested lists share, and their innermost entries, end to end.

    A row may have no list or an empty one. Any other row whose shape differs from most is refused.
    """
    shape: list[int] = []
    while is_list(cells.values.type):
        items, lengths = cells.list_items()
        counts = (lengths > 0) | bool(shape)
        size = _usual_length(lengths[counts])
        cells.refuse(counts & (lengths != size), f"expected a list of {size} as in other rows, got {{}}.")
        shape.append(size)
        cells = items
    return tuple(shape), cells


def _usual_length(lengths: Array) -> int:
    """The median of an odd number of `lengths`, so that it is one of them."""
    odd = lengths if len(lengths) % 2 else lengths[:-1]
    return int(np.median(odd)) if len(odd) else 0


def list_columns(cells: Cells, shape: tuple[int, ...], items: Cells) -> NamedColumns:
    """Yield a column for each position in `shape`, named like `0.2`. See `shape_and_items`."""
    size = int(np.prod(shape))
    if size > MAX_COLUMNS:
        raise cells.error(0, f"{size:,} features is over the limit of {MAX_COLUMNS:,}.")
    filled = has_list(cells)
    starts = (filled.cumsum() - 1) * size
    for offset, index in enumerate(np.ndindex(*shape)):
        yield ".".join(map(str, index)), items.values.take(pa.array(starts + offset, mask=~filled))


def map_columns(cells: Cells) -> NamedColumns:
    """Yield a column for each key of a struct, or of a Parquet map."""
    values = cells.values
    if pa.types.is_struct(values.type):
        yield from zip((child.name for child in values.type), values.flatten(), strict=True)
        return
    entries = values.cast(pa.list_(pa.struct([values.type.key_field, values.type.item_field])))
    row_of_entry = pc.list_parent_indices(entries).to_numpy()
    keys, items = entries.flatten().flatten()
    encoded = plain(keys).dictionary_encode()
    if len(encoded.dictionary) > MAX_COLUMNS:
        raise cells.error(
            0, f"{len(encoded.dictionary):,} different keys is over the limit of {MAX_COLUMNS:,}."
        )
    key_of_entry = encoded.indices.to_numpy()
    entries_by_key = np.split(
        np.argsort(key_of_entry, kind="stable"), np.bincount(key_of_entry).cumsum()[:-1]
    )
    for key, positions in zip(encoded.dictionary.to_pylist(), entries_by_key, strict=False):
        sources = np.full(len(values), -1)
        sources[row_of_entry[positions]] = positions
        yield str(key), items.take(pa.array(sources, mask=sources < 0))
