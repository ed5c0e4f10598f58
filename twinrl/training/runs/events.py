"""Scalars as the records of a TensorBoard event file.

`tensorboardX` encodes them. Its writers start a new file each time, so a run appends the records to its own.
"""

import functools
import importlib
import struct
import sys
import time
from collections.abc import Mapping
from types import ModuleType
from typing import Any


def header() -> bytes:
    """Return the record that starts a file."""
    return _record(file_version="brain.Event:2")


def scalars(step: int, values: Mapping[str, float]) -> bytes:
    """Return the record that logs `values` at `step`. One too large for `float32` becomes an infinity."""
    summary = {"value": [{"tag": name, "simple_value": value} for name, value in values.items()]}
    return _record(step=step, summary=summary)


def _record(**fields: Any) -> bytes:
    """Return an event with these `fields`, after its length. Each of the two is followed by its checksum."""
    library = _tensorboardx()
    event = library.proto.event_pb2.Event(wall_time=time.time(), **fields).SerializeToString()
    parts = (struct.pack("<Q", len(event)), event)
    return b"".join(part + struct.pack("<I", library.record_writer.masked_crc32c(part)) for part in parts)


@functools.cache
def _tensorboardx() -> ModuleType:
    """Import the library. For a type annotation it would load torch, even into a run on TensorFlow."""
    if "torch" in sys.modules:
        return importlib.import_module("tensorboardX")
    sys.modules["torch"] = None  # type: ignore[assignment]  # This makes `import torch` fail.
    try:
        return importlib.import_module("tensorboardX")
    finally:
        del sys.modules["torch"]
