"""JSON Lines, and a JSON array of rows."""

import json
import re
from collections.abc import Iterator
from typing import Any

from twinrl.core.errors import FormatError
from twinrl.logs.columns.cells import Chunk
from twinrl.logs.columns.rows import MAX_DEPTH, TableBuilder
from twinrl.logs.context import ReadContext
from twinrl.records.printed_values import JSON_DECODER

_BATCH_CHARACTERS = 1 << 19
_ARRAY_START = re.compile(r"\s*\[")
_LINES_ROW_START = re.compile(r"\S")
_ARRAY_ROW_START = re.compile(r"[^\s,]")


def read_json(text: str, file: str, context: ReadContext) -> Chunk:
    """Parse `text`, which is the content of `file`, into one chunk."""
    lines: list[int] = []

    def locate(row: int) -> str:
        shares_its_line = lines.count(lines[row]) > 1
        return f"{file}: line {lines[row]}" + (f", row {row + 1}" if shares_its_line else "")

    builder = TableBuilder(locate, context.is_ignored)
    batch = []
    batch_start = 0
    for row, line, end in _parse_rows(text, file):
        batch.append(row)
        lines.append(line)
        if end - batch_start > _BATCH_CHARACTERS:
            builder.extend(batch)
            batch = []
            batch_start = end
    builder.extend(batch)
    return Chunk(builder.table(), file, locate)


def _parse_rows(text: str, file: str) -> Iterator[tuple[Any, int, int]]:
    """Yield each row, the line on which it starts, and the position in `text` at which it ends."""
    array = _ARRAY_START.match(text)
    row_start = _ARRAY_ROW_START if array else _LINES_ROW_START
    position = array.end() if array else 0
    line = 1
    counted_to = 0
    while found := row_start.search(text, position):
        start = found.start()
        if array and found[0] == "]" and not text[start + 1 :].strip():
            return
        line += text.count("\n", counted_to, start)
        counted_to = start
        try:
            row, position = JSON_DECODER.raw_decode(text, start)
        except RecursionError:
            raise FormatError(
                f"{file}: line {line}: nested more than {MAX_DEPTH} levels deep, the limit."
            ) from None
        except ValueError as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else error
            raise FormatError(
                f"{file}: line {line}: not valid JSON: {cause}. Mend or remove the row."
            ) from None
        yield row, line, position
    if array:
        raise FormatError(f"{file}: line {line}: the array of rows is never closed. Is the file cut short?")
