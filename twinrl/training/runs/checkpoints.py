"""A checkpoint is a folder: `state.json`, and `arrays.safetensors` for the arrays that it refers to."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.errors import FormatError, InputTypeError
from twinrl.core.files import read_arrays, read_bytes, replacing, write_arrays
from twinrl.core.ops import Array

FORMAT = 1
_STATE, _ARRAYS = "state.json", "arrays.safetensors"
_REFERENCE = "$array"
_MAX_STATE_BYTES = 1 << 28


class Checkpoint(NamedTuple):
    step: int
    state: dict[str, Any]


def write_checkpoint(folder: Path, content: Mapping[str, Any]) -> None:
    """Replace `folder` in one step. `content` nests dicts, lists, arrays and JSON values."""
    arrays: dict[str, Array] = {}
    plain = _split(content, "", arrays)
    document = {"format": FORMAT, "checksum": _checksum(plain, arrays), "content": plain}
    with replacing(folder) as draft:
        draft.mkdir()
        write_arrays(draft / _ARRAYS, arrays)
        (draft / _STATE).write_text(json.dumps(document), encoding="utf-8")


def read_checkpoint(folder: Path) -> dict[str, Any]:
    """What was written, with tuples as lists. Any change to either file is a `FormatError`."""
    document = read_json(folder / _STATE, _MAX_STATE_BYTES)
    check_format(folder / _STATE, document)
    arrays = read_arrays(folder / _ARRAYS)
    if document.get("checksum") != _checksum(document.get("content"), arrays):
        raise FormatError(f"{folder}: damaged: its content does not match its checksum.")
    content: dict[str, Any] = _join(document["content"], arrays)
    return content


def read_json(path: Path, limit: int = 1 << 24) -> dict[str, Any]:
    data = read_bytes(path, limit)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path}: truncated or damaged: {error}.") from None
    if not isinstance(document, dict):
        raise FormatError(f"{path}: damaged: expected keys and values.")
    return document


def check_format(path: Path, document: Mapping[str, Any]) -> None:
    if (found := document.get("format")) != FORMAT:
        raise FormatError(
            f"{path}: has format {found!r:.20}, and this twinrl reads format {FORMAT}. "
            "Use the twinrl that wrote it, or a newer one."
        )


def _checksum(plain: Any, arrays: Mapping[str, Array]) -> int:
    checksum = zlib.crc32(json.dumps(plain).encode())
    for name in sorted(arrays):
        array = arrays[name]
        checksum = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, checksum)
    return checksum


def _split(value: Any, path: str, arrays: dict[str, Array]) -> Any:
    if isinstance(value, np.ndarray):
        name = f"{len(arrays)}{path}"
        arrays[name] = value
        return {_REFERENCE: name}
    if isinstance(value, Mapping) and all(isinstance(key, str) and key != _REFERENCE for key in value):
        return {key: _split(item, f"{path}/{key}", arrays) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_split(item, f"{path}/{index}", arrays) for index, item in enumerate(value)]
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputTypeError(f"checkpoint{path}: expected arrays and JSON values, got {value!r:.80}.")


def _join(value: Any, arrays: Mapping[str, Array]) -> Any:
    if isinstance(value, dict):
        if _REFERENCE in value:
            return arrays[value[_REFERENCE]]
        return {key: _join(item, arrays) for key, item in value.items()}
    return [_join(item, arrays) for item in value] if isinstance(value, list) else value
