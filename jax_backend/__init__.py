"""Models in JAX, made of Flax's layers."""

from twinrl.jax_backend.backend import BACKEND

__all__ = ["build"]

build = BACKEND.build
