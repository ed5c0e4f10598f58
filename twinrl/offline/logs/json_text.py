"""JSON Lines, and a JSON array of rows."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from twinrl.core.errors import FormatError
from twinrl.offline.logs.cells import Locate
from twinrl.offline.logs.rows import DECODER, MAX_DEPTH, table_of

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}\n'))
_GAP = re.compile(r"\s*")
_ARRAY_GAP = re.compile(r"[\s,]*")


def read_json(data: bytes, file: str) -> tuple[Any, Locate]:
    """The rows in UTF-8 `data`, by Arrow's parser where that is safe, and where each of them starts."""

    @functools.cache
    def parsed() -> tuple[list[Any], list[int]]:
        rows = list(_rows(data.decode(), file))
        return [row for row, _ in rows], [line for _, line in rows]

    def locate(row: int) -> str:
        lines = parsed()[1]
        shared = lines.count(lines[row]) > 1
        return f"{file}: line {lines[row]}" + (f", row {row + 1}" if shared else "")

    if _suits_arrow(data):
        try:
            # A row may not span more than two blocks, and an image makes a long row.
            block = min(max(1 << 22, 8 * data.find(b"\n")), 1 << 30)
            table = pyarrow.json.read_json(pa.BufferReader(data), pyarrow.json.ReadOptions(block_size=block))
            table.validate(full=True)
        except pa.ArrowException:
            pass
        else:
            return table, locate
    return table_of(parsed()[0], locate), locate


def _suits_arrow(data: bytes) -> bool:
    """Arrow reads no array of rows, misplaces a list's leading nulls, and crashes on very deep nesting."""
    if not re.match(rb"\s*\{", data) or re.search(rb"\[\s*null", data):
        return False
    structure = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = np.frombuffer(re.sub(rb'"[^"\n]*"', b"", structure.replace(b'""', b"")), np.uint8)
    steps = np.isin(brackets, list(b"[{")).astype(np.int8) - np.isin(brackets, list(b"]}"))
    return bool(steps.cumsum(dtype=np.int32).max() <= MAX_DEPTH)


def _rows(text: str, file: str) -> Iterator[tuple[Any, int]]:
    """Each row, and the line on which it starts."""
    text = text.strip(" \t\r").rstrip()
    in_array = text.lstrip().startswith("[")
    gap, position, end = (
        (_ARRAY_GAP, text.index("[") + 1, len(text) - 1) if in_array else (_GAP, 0, len(text))
    )
    line, counted = 1, 0
    while (position := gap.match(text, position).end()) < end:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        try:
            row, position = DECODER.raw_decode(text, position)
        except RecursionError:
            raise FormatError(
                f"{file}: line {line}: nested more than {MAX_DEPTH} levels deep, the limit."
            ) from None
        except ValueError as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else error
            raise FormatError(
                f"{file}: line {line}: not valid JSON: {cause}. Mend or remove the row."
            ) from None
        yield row, line
    if in_array and (position > end or not text.endswith("]")):
        raise FormatError(f"{file}: line {line}: the array of rows is never closed. Is the file cut short?")
