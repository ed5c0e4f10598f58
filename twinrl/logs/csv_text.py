"""CSV, as programs and spreadsheets write it."""

import contextlib
import csv
import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from twinrl.core.errors import FormatError
from twinrl.core.ops import Array
from twinrl.logs.cells import Cells, plain, to_mask
from twinrl.logs.chunks import Chunk
from twinrl.logs.context import ReadContext
from twinrl.logs.decimals import standardise_numbers
from twinrl.logs.names import FieldNames
from twinrl.logs.printed_cells import parse_csv_column
from twinrl.logs.wording import listed

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_ROWS = 50
_HEADER_WITHIN_CHARACTERS = 1 << 22
_BATCH_CELLS = 1 << 16
_LONGEST_CELL = 2**31 - 1


@dataclass(frozen=True)
class _Header:
    separator: str
    names: list[str]
    line: int


def read_csv(text: str, file: str, context: ReadContext) -> Chunk:
    """Parse `text`, which is the content of `file`, into one chunk.

    Its cells are text, with a point as the decimal mark, or else the lists and maps that they spell out.
    """
    field_names = FieldNames(context)
    with _long_cells_allowed():
        header = _find_header(text, file, field_names)
        texts, lines = _read_body(text, file, header)
        if '"' in text and any(_holds_rows(column, header) for column in texts):
            _refuse_stray_quotes(text, file, header)

    def locate(row: int) -> str:
        return f"{file}: line {lines[row]}"

    columns = []
    unnamed = []
    for number, (name, values) in enumerate(zip(header.names, texts, strict=True), 1):
        if name:
            columns.append(parse_csv_column(Cells(values, name, locate), field_names.field_of(name), context))
        elif values.null_count < len(values):
            unnamed.append(f"column {number}")
    if unnamed:
        context.note(f"Not read, since the header gives no name: {listed(unnamed)}.")

    columns, decimal = standardise_numbers(columns, header.separator, context)
    table = pa.table([column.values for column in columns], [column.name for column in columns])
    return Chunk(table, file, locate, typed=False, decimal=decimal)


@contextlib.contextmanager
def _long_cells_allowed() -> Iterator[None]:
    """Lift the `csv` module's limit on a cell, which an image exceeds."""
    previous = csv.field_size_limit(_LONGEST_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def _reader(text: str, separator: str, strict: bool = False) -> Any:
    # A `StringIO` would hold four bytes for each character.
    stream = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")
    return csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=strict)


def _find_header(text: str, file: str, field_names: FieldNames) -> _Header:
    """Among the first rows, find the one that names the most fields. Titles and notes may stand above it."""
    best = _Header(",", [], 0)
    best_score = (False, 0, 0)
    for separator in _SEPARATORS:
        reader = _reader(text[:_HEADER_WITHIN_CHARACTERS], separator)
        for record in itertools.islice(reader, _HEADER_WITHIN_ROWS):
            names = [cell.strip() for cell in record]
            fields = set(map(field_names.field_of, set(names))) - {None}
            filled = sum(map(bool, names)) + (reader.line_num == 1)  # The first line wins a tie.
            score = ({"action", "reward"} <= fields, len(fields), filled)
            if score > best_score:
                best = _Header(separator, names, reader.line_num)
                best_score = score
    if best_score[-1] < 2 or len(best.names) < 2:
        raise FormatError(
            f"{file}: not a log: expected JSON Lines, a JSON array, CSV with a header, or Parquet."
        )
    return best


def _read_body(text: str, file: str, header: _Header) -> tuple[list[Any], Array]:
    """Return the trimmed text of each column, and the line on which each row starts. Empty rows are skipped."""
    width = len(header.names)
    rows = _body_rows(text, file, header)
    batches: list[list[Any]] = [[] for _ in range(width)]
    lines: list[int] = []
    while batch := list(itertools.islice(rows, _BATCH_CELLS // width + 1)):
        lines += [line for _, line in batch]
        cells = pa.array(list(itertools.chain.from_iterable(row for row, _ in batch)), pa.string())
        cells = pc.utf8_trim_whitespace(cells)
        for index, column in enumerate(batches):
            column.append(cells.take(np.arange(index, len(cells), width)))

    columns = [plain(pa.chunked_array(column, pa.string())) for column in batches]
    columns = [pc.if_else(pc.equal(column, ""), None, column) for column in columns]
    filled = np.any([to_mask(column.is_valid()) for column in columns], axis=0)
    return [column.filter(filled) for column in columns], np.array(lines, np.int64)[filled]


def _body_rows(text: str, file: str, header: _Header) -> Iterator[tuple[list[str], int]]:
    """Yield each row below the header, as wide as the header, and the line on which it starts."""
    width = len(header.names)
    reader = _reader(text, header.separator)
    line = 1
    record: list[str] = []
    for record in reader:
        if line > header.line:
            row = record if len(record) == width else _fit_to_header(record, header, f"{file}: line {line}")
            yield row, line
        line = reader.line_num + 1
    if any("\n" in cell.strip() for cell in record) and text.count('"') % 2:
        raise FormatError(f"{file}: a quote is opened in the last row and never closed.")


def _fit_to_header(record: list[str], header: _Header, place: str) -> list[str]:
    """Pad or cut a row that differs from the header only in empty cells at its end."""
    width = len(header.names)
    named = max(index for index, name in enumerate(header.names) if name) + 1
    cells = [cell.strip() for cell in record]
    if any(cells) and (len(cells) < named or any(cells[width:])):
        raise FormatError(
            f"{place}: {len(cells)} cells, but the header has {named}. "
            f"Mend the row; a cell that holds {header.separator!r} needs quotes."
        )
    return (cells + [""] * width)[:width]


def _holds_rows(column: Any, header: _Header) -> bool:
    """Whether a cell spans lines, and has as many separators as a row."""
    multiline = column.filter(pc.match_substring_regex(column, r"[\r\n]"))
    most_separators = pc.max(pc.count_substring(multiline, header.separator)).as_py() or 0
    return most_separators >= len(header.names) - 1


def _refuse_stray_quotes(text: str, file: str, header: _Header) -> None:
    """Two quotes that were each left open close one another, and hide the rows between them in one cell."""
    reader = _reader(text, header.separator, strict=True)
    line = 1
    try:
        for _ in reader:
            line = reader.line_num + 1
    except csv.Error:
        raise FormatError(f"{file}: line {line}: a quote is left open, and takes in later rows.") from None
