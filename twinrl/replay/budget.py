"""Refuse storage that would not fit in memory, before any of it is allocated."""

import contextlib
import os
from pathlib import Path

from twinrl.core.errors import SpecError

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_memory() -> int | None:
    """Return how many bytes this process can still take, or None if the system does not say."""
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError, IndexError):
        after_label = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2]
        kibibytes = int(after_label.split()[0])
        limits.append(kibibytes * 1024)
    for file in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits, default=None)


def require_memory(size: int, what: str, remedy: str) -> None:
    """Raise `SpecError` if `size` bytes are not available.

    The system grants zeroed pages only as they are written, so without this check a run is killed hours in.

    Args:
        size: The number of bytes.
        what: What needs them: the subject of the error's sentence.
        remedy: A sentence that tells the user what to change.
    """
    available = available_memory()
    if available is not None and size > available:
        raise SpecError(f"{what} needs {_gib(size)}, but {_gib(available)} of memory is available. {remedy}")


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
