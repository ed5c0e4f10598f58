"""Training in torch. An update is recorded once, and then replayed as plain eager calls."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from twinrl.core.execution import learner
from twinrl.core.execution.learner import Arrays, Loss, Query, Tensors, Update
from twinrl.core.execution.recorder import Recorder, RecordingCompiler
from twinrl.core.execution.workers import Workers
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.torch_backend.precision import full_precision
from twinrl.torch_backend.workers import TorchWorkers


class Learner(learner.Learner):
    def __init__(self, ops: Ops, device: Any, workers: Workers | None = None, fuse: bool = True) -> None:
        super().__init__(ops, device, workers, fuse)
        self._device_type = torch.device(device).type
        self._state: dict[str, Tensor] = {}
        self._replays: dict[Any, Callable[[Any], Any] | None] = {}

    def write(self, vectors: Arrays) -> None:
        self._state.update({name: self._tensor(np.array(vector)) for name, vector in vectors.items()})

    def read(self, names: Sequence[str] | None = None) -> dict[str, Array]:
        chosen = self._state if names is None else names
        return {name: self.ops.to_numpy(self._state[name]).copy() for name in chosen}

    def gradient(self, loss: Loss, weights: Sequence[Tensor]) -> tuple[Tensor, Tensors]:
        ops: Any = self.ops
        call = ops.call if isinstance(ops, Recorder) else lambda function, *inputs: function(*inputs)
        leaves = call(_leaves, list(weights))
        value, extras = loss(leaves)
        return call(self._flat_gradient, value, leaves), {k: ops.stop_gradient(x) for k, x in extras.items()}

    def run(self, update: Update, batches: Arrays, fetch: Sequence[str] = ()) -> dict[str, Array]:
        key = (update, *((name, array.shape[1:], array.dtype) for name, array in batches.items()))
        count, history = len(next(iter(batches.values()))), []
        columns = [self._tensor(x).unbind() if count > 1 else (self._tensor(x[0]),) for x in batches.values()]
        with torch.enable_grad(), full_precision(self._device_type):
            for row in zip(*columns, strict=True):
                inputs = (self._state, dict(zip(batches, row, strict=True)))
                if key not in self._replays:
                    self._replays[key] = self._record(update, inputs) if self.fuse else None
                replay = self._replays[key]
                changes, metrics = replay(inputs) if replay else update(*inputs)
                self._state.update(changes)
                history.append(metrics)
        to_numpy = self.ops.to_numpy
        results = {name: np.array([to_numpy(row[name]) for row in history]) for name in history[0]}
        return results | {name: to_numpy(self._state[name]) for name in fetch}

    def query(self, function: Query, inputs: Arrays) -> dict[str, Array]:
        with torch.no_grad(), full_precision(self._device_type):
            outputs = function(self._state, {name: self._tensor(array) for name, array in inputs.items()})
        return {name: self.ops.to_numpy(output) for name, output in outputs.items()}

    def _record(self, update: Update, inputs: tuple[Tensors, Tensors]) -> Callable[[Any], Any] | None:
        def through(recorder: Ops, _: Any, symbols: Any) -> tuple[Tensors, Tensors]:
            own, self.ops = self.ops, recorder
            try:
                return update(*symbols)
            finally:
                self.ops = own

        example: Any = inputs
        return RecordingCompiler(self.ops)(through, example)

    def _flat_gradient(self, value: Tensor, leaves: Sequence[Tensor]) -> Tensor:
        parts = torch.autograd.grad(value, leaves, materialize_grads=True)
        flat = torch.cat([part if part.ndim == 1 else part.reshape(-1) for part in parts])
        return self.workers.average(flat) if isinstance(self.workers, TorchWorkers) else flat

    def _tensor(self, array: Array) -> Tensor:
        array = array.astype(self.ops.dtype, copy=False) if array.dtype.kind == "f" else array
        if self.device == "cpu" and array.dtype.kind in "fib" and array.flags.carray:
            return torch.from_numpy(array)
        return self.ops.tensor(array)


def _leaves(weights: Sequence[Tensor]) -> list[Tensor]:
    return [weight.detach().requires_grad_() for weight in weights]
