"""What each of Keras's layers that is many operators is, as a node of a graph."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np

from twinrl.core.foreign.graph import Node
from twinrl.core.foreign.operation import Operation
from twinrl.core.ops import Array
from twinrl.tf_backend.foreign_operators import convolution


def _flat(**variables: keras.Variable | None) -> dict[str, Array]:
    return {key: variable.numpy().ravel() for key, variable in variables.items() if variable is not None}


def _axes(axis: int | Sequence[int]) -> list[int]:
    return [axis] if isinstance(axis, int) else list(axis)


def _conv_layer(layer: keras.Layer, call: Operation) -> Node:
    channels_first = layer.data_format == "channels_first"
    return convolution(call, layer.strides, layer.padding, layer.dilation_rate, channels_first)


def _layer_norm(layer: keras.Layer, call: Operation) -> Node:
    if layer.rms_scaling:
        return call.unknown("rms_scaling")
    weights = _flat(scale=layer.gamma, offset=layer.beta)
    return call.along(_axes(layer.axis), "layer_norm", weights, epsilon=layer.epsilon)


def _rms_norm(layer: keras.Layer, call: Operation) -> Node:
    return call.along(_axes(layer.axis), "rms_norm", _flat(scale=layer.scale), epsilon=layer.epsilon)


def _group_norm(layer: keras.Layer, call: Operation) -> Node:
    weights = _flat(scale=layer.gamma, offset=layer.beta)
    return call.along([layer.axis], "group_norm", weights, groups=layer.groups, epsilon=layer.epsilon)


def _batch_norm(layer: keras.Layer, call: Operation) -> Node:
    weights = _flat(
        scale=layer.gamma, offset=layer.beta, mean=layer.moving_mean, variance=layer.moving_variance
    )
    momentum = round(1 - layer.momentum, 12)
    return call.along([layer.axis], "batch_norm", weights, epsilon=layer.epsilon, momentum=momentum)


def _recurrent(layer: keras.Layer, call: Operation) -> Node:
    cell = layer.cell
    if layer.go_backwards:
        return call.unknown("go_backwards")
    if (cell.activation, cell.recurrent_activation) != (keras.activations.tanh, keras.activations.sigmoid):
        return call.unknown("other activations than tanh and sigmoid")
    weights = {"kernel": cell.kernel.numpy(), "recurrent_kernel": cell.recurrent_kernel.numpy()}
    if isinstance(layer, keras.layers.LSTM):
        return call.as_layer("lstm", weights | _flat(bias=cell.bias))
    if not cell.reset_after:
        return call.unknown("reset_after=False")
    if cell.use_bias:
        weights["bias"], weights["recurrent_bias"] = cell.bias.numpy()
    for key, x in weights.items():
        update, reset, new = np.split(x, 3, -1)
        weights[key] = np.concatenate([reset, update, new], -1)
    return call.as_layer("gru", weights)


class LayerReader(NamedTuple):
    """How a layer is read as a whole: `read(layer, call)` gives the node for a call of its `method`."""

    read: Callable[[keras.Layer, Operation], Node]
    method: str = "call"


_LAYERS: dict[type[keras.Layer], LayerReader] = {
    keras.layers.Conv1D: LayerReader(_conv_layer, "convolution_op"),
    keras.layers.Conv2D: LayerReader(_conv_layer, "convolution_op"),
    keras.layers.LayerNormalization: LayerReader(_layer_norm),
    keras.layers.RMSNormalization: LayerReader(_rms_norm),
    keras.layers.GroupNormalization: LayerReader(_group_norm),
    keras.layers.BatchNormalization: LayerReader(_batch_norm),
    keras.layers.LSTM: LayerReader(_recurrent),
    keras.layers.GRU: LayerReader(_recurrent),
    keras.layers.Dropout: LayerReader(lambda layer, call: call.as_layer("dropout", rate=layer.rate)),
    keras.layers.Embedding: LayerReader(
        lambda layer, call: call.as_layer("embedding", {"table": np.array(layer.embeddings)})
    ),
}


def layer_reader(layer: keras.Layer) -> LayerReader | None:
    """Return how to read `layer` as a whole, if it is one of Keras's own and still computes what that does."""
    for cls, reader in _LAYERS.items():
        if isinstance(layer, cls) and getattr(type(layer), reader.method) is getattr(cls, reader.method):
            return reader
    return None
