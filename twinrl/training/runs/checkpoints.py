"""A checkpoint is a folder: `state.json`, and `arrays.safetensors` for the arrays that it refers to."""

import contextlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from twinrl.core.errors import FormatError, InputTypeError
from twinrl.core.execution.workers import Workers
from twinrl.core.files import read_arrays, read_bytes, replacing, write_arrays
from twinrl.core.ops import Array
from twinrl.core.text import decode_text
from twinrl.migrations.checkpoints import upgrade

FORMAT = 2
"""The version of a run's files."""
_STATE = "state.json"
_ARRAYS = "arrays.safetensors"
_REFERENCE = "$array"
_MAX_JSON_BYTES = 1 << 28


class Checkpoint(NamedTuple):
    """The `state` that a run saved after `step` steps."""

    step: int
    state: dict[str, Any]


def write_checkpoint(folder: Path, content: Mapping[str, Any]) -> None:
    """Replace `folder`, whole or not at all, with `content`: nested dicts, lists, arrays and JSON values."""
    arrays: dict[str, Array] = {}
    plain = _extract_arrays(content, "", arrays)
    document = stamp("checkpoint") | {"checksum": _checksum(plain, arrays), "content": plain}
    with replacing(folder) as draft:
        draft.mkdir()
        write_arrays(draft / _ARRAYS, arrays)
        (draft / _STATE).write_text(json.dumps(document), encoding="utf-8")


def read_checkpoint(folder: Path) -> dict[str, Any]:
    """Return the content of `folder` in today's format, with its tuples as lists.

    Any change to either file is a `FormatError`.
    """
    document = read_stamped(folder / _STATE, "checkpoint")
    arrays = read_arrays(folder / _ARRAYS)
    if document.get("checksum") != _checksum(document.get("content"), arrays):
        raise FormatError(f"{folder}: damaged: its content does not match its checksum.")
    try:
        return upgrade(_insert_arrays(document["content"], arrays), document["format_version"])
    except (KeyError, TypeError):  # The checksum does not cover the version.
        raise FormatError(f"{folder}: damaged: its content does not match its format version.") from None


def states_of_other_workers(workers: Workers, state: Mapping[str, Any]) -> list[Any]:
    """Send each worker's `state`, of arrays and JSON values, to the first. It gets them in order, and the rest none."""
    arrays: dict[str, Array] = {}
    plain = _extract_arrays(state if workers.rank > 0 else {}, "", arrays)
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    plains = workers.exchange_values(plain)
    files = workers.send_to_first(safetensors.numpy.save(contiguous))
    return [
        _insert_arrays(plains[rank], safetensors.numpy.load(files[rank])) for rank in range(1, len(files))
    ]


def read_calls(folder: Path) -> list[Any]:
    """As `calls_in`, without reading the arrays."""
    document = read_stamped(folder / _STATE, "checkpoint")
    try:
        return [[str(name), *rest] for name, *rest in calls_in(document.get("content", {}))]
    except (TypeError, ValueError):
        raise FormatError(f"{folder}: damaged: its calls of the environments cannot be read.") from None


def calls_in(content: Mapping[str, Any]) -> list[Any]:
    """Return the calls of the environments' methods that resuming from a checkpoint's `content` would repeat."""
    with contextlib.suppress(KeyError):  # A run on a log has no environments.
        return list(json.loads(content["state"]["trainer"]["collector"]["calls"]))
    return []


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file. Anything else is a `FormatError`."""
    text = decode_text(read_bytes(path, _MAX_JSON_BYTES))
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path}: truncated or damaged: {error}.") from None
    if not isinstance(document, dict):
        raise FormatError(f"{path}: damaged: expected keys and values.")
    return document


def stamp(kind: str) -> dict[str, Any]:
    """Return the entries that give a file's format: its `kind`, `run` or `checkpoint`, and the version."""
    return {"format": f"twinrl-{kind}", "format_version": FORMAT}


def read_stamped(path: Path, kind: str) -> dict[str, Any]:
    """Return the JSON object in a file, after checking that it has the `stamp` of `kind` and is not too new."""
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
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        checksum = zlib.crc32(content.data, checksum)
    return checksum


def _extract_arrays(value: Any, path: str, arrays: dict[str, Array]) -> Any:
    """Return `value` as JSON values. Each array is moved to `arrays`, and a reference is left in its place."""
    if isinstance(value, np.ndarray):
        name = f"{len(arrays)}{path}"
        arrays[name] = value
        return {_REFERENCE: name}
    if isinstance(value, Mapping) and all(isinstance(key, str) and key != _REFERENCE for key in value):
        return {key: _extract_arrays(item, f"{path}/{key}", arrays) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_extract_arrays(item, f"{path}/{index}", arrays) for index, item in enumerate(value)]
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputTypeError(f"checkpoint{path}: expected arrays and JSON values, got {value!r:.80}.")


def _insert_arrays(value: Any, arrays: Mapping[str, Array]) -> Any:
    """The inverse of `_extract_arrays`."""
    if isinstance(value, dict):
        if _REFERENCE in value:
            return arrays[value[_REFERENCE]]
        return {key: _insert_arrays(item, arrays) for key, item in value.items()}
    if isinstance(value, list):
        return [_insert_arrays(item, arrays) for item in value]
    return value
