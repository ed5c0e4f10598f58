"""Training in torch. An update is recorded once, and then replayed as plain eager calls."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from twinrl.core.execution.compiling import Nest, Program
from twinrl.core.execution.engine import Arrays, Engine, Loss, Query, Tensors, Update
from twinrl.core.execution.recorder import RecordingCompiler
from twinrl.core.execution.workers import Workers
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.torch_backend import compat
from twinrl.torch_backend.precision import full_precision
from twinrl.torch_backend.workers import TorchWorkers


class TorchEngine(Engine):
    def __init__(self, ops: Ops, device: str, workers: Workers | None = None, fuse: bool = True) -> None:
        super().__init__(ops, device, workers, fuse)
        self._device_type = torch.device(device).type
        self._vectors: dict[str, Tensor] = {}

    def write(self, vectors: Arrays) -> None:
        for name, vector in vectors.items():
            self._vectors[name] = self._tensor(np.array(vector))

    def read(self, names: Sequence[str] | None = None) -> dict[str, Array]:
        chosen = self._vectors if names is None else names
        return {name: self.ops.to_numpy(self._vectors[name]).copy() for name in chosen}

    def gradient(self, ops: Ops, loss: Loss, weights: Sequence[Tensor]) -> tuple[Tensor, Tensors]:
        watched = ops.as_one_step(_watch, list(weights))
        value, extras = loss(watched)
        gradient = ops.as_one_step(self._flat_gradient, value, watched)
        return gradient, {name: ops.stop_gradient(x) for name, x in extras.items()}

    def _flat_gradient(self, ops: Ops, value: Tensor, watched: Sequence[Tensor]) -> Tensor:
        parts = compat.gradients(value, watched)
        flat = torch.cat([part if part.ndim == 1 else part.reshape(-1) for part in parts])
        return self.workers.average(flat) if isinstance(self.workers, TorchWorkers) else flat

    def run_eagerly(self, query: Query, inputs: Arrays) -> dict[str, Array]:
        with torch.no_grad(), full_precision(self._device_type):
            outputs = query(self.ops, self._vectors, {name: self._tensor(x) for name, x in inputs.items()})
        return {name: self.ops.to_numpy(output) for name, output in outputs.items()}

    def _query_program(self, function: Query, example: Arrays) -> Program:
        """Only a large model is queried here, and its time goes on its kernels."""
        return functools.partial(self.run_eagerly, function)

    def _update_program(self, function: Update, example: Arrays, fetch: Sequence[str]) -> Program:
        def update(ops: Ops, _: Nest, inputs: Nest) -> tuple[Tensors, Tensors]:
            return function(ops, inputs["vectors"], inputs["minibatch"])

        step: Program = functools.partial(update, self.ops, ())
        if self.fuse:
            first = {"vectors": self._vectors, "minibatch": self._minibatches(example)[0]}
            with torch.enable_grad(), full_precision(self._device_type):
                step = RecordingCompiler(self.ops)(update, first)
        return functools.partial(self._run_updates, step, fetch)

    def _run_updates(self, step: Program, fetch: Sequence[str], batches: Arrays) -> dict[str, Array]:
        history = []
        with torch.enable_grad(), full_precision(self._device_type):
            for minibatch in self._minibatches(batches):
                changes, metrics = step({"vectors": self._vectors, "minibatch": minibatch})
                self._vectors.update(changes)
                history.append(metrics)
        to_numpy = self.ops.to_numpy
        results = {name: np.array([to_numpy(metrics[name]) for metrics in history]) for name in history[0]}
        return results | {name: to_numpy(self._vectors[name]) for name in fetch}

    def _minibatches(self, batches: Arrays) -> list[Tensors]:
        """Split arrays `[updates, ...]` along their first axis."""
        if len(next(iter(batches.values()))) == 1:
            return [{name: self._tensor(x[0, ...]) for name, x in batches.items()}]
        columns = [self._tensor(x).unbind() for x in batches.values()]
        return [dict(zip(batches, row, strict=True)) for row in zip(*columns, strict=True)]

    def _tensor(self, array: Array) -> Tensor:
        if array.dtype.kind == "f":
            array = array.astype(self.ops.dtype, copy=False)
        if self.device == "cpu" and array.dtype.kind in "fib" and array.flags.carray:
            return torch.from_numpy(array)
        return self.ops.tensor(array)


def _watch(ops: Ops, weights: Sequence[Tensor]) -> list[Tensor]:
    return [weight.detach().requires_grad_() for weight in weights]
