"""What every plot shares."""

import os
from pathlib import Path
from types import ModuleType

from twinrl.core.errors import InputError, import_extra
from twinrl.core.seals import check_picture_path

_SUFFIXES = (".png", ".svg", ".pdf")


def prepare_plot(path: str | os.PathLike[str]) -> ModuleType:
    """Refuse a plot that could not be written, and return matplotlib. Call it before the work that is plotted."""
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise InputError(f"{os.fspath(path)}: a plot's name must end in one of {', '.join(_SUFFIXES)}.")
    check_picture_path(path, "plot")
    return import_extra("matplotlib", "plots", "A plot")
