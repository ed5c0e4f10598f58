"""Compute in the model's own float type, whatever shortcuts the user has allowed torch elsewhere."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from twinrl.torch_backend import compat

_KERNELS = ("matmul", "conv", "rnn")
_FULL_PRECISION = ("ieee", "none")
_SETTINGS_LOCK = threading.RLock()


def full_precision(device_type: str) -> contextlib.AbstractContextManager[None]:
    """Return a context with no autocast, and no TF32 or bfloat16 inside float32 kernels.

    The user's settings are as they were afterwards. Where none is in the way, nothing is touched.

    Args:
        device_type: Such as `cpu` or `cuda`.
    """
    library = "cuda" if device_type == "cuda" else "mkldnn"
    autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)
    if autocast or _is_reduced(library):
        return _overridden(device_type, library, autocast)
    return contextlib.nullcontext()


def _is_reduced(library: str) -> bool:
    return any(compat.get_precision(library, kernel) not in _FULL_PRECISION for kernel in _KERNELS)


@contextlib.contextmanager
def _overridden(device_type: str, library: str, autocast: bool) -> Iterator[None]:
    with _SETTINGS_LOCK, contextlib.ExitStack() as stack:
        stack.enter_context(compat.cudnn_flag_says_no_tf32())
        _override_matmul_flag(stack)
        # A level that has no value of its own reads as the level above. Each is read once those above it are
        # cleared, so writing it back leaves the inheritance as it was.
        for general in ("generic", "cuda", "mkldnn"):
            stack.callback(compat.set_precision, general, "all", compat.get_precision(general, "all"))
            compat.set_precision(general, "all", "none")
        compat.set_precision("generic", "all", "ieee")
        for kernel in _KERNELS:
            before = compat.get_precision(library, kernel)
            if before != "ieee":
                compat.set_precision(library, kernel, "ieee")
                stack.callback(compat.set_precision, library, kernel, before)
        if autocast:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def _override_matmul_flag(stack: contextlib.ExitStack) -> None:
    """Set the older flag for matrix products too. Reading it raises while it disagrees with the levels."""
    try:
        before = torch.get_float32_matmul_precision()
    except RuntimeError:  # The user has set only the levels, so the flag is at "highest".
        return
    if before == "highest":
        return
    for library in ("cuda", "mkldnn"):  # Writing the flag writes these levels.
        stack.callback(compat.set_precision, library, "matmul", compat.get_precision(library, "matmul"))
    stack.callback(torch.set_float32_matmul_precision, before)
    torch.set_float32_matmul_precision("highest")
