"""What this user has agreed to run. As with Jupyter's notebooks, the record lies in the user's own folder.

It holds only checksums. Nothing inside a run or a model can make it trusted.
"""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any


def is_trusted(subject: Any) -> bool:
    """Return whether `trust` has been called with these JSON values."""
    return os.path.exists(_entry(subject))


def trust(subject: Any) -> None:
    """Remember some JSON values as trusted. Where the user's folder cannot be written, they stay untrusted."""
    entry = _entry(subject)
    with contextlib.suppress(OSError):
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        entry.touch()


def _entry(subject: Any) -> Path:
    import typer

    checksum = hashlib.sha256(json.dumps(subject, sort_keys=True).encode()).hexdigest()
    return Path(typer.get_app_dir("twinrl"), "trusted", checksum)
