"""Scalars in TensorBoard's event format. It is written out here because TensorBoard's writers import a framework.

A file is a series of records. Each holds one `Event` message, in the wire format of protocol buffers.
"""

import struct
import time
from collections.abc import Mapping

import numpy as np

# Wire types.
_VARINT = 0
_FLOAT64 = 1
_BYTES = 2
_FLOAT32 = 5

# The numbers of the fields of `Event`, `Summary` and `Summary.Value`.
_EVENT_WALL_TIME = 1
_EVENT_STEP = 2
_EVENT_FILE_VERSION = 3
_EVENT_SUMMARY = 5
_SUMMARY_VALUE = 1
_VALUE_TAG = 1
_VALUE_SIMPLE_VALUE = 2

_CRC32C_POLYNOMIAL = 0x82F63B78
_CRC_MASK_OFFSET = 0xA282EAD8


def header() -> bytes:
    """Return the record that starts a file."""
    return _record(_wall_time() + _bytes_field(_EVENT_FILE_VERSION, b"brain.Event:2"))


def scalars(step: int, values: Mapping[str, float]) -> bytes:
    """Return the record that logs `values` at `step`. One too large for `float32` becomes an infinity."""
    with np.errstate(over="ignore"):
        numbers = np.array(list(values.values()), dtype="<f4")
    summary = b""
    for index, name in enumerate(values):
        tag = _bytes_field(_VALUE_TAG, name.encode())
        number = _key(_VALUE_SIMPLE_VALUE, _FLOAT32) + numbers[index : index + 1].tobytes()
        summary += _bytes_field(_SUMMARY_VALUE, tag + number)
    step_field = _key(_EVENT_STEP, _VARINT) + _varint(step)
    return _record(_wall_time() + step_field + _bytes_field(_EVENT_SUMMARY, summary))


def _wall_time() -> bytes:
    return _key(_EVENT_WALL_TIME, _FLOAT64) + struct.pack("<d", time.time())


def _key(field: int, wire_type: int) -> bytes:
    return bytes([(field << 3) | wire_type])


def _bytes_field(field: int, content: bytes) -> bytes:
    return _key(field, _BYTES) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    """Encode seven bits a byte, lowest first. A byte's top bit says that another follows."""
    if value < 0x80:
        return bytes([value])
    return bytes([(value & 0x7F) | 0x80]) + _varint(value >> 7)


def _record(event: bytes) -> bytes:
    length = struct.pack("<Q", len(event))
    return length + _masked_crc(length) + event + _masked_crc(event)


def _crc_of_byte(value: int) -> int:
    for _ in range(8):
        value = (value >> 1) ^ (_CRC32C_POLYNOMIAL if value & 1 else 0)
    return value


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def _masked_crc(data: bytes) -> bytes:
    """Return the CRC-32C of `data`, rotated and offset as the record format asks."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    rotated = (crc >> 15) | (crc << 17)
    return struct.pack("<I", (rotated + _CRC_MASK_OFFSET) & 0xFFFFFFFF)
