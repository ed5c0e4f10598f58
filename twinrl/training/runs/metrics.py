"""A run's metrics: `metrics.csv`, with a column for each name, and the same numbers for TensorBoard."""

import contextlib
import csv
import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from twinrl.core.errors import FormatError, StorageError
from twinrl.core.files import read_bytes, replacing
from twinrl.core.ops import Array
from twinrl.core.specs.documents import decode_text
from twinrl.core.text import printable
from twinrl.training.runs import events

CSV_NAME, EVENTS_NAME = "metrics.csv", "events.out.tfevents.twinrl"
_MAX_BYTES = 1 << 30


class Metrics:
    """Appends rows. It starts by cutting both files back to `mark`, or to nothing."""

    def __init__(self, folder: Path, mark: Mapping[str, int] | None = None) -> None:
        self._csv, self._events = folder / CSV_NAME, folder / EVENTS_NAME
        rows = _read_rows(self._csv, mark["rows"]) if mark and self._csv.exists() else []
        _series(self._csv, rows)  # Damage is reported before the training, not after it.
        self._columns = list(dict.fromkeys(["step", *(name for row in rows for name in row)]))
        self._rewrite(rows)
        with _writing(self._events), self._events.open("ab") as file:
            size = mark["event_bytes"] if mark and file.tell() >= mark["event_bytes"] else 0
            file.truncate(size)
            file.write(b"" if size else events.header())

    def log(self, step: int, values: Mapping[str, float | None]) -> None:
        numbers = {_as_text(name): float(value) for name, value in values.items() if value is not None}
        numbers.pop("step", None)
        if new := [name for name in numbers if name not in self._columns]:
            self._columns += new
            self._rewrite(_read_rows(self._csv, self._rows))
        cells = {"step": str(int(step))} | {name: repr(value) for name, value in numbers.items()}
        _append(self._csv, _lines([[cells.get(name, "") for name in self._columns]]))
        _append(self._events, events.scalars(int(step), numbers))
        self._rows += 1

    def mark(self) -> dict[str, int]:
        """How much has been written, once it is safely on the disk."""
        for path in (self._csv, self._events):
            with _writing(path), path.open("ab") as file:
                os.fsync(file.fileno())
        return {"rows": self._rows, "event_bytes": self._events.stat().st_size}

    def _rewrite(self, rows: Sequence[Mapping[str, str]]) -> None:
        cells = ([row.get(name, "") for name in self._columns] for row in rows)
        with replacing(self._csv) as draft:
            draft.write_bytes(_lines([self._columns, *cells]))
        self._rows = len(rows)


def read_metrics(run: str | os.PathLike[str]) -> dict[str, tuple[Array, Array]]:
    """For each metric of a run, finished or not: the steps at which it was logged, and its values."""
    path = Path(run) / CSV_NAME
    return _series(path, _read_rows(path))


def _series(path: Path, rows: Sequence[Mapping[str, str]]) -> dict[str, tuple[Array, Array]]:
    points: dict[str, list[tuple[float, float]]] = {}
    for number, row in enumerate(map(dict, rows), start=1):
        try:
            step = float(row.pop("step").replace(",", "."))
            for name, cell in row.items():
                points.setdefault(name, []).append((step, float(cell.replace(",", "."))))
        except (KeyError, ValueError):
            raise FormatError(
                f"{path}: row {number}: expected a step and numbers, got {row!r:.200}. Mend or delete the file."
            ) from None
    return {name: (np.array(pairs)[:, 0], np.array(pairs)[:, 1]) for name, pairs in points.items()}


def _read_rows(path: Path, limit: int | None = None) -> list[dict[str, str]]:
    """Each row's cells that are not empty. A spreadsheet may have saved the file with another separator."""
    text = decode_text(read_bytes(path, _MAX_BYTES))
    whole_lines = text[: text.rfind("\n") + 1]  # A kill, or a writer still at work, leaves half a line.
    separator = next((mark for mark in ";\t" if text.replace('"', "", 2).startswith(f"step{mark}")), ",")
    try:
        header, *rows = list(csv.reader(io.StringIO(whole_lines, newline=""), delimiter=separator)) or [[]]
    except csv.Error as error:
        raise FormatError(f"{path}: damaged: {error}.") from None
    filled = ({name: cell for name, cell in zip(header, row, strict=False) if cell} for row in rows)
    return [row for row in filled if row][:limit]


def _as_text(name: str) -> str:
    """A name that no spreadsheet takes for a formula."""
    name = printable(name).replace("\n", " ")
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def _lines(rows: Iterable[Sequence[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def _append(path: Path, data: bytes) -> None:
    with _writing(path), path.open("ab") as file:
        file.write(data)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"{path}: cannot be written: {error.strerror or error}.") from None
