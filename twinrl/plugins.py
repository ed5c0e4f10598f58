"""Import the user's own modules, when the command line or a run config asks. `load` never does."""

import importlib
import importlib.metadata
import os
import sys
from pathlib import Path
from types import ModuleType

from twinrl.core.errors import InputError, MissingFileError, TwinRLError

ENTRY_POINT_GROUP = "twinrl.plugins"


def import_module(name: str) -> ModuleType:
    """Import a module by its name, from the working folder too, or by the path of its `.py` file."""
    folder = os.getcwd()
    module = name
    if name.endswith(".py"):
        file = Path(os.path.expanduser(name)).resolve()
        if not file.is_file():
            raise MissingFileError(f"{name}: no such file to import.")
        folder = str(file.parent)
        module = file.stem
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        imported = importlib.import_module(module)
    except TwinRLError:
        raise
    except Exception as error:
        raise InputError(f"importing {name} failed: {type(error).__name__}: {error}") from error
    if name.endswith(".py") and Path(imported.__file__ or "").resolve() != file:
        raise InputError(f"{name}: another module is already called {module!r}. Rename the file.")
    return imported


def import_entry_points() -> None:
    """Import what installed packages list under the `twinrl.plugins` entry point, and call it if callable."""
    for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            loaded = entry.load()
            if callable(loaded):
                loaded()
        except Exception as error:
            raise InputError(f"the plugin {entry.name} failed: {type(error).__name__}: {error}") from error
