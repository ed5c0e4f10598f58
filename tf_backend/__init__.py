"""Models in TensorFlow and Keras."""

from twinrl.tf_backend.backend import BACKEND

__all__ = ["build"]

build = BACKEND.build
