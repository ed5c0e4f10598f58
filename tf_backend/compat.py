"""Every call into TensorFlow or Keras that is not public, so that an upgrade has one file to check."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import masking
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, core
from tensorflow.python.framework import ops

from twinrl.core.ops import Array, Tensor


def flat_call(
    graph: tf.types.experimental.ConcreteFunction, device: str, on_this_thread: bool
) -> Callable[[Iterable[Array]], list[Array]]:
    """Return a concrete function as a plain call from a list of arrays to a list of arrays.

    The public call, with its contexts for the device and the executor, takes longer than a small model does.

    Args:
        graph: The function.
        device: Where it runs, whatever the default device is.
        on_this_thread: Whether to run with no thread pool, whose hand-over costs more than small work.
    """
    eager = context.context()
    with tf.device(device):
        full_device = eager.device_name
    function = graph.inference_fn  # TensorFlow forgets a function once this object is gone.
    captured = graph.captured_inputs
    output_count = len(function.function_type.flat_outputs)
    executor = "SINGLE_THREADED_EXECUTOR" if on_this_thread else ""
    options = ("executor_type", executor, "config_proto", eager.function_call_options.config_proto_serialized)

    def call(arrays: Iterable[Array]) -> list[Array]:
        inputs = [ops.EagerTensor(array, full_device) for array in arrays] + captured
        name = function.name.decode()
        try:
            outputs = pywrap_tfe.TFE_Py_Execute(
                eager._handle, full_device, name, inputs, options, output_count
            )
        except core._NotOkStatusException as error:
            raise core._status_to_exception(error) from None
        return [np.asarray(output.numpy()) for output in outputs]

    return call


def abort_collectives(message: str) -> None:
    """Make every collective fail with a `DeadlineExceededError`, those that are waiting included."""
    context.context().abort_collective_ops(tf.errors.DEADLINE_EXCEEDED, message)


def optimization_barrier(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Inside XLA: return the tensors, which it may not fuse with what follows."""
    return list(xla.optimization_barrier(*tensors))


def drop_seed_generators(layer: keras.Layer) -> None:
    """Forget a layer's random state, which would otherwise count among its variables."""
    layer._seed_generators.clear()


def variables_in_fixed_order(layer: keras.Layer) -> list[keras.Variable]:
    """Return the variables of `layer.weights`, in an order that freezing a part does not change."""
    variables = {}
    for inner in layer._flatten_layers():
        for variable in (*inner._trainable_variables, *inner._non_trainable_variables):
            variables[id(variable)] = variable
    return list(variables.values())


def symbolic_call(layer: keras.Layer, *arguments: Any, **keywords: Any) -> Any:
    """Add a call to a functional model's graph, with its arguments as they are.

    `Layer.__call__` would refuse a nest that mixes tensors with other values, or that has keys other than text.
    """
    return keras.Operation.symbolic_call(layer, *arguments, **keywords)


def layers_within(layer: keras.Layer) -> list[keras.Layer]:
    """Return `layer`, and every layer inside it at any depth."""
    return list(layer._flatten_layers())


def seed_states(layer: keras.Layer) -> list[keras.Variable]:
    """Return the state of each random generator in `layer`, at any depth: two whole numbers."""
    return [generator.state for inner in layer._flatten_layers() for generator in inner._seed_generators]


def declare_input_shapes(model: keras.Model, shapes: object) -> None:
    """Give a model the record of a first call, from which Keras and TensorFlow make an export's signature."""
    model._build_shapes_dict = {"obs": shapes}
    model._called = True


# The mask that a layer such as `Masking` attaches to a tensor.
get_mask: Callable[[object], Tensor | None] = masking.get_keras_mask
set_mask: Callable[[Tensor, Tensor], None] = masking.set_keras_mask
