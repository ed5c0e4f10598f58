"""Models in NumPy."""

from twinrl.numpy_backend.backend import BACKEND

__all__ = ["build"]

build = BACKEND.build
