"""NumPy has one device."""

from twinrl.core.errors import RunError
from twinrl.core.execution.runtime import DeviceLike, parse_device


def check_device(device: DeviceLike) -> None:
    """Refuse a GPU. `auto` means the CPU."""
    if parse_device(device)[0] == "gpu":
        raise RunError(f"device {device}: the numpy backend runs on the CPU only. Use torch or tf.")
