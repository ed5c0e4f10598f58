"""CSV, as programs and spreadsheets write it."""

import ast
import csv
import functools
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from twinrl.core.errors import FormatError
from twinrl.core.specs.log_schema import name_key
from twinrl.offline.logs.cells import Cells, Locate, plain, to_mask
from twinrl.offline.logs.decimals import standardise_numbers
from twinrl.offline.logs.names import field_of
from twinrl.offline.logs.options import LogOptions
from twinrl.offline.logs.rows import DECODER, column_of

_HEADER_WITHIN = 50
_LABELS = ("mdp_id", "action", "next_action")
_LISTS = ("possible_actions", "possible_next_actions")


@dataclass(frozen=True)
class _Header:
    separator: str
    names: list[str]
    line: int


def read_csv(data: bytes, file: str, options: LogOptions) -> tuple[Any, Locate, str]:
    """The rows in UTF-8 `data`, their places, and their decimal mark.

    Cells are text with decimal points, or lists and maps where they spell those out.
    """
    header = _find_header(data, file, options)
    cells = _read_fast(data, header)
    if cells is None:
        rows = [row for row, _ in _body(data, file, header)]
        cells = [pa.array([row[index] for row in rows], pa.string()) for index in range(len(header.names))]

    @functools.cache
    def lines() -> list[int]:
        return [line for _, line in _body(data, file, header)]

    def locate(row: int) -> str:
        return f"{file}: line {lines()[row]}"

    texts = [
        Cells(plain(values), name, locate).text() for name, values in zip(header.names, cells, strict=True)
    ]
    if b'"' in data and any(_holds_rows(text, header) for text in texts):
        _refuse_stray_quotes(data, file, header)
    filled = pa.array(np.any([to_mask(text.is_valid()) for text in texts], axis=0))
    columns = [
        Cells(text.filter(filled), name, locate)
        for name, text in zip(header.names, texts, strict=True)
        if name
    ]
    columns = [_structured(column, field_of(column.name, options) in _LISTS) for column in columns]
    categorical = set(map(name_key, options.categorical))
    labels = {n for n in header.names if field_of(n, options) in _LABELS or name_key(n) in categorical}
    columns, decimal = standardise_numbers(columns, labels, header.separator, options.decimal)
    table = pa.table([column.values for column in columns], [column.name for column in columns])
    return table, locate, decimal


def _holds_rows(text: Any, header: _Header) -> bool:
    """Whether a cell spans lines, and has as many separators as a row."""
    spanning = text.filter(pc.match_substring_regex(text, r"[\r\n]"))
    return (pc.max(pc.count_substring(spanning, header.separator)).as_py() or 0) >= len(header.names) - 1


def _refuse_stray_quotes(data: bytes, file: str, header: _Header) -> None:
    """Two quotes that were each left open close one another, and hide the rows between them in one cell."""
    start = 1
    try:
        for _, end in _records(data, header.separator, strict=True):
            start = end + 1
    except csv.Error:
        raise FormatError(f"{file}: line {start}: a quote is left open, and takes in later rows.") from None


def _records(data: bytes, separator: str, strict: bool = False) -> Iterator[tuple[list[str], int]]:
    """Each record's trimmed cells, and the line on which it ends."""
    stream = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=strict)
    for record in reader:
        yield [cell.strip() for cell in record], reader.line_num


def _find_header(data: bytes, file: str, options: LogOptions) -> _Header:
    """Among the first rows, the one that names the most fields; titles and notes may stand above it."""
    best, score = _Header(",", [], 0), (False, 0, 0)
    for separator in ",;\t|":
        try:
            for names, line in itertools.islice(_records(data, separator), _HEADER_WITHIN):
                known = {field_of(name, options) for name in names} - {None}
                found = ({"action", "reward"} <= known, len(known), sum(map(bool, names)) + (line == 1))
                if found > score:
                    best, score = _Header(separator, names, line), found
        except csv.Error:
            continue
    if score[2] < 2 or len(best.names) < 2:
        raise FormatError(
            f"{file}: not a log: expected JSON Lines, a JSON array, CSV with a header, or Parquet."
        )
    return best


def _read_fast(data: bytes, header: _Header) -> list[Any] | None:
    """The cells as text, or None if the rows are too uneven for Arrow."""
    if f'{header.separator} "'.encode() in data or data.count(b'"') % 2:
        return None
    start = next(itertools.islice(re.finditer(rb"\r\n|\r|\n|\Z", data), header.line - 1, None)).end()
    names = list(map(str, range(len(header.names))))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(data)[start:]),
            pyarrow.csv.ReadOptions(column_names=names, block_size=1 << 24),
            pyarrow.csv.ParseOptions(delimiter=header.separator, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    return list(table.columns)


def _body(data: bytes, file: str, header: _Header) -> Iterator[tuple[list[str], int]]:
    """The rows under the header that hold anything, each as wide as the header."""
    width, start = len(header.names), 1
    named = max(index for index, name in enumerate(header.names) if name) + 1
    try:
        for cells, end in _records(data, header.separator):
            if end > header.line and any(cells):
                if len(cells) < named or any(cells[width:]):
                    raise FormatError(
                        f"{file}: line {start}: {len(cells)} cells, but the header has {named}. "
                        f"Mend the row; a cell that holds {header.separator!r} needs quotes."
                    )
                yield (cells + [""] * width)[:width], start
            start = end + 1
    except csv.Error as error:
        raise FormatError(f"{file}: line {start}: not valid CSV: {error}. Is a quote left open?") from None
    if data.count(b'"') % 2 and "\n" in "".join(cells):
        raise FormatError(f"{file}: a quote is opened in the last row and never closed.")


def _structured(cells: Cells, listed: bool) -> Cells:
    """Parse a column whose cells are lists or maps. Each distinct cell is parsed once."""
    text = cells.values
    bracketed = pc.match_substring_regex(text, r"(?s)^(\[.*\]|\{.*\})$")
    if not listed and not (pc.mean(bracketed.cast(pa.int8())).as_py() or 0) > 0.5:
        return cells
    encoded = text.dictionary_encode()

    def locate(entry: int) -> str:
        return cells.locate(pc.index(encoded.indices, entry).as_py())

    values = []
    for entry, cell in enumerate(encoded.dictionary.to_pylist()):
        try:
            values.append(_parse(cell, listed))
        except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            raise FormatError(
                f"{locate(entry)}: {cells.name}: expected a list or a map, got {cell!r:.60}."
            ) from None
    return cells.having(column_of(values, cells.name, locate).take(encoded.indices))


def _parse(cell: str, listed: bool) -> Any:
    if cell[0] not in "[{":
        if not listed:
            raise ValueError(cell)
        return [item.strip() for item in re.split(r"[,;|]" if re.search(r"[,;|]", cell) else r"\s+", cell)]
    try:
        return DECODER.decode(cell)
    except ValueError:
        pass
    if re.fullmatch(r"\[[-+\d\s.eE]*\]", cell):  # NumPy prints no commas.
        return [float(item) for item in cell[1:-1].split()]
    return ast.literal_eval(cell)  # pandas writes Python's spelling; this runs no code.
