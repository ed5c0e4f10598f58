"""What each of Keras's layers and TensorFlow's operators is, as a node of a graph."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from twinrl.core.foreign.graph import ZERO, Node, Place, constant, move, positions, reshaped
from twinrl.core.foreign.operation import Operation
from twinrl.core.ops import Array, Pair, Tensor, same_padding


def _flat(**variables: keras.Variable | None) -> dict[str, Array]:
    return {key: variable.numpy().ravel() for key, variable in variables.items() if variable is not None}


def _axes(axis: int | Sequence[int]) -> list[int]:
    return [axis] if isinstance(axis, int) else list(axis)


def _padding(
    word: str, sizes: Sequence[int], kernel: Sequence[int], stride: Sequence[int]
) -> tuple[Pair, ...]:
    is_same = word.lower() == "same"
    return tuple(
        same_padding(*axis) if is_same else (0, 0) for axis in zip(sizes, kernel, stride, strict=True)
    )


def _convolution(call: Operation, stride: Sequence[int], padding: str, channels_first: bool) -> Node:
    x, kernel = call.inputs
    if not call.has_fixed_weights():
        return call.unknown("a kernel that depends on the observation")
    if x.shape[1 if channels_first else -1] != kernel.shape[-2]:
        return call.unknown("groups")
    sizes = x.shape[2:] if channels_first else x.shape[-len(stride) - 1 : -1]
    return call.along(
        [1 if channels_first else -1],
        f"conv{len(stride)}d",
        {"kernel": kernel.value},
        stride=tuple(stride),
        padding=_padding(padding, sizes, kernel.shape[:-2], stride),
    )


def _conv_layer(layer: keras.Layer, call: Operation) -> Node:
    if set(layer.dilation_rate) != {1}:
        return call.unknown(f"dilation_rate={layer.dilation_rate}")
    return _convolution(call, layer.strides, layer.padding, layer.data_format == "channels_first")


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


_POINTWISE = {
    **{
        name: name.lower()
        for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Elu", "Selu", "Sub", "Mul", "Pow")
    },
    **{
        name: name.lower()
        for name in ("Neg", "Abs", "Exp", "Log", "Erf", "Erfc", "Square", "Greater", "Less")
    },
    "Add": "add",
    "AddV2": "add",
    "BiasAdd": "add",
    "RealDiv": "div",
    "Maximum": "maximum",
    "Minimum": "minimum",
    "SelectV2": "where",
    "GreaterEqual": "greater_equal",
    "LessEqual": "less_equal",
}
_RESHAPES = ("Identity", "IdentityN", "StopGradient", "EnsureShape", "Reshape", "Squeeze", "ExpandDims")
_SLICE_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def read_operator(tensor: Tensor, value: Array, inputs: list[Node], place: Place) -> Node:
    """Return the node of a `tensor` in a graph, from its `value` and the nodes of its operator's `inputs`."""
    operator = tensor.op
    name = operator.type
    call = Operation(name, inputs, value, place)
    is_channels_first = (
        "data_format" in operator.node_def.attr and operator.get_attr("data_format") == b"NCHW"
    )
    if name == "BiasAdd" and is_channels_first and call.has_fixed_weights():
        return call.pointwise("add", call.x, constant(inputs[1].value.reshape(-1, *[1] * (value.ndim - 2))))
    if name in _POINTWISE and not is_channels_first:
        return call.pointwise(_POINTWISE[name], *inputs)
    if name == "Relu6":
        return call.pointwise("clip", call.x, constant(0), constant(6))
    if name == "LeakyRelu":
        return call.pointwise("leaky", call.x, constant(operator.get_attr("alpha")))
    if name == "Cast" and value.dtype.kind == "i":
        return call.pointwise("trunc", call.x)
    if name in _RESHAPES or (name == "Cast" and value.dtype in (np.float32, np.float64)):
        return move(inputs[:1], np.arange(value.size).reshape(value.shape), place, name)
    if name in ("Softmax", "LogSoftmax"):
        return call.as_layer("softmax" if name == "Softmax" else "log_softmax")
    if name in ("MatMul", "BatchMatMulV2"):
        return _matmul(operator, call)
    if name in ("Mean", "Max"):
        return call.as_layer(name.lower(), axes=tuple(inputs[1].value.ravel().tolist()))
    if name == "OneHot" and operator.get_attr("axis") in (-1, value.ndim - 1):
        return call.as_layer("one_hot")
    if name in ("Conv2D", "MaxPool", "AvgPool") and not is_channels_first:
        return _windowed(operator, call)
    return _move(tensor, call) or call.unknown()


def _matmul(operator: tf.Operation, call: Operation) -> Node:
    keys = ("transpose_a", "transpose_b") if operator.type == "MatMul" else ("adj_x", "adj_y")
    transposes_data, transposes_kernel = map(operator.get_attr, keys)
    kernel = call.inputs[1].value
    if transposes_data or kernel.ndim != 2 or not call.has_fixed_weights():
        return call.unknown("a second factor that is no fixed matrix")
    return call.as_layer("dense", {"kernel": kernel.T if transposes_kernel else kernel})


def _windowed(operator: tf.Operation, call: Operation) -> Node:
    stride = tuple(operator.get_attr("strides")[1:3])
    word = operator.get_attr("padding").decode()
    if word == "EXPLICIT" or (operator.type == "Conv2D" and set(operator.get_attr("dilations")) != {1}):
        return call.unknown("explicit padding or a dilation")
    if operator.type == "Conv2D" and operator.inputs[1].op.type == "ExpandDims" and call.value.shape[1] == 1:
        # This is how TensorFlow runs a 1D convolution.
        x, kernel = call.inputs
        inputs = [reshaped(x, (x.shape[0], *x.shape[2:])), replace(kernel, value=kernel.value[0])]
        series = replace(call, inputs=inputs, value=call.value[:, 0])
        return reshaped(_convolution(series, stride[1:], word, channels_first=False), call.value.shape)
    if operator.type == "Conv2D":
        return _convolution(call, stride, word, channels_first=False)
    window = tuple(operator.get_attr("ksize")[1:3])
    padding = _padding(word, call.x.shape[1:3], window, stride)
    kind = "max_pool" if operator.type == "MaxPool" else "avg_pool"
    return call.as_layer(kind, kernel=window, stride=stride, padding=padding)


def _move(tensor: Tensor, call: Operation) -> Node | None:
    """Return the node of an operator that only moves values, by doing the same to their positions."""
    operator = tensor.op
    name = operator.type
    data_inputs = {"ConcatV2": call.inputs[:-1], "Pack": call.inputs, "Split": call.inputs[1:]}
    data = data_inputs.get(name, call.inputs[:1])
    others = [node for node in call.inputs if node not in data]
    if not data or any(node.kind != "constant" for node in others):
        return None
    parts = positions(data)
    x = parts[0]
    options = [node.value for node in others]
    moves: dict[str, Callable[[], Any]] = {
        "Transpose": lambda: x.transpose(options[0]),
        "ConcatV2": lambda: np.concatenate(parts, int(options[0])),
        "Pack": lambda: np.stack(parts, operator.get_attr("axis")),
        "Unpack": lambda: np.take(x, tensor.value_index, operator.get_attr("axis")),
        "Split": lambda: np.split(x, len(operator.outputs), int(options[0]))[tensor.value_index],
        "SplitV": lambda: tf.split(x, options[0], int(options[1]))[tensor.value_index],
        "Pad": lambda: np.pad(x, options[0], constant_values=ZERO),
        "ReverseV2": lambda: np.flip(x, tuple(options[0])),
        "GatherV2": lambda: tf.gather(
            x, options[0], axis=options[1], batch_dims=operator.get_attr("batch_dims")
        ),
        "Slice": lambda: tf.slice(x, *options),
        "StridedSlice": lambda: tf.strided_slice(x, *options, *map(operator.get_attr, _SLICE_MASKS)),
    }
    if name == "PadV2" and not options[1]:
        name = "Pad"
    return move(data, np.asarray(moves[name]()), call.place, operator.type) if name in moves else None
