"""Models in TensorFlow and Keras."""

from twinrl.tf_backend.builder import build

__all__ = ["build"]
