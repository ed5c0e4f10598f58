"""The way in to the readers, which alone need Arrow."""

import os
from collections.abc import Mapping
from typing import Any

from twinrl.core.arguments import PathName, checked
from twinrl.core.errors import InputError, import_extra
from twinrl.offline.logs.log import Log
from twinrl.offline.logs.options import LogOptions


@checked
def read_log(source: Any, **options: Any) -> Log:
    """Read a file, a folder, a data frame, a mapping of columns, a list of rows or a Minari dataset.

    `options` are those of a config's `log` section.
    """
    return as_log(source, with_options(LogOptions(), options))


def with_options(base: LogOptions, changes: Mapping[str, Any]) -> LogOptions:
    """`base`, changed by keyword arguments as `read_log` takes them."""
    given = LogOptions.read(changes)
    fields = base.fields.replace(**given.fields.model_dump(exclude_none=True))
    return base.replace(**{key: getattr(given, key) for key in given.model_fields_set} | {"fields": fields})


def as_log(source: Any, options: LogOptions) -> Log:
    """`source` itself if it has been read already."""
    if isinstance(source, Log):
        if options not in (LogOptions(), source.options):
            raise InputError("this log has been read already. Give its options to read_log.")
        return source
    import_extra("pyarrow", "logs", "Reading a log")
    from twinrl.offline.logs.assembly import assemble

    if isinstance(source, str | os.PathLike):
        return assemble(path := _path(source), path, options)
    return assemble(source, "the log", options)


@checked
def _path(log: PathName) -> str:
    return os.fspath(log)
