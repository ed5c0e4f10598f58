"""Choose TensorFlow's device, and keep its settings from changing what a model computes there."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from twinrl.core.errors import RunError
from twinrl.core.execution.runtime import parse_device

CPU = "/CPU:0"


def find_device(device: Any) -> str:
    """TensorFlow's name for `cpu`, `gpu`, `gpu:N` or `auto`. Call it before any tensor is made there."""
    kind, index = parse_device(device)
    gpus = tf.config.get_visible_devices("GPU")
    if kind == "gpu" and index >= len(gpus):
        raise RunError(
            f"device {device}: TensorFlow sees {len(gpus)} GPUs. Use cpu, or auto to fall back to it."
        )
    if kind != "cpu" and gpus:
        return f"/GPU:{index}"
    _reserve_no_memory(gpus)
    return CPU


def _reserve_no_memory(gpus: list[Any]) -> None:
    """TensorFlow's first operation reserves the memory of every GPU, even if it runs on the CPU.

    With memory growth it takes only what is used, and the GPUs stay at hand for later models.
    """
    if any(tf.config.get_logical_device_configuration(gpu) for gpu in gpus):
        return  # The user has set limits.
    with contextlib.suppress(RuntimeError):  # TensorFlow has started, so the choice has been made.
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)


def hide_gpus() -> None:
    """For a process of twinrl's own that works on the CPU: not even a GPU context is then opened."""
    with contextlib.suppress(RuntimeError):  # TensorFlow has started.
        if tf.config.get_visible_devices("GPU"):
            tf.config.set_visible_devices([], "GPU")


def is_default(device: str) -> bool:
    """Whether operations with no `tf.device` around them run on `device`."""
    return device == ("/GPU:0" if tf.config.get_visible_devices("GPU") else CPU)


def exactly_on(device: str) -> contextlib.AbstractContextManager[Any]:
    """The context for calling a graph. It runs on the device of the call, whatever device its nodes name."""
    context: contextlib.AbstractContextManager[Any]
    context = tf.device(device) if device == CPU else _on_gpu(device)  # A CPU has no TF32.
    return context


@contextlib.contextmanager
def _on_gpu(device: str) -> Iterator[None]:
    with tf.device(device), full_precision():
        yield


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """A context with no TF32 inside float32 kernels. The user's setting is as it was afterwards."""
    allowed = tf.config.experimental.tensor_float_32_execution_enabled()
    if allowed:
        tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        if allowed:
            tf.config.experimental.enable_tensor_float_32_execution(True)
