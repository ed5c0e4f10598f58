"""Training in torch. Updates run eagerly: on flat vectors they take few enough operations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from twinrl.core.learning import learner
from twinrl.core.learning.learner import Arrays, Loss, Query, Tensors, Update
from twinrl.core.learning.workers import Workers
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.torch_backend.workers import Group


class Learner(learner.Learner):
    def __init__(self, ops: Ops, device: Any, workers: Workers | None = None, fuse: bool = True) -> None:
        super().__init__(ops, device, workers, fuse)
        self._state: dict[str, Tensor] = {}

    def write(self, vectors: Arrays) -> None:
        self._state.update({name: self._tensor(np.array(vector)) for name, vector in vectors.items()})

    def read(self, names: Sequence[str] | None = None) -> dict[str, Array]:
        chosen = self._state if names is None else names
        return {name: self.ops.to_numpy(self._state[name]).copy() for name in chosen}

    def gradient(self, loss: Loss, weights: Sequence[Tensor]) -> tuple[Tensor, Tensors]:
        leaves = [weight.detach().requires_grad_() for weight in weights]
        with torch.enable_grad():
            value, extras = loss(leaves)
        parts = torch.autograd.grad(value, leaves, materialize_grads=True)
        flat = torch.cat([part if part.ndim == 1 else part.reshape(-1) for part in parts])
        return (self.workers.average(flat) if isinstance(self.workers, Group) else flat), extras

    def run(self, update: Update, batches: Arrays, fetch: Sequence[str] = ()) -> dict[str, Array]:
        arrays = {name: self._host(array) for name, array in batches.items()}
        history = []
        with torch.no_grad():
            for index in range(len(next(iter(arrays.values())))):
                batch = {name: self.ops.tensor(array[index]) for name, array in arrays.items()}
                changes, metrics = update(self._state, batch)
                self._state.update(changes)
                history.append(metrics)
        results = {name: np.array([self.ops.to_numpy(row[name]) for row in history]) for name in history[0]}
        return results | {name: self.ops.to_numpy(self._state[name]) for name in fetch}

    def query(self, function: Query, inputs: Arrays) -> dict[str, Array]:
        with torch.no_grad():
            outputs = function(self._state, {name: self._tensor(array) for name, array in inputs.items()})
        return {name: self.ops.to_numpy(output) for name, output in outputs.items()}

    def _host(self, array: Array) -> Array:
        return array.astype(self.ops.dtype, copy=False) if array.dtype.kind == "f" else array

    def _tensor(self, array: Array) -> Tensor:
        return self.ops.tensor(self._host(array))
