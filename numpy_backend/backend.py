"""The NumPy backend."""

from twinrl.core.errors import RunError, UnsupportedError
from twinrl.core.execution.backend import Backend
from twinrl.core.execution.engine import Compilation, Engine
from twinrl.core.execution.runtime import DeviceLike, parse_device
from twinrl.core.execution.workers import Workers
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Ops
from twinrl.numpy_backend.builder import NumpyModel


class NumpyBackend(Backend):
    def make_model(self, plan: Plan, dtype: str, device: DeviceLike) -> NumpyModel:
        if parse_device(device)[0] == "gpu":
            raise RunError(f"device {device}: the numpy backend runs on the CPU only. Use torch, tf or jax.")
        return NumpyModel(plan, dtype)

    def make_engine(self, ops: Ops, device: str, workers: Workers, compilation: Compilation) -> Engine:
        raise UnsupportedError(
            "the numpy backend has no gradients, so it cannot train. Use torch, tf or jax."
        )


BACKEND = NumpyBackend()
