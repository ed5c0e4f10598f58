"""Tell a file that twinrl wrote, and that nobody has changed, from one that is the user's work.

A seal is a checksum at the end of a file, inside something that the file's readers skip, such as a comment. A folder
has one seal, which covers the names and the content of all its files.
"""

import contextlib
import hashlib
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from twinrl.core.errors import OverwriteError
from twinrl.core.files import replacing

_NAME = b"twinrl.sha256"
_LENGTH = len(_NAME) + 2 + 64
"""The name, two bytes between, and the checksum in hexadecimal."""
_BETWEEN = b"\x12\x40"
"""In ONNX this begins the value of an entry of the metadata."""
_SEAL = re.compile(re.escape(_NAME) + rb"(?:: |\x12\x40)(?P<checksum>[0-9a-f]{64})(?: \*/\n| -->\n|\n|)\Z")
_TAIL_BYTES = 2 * _LENGTH
_CHUNK_BYTES = 1 << 20
_CLUTTER = ".DS_Store"


class _Frame(NamedTuple):
    """What stands around a seal, and how many bytes at the file's end give way to it."""

    before: bytes = b""
    between: bytes = b": "
    after: bytes = b""
    replaces: int = 0


_FRAMES = {
    "h": _Frame(b"/* ", after=b" */\n"),
    "txt": _Frame(after=b"\n"),
    "svg": _Frame(b"<!-- ", after=b" -->\n"),
    "pdf": _Frame(b"% ", after=b"\n"),
    "onnx": _Frame(bytes([0x72, _LENGTH + 2, 0x0A, len(_NAME)]), _BETWEEN),  # An entry of `metadata_props`.
    "torch": _Frame(struct.pack("<H", _LENGTH), replaces=2),  # The comment of a zip file.
    "mp4": _Frame(struct.pack(">I4s", _LENGTH + 8, b"free")),
    "webm": _Frame(bytes([0xEC, 0x80 | _LENGTH])),  # A Void element.
    # Readers of these stop at the end of the content.
    "litert": _Frame(),
    "png": _Frame(),
    "gif": _Frame(),
}


def seal(path: Path, kind: str, carrier: Path | None = None) -> None:
    """Seal a file or a folder that has just been written.

    Args:
        path: The file or the folder.
        kind: The format of the file that gets the seal, such as `onnx` or `png`.
        carrier: For a folder, that file. It is made if it is missing.
    """
    file = carrier or path
    frame = _FRAMES[kind]
    file.parent.mkdir(exist_ok=True)
    with file.open("ab") as stream:
        stream.truncate(stream.tell() - frame.replaces)
        stream.write(frame.before)
    checksum = _checksum(path, file, file.stat().st_size)
    with file.open("ab") as stream:
        stream.write(_NAME + frame.between + checksum + frame.after)


def is_sealed(path: Path) -> bool:
    """Return whether a file or a folder is just as it was when it was sealed."""
    for file in _files(path):
        with file.open("rb") as stream:
            start = stream.seek(max(file.stat().st_size - _TAIL_BYTES, 0))
            found = _SEAL.search(stream.read())
        if found:
            return found["checksum"] == _checksum(path, file, start + found.start())
    return False


def holds_own_work(path: Path) -> bool:
    """Return whether replacing `path` would lose anything but an earlier, unchanged output."""
    if not os.path.exists(path):
        return False
    is_empty = not any(path.iterdir()) if path.is_dir() else path.stat().st_size == 0
    return not is_empty and not is_sealed(path)


def check_picture_path(path: str | os.PathLike[str], noun: str) -> None:
    """Refuse to write a plot or a video, which `noun` names, over anything but an earlier one."""
    file = Path(path)
    if os.path.exists(file) and not file.is_file():
        raise OverwriteError(
            f"{file}: is a {'folder' if file.is_dir() else 'device'}. Name a file for the {noun}."
        )
    if holds_own_work(file):
        raise OverwriteError(
            f"{file}: is not an earlier, unedited {noun} of twinrl's. Delete it, or choose another path."
        )


@contextlib.contextmanager
def replacing_picture(path: str | os.PathLike[str], noun: str) -> Iterator[Path]:
    """As `replacing`, for a plot or a video whose suffix gives its format. It is checked first, and sealed."""
    check_picture_path(path, noun)
    with replacing(path) as draft:
        yield draft
        seal(draft, Path(path).suffix.lower().removeprefix("."))


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(entry for entry in path.rglob("*") if entry.is_file() and entry.name != _CLUTTER)


def _checksum(path: Path, carrier: Path, carrier_bytes: int) -> bytes:
    """Return the checksum of all the files at `path`. Of `carrier`, only the first `carrier_bytes` count."""
    checksum = hashlib.sha256()
    for file in _files(path):
        size = carrier_bytes if file == carrier else file.stat().st_size
        checksum.update(os.fsencode(f"{file.relative_to(path).as_posix()} {size} "))
        with file.open("rb") as stream:
            for start in range(0, size, _CHUNK_BYTES):
                checksum.update(stream.read(min(_CHUNK_BYTES, size - start)))
    return checksum.hexdigest().encode()
