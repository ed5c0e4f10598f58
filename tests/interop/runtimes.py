"""Load what `twinrl.export` wrote, in its own runtime."""

from twinrl import backends
from twinrl.interop import opening
from twinrl.interop.export.c.interface import Interface
from twinrl.interop.export.c.running import CProgram
from twinrl.interop.export.formats import FORMATS

STRICT_GCC = ["gcc", "-Wall", "-Wextra", "-Werror"]


def open_export(done, flags=("-O0",)):
    """A function from named arrays to named arrays. C is built as C99 with `flags`, and any warning is an error."""
    if done.format == "c":
        return CProgram(done.path, Interface(done.path.name, done.inputs, done.outputs), STRICT_GCC, flags)
    load = backends.load(FORMATS[done.format]).export_formats()[done.format].open
    return load(done.path) if load else opening.open_export(done.path, done.format)
