"""Everything that a log can come from, as a series of Arrow tables."""

import bz2
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from twinrl.core.errors import FormatError, InputError, InputTypeError, MissingFileError, StorageError
from twinrl.core.specs.documents import decode_text
from twinrl.offline.logs import minari_datasets
from twinrl.offline.logs.cells import Locate
from twinrl.offline.logs.csv_text import read_csv
from twinrl.offline.logs.json_text import read_json
from twinrl.offline.logs.options import LogOptions
from twinrl.offline.logs.rows import column_of, table_of

MAX_TEXT_BYTES = 2**31 - 1
_BATCH_VALUES = 1 << 20
_LOG_NAME = re.compile(r"(?i)^part-|\.(jsonl?|ndjson|[ct]sv|parquet|pq)(\.(gz|bz2|xz|zst|lz4|zip))?$")


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of one file."""

    table: Any
    file: str
    locate: Locate
    typed: bool = True
    """False for CSV, where `3` may be a number or a name."""
    decimal: str = "."


def pieces(source: Any, options: LogOptions, notes: list[str]) -> Iterator[Piece]:
    if minari_datasets.is_dataset(source):
        for name, columns in minari_datasets.episodes(source):
            yield _in_memory(columns, name)
    elif isinstance(source, str | os.PathLike):
        for path in _files(Path(source), notes):
            yield from _read_file(path, options)
    elif isinstance(source, list | tuple) and source and isinstance(source[0], str | os.PathLike):
        for each in source:
            yield from pieces(each, options, notes)
    else:
        yield _in_memory(source, "the log")


def _counting(name: str, start: int = 0) -> Locate:
    return lambda row: f"{name}: row {start + row + 1}"


def _in_memory(source: Any, name: str) -> Piece:
    locate = _counting(name)
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        if (repeated := source.columns.duplicated()).any():
            raise FormatError(f"{name}: two columns are called {source.columns[repeated.argmax()]!r}.")
        source = dict(source.items())  # pandas' own conversion refuses mixed cells, and arrays in cells.
    if isinstance(source, Mapping):
        columns = {str(key): _array(value, str(key), locate) for key, value in source.items()}
        if len(lengths := {len(column): key for key, column in columns.items()}) > 1:
            shown = ", ".join(f"{key} has {length:,}" for length, key in lengths.items())
            raise InputError(f"{name}: every column needs one entry a row, but {shown}.")
        return Piece(pa.table(columns), name, locate)
    if hasattr(source, "__arrow_c_stream__") and not hasattr(source, "iloc"):
        return Piece(pa.table(source), name, locate)
    if isinstance(source, Sequence):
        return Piece(table_of(source, locate), name, locate)
    raise InputTypeError(
        f"a log is a path, a data frame, a mapping of columns or a list of rows, not {type(source).__name__}."
    )


def _array(values: Any, name: str, locate: Locate) -> Any:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, Mapping) and values:
        children = _in_memory(values, name).table.combine_chunks()
        return children.to_struct_array()
    if isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        raise InputTypeError(f"{name}: expected a column with one entry a row, got {values!r:.60}.")
    try:
        if not hasattr(values, "iloc"):
            return column_of(values, name, locate)
        if values.ndim > 1:
            return _array(dict(values.items()), name, locate)
        if values.dtype == object:
            return column_of(values.where(values.notna(), None).tolist(), name, locate)
        return pa.array(values)
    except pa.ArrowException as error:
        raise InputTypeError(f"{name}: the column cannot be read: {error!s:.200}.") from None


def _files(path: Path, notes: list[str]) -> list[Path]:
    if not os.path.exists(path):
        raise MissingFileError(f"{path!s:.300}: no such file or folder.")
    if not path.is_dir():
        return [path]
    visible = sorted(
        file
        for file in path.rglob("*")
        if file.is_file() and not any(part[0] in "._" for part in file.relative_to(path).parts)
    )
    logs = [file for file in visible if _LOG_NAME.search(file.name)]
    if not logs:
        raise FormatError(f"{path}: the folder holds no .json, .jsonl, .csv, .tsv or .parquet file.")
    if others := [file.name for file in visible if not _LOG_NAME.search(file.name)]:
        notes.append(f"Not read, since they are not named like logs: {', '.join(others[:10])}.")
    return logs


def _read_file(path: Path, options: LogOptions) -> Iterator[Piece]:
    file = str(path)
    try:
        with open(path, "rb") as stream:
            start = stream.peek(8)
            if start.startswith(b"PAR1"):
                yield from _read_parquet(file, file)
                return
            data = _read_all(_decompressed(stream, start, file), file)
        if data.startswith(b"PAR1"):
            yield from _read_parquet(pa.BufferReader(data), file)
        else:
            yield _read_text(data, file, options)
    except PermissionError as error:
        raise StorageError(f"{file}: cannot be read: {error.strerror}.") from None
    except NotImplementedError as error:
        raise FormatError(f"{file}: cannot be read: {error}. Save it in another way.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException) as error:
        raise FormatError(f"{file}: truncated or damaged: {str(error).strip().rstrip('.')}.") from None


def _decompressed(stream: Any, start: bytes, file: str) -> Any:
    """By what the file starts with, whatever its name."""
    codecs: dict[bytes, Callable[[Any], Any]] = {
        b"\x1f\x8b": gzip.open,
        b"BZh": bz2.open,
        b"\xfd7zXZ": lzma.open,
        b"\x28\xb5\x2f\xfd": lambda raw: pa.CompressedInputStream(raw, "zstd"),
        b"\x04\x22\x4d\x18": lambda raw: pa.CompressedInputStream(raw, "lz4"),
        b"PK\x03\x04": lambda raw: _only_member(zipfile.ZipFile(raw), file),
    }
    return next((codec(stream) for magic, codec in codecs.items() if start.startswith(magic)), stream)


def _only_member(archive: zipfile.ZipFile, file: str) -> Any:
    members = [m for m in archive.infolist() if not m.is_dir() and not m.filename.startswith("__MACOSX")]
    if len(members) != 1 or members[0].flag_bits & 1:
        raise FormatError(
            f"{file}: a workbook, or an archive of several or locked files. Save as CSV, or unpack."
        )
    return archive.open(members[0])


def _read_all(stream: Any, file: str) -> bytes:
    buffer = io.BytesIO()
    while block := stream.read(1 << 24):
        if buffer.tell() + len(block) > MAX_TEXT_BYTES:
            raise FormatError(f"{file}: over the limit of 2 GiB of text a file. Split it, or use Parquet.")
        buffer.write(block)
    return buffer.getvalue()


def _read_text(data: bytes, file: str, options: LogOptions) -> Piece:
    if not data.isascii():
        data = decode_text(data).encode()
    if re.fullmatch(rb"\s*", data):
        return Piece(pa.table({}), file, _counting(file))
    if re.match(rb"\s*(\{|\[\s*[{\[\]])", data) or re.search(r"(?i)\.(jsonl?|ndjson)(\.\w+)?$", file):
        table, locate = read_json(data, file)
        return Piece(table, file, locate)
    table, locate, decimal = read_csv(data, file, options)
    return Piece(table, file, locate, typed=False, decimal=decimal)


def _read_parquet(source: Any, file: str) -> Iterator[Piece]:
    """In batches, so that the file's wide columns are never in memory whole."""
    with pyarrow.parquet.ParquetFile(source, buffer_size=1 << 16, pre_buffer=False) as parquet:
        rows = 1
        if parquet.num_row_groups:
            group = parquet.metadata.row_group(0)
            values = sum(group.column(index).num_values for index in range(group.num_columns))
            rows = max(1, _BATCH_VALUES * group.num_rows // max(values, 1))
        start = 0
        for batch in parquet.iter_batches(rows, use_threads=False):
            yield Piece(pa.table(batch), file, _counting(file, start))
            start += batch.num_rows
