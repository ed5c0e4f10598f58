"""The limits on other libraries' files, and the errors for those that are damaged."""

import contextlib
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator

from twinrl.core.errors import FormatError, TwinRLError

MAX_FILE_BYTES = 2 << 30
MAX_WEIGHT_BYTES = 1 << 30
MAX_SETTINGS_BYTES = 128 << 20

_DAMAGE = (
    zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, OSError, ValueError, TypeError,
    LookupError, AttributeError, AssertionError, ArithmeticError, RuntimeError, MemoryError,
)  # fmt: skip


@contextlib.contextmanager
def reading(where: object, library: str) -> Iterator[None]:
    """Turn any error that damaged content causes into a `FormatError` about `where`, a file of `library`."""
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
        raise FormatError(f"{where}: damaged, or not from {library}: {cause}.") from None


def zip_member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    """Return a member's content. One that would unpack to more than `limit` bytes is refused unread."""
    if (size := archive.getinfo(name).file_size) > limit:
        raise FormatError(f"{name} unpacks to {size:,} bytes, over the limit of {limit:,}.")
    with archive.open(name) as member:
        return member.read(size)


def check_weight_bytes(total: int) -> None:
    if total > MAX_WEIGHT_BYTES:
        raise FormatError(f"the weights unpack to more than {MAX_WEIGHT_BYTES:,} bytes, which is the limit.")
