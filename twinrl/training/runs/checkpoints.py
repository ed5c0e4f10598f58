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
from twinrl.core.text import decode_text

FORMAT = 1
"""The version of a run's files."""
_STATE, _ARRAYS = "state.json", "arrays.safetensors"
_REFERENCE = "$array"
_MAX_JSON_BYTES = 1 << 28


class Checkpoint(NamedTuple):
    step: int
    state: dict[str, Any]


def write_checkpoint(folder: Path, content: Mapping[str, Any]) -> None:
    """Replace `folder` in one step. `content` nests dicts, lists, arrays and JSON values."""
    arrays: dict[str, Array] = {}
    plain = _split(content, "", arrays)
    document = stamp("checkpoint") | {"checksum": _checksum(plain, arrays), "content": plain}
    with replacing(folder) as draft:
        draft.mkdir()
        write_arrays(draft / _ARRAYS, arrays)
        (draft / _STATE).write_text(json.dumps(document), encoding="utf-8")


def read_checkpoint(folder: Path) -> dict[str, Any]:
    """What was written, with tuples as lists. Any change to either file is a `FormatError`."""
    document = read_stamped(folder / _STATE, "checkpoint")
    arrays = read_arrays(folder / _ARRAYS)
    if document.get("checksum") != _checksum(document.get("content"), arrays):
        raise FormatError(f"{folder}: damaged: its content does not match its checksum.")
    content: dict[str, Any] = _join(document["content"], arrays)
    return content


def read_json(path: Path) -> dict[str, Any]:
    text = decode_text(read_bytes(path, _MAX_JSON_BYTES))
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path}: truncated or damaged: {error}.") from None
    if not isinstance(document, dict):
        raise FormatError(f"{path}: damaged: expected keys and values.")
    return document


def stamp(kind: str) -> dict[str, Any]:
    """The entries that say what a file is, as in a saved model."""
    return {"format": f"twinrl-{kind}", "format_version": FORMAT}


def read_stamped(path: Path, kind: str) -> dict[str, Any]:
    document = read_json(path)
    version = document.get("format_version")
    if document.get("format") != stamp(kind)["format"] or type(version) is not int or version < 1:
        raise FormatError(f"{path}: damaged, or not part of a twinrl {kind}.")
    if version > FORMAT:
        raise FormatError(
            f"{path}: has format version {version}, and this twinrl reads up to {FORMAT}. Upgrade twinrl."
        )
    return document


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
