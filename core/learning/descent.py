"""One optimiser's step on one vector of a learner's state."""

from dataclasses import dataclass

import numpy as np

from twinrl.core.execution.learner import Tensors
from twinrl.core.learning.optimizers import Optimizer, clip_by_norm
from twinrl.core.ops import Array, Ops, Tensor


@dataclass(frozen=True)
class Descent:
    """Steps the vector called `name`. The optimiser's slots are the vectors `name.SLOT`."""

    name: str
    optimizer: Optimizer
    max_grad_norm: float | None = None

    def initial_state(self, vector: Array) -> dict[str, Array]:
        slots = {f"{self.name}.{slot}": np.zeros_like(vector) for slot in self.optimizer.slots}
        return {self.name: vector, **slots}

    def step(
        self, ops: Ops, state: Tensors, gradient: Tensor, coefficients: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The vectors that change, and the gradient's length before clipping."""
        gradient, norm = clip_by_norm(ops, gradient, self.max_grad_norm)
        slots = {slot: state[f"{self.name}.{slot}"] for slot in self.optimizer.slots}
        vector, slots = self.optimizer.apply(ops, state[self.name], gradient, slots, coefficients)
        return {self.name: vector, **{f"{self.name}.{slot}": new for slot, new in slots.items()}}, norm
