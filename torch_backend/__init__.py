"""Models in PyTorch."""

from twinrl.torch_backend.builder import build

__all__ = ["build"]
