"""Read what `torch.save` writes, without torch, and without running any pickle."""

import io
import math
import struct
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.errors import FormatError
from twinrl.core.ops import Array, Shape
from twinrl.interop import damage, pickles
from twinrl.interop.pickles import Record

TENSOR = "torch._utils._rebuild_tensor_v2"
_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {"torch.FloatStorage": "<f4", "torch.DoubleStorage": "<f8", "torch.LongStorage": "<i8"}


class _StoredTensor(NamedTuple):
    """Where a tensor's values lie in a storage. The offset and the strides count elements."""

    storage_key: str
    dtype: np.dtype[Any]
    offset: int
    shape: Shape
    strides: Shape


def is_torch_file(content: bytes) -> bool:
    """Return whether `content` starts as either of `torch.save`'s formats does."""
    return content.startswith(b"PK") or _TORCH_MAGIC.to_bytes(10, "little") in content[:32]


def read_state_dict(content: bytes) -> dict[str, Array]:
    """Return the arrays of a `state_dict` that `torch.save` wrote, in either of its formats."""
    saved, read_storage = (
        _read_zip_format(content) if content.startswith(b"PK") else _read_legacy_format(content)
    )
    weights = {}
    total_bytes = 0
    for name, tensor in _stored_tensors(saved).items():
        data = read_storage(tensor.storage_key)
        total_bytes += len(data)
        damage.check_weight_bytes(total_bytes)
        weights[name] = _as_array(tensor, data)
    return weights


def read_pickled_tensor(record: Any) -> Array:
    """Return the array of a tensor that plain `pickle` wrote. Its storage is a whole legacy file of its own."""
    stream = io.BytesIO(record.args[0].args[0])
    _magic, _version, _platform, storage, _keys = (pickles.read_pickle(stream) for _ in range(5))
    _count, data = stream.read(8), stream.read()
    return _as_array(_stored_tensor(storage, *record.args[1:4]), data)


def _stored_tensors(saved: object) -> dict[str, _StoredTensor]:
    tensors = {}
    for name, record in pickles.mapping(saved).items():
        if not (isinstance(record, Record) and record.name == TENSOR and record.args):
            raise pickles.not_allowed(record, "a tensor")
        tensors[str(name)] = _stored_tensor(*record.args[:4])
    return tensors


def _stored_tensor(storage: Any, offset: int, shape: Shape, strides: Shape) -> _StoredTensor:
    _, storage_type, key, *_ = storage.args
    if storage_type.name not in _STORAGES or not isinstance(key, str):
        raise pickles.not_allowed(storage_type, "a tensor of float32 or float64")
    return _StoredTensor(key, np.dtype(_STORAGES[storage_type.name]), offset, shape, strides)


def _read_zip_format(content: bytes) -> tuple[object, Callable[[str], bytes]]:
    """Return the saved object as records, and a function from a storage's key to its bytes."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    root = archive.namelist()[0].partition("/")[0]
    saved = pickles.read_pickle(damage.zip_member(archive, f"{root}/data.pkl", damage.MAX_SETTINGS_BYTES))
    return saved, lambda key: damage.zip_member(archive, f"{root}/data/{key}", damage.MAX_WEIGHT_BYTES)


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
