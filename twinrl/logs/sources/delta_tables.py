"""Tell which files belong to a Delta table. Its folder also keeps the files of rows that were removed."""

import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet

from twinrl.core.errors import FormatError, import_extra
from twinrl.logs.context import ReadContext
from twinrl.logs.sources.file_order import names_tell_order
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


class TableFile(NamedTuple):
    """What a Delta table records of one of its files."""

    table: Path
    path: Path
    partitions: Partitions
    added: tuple[int, int]
    """The version that added it and 0; or -1 and the time of writing, if the history has lost that commit."""
    keeps_order: bool
    """False if the table has rewritten some of its rows, which moves them after later ones."""

    def follows(self, earlier: "TableFile") -> bool:
        """Return whether this file's rows are known to have come after those of `earlier`."""
        return self.keeps_order and (self.added > earlier.added or names_tell_order(earlier.path, self.path))


def current_files(
    folder: Path, files: list[Path], context: ReadContext
) -> tuple[list[Path], dict[Path, TableFile]]:
    """Leave out the files that a Delta table in, above or below `folder` does not list.

    Returns:
        The remaining files, a table's own in the order of its commits; and what a table records of each of those.
    """
    absolute = {file: Path(os.path.abspath(file)) for file in files}
    parents = {parent for path in absolute.values() for parent in path.parents}
    for kind, marker in _OTHER_TABLES.items():
        if any(glob.glob(marker, root_dir=parent) for parent in parents):
            raise FormatError(f"{folder}: {kind}, whose folder also holds replaced rows. {_ADVICE}")
    tables = {parent for parent in parents if os.path.isdir(parent / _HISTORY)}
    live = {file.path: file for table in tables for file in _live_files(table)}

    found = set(absolute.values())
    root = os.path.abspath(folder)
    for path in live:
        if path.is_relative_to(root) and path not in found:
            raise FormatError(f"{folder}: the Delta table lists {path.name}, which is missing.")
    kept = [file for file, path in absolute.items() if path in live or tables.isdisjoint(path.parents)]
    if removed := len(files) - len(kept):
        context.note(f"Not read, since the Delta table does not list them: {counted(removed, 'file')}.")
    recorded = {file: live[absolute[file]] for file in kept if absolute[file] in live}
    for table in tables:
        places = [
            index for index, file in enumerate(kept) if file in recorded and recorded[file].table == table
        ]
        by_commit = sorted((kept[index] for index in places), key=lambda file: recorded[file].added)
        for index, file in zip(places, by_commit, strict=True):
            kept[index] = file
    return kept, recorded


def _live_files(table: Path) -> list[TableFile]:
    """Return the files of the table's latest version."""
    deltalake = import_extra("deltalake", "logs", "Reading a Delta table")
    with tempfile.TemporaryDirectory() as copy:
        try:
            _copy_local_history(table, Path(copy))
            latest = deltalake.DeltaTable(copy)
            files = pa.table(latest.get_add_actions()).flatten()
            versions, rewriting = _commits(table, Path(copy))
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
    paths = [_local_path(table, path) for path in files["path"].to_pylist()]
    times = files["modification_time"].cast(pa.int64()).to_pylist()
    added = [
        (versions[path], 0) if path in versions else (-1, time)
        for path, time in zip(paths, times, strict=True)
    ]
    oldest = min(added, default=None)
    keeps_order = all(when == oldest or when[0] not in rewriting for when in added)
    return [
        TableFile(
            table,
            path,
            {name: values[index] for name, values in partitions.items()},
            added[index],
            keeps_order,
        )
        for index, path in enumerate(paths)
    ]


def _commits(table: Path, copy: Path) -> tuple[dict[Path, int], set[int]]:
    """Return the version that first added each file, and the versions that removed any. `deltalake` tells neither."""
    versions: dict[Path, int] = {}
    removing = set()
    for commit in sorted((copy / _HISTORY).glob("[0-9]" * 20 + ".json")):
        for action in _actions(commit):
            if action.get("add"):
                versions.setdefault(_local_path(table, action["add"].get("path") or ""), int(commit.stem))
            if action.get("remove"):
                removing.add(int(commit.stem))
    return versions, removing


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


def _actions(file: Path) -> list[dict[str, Any]]:
    """Return the actions in a commit, or those on files in a checkpoint."""
    if file.suffix == ".json":
        return [JSON_DECODER.decode(line.decode()) for line in file.read_bytes().splitlines() if line.strip()]
    with pyarrow.parquet.ParquetFile(file) as checkpoint:
        columns = [f"{kind}.{key}" for kind in _ACTIONS_ON_FILES for key in ("path", "deletionVector")]
        return list(checkpoint.read(columns).to_pylist())


def _named_paths(file: Path) -> Iterator[str]:
    """Yield the path of each data file, sidecar and deletion vector in a commit or a checkpoint."""
    for entry in (action.get(kind) for action in _actions(file) for kind in _ACTIONS_ON_FILES):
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
