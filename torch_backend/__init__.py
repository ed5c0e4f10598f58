"""Models in PyTorch."""

from twinrl.torch_backend.backend import BACKEND

__all__ = ["build"]

build = BACKEND.build
