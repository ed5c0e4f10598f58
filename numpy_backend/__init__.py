"""Models in NumPy."""

from twinrl.numpy_backend.builder import build

__all__ = ["build"]
