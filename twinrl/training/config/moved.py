"""Find the files that a run names, after they have moved with it."""

import os
import sys
from pathlib import Path, PureWindowsPath

_FOLDERS_ABOVE = 3
"""From `PROJECT/runs/a/seed-0` to `PROJECT`."""


def present_place(path: str, run: Path) -> str:
    """Return `path` if it exists; or else the nearest of that name, in the run's folder or just above it."""
    if os.path.exists(path):
        return path
    folder = Path(os.path.abspath(run))
    tails = [PureWindowsPath(path).parts[-count:] for count in (1, 2)]  # It splits at either kind of slash.
    places = (each.joinpath(*tail) for each in (folder, *folder.parents[:_FOLDERS_ABOVE]) for tail in tails)
    return str(next(filter(os.path.exists, places), path))


def present_import(name: str, run: Path) -> str:
    """As `present_place`, for an entry of `imports`. A file that the user has imported already comes first."""
    if not name.endswith(".py") or os.path.isfile(name):
        return name
    return imported_file(name) or present_place(name, run)


def imported_file(name: str) -> str | None:
    """Return the file of the imported module that has this file's name, if there is one."""
    return getattr(sys.modules.get(PureWindowsPath(name).stem), "__file__", None)
