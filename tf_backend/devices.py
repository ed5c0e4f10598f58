"""Choose TensorFlow's device, and run work there whatever the default device is."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from twinrl.core.errors import RunError
from twinrl.core.execution.runtime import DeviceLike, parse_device
from twinrl.tf_backend.precision import full_precision

CPU = "/CPU:0"


def find_device(device: DeviceLike) -> str:
    """Return TensorFlow's name for `cpu`, `gpu`, `gpu:N` or `auto`. Call it before any tensor is made there."""
    kind, index = parse_device(device)
    gpus = tf.config.get_visible_devices("GPU")
    if kind == "gpu" and index >= len(gpus):
        raise RunError(
            f"device {device}: TensorFlow sees {len(gpus)} GPUs. Use cpu, or auto to fall back to it."
        )
    if kind != "cpu" and gpus:
        return f"/GPU:{index}"
    reserve_no_memory()
    return CPU


def reserve_no_memory() -> None:
    """TensorFlow's first operation reserves the memory of every GPU, even if it runs on the CPU.

    With memory growth it takes only what is used, and leaves the rest to later models and other processes.
    """
    gpus = tf.config.get_visible_devices("GPU")
    if any(tf.config.get_logical_device_configuration(gpu) for gpu in gpus):
        return  # The user has set limits.
    with contextlib.suppress(RuntimeError):  # TensorFlow has started, so the choice has been made.
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)


def hide_gpus() -> None:
    """Keep TensorFlow from opening even a GPU context. Only a process of twinrl's own may call it."""
    with contextlib.suppress(RuntimeError):  # TensorFlow has started.
        if tf.config.get_visible_devices("GPU"):
            tf.config.set_visible_devices([], "GPU")


def is_default(device: str) -> bool:
    """Return whether operations with no `tf.device` around them run on `device`."""
    return device == ("/GPU:0" if tf.config.get_visible_devices("GPU") else CPU)


def full_precision_on(device: str) -> contextlib.AbstractContextManager[None]:
    """Return the context for a `flat_call`, which sees to the device itself. A CPU has no TF32."""
    return contextlib.nullcontext() if device == CPU else full_precision()


@contextlib.contextmanager
def exactly_on(device: str) -> Iterator[None]:
    """Compute on `device`, with no TF32. A graph runs on the device of its call, whatever device its nodes name."""
    with tf.device(device), full_precision():
        yield
