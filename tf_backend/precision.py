"""Compute in the model's own float type, whatever shortcuts the user has allowed TensorFlow elsewhere."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Switch TF32 off inside float32 kernels. The user's setting is as it was afterwards."""
    allowed = tf.config.experimental.tensor_float_32_execution_enabled()
    if allowed:
        tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        if allowed:
            tf.config.experimental.enable_tensor_float_32_execution(True)
