"""Tell which files belong to a Delta table. Its folder also keeps the files of rows that were removed."""

import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet

from twinrl.core.errors import FormatError, import_extra
from twinrl.logs.context import ReadContext
from twinrl.logs.wording import counted
from twinrl.records.printed_values import JSON_DECODER

Partitions = dict[str, str | None]

_HISTORY = "_delta_log"
_HISTORY_FILE = re.compile(r"\d{20}.*\.(json|parquet)|_sidecars/.*\.parquet")
_ACTIONS_ON_FILES = ("add", "remove", "cdc", "sidecar")
_ENCODED_UUID_LENGTH = 20
_SIGNS_OF_DAMAGE = (OSError, ValueError, TypeError, AttributeError, RecursionError, pa.ArrowException)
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
    """Return the files of the table's latest version."""
    deltalake = import_extra("deltalake", "logs", "Reading a Delta table")
    with tempfile.TemporaryDirectory() as copy:
        try:
            _copy_local_history(table, Path(copy))
            latest = deltalake.DeltaTable(copy)
            files = pa.table(latest.get_add_actions()).flatten()
        except FormatError:
            raise
        except (deltalake.exceptions.DeltaError, *_SIGNS_OF_DAMAGE) as error:
            cause = str(error).replace(copy, str(table)).partition("\n")[0].rstrip(".")
            raise FormatError(f"{table}: the Delta table's history cannot be read: {cause:.300}.") from None
        metadata = latest.metadata()

    if metadata.configuration.get("delta.columnMapping.mode", "none") != "none":
        raise FormatError(f"{table}: a Delta table with column mapping. {_ADVICE}")
    if (
        "deletion_vector.cardinality" in files.column_names
        and files["deletion_vector.cardinality"].drop_null()
    ):
        raise FormatError(f"{table}: a Delta table with deletion vectors. {_ADVICE}")
    partitions = {
        name: files[f"partition.{name}"].cast(pa.string()).to_pylist() for name in metadata.partition_columns
    }
    return {
        _local_path(table, path): {name: values[index] for name, values in partitions.items()}
        for index, path in enumerate(files["path"].to_pylist())
    }


def _copy_local_history(table: Path, copy: Path) -> None:
    """Copy the commits and checkpoints, and refuse any that names a file outside the table's folder.

    `deltalake` can fetch from a network, so it is shown only this copy, all of which has been checked.
    """
    for file in (table / _HISTORY).rglob("*"):
        if file.is_file() and _HISTORY_FILE.fullmatch(file.relative_to(table / _HISTORY).as_posix()):
            target = copy / file.relative_to(table)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
            for path in _named_paths(target):
                _local_path(table, path)


def _named_paths(file: Path) -> Iterator[str]:
    """Yield the path of each data file, sidecar and deletion vector in a commit or a checkpoint."""
    if file.suffix == ".json":
        actions = [
            JSON_DECODER.decode(line.decode()) for line in file.read_bytes().splitlines() if line.strip()
        ]
    else:
        with pyarrow.parquet.ParquetFile(file) as checkpoint:
            columns = [f"{kind}.{key}" for kind in _ACTIONS_ON_FILES for key in ("path", "deletionVector")]
            actions = checkpoint.read(columns).to_pylist()
    for entry in (action.get(kind) for action in actions for kind in _ACTIONS_ON_FILES):
        if entry is None:
            continue
        yield entry.get("path") or ""
        vector: dict[str, Any] = entry.get("deletionVector") or {}
        place = vector.get("pathOrInlineDv") or ""
        if vector.get("storageType") == "u":  # A folder, and then the file's id.
            yield place[:-_ENCODED_UUID_LENGTH]
        elif vector.get("storageType") != "i":  # An inline vector is in no file.
            yield place


def _local_path(table: Path, written: str) -> Path:
    """Return the file that the history names as `written`. Refuse a URL, or any path that leaves `table`."""
    name = unquote(written)
    address = urlsplit(name.strip().replace("\\", "/"))
    path = Path(os.path.normpath(table / name))
    if address.scheme or address.netloc or not path.is_relative_to(table):
        raise FormatError(
            f"{table}: the Delta table names {written!r:.200}, which is not a local file in its folder. {_ADVICE}"
        )
    return path
