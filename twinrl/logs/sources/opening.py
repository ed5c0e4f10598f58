"""Turn everything that a log can come from into chunks of Arrow rows."""

import bz2
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from twinrl.core.errors import FormatError, StorageError
from twinrl.core.files import refuse_lfs_pointer
from twinrl.core.text import decode_text
from twinrl.logs.columns.cells import Chunk, locate_by_row
from twinrl.logs.context import ReadContext
from twinrl.logs.sources import minari_datasets
from twinrl.logs.sources.csv_text import read_csv
from twinrl.logs.sources.folders import find_files, with_partitions
from twinrl.logs.sources.frames import memory_table, with_range_index
from twinrl.logs.sources.json_text import read_json

MAX_TEXT_BYTES = 2**31 - 1
_READ_BYTES = 1 << 24
_PARQUET_BATCH_VALUES = 1 << 20
_PARQUET_MAGIC = b"PAR1"
_JSON_START = re.compile(r"\s*(\{|\[\s*[{\[\]])")
_JSON_NAME = re.compile(r"(?i)\.(jsonl?|ndjson)(\.\w+)?$")


def read_chunks(source: Any, context: ReadContext) -> Iterator[Chunk]:
    """Yield the rows of `source`, which is anything that `read_log` takes, in order."""
    if minari_datasets.is_dataset(source):
        yield from minari_datasets.read_episodes(source, context)
    elif isinstance(source, str | os.PathLike):
        for file in find_files(Path(source), context):
            for index, chunk in enumerate(_read_file(file.path, context)):
                table = with_partitions(chunk.table, file.partitions)
                yield replace(chunk, table=table, follows=file.follows or index > 0)
    elif isinstance(source, list | tuple) and source and isinstance(source[0], str | os.PathLike):
        for path in source:
            yield from read_chunks(path, context)
    else:
        yield Chunk(memory_table(source, "the log", context), "the log", locate_by_row("the log"))


def _read_file(path: Path, context: ReadContext) -> Iterator[Chunk]:
    """Read a file by its content, whatever its name."""
    file = str(path)
    refuse_lfs_pointer(path)
    try:
        with open(path, "rb") as stream:
            start = stream.peek(8)
            if start.startswith(_PARQUET_MAGIC):
                yield from _read_parquet(file, file)
                return
            data = _read_all(_decompressed(stream, start, file), file)
        if data.startswith(_PARQUET_MAGIC):
            yield from _read_parquet(pa.BufferReader(data), file)
            return
        text = decode_text(data)
        del data
        yield _read_text(text, file, context)
    except PermissionError as error:
        raise StorageError(f"{file}: cannot be read: {error.strerror}.") from None
    except NotImplementedError as error:
        raise FormatError(
            f"{file}: cannot be read: {error}. Save it again, in another format or compression."
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException) as error:
        raise FormatError(f"{file}: truncated or damaged: {str(error).strip().rstrip('.')}.") from None


def _decompressed(stream: Any, start: bytes, file: str) -> Any:
    """Wrap `stream` in the decompressor that its first bytes, `start`, call for."""
    openers: dict[bytes, Callable[[Any], Any]] = {
        b"\x1f\x8b": gzip.open,
        b"BZh": bz2.open,
        b"\xfd7zXZ": lzma.open,
        b"\x28\xb5\x2f\xfd": lambda raw: pa.CompressedInputStream(raw, "zstd"),
        b"\x04\x22\x4d\x18": lambda raw: pa.CompressedInputStream(raw, "lz4"),
        b"PK\x03\x04": lambda raw: _open_only_member(zipfile.ZipFile(raw), file),
    }
    for magic, opener in openers.items():
        if start.startswith(magic):
            return opener(stream)
    return stream


def _open_only_member(archive: zipfile.ZipFile, file: str) -> Any:
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not member.filename.startswith("__MACOSX")
    ]
    encrypted = any(member.flag_bits & 1 for member in members)
    if len(members) != 1 or encrypted:
        raise FormatError(
            f"{file}: this is a workbook, or an archive that is locked or holds several files. "
            "Save it as CSV, or unpack it."
        )
    return archive.open(members[0])


def _read_all(stream: Any, file: str) -> bytes:
    buffer = io.BytesIO()
    while block := stream.read(_READ_BYTES):
        if buffer.tell() + len(block) > MAX_TEXT_BYTES:
            raise FormatError(
                f"{file}: over the limit of 2 GiB of text in one file. Split it, or use Parquet."
            )
        buffer.write(block)
    return buffer.getvalue()


def _read_text(text: str, file: str, context: ReadContext) -> Chunk:
    if not text or text.isspace():
        return Chunk(pa.table({}), file, locate_by_row(file))
    if _JSON_START.match(text) or _JSON_NAME.search(file):
        return read_json(text, file, context)
    return read_csv(text, file, context)


def _read_parquet(source: Any, file: str) -> Iterator[Chunk]:
    """Read in batches, so that the file's wide columns are never in memory whole."""
    with pyarrow.parquet.ParquetFile(source, buffer_size=1 << 16, pre_buffer=False) as parquet:
        first_row = 0
        for batch in parquet.iter_batches(_batch_rows(parquet), use_threads=False):
            table = with_range_index(pa.table(batch), first_row, parquet.metadata.num_rows)
            yield Chunk(table, file, locate_by_row(file, first_row))
            first_row += batch.num_rows


def _batch_rows(parquet: Any) -> int:
    """How many rows hold about `_PARQUET_BATCH_VALUES` values, judged by the first row group."""
    if not parquet.num_row_groups:
        return 1
    group = parquet.metadata.row_group(0)
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    return int(max(1, _PARQUET_BATCH_VALUES * group.num_rows // max(values, 1)))
