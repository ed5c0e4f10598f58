"""Tell which files belong to a Delta table. Its folder also keeps the files of rows that were removed."""

import glob
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet

from twinrl.core.errors import FormatError
from twinrl.logs.context import ReadContext
from twinrl.logs.wording import counted

Partitions = dict[str, str | None]

_HISTORY = "_delta_log"
_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint\.parquet")
_OTHER_TABLES = {"a Hudi table": ".hoodie", "an Iceberg table": "metadata/*.metadata.json"}
_ADVICE = "Export its current rows to plain Parquet."


def current_files(
    folder: Path, files: list[Path], context: ReadContext
) -> tuple[list[Path], dict[Path, Partitions]]:
    """Leave out the files that a Delta table in, above or below `folder` does not list.

    Returns:
        The remaining files, and the partition values that a table records for each of its own.
    """
    absolute = {file: Path(os.path.abspath(file)) for file in files}
    parents = {parent for path in absolute.values() for parent in path.parents}
    for kind, marker in _OTHER_TABLES.items():
        if any(glob.glob(marker, root_dir=parent) for parent in parents):
            raise FormatError(f"{folder}: {kind}, whose folder also holds replaced rows. {_ADVICE}")
    tables = {parent for parent in parents if os.path.isdir(parent / _HISTORY)}
    live = {path: values for table in tables for path, values in _live_files(table).items()}

    found = set(absolute.values())
    root = os.path.abspath(folder)
    for path in live:
        if path.is_relative_to(root) and path not in found:
            raise FormatError(f"{folder}: the Delta table lists {path.name}, which is missing.")
    kept = [file for file, path in absolute.items() if path in live or tables.isdisjoint(path.parents)]
    if removed := len(files) - len(kept):
        context.note(f"Not read, since the Delta table does not list them: {counted(removed, 'file')}.")
    return kept, {file: live[absolute[file]] for file in kept if absolute[file] in live}


def _live_files(table: Path) -> dict[Path, Partitions]:
    """Replay the table's history, and return the files of its latest version."""
    added: dict[tuple[str, bool], Any] = {}
    try:
        for action in _history(table):
            settings = dict((action.get("metaData") or {}).get("configuration") or {})
            if settings.get("delta.columnMapping.mode", "none") != "none" or action.get("sidecar"):
                raise FormatError(f"{table}: a Delta table with column mapping or sidecar files. {_ADVICE}")
            if action.get("remove"):
                added.pop(_identity(action["remove"]), None)
            if action.get("add"):
                added[_identity(action["add"])] = action["add"]
        if any(has_deletions or ":/" in path for path, has_deletions in added):
            raise FormatError(f"{table}: a Delta table with deletion vectors or files elsewhere. {_ADVICE}")
        return {
            table / unquote(file["path"]): dict(file.get("partitionValues") or {}) for file in added.values()
        }
    except FormatError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, pa.ArrowException) as error:
        raise FormatError(f"{table}: the Delta table's history is damaged: {error!s:.200}.") from None


def _identity(file: dict[str, Any]) -> tuple[str, bool]:
    return file["path"], bool(file.get("deletionVector"))


def _history(table: Path) -> Iterator[dict[str, Any]]:
    """Yield the actions of the latest checkpoint, and then those of each later commit."""
    commits = _by_version(table, _COMMIT)
    checkpoints = _by_version(table, _CHECKPOINT)
    start = max(checkpoints, default=-1)
    if checkpoints:
        yield from pyarrow.parquet.ParquetFile(checkpoints[start]).read().to_pylist()
    for version in range(start + 1, max([0, *commits]) + 1):
        if version not in commits:
            raise FormatError(f"{table}: the Delta table's history lacks version {version}. {_ADVICE}")
        yield from (json.loads(line) for line in commits[version].read_bytes().splitlines() if line.strip())


def _by_version(table: Path, name: re.Pattern[str]) -> dict[int, Path]:
    files = (table / _HISTORY).iterdir()
    return {int(match[1]): file for file in files if (match := name.fullmatch(file.name))}
