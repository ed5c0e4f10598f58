"""Data-parallel workers on `MultiWorkerMirroredStrategy`, described by `TF_CONFIG` and nothing else."""

import functools
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from twinrl.core.errors import RunError
from twinrl.core.execution.workers import Workers
from twinrl.core.ops import Array, Tensor
from twinrl.tf_backend import compat
from twinrl.tf_backend.devices import CPU, find_device


def _all_reduce(operation: str, x: Tensor) -> Tensor:
    # The strategy needs a tensor that has a device, which a function's argument has not.
    return tf.distribute.get_replica_context().all_reduce(operation, tf.identity(x))


class _Watchdog:
    """A context that ends the collectives within it, once it has lasted `timeout` seconds.

    TensorFlow's own timeout starts a thread for each collective, which sleeps for the whole timeout. At a hundred
    collectives a second, the process runs out of threads.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._deadline = math.inf
        threading.Thread(target=self._watch, name="twinrl-worker-timeout", daemon=True).start()

    def __enter__(self) -> None:
        self._deadline = time.monotonic() + self._timeout

    def __exit__(self, *_: object) -> None:
        self._deadline = math.inf

    def _watch(self) -> None:
        while (left := self._deadline - time.monotonic()) > 0:
            time.sleep(min(left, self._timeout))
        compat.abort_collectives(f"{self._timeout:g} seconds have passed")


class TfWorkers(Workers):
    """The processes of a strategy, each of which holds one replica on `device`."""

    def __init__(
        self, strategy: tf.distribute.Strategy, rank: int, size: int, device: str, timeout: float
    ) -> None:
        super().__init__(rank, size)
        self._strategy = strategy
        self._device = device
        self._watchdog = _Watchdog(timeout)
        add_up = self.replicated(lambda x: _all_reduce("SUM", x))
        self._sums = {
            dtype: tf.function(add_up, [tf.TensorSpec([None], dtype)], autograph=False)
            for dtype in ("float64", "int64")
        }

    def sum(self, array: Array) -> Array:
        with tf.device(self._device):
            total = self.call(self._sums[array.dtype.name], array.reshape(-1))
        return np.asarray(total).reshape(array.shape)

    def average(self, gradient: Tensor) -> Tensor:
        """Return the mean of `gradient` over the workers. Call it inside a `replicated` function."""
        return _all_reduce("MEAN", gradient)

    def replicated(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function` as this worker's replica, in which collectives work."""
        strategy = self._strategy
        replica = tf.autograph.experimental.do_not_convert(function)
        return lambda *inputs: strategy.experimental_local_results(strategy.run(replica, inputs))[0]

    def call(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """Call a compiled function that holds collectives."""
        errors = tf.errors
        try:
            with self._watchdog:
                return function(*inputs)
        except (
            errors.AbortedError,
            errors.CancelledError,
            errors.DeadlineExceededError,
            errors.FailedPreconditionError,
            errors.InternalError,
            errors.UnavailableError,
        ) as error:
            raise self.lost(error) from None


def join(timeout: float, device: str = "auto") -> Workers:
    """Return the group that `TF_CONFIG` describes, or none. TensorFlow forms one only before its first operation.

    Args:
        timeout: How many seconds an exchange may take.
        device: Where the run trains. Workers on the CPU leave the GPUs alone.
    """
    if not os.environ.get("TF_CONFIG", "").strip():
        return Workers()
    return _group(timeout, find_device(device))


@functools.cache
def _group(timeout: float, device: str) -> Workers:
    try:
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        jobs = resolver.cluster_spec().as_dict()
        tasks = [(job, index) for job in ("chief", "worker") for index in range(len(jobs.get(job, ())))]
        if len(tasks) < 2:
            return Workers()
        rank = tasks.index((resolver.task_type, resolver.task_id))
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise RunError(f"TF_CONFIG must give a cluster of workers and this process's task: {error}") from None
    if device == CPU:  # From `TF_CONFIG` itself, the strategy would put a replica on every GPU that it sees.
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            resolver.cluster_spec(),
            task_type=resolver.task_type,
            task_id=resolver.task_id,
            num_accelerators={"GPU": 0},
            rpc_layer=resolver.rpc_layer,
        )
    try:
        strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)
    except (RuntimeError, ValueError, tf.errors.OpError) as error:
        raise RunError(f"TF_CONFIG is set, but the workers did not meet: {error}") from None
    if strategy.num_replicas_in_sync != len(tasks):
        raise RunError("each worker must see one GPU at most. Set CUDA_VISIBLE_DEVICES for each.")
    return TfWorkers(strategy, rank, len(tasks), device, timeout)
