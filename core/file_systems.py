"""System calls that some file systems refuse, such as SMB and FUSE mounts, and what is done without them.

Only an answer that means "not supported here" is passed over. A full disk or an I/O error is always raised.
"""

import contextlib
import ctypes
import errno
import os
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

UNSUPPORTED = frozenset({errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP})
_NOT_PERMITTED = frozenset({errno.EPERM, errno.EACCES})

_FOLDER_FLUSH_REFUSED = UNSUPPORTED | _NOT_PERMITTED | {errno.EBADF}
_CHMOD_REFUSED = UNSUPPORTED | _NOT_PERMITTED
_LOCK_REFUSED = UNSUPPORTED | {errno.ENOLCK}
_OVERWRITE_REFUSED = UNSUPPORTED | _NOT_PERMITTED | {errno.EEXIST}
_FOLDER_RENAME_REFUSED = UNSUPPORTED | {errno.EXDEV, errno.EPERM}

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2  # The same number as RENAME_SWAP on macOS.


@contextlib.contextmanager
def _ignoring(codes: Collection[int]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise


def flush(path: Path) -> None:
    """Put a file's content, or a folder's entries, on the disk, where the file system can be asked to."""
    if os.name == "posix":
        refusals = _FOLDER_FLUSH_REFUSED if path.is_dir() else UNSUPPORTED
        flags = os.O_RDONLY
    elif path.is_file():  # Windows flushes no folders, and only files that are open for writing.
        refusals = UNSUPPORTED
        flags = os.O_RDWR
    else:
        return
    with _ignoring(refusals):
        descriptor = os.open(path, flags)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def set_permissions(path: Path, mode: int) -> None:
    """`chmod`, except on a mount that fixes the permissions of all its files."""
    with _ignoring(_CHMOD_REFUSED):
        path.chmod(mode)


def supports_locks(file: Path) -> bool:
    """Whether the system can lock `file`, which is created if it is missing."""
    if sys.platform == "win32":
        return True
    import fcntl

    with file.open("a+b") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):  # Another process holds the lock.
            return True
        except OSError as error:
            if error.errno in _LOCK_REFUSED:
                return False
            raise
        fcntl.flock(stream, fcntl.LOCK_UN)
    return True


def replace_in_one_step(source: Path, target: Path) -> bool:
    """Put `source` in the place of an existing `target`, atomically. Return False if that is not supported.

    Two folders are swapped, so the earlier `target` is then at `source`.
    """
    if source.is_dir() and target.is_dir():
        return _swap(source, target)
    try:
        source.replace(target)
    except OSError as error:
        if error.errno in _OVERWRITE_REFUSED and source.is_file() and target.is_file():
            return False
        raise
    return True


def _swap(first: Path, second: Path) -> bool:
    """Swap two folders with the system call of Linux or macOS, which Python does not wrap."""
    if os.name != "posix":
        return False
    libc = ctypes.CDLL(None)
    first_name = os.fsencode(first)
    second_name = os.fsencode(second)
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(_AT_FDCWD, first_name, _AT_FDCWD, second_name, _RENAME_EXCHANGE) == 0)
    if hasattr(libc, "renamex_np"):
        return bool(libc.renamex_np(first_name, second_name, _RENAME_EXCHANGE) == 0)
    return False


def move(source: Path, target: Path) -> None:
    """Rename `source`. A folder that cannot be renamed, or whose `target` exists, moves entry by entry."""
    if not (source.is_dir() and target.is_dir()):
        with _ignoring(_FOLDER_RENAME_REFUSED if source.is_dir() else ()):
            source.replace(target)
            return
    target.mkdir(exist_ok=True)
    for entry in sorted(source.iterdir()):
        move(entry, target / entry.name)
    source.rmdir()
