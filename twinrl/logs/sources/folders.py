"""Find the files of a log in a folder, and the columns that partitioning has moved into their paths."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from twinrl.core.errors import FormatError, MissingFileError
from twinrl.logs.context import ReadContext
from twinrl.logs.sources import delta_tables
from twinrl.logs.sources.delta_tables import Partitions
from twinrl.logs.sources.file_order import names_tell_order, path_key
from twinrl.logs.wording import listed

_LOG_NAME = re.compile(r"(?i)^part-|\.(jsonl?|ndjson|[ct]sv|parquet|pq)(\.(gz|bz2|xz|zst|lz4|zip))?$")
_HIDDEN_NAME = re.compile(r"\..*|_[^=]*")
"""A partition, such as `_source=a`, is not hidden."""
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")


class LogFile(NamedTuple):
    """One file of a log."""

    path: Path
    partitions: dict[str, Any]
    """For each such column, the Arrow scalar that all of the file's rows share."""
    follows: bool
    """False if nothing says that its rows came after those of the file before it."""


def find_files(path: Path, context: ReadContext) -> list[LogFile]:
    """Return the file at `path`, or the logs in and below that folder, in the order of their paths or commits."""
    if not os.path.exists(path):
        raise MissingFileError(f"{path!s:.300}: no such file or folder.")
    if above := _hive_partitions(path if path.is_dir() else path.parent):
        context.note(f"Partitions above the given path are not read as columns: {listed(above)}.")
    if not path.is_dir():
        return [LogFile(path, {}, True)]

    files, recorded = delta_tables.current_files(path, _log_files(path, context), context)
    partitions = [
        _hive_partitions(file.parent.relative_to(path))
        | (recorded[file].partitions if file in recorded else {})
        for file in files
    ]

    def follows(earlier: Path, later: Path) -> bool:
        if earlier in recorded and later in recorded and recorded[earlier].table == recorded[later].table:
            return recorded[later].follows(recorded[earlier])
        return names_tell_order(earlier, later)

    in_order = [True, *map(follows, files, files[1:])]
    return list(map(LogFile, files, _typed(_shared_by_all(partitions, context)), in_order))


def with_partitions(table: Any, partitions: Mapping[str, Any]) -> Any:
    """Add the partition columns that `table` does not hold itself."""
    for name, value in partitions.items():
        if name not in table.column_names:
            table = table.append_column(name, pa.repeat(value, table.num_rows))
    return table


def _log_files(folder: Path, context: ReadContext) -> list[Path]:
    logs: list[Path] = []
    others: list[Path] = []
    for file in sorted(folder.rglob("*"), key=lambda path: (path_key(path), path)):
        hidden = any(map(_HIDDEN_NAME.fullmatch, file.relative_to(folder).parts))
        if file.is_file() and not hidden:
            (logs if _LOG_NAME.search(file.name) else others).append(file)
    if not logs:
        raise FormatError(f"{folder}: the folder holds no .json, .jsonl, .csv, .tsv or .parquet file.")
    if others:
        context.note(f"Not read, since they are not named like logs: {listed(f.name for f in others)}.")
    return logs


def _hive_partitions(folder: Path) -> Partitions:
    """The values in folder names such as `city=Oslo`."""
    partitions = {}
    for part in folder.parts:
        key, sign, value = part.partition("=")
        if key and sign:
            partitions[unquote(key)] = None if value == _NULL_PARTITION else unquote(value)
    return partitions


def _shared_by_all(partitions: list[Partitions], context: ReadContext) -> list[Partitions]:
    """Keep the partitions that every file has. Any other folder name only groups some of the files."""
    names = {name for values in partitions for name in values}
    partial = {name for name in names if any(name not in values for values in partitions)}
    if partial:
        context.note(f"Partitions that only some files have are not read: {listed(sorted(partial))}.")
    return [{name: value for name, value in values.items() if name not in partial} for values in partitions]


def _typed(partitions: list[Partitions]) -> list[dict[str, Any]]:
    """Give each column one type in every file: integers, or else text, so that `007` stays as written."""
    text_columns = {
        name
        for values in partitions
        for name, value in values.items()
        if value is not None and not _INTEGER.fullmatch(value)
    }

    def scalar(name: str, value: str | None) -> Any:
        text = pa.scalar(value, pa.string())
        return text if name in text_columns else text.cast(pa.int64())

    return [{name: scalar(name, value) for name, value in values.items()} for values in partitions]
