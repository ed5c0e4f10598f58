"""The JAX backend."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from twinrl.core.execution.backend import Backend
from twinrl.core.execution.engine import Compilation
from twinrl.core.execution.runtime import DeviceLike
from twinrl.core.execution.workers import Workers
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.jax_backend import workers as group
from twinrl.jax_backend.builder import JaxModel
from twinrl.jax_backend.devices import find_device
from twinrl.jax_backend.engine import JaxEngine
from twinrl.jax_backend.precision import refuse_wide_spaces


class JaxBackend(Backend):
    def make_model(self, plan: Plan, dtype: str, device: DeviceLike) -> JaxModel:
        refuse_wide_spaces(plan, dtype)
        return JaxModel(plan, dtype, find_device(device))

    def input_gradients(
        self, loss: Callable[[Sequence[Tensor]], Tensor], inputs: Sequence[Tensor]
    ) -> list[Array]:
        return [np.array(gradient) for gradient in jax.grad(loss)(list(inputs))]

    def join_workers(self, timeout: float, device: str = "auto") -> Workers:
        return group.join()

    def make_engine(self, ops: Ops, device: str, workers: Workers, compilation: Compilation) -> JaxEngine:
        return JaxEngine(ops, device, workers, compilation)


BACKEND = JaxBackend()
