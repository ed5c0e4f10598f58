"""Training in TensorFlow. A whole run of updates is one compiled call, and the state stays in variables."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from twinrl.core.execution import learner
from twinrl.core.execution.learner import Arrays, Loss, Query, Tensors, Update
from twinrl.core.execution.workers import Workers
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.tf_backend import compat
from twinrl.tf_backend.devices import exactly_on
from twinrl.tf_backend.ops import on_this_thread
from twinrl.tf_backend.workers import TfWorkers

_SHARED_BUFFER_LIMIT = 16_384


class Learner(learner.Learner):
    def __init__(self, ops: Ops, device: Any, workers: Workers | None = None, fuse: bool = True) -> None:
        super().__init__(ops, device, workers, fuse)
        self._group = workers if isinstance(workers, TfWorkers) else None
        self._variables: dict[str, Any] = {}
        self._programs: dict[Any, _Program] = {}

    def write(self, vectors: Arrays) -> None:
        with tf.device(self.device):
            for name, vector in vectors.items():
                if name in self._variables:
                    self._variables[name].assign(np.array(vector, self.ops.dtype))
                else:
                    self._variables[name] = tf.Variable(np.array(vector, self.ops.dtype), trainable=False)

    def read(self, names: Sequence[str] | None = None) -> dict[str, Array]:
        chosen = self._variables if names is None else names
        with tf.device(self.device):
            return {name: self._variables[name].numpy() for name in chosen}

    def gradient(self, loss: Loss, weights: Sequence[Tensor]) -> tuple[Tensor, Tensors]:
        def local(leaves: list[Tensor]) -> tuple[Tensor, Tensors]:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(leaves)
                value, extras = loss(leaves)
            parts = tape.gradient(value, leaves, unconnected_gradients="zero")
            return tf.concat([tf.reshape(tf.convert_to_tensor(part), [-1]) for part in parts], 0), extras

        if self._group is None:
            return local(list(weights))
        # Collectives do not run inside XLA on a CPU, so only the gradient is compiled with it.
        flat, extras = tf.function(local, jit_compile=self.fuse, autograph=False)(list(weights))
        return self._group.average(flat), extras

    def run(self, update: Update, batches: Arrays, fetch: Sequence[str] = ()) -> dict[str, Array]:
        def body(tensors: Tensors) -> Tensors:
            state = self._state()
            changes, metrics = _repeat(update, state, tensors)
            for name, vector in changes.items():
                self._variables[name].assign(vector)
            return {**metrics, **{name: changes.get(name, state[name]) for name in fetch}}

        if self._group is None:
            return self._call((update, *fetch), body, batches, None)
        # A strategy's collectives cannot sit inside a graph's loop either.
        steps = [
            self._call((update, *fetch), body, {k: v[row : row + 1] for k, v in batches.items()}, self._group)
            for row in range(len(next(iter(batches.values()))))
        ]
        return {
            name: last if name in fetch else np.concatenate([step[name] for step in steps])
            for name, last in steps[-1].items()
        }

    def query(self, function: Query, inputs: Arrays) -> dict[str, Array]:
        return self._call(function, lambda tensors: function(self._state(), tensors), inputs, None)

    def _state(self) -> dict[str, Tensor]:
        return {name: variable.value() for name, variable in self._variables.items()}

    def _call(
        self, name: Any, body: Callable[[Tensors], Tensors], inputs: Arrays, group: TfWorkers | None
    ) -> dict[str, Array]:
        key = (name, *((label, array.shape, array.dtype) for label, array in inputs.items()))
        with exactly_on(self.device):
            if key not in self._programs:
                self._programs[key] = _Program(self, body, inputs, group)
            return self._programs[key](inputs)


def _repeat(update: Update, state: Tensors, batches: Tensors) -> tuple[Tensors, Tensors]:
    """Apply `update` along the first axis of `batches`: the changed state, and the stacked metrics."""
    count = next(iter(batches.values())).shape[0]
    if count == 1:
        changes, metrics = update(state, {name: tensor[0] for name, tensor in batches.items()})
        return changes, {name: metric[None] for name, metric in metrics.items()}
    row = {name: tf.TensorSpec(tensor.shape[1:], tensor.dtype) for name, tensor in batches.items()}
    step = tf.function(update, autograph=False).get_concrete_function(state, row)
    changed, measured = step.structured_outputs

    def body(index: Tensor, carried: Tensors, history: Tensors) -> tuple[Tensor, Tensors, Tensors]:
        batch = {name: tf.gather(tensor, index) for name, tensor in batches.items()}
        changes, metrics = step({**state, **carried}, batch)
        return index + 1, changes, {name: rows.write(index, metrics[name]) for name, rows in history.items()}

    history = {name: tf.TensorArray(x.dtype, count, element_shape=x.shape) for name, x in measured.items()}
    start = (0, {name: state[name] for name in changed}, history)
    _, changes, history = tf.while_loop(
        lambda index, *_: index < count, body, start, parallel_iterations=1, maximum_iterations=count
    )
    return changes, {name: rows.stack() for name, rows in history.items()}


class _Parcels:
    """Named arrays as a few flat buffers. Each argument and result of a call costs tens of microseconds."""

    def __init__(self, examples: Mapping[str, tuple[tuple[int, ...], str]]) -> None:
        groups: dict[tuple[str, str], list[tuple[str, tuple[int, ...], int]]] = {}
        for name, (shape, dtype) in examples.items():
            size = math.prod(shape)
            groups.setdefault((dtype, name if size > _SHARED_BUFFER_LIMIT else ""), []).append(
                (name, shape, size)
            )
        self.groups = [(dtype, members) for (dtype, _), members in groups.items()]

    def specs(self) -> list[Any]:
        return [tf.TensorSpec([sum(size for *_, size in members)], dtype) for dtype, members in self.groups]

    def pack_arrays(self, arrays: Arrays) -> list[Tensor]:
        return [
            tf.constant(
                np.concatenate([arrays[name] for name, *_ in members], axis=None, dtype=dtype)
                if len(members) > 1
                else arrays[members[0][0]].astype(dtype, copy=False).reshape(-1)
            )
            for dtype, members in self.groups
        ]

    def unpack_tensors(self, buffers: Sequence[Tensor]) -> dict[str, Tensor]:
        return {
            name: tf.reshape(part, shape)
            for buffer, (_, members) in zip(buffers, self.groups, strict=True)
            for (name, shape, _), part in zip(members, tf.split(buffer, [m[2] for m in members]), strict=True)
        }

    def pack_tensors(self, tensors: Tensors) -> list[Tensor]:
        return [
            tf.concat([tf.reshape(tensors[m[0]], [-1]) for m in members], 0) for _, members in self.groups
        ]

    def unpack_arrays(self, buffers: Sequence[Tensor]) -> dict[str, Array]:
        arrays = {}
        for buffer, (_, members) in zip(buffers, self.groups, strict=True):
            flat, start = buffer.numpy(), 0
            for name, shape, size in members:
                arrays[name] = flat[start : start + size].reshape(shape)
                start += size
        return arrays


class _Program:
    """A function of named arrays, compiled for one set of shapes."""

    def __init__(
        self, owner: Learner, body: Callable[[Tensors], Tensors], example: Arrays, group: TfWorkers | None
    ) -> None:
        floats, self._group = owner.ops.dtype, group
        self._one_kernel = owner.fuse and "GPU" not in owner.device
        self._inputs = _Parcels(
            {name: (x.shape, floats if x.dtype.kind == "f" else x.dtype.name) for name, x in example.items()}
        )

        def flat(*buffers: Tensor) -> list[Tensor]:
            with tf.device(owner.device):
                results = body(self._inputs.unpack_tensors(buffers))
                self._results = _Parcels({k: (tuple(x.shape), x.dtype.name) for k, x in results.items()})
                return self._results.pack_tensors(results)

        traced = group.replicated(flat) if group else flat
        function = tf.function(traced, jit_compile=owner.fuse and not group, autograph=False)
        self._concrete = function.get_concrete_function(*self._inputs.specs())
        self._function = compat.flat_call(self._concrete)

    def __call__(self, inputs: Arrays) -> dict[str, Array]:
        buffers = self._inputs.pack_arrays(inputs)
        if self._group:
            return self._results.unpack_arrays(self._group.call(self._function, buffers))
        with on_this_thread() if self._one_kernel else contextlib.nullcontext():
            return self._results.unpack_arrays(self._function(buffers))
