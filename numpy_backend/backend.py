"""The NumPy backend."""

from collections.abc import Mapping

from twinrl.core.errors import UnsupportedError
from twinrl.core.execution.backend import Backend, ExportFormat
from twinrl.core.execution.engine import Compilation, Engine
from twinrl.core.execution.runtime import DeviceLike, DTypeLike, float_type
from twinrl.core.execution.workers import Workers
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array, Ops
from twinrl.numpy_backend.builder import NumpyModel
from twinrl.numpy_backend.devices import check_device


class NumpyBackend(Backend):
    def start(self, device: DeviceLike = "auto") -> None:
        """NumPy needs nothing."""

    def from_plan(
        self,
        plan: Plan,
        weights: Mapping[str, Array],
        dtype: DTypeLike = "float32",
        device: DeviceLike = None,
    ) -> NumpyModel:
        check_device(device)
        model = NumpyModel(plan, float_type(dtype))
        model.twinrl_runtime.set_weights(weights)
        return model

    def join_workers(self, timeout: float, device: str = "auto") -> Workers:
        return Workers()

    def make_engine(self, ops: Ops, device: str, workers: Workers, compilation: Compilation) -> Engine:
        raise UnsupportedError("the numpy backend has no gradients, so it cannot train. Use torch or tf.")

    def export_formats(self) -> Mapping[str, ExportFormat]:
        return {}


BACKEND = NumpyBackend()
