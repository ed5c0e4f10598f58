"""Every call into TensorFlow or Keras that is not public, so that an upgrade has one file to check."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from twinrl.core.ops import Tensor


def flat_call(graph: tf.types.experimental.ConcreteFunction) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """Return a concrete function as a plain call from a list of tensors to a list of tensors.

    The public call spends longer on matching its arguments than a small model takes to run.
    """
    call = graph.inference_fn.call_flat
    captured = graph.captured_inputs
    return lambda tensors: call(*tensors, *captured)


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
