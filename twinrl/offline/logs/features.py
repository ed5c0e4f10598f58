"""Gather lists, maps, columns, categories and images into one matrix, a piece of the log at a time."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from twinrl.core.ops import Array
from twinrl.core.specs.log_schema import Feature, category_text, feature_path, name_key
from twinrl.offline.logs.cells import LARGEST, Cells, is_list, is_text, plain
from twinrl.offline.logs.dates import holds_dates
from twinrl.offline.logs.rows import MAX_COLUMNS

_MIN_IMAGE_SIDE = 8


def natural_key(name: str) -> list[Any]:
    """Orders `x2` before `x10`."""
    return [(len(part), part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


@dataclass
class Block:
    """The features of consecutive rows. NaN is a missing value."""

    rows: int
    names: list[str] = field(default_factory=list)
    matrix: Array = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    images: dict[str, Array] = field(default_factory=dict)


class FeatureReader:
    """Keeps names and category codes alike across the blocks that it reads."""

    def __init__(self, categorical: Sequence[str] = (), ignore: Sequence[str] = ()) -> None:
        self._categorical, self._ignore = set(map(name_key, categorical)), set(map(name_key, ignore))
        self._codes: dict[str, dict[str, int] | None] = {}
        self._image_shapes: dict[str, tuple[int, ...]] = {}
        self.dates: set[str] = set()
        """The features left out because they hold dates."""
        self.ignored: set[str] = set()
        """The keys of the features left out on request."""

    def read(self, columns: Sequence[tuple[str, Cells]], rows: int) -> Block:
        block = Block(rows)
        vectors = []
        for name, cells in columns:
            for path, values in self._leaves(name, cells):
                if values.ndim > 1:
                    block.images[path] = values
                else:
                    block.names.append(path)
                    vectors.append(values)
            if len(self._codes) > MAX_COLUMNS:
                raise cells.error(0, f"more than {MAX_COLUMNS:,} features, which is the limit.")
        block.matrix = np.array(vectors, np.float32).reshape(len(vectors), rows)
        return block

    def _leaves(self, name: str, cells: Cells) -> Iterator[tuple[str, Array]]:
        values = cells.values
        if name and name_key(name) in self._ignore:
            self.ignored.add(name_key(name))
            return
        if values.null_count == len(values):
            return
        if pa.types.is_struct(values.type):
            children = zip((child.name for child in values.type), values.flatten(), strict=True)
        elif pa.types.is_map(values.type):
            children = _map_columns(values)
        elif is_list(values.type):
            shape, items = _grid(cells)
            if len(shape) == 3 or (len(shape) == 2 and min(shape) >= _MIN_IMAGE_SIDE):
                yield name, self._image(name, cells, shape, items)
                return
            children = _list_columns(cells, shape, items)
        else:
            if (column := self._single(name, cells)) is not None:
                yield name, column
            return
        for child, values in children:
            yield from self._leaves(feature_path(name, child), cells.having(values, f"{cells.name}.{child}"))

    def _single(self, name: str, cells: Cells) -> Array | None:
        kind, forced = cells.values.type, name_key(name) in self._categorical
        if not forced and (pa.types.is_temporal(kind) or (is_text(kind) and holds_dates(cells))):
            self.dates.add(name)
            return None
        if not forced and self._codes.get(name) is None:
            numbers, other = cells.parse()
            if name in self._codes or not other.any() or other.sum() <= np.count_nonzero(~np.isnan(numbers)):
                cells.refuse(
                    other, "expected a number as in other rows, got {}. Mend it, or use --categorical."
                )
                cells.refuse(np.abs(numbers) > LARGEST, "expected a finite number, got {}.")
                if np.isnan(numbers).all():
                    return None
                self._codes[name] = None
                return numbers
        codes = self._codes[name] = self._codes.get(name) or {}
        encoded = cells.text().dictionary_encode()
        table = [codes.setdefault(category_text(text), len(codes)) for text in encoded.dictionary.to_pylist()]
        return np.asarray(np.array([*table, np.nan])[encoded.indices.fill_null(-1).to_numpy()])

    def _image(self, name: str, cells: Cells, shape: tuple[int, ...], items: Cells) -> Array:
        if self._image_shapes.setdefault(name, shape) != shape:
            raise cells.error(
                0, f"an image of shape {shape}, but earlier ones have {self._image_shapes[name]}."
            )
        whole = pa.types.is_integer(items.values.type) and not items.values.null_count
        pixels = items.values.to_numpy() if whole else items.numbers(required=True)
        small = whole and pixels.min() >= 0 and pixels.max() <= 255
        images = np.zeros((len(cells.values), *(*shape, 1)[:3]), np.uint8 if small else np.float32)
        images[_filled(cells)] = pixels.reshape(-1, *images.shape[1:])
        return images

    def finish(self, blocks: list[Block]) -> tuple[list[Feature], Array, dict[str, Array]]:
        """Join `blocks`, emptying the list on the way so that each block's memory is freed."""
        names = list(self._codes)
        if len({re.sub(r"\d+", "0", name) for name in names}) == 1:
            names.sort(key=natural_key)
        place = {name: index for index, name in enumerate(names)}
        matrix = np.empty((sum(block.rows for block in blocks), len(names)), np.float32)
        images = {name: self._empty_images(name, blocks, len(matrix)) for name in sorted(self._image_shapes)}
        start = 0
        while blocks:
            block = blocks.pop(0)
            rows = slice(start, start := start + block.rows)
            if block.names == names:
                matrix[rows] = block.matrix.T
            else:
                matrix[rows] = np.nan
                matrix[rows, [place[name] for name in block.names]] = block.matrix.T
            for name, values in block.images.items():
                images[name][rows] = values
        return [self._feature(name, matrix[:, index]) for index, name in enumerate(names)], matrix, images

    def _empty_images(self, name: str, blocks: list[Block], rows: int) -> Array:
        found = [block.images[name] for block in blocks if name in block.images]
        return np.zeros((rows, *found[0].shape[1:]), np.result_type(*{image.dtype for image in found}))

    def _feature(self, name: str, column: Array) -> Feature:
        """Renumber a column's categories, commonest first, so that codes do not depend on the rows' order."""
        if (codes := self._codes[name]) is None:
            return Feature(name=name)
        known = ~np.isnan(column)
        counts = np.bincount(column[known].astype(np.int64), minlength=len(codes))
        categories = sorted(codes, key=lambda text: (-counts[codes[text]], text))
        column[known] = np.argsort([codes[text] for text in categories])[column[known].astype(np.int64)]
        return Feature(name=name, categories=tuple(categories))


def _filled(cells: Cells) -> Array:
    return np.asarray(pc.list_value_length(cells.values).fill_null(0).to_numpy() > 0)


def _grid(cells: Cells) -> tuple[tuple[int, ...], Cells]:
    """The shape that a column's nested lists share, and their innermost entries."""
    shape: list[int] = []
    while is_list(cells.values.type):
        items, lengths = cells.items()
        counted = lengths if shape else lengths[lengths > 0]
        size = int(np.median(counted[: len(counted) - 1 | 1])) if len(counted) else 0
        uneven = (lengths != size) & ((lengths > 0) | bool(shape))
        cells.refuse(uneven, f"expected a list of {size} as in other rows, got {{}}.")
        shape.append(size)
        cells = items
    return tuple(shape), cells


def _list_columns(cells: Cells, shape: tuple[int, ...], items: Cells) -> Any:
    size, filled = int(np.prod(shape)), _filled(cells)
    if size > MAX_COLUMNS:
        raise cells.error(0, f"{size:,} features is over the limit of {MAX_COLUMNS:,}.")
    starts = (filled.cumsum() - 1) * size
    for offset, index in enumerate(np.ndindex(*shape)):
        yield ".".join(map(str, index)), items.values.take(pa.array(starts + offset, mask=~filled))


def _map_columns(values: Any) -> Any:
    """A column for each key of a Parquet map."""
    entries = values.cast(pa.list_(pa.struct([values.type.key_field, values.type.item_field])))
    rows = pc.list_parent_indices(entries).to_numpy()
    keys, items = entries.flatten().flatten()
    encoded = plain(keys).dictionary_encode()
    order = np.argsort(encoded.indices.to_numpy(), kind="stable")
    groups = np.split(order, np.bincount(encoded.indices.to_numpy()).cumsum()[:-1])
    for name, positions in zip(encoded.dictionary.to_pylist(), groups, strict=False):
        source = np.full(len(values), -1)
        source[rows[positions]] = positions
        yield str(name), items.take(pa.array(source, mask=source < 0))
