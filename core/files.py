"""Reads with a size limit, and writes that are whole or absent."""

import contextlib
import ctypes
import os
import shutil
import sys
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from twinrl.core.errors import FormatError, MissingFileError, StorageError, TwinRLError
from twinrl.core.ops import Array

# The first line of the text file that Git LFS leaves in place of a file that it has not downloaded.
_LFS_POINTER_START = b"version https://git-lfs.github.com/spec/"


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        if not path.exists():
            raise MissingFileError(f"{path}: no such file.")
        if not path.is_file():
            raise FormatError(f"{path}: expected a file, found a {'folder' if path.is_dir() else 'device'}.")
        yield
    except TwinRLError:
        raise
    except OSError as error:
        raise StorageError(f"{path!s:.300}: cannot be read: {error.strerror or error}.") from None


def refuse_lfs_pointer(path: str | os.PathLike[str]) -> None:
    """Raise `FormatError` if `path` is a Git LFS pointer, and not the file that it stands for.

    A folder, or a path that is missing or unreadable, passes: the caller's own read reports those.
    """
    file = Path(path)
    try:
        if not file.is_file():
            return
        with file.open("rb") as stream:
            start = stream.read(len(_LFS_POINTER_START))
    except OSError:
        return
    if start == _LFS_POINTER_START:
        raise FormatError(
            f"{file}: this is a Git LFS pointer, not the file itself. "
            "Run `git lfs pull` in its repository to download the file."
        )


def read_bytes(path: str | os.PathLike[str], limit: int) -> bytes:
    """A file's content. One of more than `limit` bytes is refused unread."""
    file = Path(path)
    with _reading(file):
        if (size := file.stat().st_size) > limit:
            raise FormatError(f"{file}: {size:,} bytes is over the limit of {limit:,}.")
        return file.read_bytes()


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays in a safetensors file."""
    with _reading(path):
        try:
            return load_file(path)
        except (SafetensorError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise FormatError(f"{path}: truncated or damaged: {error}.") from None


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write a safetensors file. Use it inside `replacing`."""
    try:
        save_file({name: np.asarray(array, order="C") for name, array in arrays.items()}, path)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    # safetensors makes files that only their owner can read, and a server is often another user.
    path.chmod(path.parent.stat().st_mode & 0o666)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a fresh path beside `path`; the file or folder made there then takes its place in one step.

    If the block raises, `path` stays as it was. The caller decides whether what is there may be replaced.
    """
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.stem[:100]}.draft-{uuid.uuid4().hex[:8]}{target.suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        for written in (*draft.rglob("*"), draft):
            _flush(written)
        if draft.is_dir() and target.is_dir():
            _exchange(draft, target)
        else:
            draft.replace(target)
        _flush(target.parent)
    except TwinRLError:
        raise
    except OSError as error:
        raise StorageError(f"{os.fspath(path)}: cannot be written: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with contextlib.suppress(OSError):
            draft.unlink()


def _flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _exchange(draft: Path, target: Path) -> None:
    """Swap two folders: in one system call on Linux and macOS, which Python does not wrap."""
    if os.name == "posix":
        libc, names = ctypes.CDLL(None), (os.fsencode(draft), os.fsencode(target))
        swap, here = 2, -100  # RENAME_EXCHANGE or RENAME_SWAP, and AT_FDCWD.
        if hasattr(libc, "renameat2") and libc.renameat2(here, names[0], here, names[1], swap) == 0:
            return
        if sys.platform == "darwin" and libc.renamex_np(*names, swap) == 0:
            return
    # Elsewhere a kill between these renames leaves the old folder whole, under this name.
    aside = draft.with_name(f"{draft.name}.old")
    target.rename(aside)
    try:
        draft.rename(target)
    except OSError:
        aside.rename(target)
        raise
    aside.rename(draft)
