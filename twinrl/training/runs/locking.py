"""Keep a second process from training in a run's folder."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock

from twinrl.core import file_systems
from twinrl.core.errors import RunError

LOCK_NAME = ".lock"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. The system frees it when a process dies.

    On a file system without locks, warn and go on. A marker file in their place would outlive a killed run, and
    then keep it from being resumed.
    """
    lock = filelock.FileLock(folder / LOCK_NAME, blocking=False, thread_local=False)
    if not _acquire(lock, folder):
        warnings.warn(
            f"{folder}: its file system has no locks, so make sure that only one process trains in this folder.",
            stacklevel=1,
        )
    try:
        yield
    finally:
        lock.release()


def _acquire(lock: filelock.BaseFileLock, folder: Path) -> bool:
    """Take the lock. Return False if the file system does not support that."""
    # Depending on its version, filelock takes missing support for a held lock, or falls back to a marker file.
    if not file_systems.supports_locks(folder / LOCK_NAME):
        return False
    try:
        lock.acquire()
    except filelock.Timeout:
        raise RunError(f"{folder}: another process is training in this folder.") from None
    except OSError as error:
        if error.errno in file_systems.UNSUPPORTED:  # Some versions also set the lock file's permissions.
            return False
        raise
    return True
