"""A step's `info` as JSON text, which a worker can send and a checkpoint can hold, with no pickle."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

MOST_VALUES = 1000
"""An entry with a larger array or list, such as a frame, is not kept."""
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_PLAIN_KINDS = "biufU"


def info_text(info: Mapping[Any, Any]) -> str:
    """Return the entries of `info` that are numbers, text, arrays, or plain collections of those."""
    entries = []
    for entry in info.items():
        with contextlib.suppress(TypeError, RecursionError):
            entries.append([_written(part) for part in entry])
    return json.dumps({"dict": entries})


def read_info(text: str) -> dict[Any, Any]:
    """Return the `info` that `info_text` was given, with each value in the type that it had."""
    info: dict[Any, Any] = _DECODER.decode(text)
    return info


def _written(value: Any) -> Any:
    """Return `value` as JSON values. An object has one key, which says what it stands for."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in _PLAIN_KINDS and value.size <= MOST_VALUES:
            shape = value.shape if isinstance(value, np.ndarray) else None
            return {"numpy": [value.dtype.str, shape, value.tolist()]}
    elif value is None or isinstance(value, bool | int | float | str):
        return value
    elif isinstance(value, Mapping) and len(value) <= MOST_VALUES:
        return {"dict": [[_written(key), _written(part)] for key, part in value.items()]}
    elif isinstance(value, list | tuple | set | frozenset) and len(value) <= MOST_VALUES:
        items = list(map(_written, value))
        return next(({name: items} for name, kind in _COLLECTIONS.items() if isinstance(value, kind)), items)
    raise TypeError


def _read(written: dict[str, Any]) -> Any:
    ((kind, content),) = written.items()
    if kind == "dict":
        return dict(content)
    if kind == "numpy":
        dtype, shape, values = content
        array = np.array(values, dtype)
        return array[()] if shape is None else array.reshape(shape)
    return _COLLECTIONS[kind](content)


_DECODER = json.JSONDecoder(object_hook=_read)
