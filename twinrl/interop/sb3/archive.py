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
from typing import Any

import numpy as np

from twinrl.core.errors import FormatError, TwinRLError
from twinrl.core.files import read_bytes
from twinrl.core.ops import Array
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
    """Report whatever damaged content causes as one error about `where`."""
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
    """An agent's `.zip`: its settings, and its policy's weights by their torch names."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Stable-Baselines3 adds the suffix on saving and on loading, so people leave it out.
        if not os.path.isfile(path) and os.path.isfile(whole := f"{os.fspath(path)}.zip"):
            path = whole
        content = read_bytes(path, MAX_FILE_BYTES)
        with reading(path), zipfile.ZipFile(io.BytesIO(content)) as archive:
            self._settings = dict(json.loads(_member(archive, "data", MAX_SETTINGS_BYTES)))
            self.weights = _state_dict(_member(archive, "policy.pth", MAX_WEIGHT_BYTES))

    def has(self, key: str) -> bool:
        return self._settings.get(key) is not None

    def setting(self, key: str) -> Any:
        """A JSON value, or the records of a pickled one."""
        value = self._settings[key]
        if isinstance(value, dict) and ":serialized:" in value:
            return pickles.read_pickle(base64.b64decode(value[":serialized:"]))
        return value


def _state_dict(content: bytes) -> dict[str, Array]:
    saved, read_storage = _zipped(content) if content.startswith(b"PK") else _streamed(content)
    weights, total = {}, 0
    for name, (key, dtype, layout) in _tensors(saved).items():
        data = read_storage(key)
        if (total := total + len(data)) > MAX_WEIGHT_BYTES:
            raise FormatError(
                f"the weights unpack to more than {MAX_WEIGHT_BYTES:,} bytes, which is the limit."
            )
        weights[name] = _view(data, dtype, *layout)
    return weights


def _tensors(saved: Any) -> dict[str, tuple[str, np.dtype[Any], tuple[Any, ...]]]:
    """Each tensor's storage, its dtype, and its offset, shape and strides."""
    found = {}
    for name, tensor in pickles.mapping(saved).items():
        if not (
            isinstance(tensor, Record) and tensor.name == "torch._utils._rebuild_tensor_v2" and tensor.args
        ):
            raise pickles.not_allowed(tensor, "a tensor")
        _, kind, key, *_ = tensor.args[0].args
        if kind.name not in _STORAGES or not isinstance(key, str):
            raise pickles.not_allowed(kind, "a tensor of float32 or float64")
        found[str(name)] = key, np.dtype(_STORAGES[kind.name]), tensor.args[1:4]
    return found


def _zipped(content: bytes) -> tuple[Any, Callable[[str], bytes]]:
    archive = zipfile.ZipFile(io.BytesIO(content))
    root = archive.namelist()[0].partition("/")[0]
    saved = pickles.read_pickle(_member(archive, f"{root}/data.pkl", MAX_SETTINGS_BYTES))
    return saved, lambda key: _member(archive, f"{root}/data/{key}", MAX_WEIGHT_BYTES)


def _streamed(content: bytes) -> tuple[Any, Callable[[str], bytes]]:
    """Before torch 1.6: a magic number, a version, a platform, the object and its storages' keys; then their data."""
    stream = io.BytesIO(content)
    magic = pickles.read_pickle(stream)
    if magic != _TORCH_MAGIC:
        raise pickles.not_allowed(magic, "torch's file format")
    _, _, saved, keys = (pickles.read_pickle(stream) for _ in range(4))
    sizes, storages = {key: dtype.itemsize for key, dtype, _ in _tensors(saved).values()}, {}
    for key in filter(lambda key: isinstance(key, str), keys):
        (count,) = struct.unpack("<Q", stream.read(8))
        storages[key] = stream.read(count * sizes[key])
    return saved, storages.__getitem__


def _view(data: bytes, dtype: np.dtype[Any], offset: int, shape: Any, strides: Any) -> Array:
    sizes, steps = [int(size) for size in shape], [int(stride) * dtype.itemsize for stride in strides]
    if math.prod(sizes) * dtype.itemsize > len(data):
        raise FormatError("a tensor is larger than its data.")
    # The constructor checks that the view stays inside the buffer.
    return np.ndarray(sizes, dtype, data, int(offset) * dtype.itemsize, steps).copy()
