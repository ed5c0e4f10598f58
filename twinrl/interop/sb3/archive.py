"""Read what Stable-Baselines3 saves, with neither it nor torch, and without running any pickle."""

import base64
import contextlib
import io
import json
import lzma
import math
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.errors import FormatError, TwinRLError
from twinrl.core.files import read_bytes
from twinrl.core.ops import Array, Shape
from twinrl.interop import pickles
from twinrl.interop.pickles import Record

MAX_FILE_BYTES = 2 << 30
MAX_WEIGHT_BYTES = 1 << 30
MAX_SETTINGS_BYTES = 128 << 20

_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {"torch.FloatStorage": "<f4", "torch.DoubleStorage": "<f8", "torch.LongStorage": "<i8"}
_DAMAGE = (
    zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, OSError, ValueError, TypeError,
    LookupError, AttributeError, AssertionError, ArithmeticError, RuntimeError,
)  # fmt: skip


@contextlib.contextmanager
def reading(where: object) -> Iterator[None]:
    """Turn any error that damaged content causes into a `FormatError` about `where`."""
    try:
        yield
    except TwinRLError as error:
        raise type(error)(f"{where}: {error}") from None
    except _DAMAGE as error:
        cause = (
            f"{error} is missing"
            if isinstance(error, KeyError)
            else f"{type(error).__name__}: {error!s:.200}"
        )
        raise FormatError(f"{where}: damaged, or not from Stable-Baselines3: {cause}.") from None


def _member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    if name not in archive.namelist():
        raise FormatError(f"holds no {name}, so it is damaged or not from Stable-Baselines3.")
    if (size := archive.getinfo(name).file_size) > limit:
        raise FormatError(f"{name} unpacks to {size:,} bytes, over the limit of {limit:,}.")
    with archive.open(name) as member:
        return member.read(size)


class Archive:
    """An agent's `.zip`, read from `path`: its settings, and its policy's `weights` by their torch names."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Stable-Baselines3 adds the suffix on saving and on loading, so people leave it out.
        with_suffix = f"{os.fspath(path)}.zip"
        if not os.path.isfile(path) and os.path.isfile(with_suffix):
            path = with_suffix
        content = read_bytes(path, MAX_FILE_BYTES)
        with reading(path), zipfile.ZipFile(io.BytesIO(content)) as archive:
            self._settings = dict(json.loads(_member(archive, "data", MAX_SETTINGS_BYTES)))
            self.weights = _state_dict(_member(archive, "policy.pth", MAX_WEIGHT_BYTES))

    def has(self, key: str) -> bool:
        """Return whether the setting `key` is there and is not null."""
        return self._settings.get(key) is not None

    def setting(self, key: str) -> Any:
        """Return the setting `key`: a JSON value, or the records of a pickled one."""
        value = self._settings[key]
        if isinstance(value, dict) and ":serialized:" in value:
            return pickles.read_pickle(base64.b64decode(value[":serialized:"]))
        return value


class _StoredTensor(NamedTuple):
    """Where a tensor's values lie in a storage. The offset and the strides count elements."""

    storage_key: str
    dtype: np.dtype[Any]
    offset: int
    shape: Shape
    strides: Shape


def _state_dict(content: bytes) -> dict[str, Array]:
    """Return the arrays of a `state_dict` that `torch.save` wrote, in either of its formats."""
    saved, read_storage = (
        _read_zip_format(content) if content.startswith(b"PK") else _read_legacy_format(content)
    )
    weights = {}
    total_bytes = 0
    for name, tensor in _stored_tensors(saved).items():
        data = read_storage(tensor.storage_key)
        total_bytes += len(data)
        if total_bytes > MAX_WEIGHT_BYTES:
            raise FormatError(
                f"the weights unpack to more than {MAX_WEIGHT_BYTES:,} bytes, which is the limit."
            )
        weights[name] = _as_array(tensor, data)
    return weights


def _stored_tensors(saved: object) -> dict[str, _StoredTensor]:
    tensors = {}
    for name, record in pickles.mapping(saved).items():
        if not (
            isinstance(record, Record) and record.name == "torch._utils._rebuild_tensor_v2" and record.args
        ):
            raise pickles.not_allowed(record, "a tensor")
        _, storage_type, key, *_ = record.args[0].args
        if storage_type.name not in _STORAGES or not isinstance(key, str):
            raise pickles.not_allowed(storage_type, "a tensor of float32 or float64")
        offset, shape, strides = record.args[1:4]
        tensors[str(name)] = _StoredTensor(
            key, np.dtype(_STORAGES[storage_type.name]), offset, shape, strides
        )
    return tensors


def _read_zip_format(content: bytes) -> tuple[object, Callable[[str], bytes]]:
    """Return the saved object as records, and a function from a storage's key to its bytes."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    root = archive.namelist()[0].partition("/")[0]
    saved = pickles.read_pickle(_member(archive, f"{root}/data.pkl", MAX_SETTINGS_BYTES))
    return saved, lambda key: _member(archive, f"{root}/data/{key}", MAX_WEIGHT_BYTES)


def _read_legacy_format(content: bytes) -> tuple[object, Callable[[str], bytes]]:
    """As `_read_zip_format`, for torch before 1.6: five pickles in a row, and then each storage's data."""
    stream = io.BytesIO(content)
    magic = pickles.read_pickle(stream)
    if magic != _TORCH_MAGIC:
        raise pickles.not_allowed(magic, "torch's file format")
    _version, _platform, saved, keys = (pickles.read_pickle(stream) for _ in range(4))
    item_sizes = {tensor.storage_key: tensor.dtype.itemsize for tensor in _stored_tensors(saved).values()}
    storages = {}
    for key in keys:
        if isinstance(key, str):
            (count,) = struct.unpack("<Q", stream.read(8))
            storages[key] = stream.read(count * item_sizes[key])
    return saved, storages.__getitem__


def _as_array(tensor: _StoredTensor, data: bytes) -> Array:
    item_size = tensor.dtype.itemsize
    shape = [int(size) for size in tensor.shape]
    byte_strides = [int(stride) * item_size for stride in tensor.strides]
    if math.prod(shape) * item_size > len(data):
        raise FormatError("a tensor is larger than its data.")
    # The constructor checks that the view stays inside the buffer.
    return np.ndarray(shape, tensor.dtype, data, int(tensor.offset) * item_size, byte_strides).copy()
