"""Arrays that are in memory while they are small, and in mapped scratch files once they are large.

A scratch file has no name, or on Windows is deleted when it is closed, so not even a killed process leaves one.
Each of its bytes is written before it is mapped: a full disk is then an error, and not a signal at a later store.
"""

import contextlib
import math
import mmap
import os
import tempfile
import traceback
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from twinrl.core.errors import StorageError
from twinrl.core.ops import Array

MOST_BYTES_IN_MEMORY = 1 << 24
_BYTES_AT_ONCE = 1 << 22
_LARGE_TEMPORARY_FOLDER = "/var/tmp"
_MOUNTS = Path("/proc/self/mounts")
_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs")

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class Spool:
    """Collects arrays, and moves them to one scratch file when they grow large. None may change once appended."""

    def __init__(self) -> None:
        self._layout: list[tuple[np.dtype[Any], tuple[int, ...]]] = []
        self._held: list[Array] = []
        self._bytes = 0
        self._file: IO[bytes] | None = None

    def append(self, part: Array) -> None:
        """Add `part`, which has at least one dimension."""
        self._layout.append((part.dtype, part.shape))
        self._held.append(part)
        self._bytes += part.nbytes
        if self._bytes > MOST_BYTES_IN_MEMORY:
            self._write_held()

    def parts(self) -> list[Array]:
        """Return each of the arrays so far."""
        if self._file is None:
            return list(self._held)
        mapping = _mapped(self._file)
        parts = []
        offset = 0
        for dtype, shape in self._layout:
            parts.append(np.frombuffer(mapping, dtype, math.prod(shape), offset).reshape(shape))
            offset += parts[-1].nbytes
        return parts

    def joined(self) -> Array:
        """Return the arrays so far end to end, as `np.concatenate` does."""
        if self._file is None:
            return np.concatenate(self._held)
        dtypes = {dtype for dtype, _ in self._layout}
        if len(dtypes) == 1:
            dtype, shape = self._layout[0]
            return np.frombuffer(_mapped(self._file), dtype).reshape(-1, *shape[1:])
        promoted = Spool()
        for part in self.parts():
            for piece in _pieces(part):
                promoted.append(piece.astype(np.result_type(*dtypes)))
        return promoted.joined()

    def _write_held(self) -> None:
        with _explaining_failure():
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0, dir=_folder())  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            for piece in (piece for part in self._held for piece in _pieces(part)):
                data = np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data
                while data:
                    data = data[self._file.write(data) :]
        self._held = []


def full(shape: int | tuple[int, ...], value: float, dtype: DTypeLike = np.float64) -> Array:
    """Return a new array that holds `value` everywhere."""
    spool = Spool()
    spool.append(np.broadcast_to(np.array(value, dtype), int(np.prod(shape))))
    return spool.joined().reshape(shape)


@contextlib.contextmanager
def random_access() -> Iterator[None]:
    """Stop the system from reading ahead in scratch files, which would multiply what a minibatch reads from disk."""
    mappings = list(_mappings) if hasattr(mmap, "MADV_RANDOM") else []
    for mapping in mappings:
        mapping.madvise(mmap.MADV_RANDOM)
    try:
        yield
    finally:
        for mapping in mappings:
            mapping.madvise(mmap.MADV_NORMAL)


@contextlib.contextmanager
def freed_on_failure() -> Iterator[None]:
    """Give a full disk its space back at once. A traceback that is kept, as in a notebook, would hold the files."""
    try:
        yield
    except StorageError as error:
        traceback.clear_frames(error.__traceback__)
        error.__context__ = None
        raise


def _pieces(array: Array) -> Iterator[Array]:
    rows = max(1, _BYTES_AT_ONCE // max(array[:1].nbytes, 1))
    return (array[start : start + rows] for start in range(0, len(array), rows))


def _mapped(file: IO[bytes]) -> mmap.mmap:
    """Map the whole file. The mapping has a handle of its own, so the file lives as long as any array in it."""
    with _explaining_failure():
        mapping = mmap.mmap(file.fileno(), 0)
    _mappings.add(mapping)
    return mapping


@contextlib.contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # `tempdir` stays unset if no folder can be written to.
        place = f" in {_folder()}" if tempfile.tempdir else ""
        raise StorageError(
            f"a large log needs scratch files{place}, which cannot be written: {error.strerror}. "
            "Free some space there, or set TMPDIR to a folder on a disk that has room."
        ) from None


def _folder() -> str:
    """Return the system's temporary folder, or the one for large files if only that one is on a disk."""
    usual = tempfile.gettempdir()
    large = _LARGE_TEMPORARY_FOLDER
    if _is_in_memory(usual) and os.access(large, os.W_OK) and not _is_in_memory(large):
        return large
    return usual


def _is_in_memory(folder: str) -> bool:
    try:
        mounts = [line.split() for line in _MOUNTS.read_text(errors="replace").splitlines()]
    except OSError:
        return False
    kind_at = {Path(place): kind for _, place, kind, *_ in mounts}
    path = Path(folder).resolve()
    return (
        next((kind_at[each] for each in (path, *path.parents) if each in kind_at), "") in _MEMORY_FILE_SYSTEMS
    )
