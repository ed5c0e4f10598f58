"""Scalars in TensorBoard's event format. Written out here because its own writers import a framework."""

import struct
import time
from collections.abc import Mapping

import numpy as np


def header() -> bytes:
    return _record(_wall_time() + _field(3, b"brain.Event:2"))


def scalars(step: int, values: Mapping[str, float]) -> bytes:
    """One `Event` with a `Summary.Value` (a tag and a `simple_value`) for each entry."""
    with np.errstate(over="ignore"):
        numbers = np.array(list(values.values()), dtype="<f4")
    summary = b"".join(
        _field(1, _field(1, name.encode()) + b"\x15" + numbers[index : index + 1].tobytes())
        for index, name in enumerate(values)
    )
    return _record(_wall_time() + b"\x10" + _varint(step) + _field(5, summary))


def _wall_time() -> bytes:
    return b"\x09" + struct.pack("<d", time.time())


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _record(event: bytes) -> bytes:
    length = struct.pack("<Q", len(event))
    return length + _masked_crc(length) + event + _masked_crc(event)


def _crc_of_byte(value: int) -> int:
    for _ in range(8):
        value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value


_CRC32C = [_crc_of_byte(byte) for byte in range(256)]


def _masked_crc(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC32C[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
