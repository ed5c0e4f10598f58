"""What each of TensorFlow's operators is, as nodes of a graph."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from twinrl.core.foreign.graph import BRANCH, Node, Place, constant
from twinrl.core.foreign.moves import ZERO, axes_moved, concatenated, positions, reshaped, transposed
from twinrl.core.foreign.operation import Operation
from twinrl.core.ops import Array, Pair, Tensor, dilated, same_padding

_NAMED_ALIKE = (
    "Relu", "Relu6", "Tanh", "Sigmoid", "Softplus", "Softsign", "Elu", "Selu", "Sub", "Mul", "Pow", "Neg", "Abs", "Exp",
    "Log", "Sqrt", "Rsqrt", "Sin", "Cos", "Erf", "Erfc", "Square", "Floor", "Maximum", "Minimum", "Equal", "Greater",
    "Less", "Add",
)  # fmt: skip
_POINTWISE = {
    **{name: name.lower() for name in _NAMED_ALIKE},
    "AddV2": "add",
    "BiasAdd": "add",
    "RealDiv": "div",
    "LogicalAnd": "mul",
    "LogicalOr": "maximum",
    "SelectV2": "where",
    "NotEqual": "not_equal",
    "GreaterEqual": "greater_equal",
    "LessEqual": "less_equal",
}
_REDUCTIONS = {"Mean": "mean", "Sum": "sum", "Max": "max", "Any": "max", "Min": "min", "All": "min"}
_RESHAPES = ("Identity", "IdentityN", "StopGradient", "EnsureShape", "Reshape", "Squeeze", "ExpandDims")
_SLICE_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def read_operator(tensor: Tensor, value: Array, inputs: list[Node], place: Place) -> Node:
    """Return the node of a `tensor` in a graph, from its `value` and the nodes of its operator's `inputs`."""
    operator = tensor.op
    name = operator.type
    call = Operation(name, inputs, value, place)
    if "data_format" in operator.node_def.attr and operator.get_attr("data_format") == b"NCHW":
        if name != "BiasAdd":
            return call.unknown("its channels first")
        return call.pointwise("add", call.x, reshaped(inputs[1], (-1, *[1] * (value.ndim - 2))))
    if name in _POINTWISE:
        return call.pointwise(_POINTWISE[name], *inputs)
    if name in _RESHAPES:
        return reshaped(call.x, value.shape)
    if name in _REDUCTIONS and call.has_fixed_weights():
        axes = tuple(inputs[1].value.ravel().tolist())
        return call.as_layer(_REDUCTIONS[name], axes=axes) if axes else call.x
    if name in _READERS:
        return _READERS[name](operator, call)
    return _move(tensor, call) or call.unknown()


def _cast(operator: tf.Operation, call: Operation) -> Node:
    dtype = call.value.dtype
    if dtype == np.bool_:
        return call.pointwise("not_equal", call.x, constant(0))
    if dtype in (np.float32, np.float64) or call.x.value.dtype == np.bool_:
        return call.as_layer("reshape", shape=call.value.shape)
    return call.pointwise("trunc", call.x) if dtype in (np.int32, np.int64) else call.unknown(f"type {dtype}")


def _squared_difference(operator: tf.Operation, call: Operation) -> Node:
    a, b = call.inputs
    return call.pointwise("square", call.pointwise("sub", a, b, value=a.value - b.value))


def _divide_or_zero(operator: tf.Operation, call: Operation) -> Node:
    a, b = call.inputs
    if b.kind == "constant":
        return call.pointwise("div", a, b) if b.value.all() else call.unknown("a divisor of 0")
    divisor = call.pointwise("where", b, b, constant(1), value=np.where(b.value, b.value, 1))
    return call.pointwise(
        "where", b, call.pointwise("div", a, divisor, value=a.value / divisor.value), constant(0)
    )


def _sum_of_several(operator: tf.Operation, call: Operation) -> Node:
    total, *others = sorted(call.inputs, key=lambda node: node.kind == "constant")
    for node in others:
        total = call.pointwise("add", total, node, value=total.value + node.value)
    return total


def _cumsum(operator: tf.Operation, call: Operation) -> Node:
    if operator.get_attr("exclusive") or operator.get_attr("reverse"):
        return call.unknown("exclusive or reverse")
    return call.along([int(call.inputs[1].value)], "cumsum")


def _one_hot(operator: tf.Operation, call: Operation) -> Node:
    _, _, on, off = (node.value for node in call.inputs)
    is_plain = operator.get_attr("axis") in (-1, call.value.ndim - 1) and (on.item(), off.item()) == (1, 0)
    return (
        call.as_layer("one_hot") if is_plain else call.unknown("another axis, or other values than 1 and 0")
    )


def _matmul(operator: tf.Operation, call: Operation) -> Node:
    keys = ("transpose_a", "transpose_b") if operator.type == "MatMul" else ("adj_x", "adj_y")
    factors = zip(call.inputs, map(operator.get_attr, keys), strict=True)
    return call.product(*(axes_moved(x, [-1], [-2]) if is_transposed else x for x, is_transposed in factors))


def _einsum(operator: tf.Operation, call: Operation) -> Node:
    """Two factors become one matrix product: `[*shared, left's own, summed] @ [*shared, summed, right's own]`."""
    written, result = operator.get_attr("equation").decode().split("->")
    if len(call.inputs) != 2:
        return call.unknown("one factor")

    def spelled_out(labels: str, rank: int) -> str:
        count = rank - len(labels) + 3
        return labels.replace("...", "".join(chr(0x100 + axis) for axis in reversed(range(count))))

    left, right = (
        spelled_out(labels, len(x.shape)) for labels, x in zip(written.split(","), call.inputs, strict=True)
    )
    result = spelled_out(result, call.value.ndim)
    shared = [label for label in result if label in left and label in right]
    summed = [label for label in left if label in right and label not in result]
    rows = [label for label in result if label not in right]
    columns = [label for label in result if label not in left]
    if sorted(left) != sorted(shared + rows + summed) or sorted(right) != sorted(shared + summed + columns):
        return call.unknown(f"the equation {operator.get_attr('equation').decode()}")

    def as_matrices(x: Node, labels: str, first: list[str], second: list[str]) -> Node:
        sizes = dict(zip(labels, x.shape, strict=True))
        arranged = transposed(x, [labels.index(label) for label in shared + first + second])
        merged = [math.prod(sizes[label] for label in group) for group in (first, second)]
        return reshaped(arranged, [*(sizes[label] for label in shared), *merged])

    a, b = call.inputs
    if a.kind == "constant":  # A weight goes on the right, where it makes a dense layer.
        a, b, left, right, rows, columns = b, a, right, left, columns, rows
    product = call.product(as_matrices(a, left, rows, summed), as_matrices(b, right, summed, columns))
    order = shared + rows + columns
    product = reshaped(product, [call.value.shape[result.index(label)] for label in order])
    return transposed(product, [order.index(label) for label in result])


def _padding(
    word: str, sizes: Sequence[int], spans: Sequence[int], stride: Sequence[int]
) -> tuple[Pair, ...]:
    is_same = word.lower() == "same"
    return tuple(
        same_padding(*axis) if is_same else (0, 0) for axis in zip(sizes, spans, stride, strict=True)
    )


def convolution(
    call: Operation,
    stride: Sequence[int],
    padding: str,
    dilation: Sequence[int],
    channels_first: bool = False,
) -> Node:
    """Return the node of a convolution whose inputs are the data and a kernel `[..., in / groups, out]`."""
    x, kernel = call.inputs
    if not call.has_fixed_weights():
        return call.unknown("a kernel that depends on the observation")
    channels = 1 if channels_first else -1
    sizes = x.shape[2:] if channels_first else x.shape[-len(stride) - 1 : -1]
    return call.along(
        [channels],
        f"conv{len(stride)}d",
        {"kernel": kernel.value},
        stride=tuple(stride),
        padding=_padding(padding, sizes, list(map(dilated, kernel.shape[:-2], dilation)), stride),
        dilation=tuple(dilation),
        groups=x.shape[channels] // kernel.shape[-2],
    )


def _windowed(operator: tf.Operation, call: Operation) -> Node:
    stride = tuple(operator.get_attr("strides")[1:3])
    word = operator.get_attr("padding").decode()
    if word == "EXPLICIT":
        return call.unknown("explicit padding")
    if operator.type in ("MaxPool", "AvgPool"):
        window = tuple(operator.get_attr("ksize")[1:3])
        padding = _padding(word, call.x.shape[1:3], window, stride)
        kind = "max_pool" if operator.type == "MaxPool" else "avg_pool"
        return call.as_layer(kind, kernel=window, stride=stride, padding=padding)

    x, kernel = call.inputs
    dilation = operator.get_attr("dilations")[1:3]
    if operator.type == "DepthwiseConv2dNative":
        kernel = reshaped(kernel, (*kernel.shape[:2], 1, call.value.shape[-1]))
    if operator.inputs[1].op.type == "ExpandDims" and x.shape[1] == kernel.shape[0] == 1:
        # This is how TensorFlow runs a 1D convolution.
        inputs = [reshaped(x, (x.shape[0], *x.shape[2:])), reshaped(kernel, kernel.shape[1:])]
        series = replace(call, inputs=inputs, value=call.value[:, 0])
        return reshaped(convolution(series, stride[1:], word, dilation[1:]), call.value.shape)
    return convolution(replace(call, inputs=[x, kernel]), stride, word, dilation)


def _dilated_convolution(operator: tf.Operation, call: Operation) -> Node:
    """TensorFlow dilates a kernel by moving blocks of the image into the batch, and back after a plain convolution."""
    conv, block, crops = call.inputs
    if (
        conv.kind not in ("conv1d", "conv2d")
        or conv.inputs[0].operation != "SpaceToBatchND"
        or np.any(conv.settings["padding"])
    ):
        return call.unknown()
    x, _, paddings = conv.inputs[0].inputs
    padding = tuple(map(tuple, (paddings.value - crops.value).tolist()))
    settings = conv.settings | {"dilation": tuple(block.value.tolist()), "padding": padding}
    return replace(conv, value=call.value, inputs=(x,), settings=settings)


def _stack(operator: tf.Operation, call: Operation) -> Node:
    axis = operator.get_attr("axis") % call.value.ndim
    return concatenated([reshaped(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in call.inputs], axis)


_READERS: dict[str, Callable[[tf.Operation, Operation], Node]] = {
    **dict.fromkeys(("MatMul", "BatchMatMulV2", "BatchMatMulV3"), _matmul),
    **dict.fromkeys(("Conv2D", "DepthwiseConv2dNative", "MaxPool", "AvgPool"), _windowed),
    **dict.fromkeys(
        ("If", "StatelessIf", "Case", "StatelessCase"), lambda _, call: replace(call, name=BRANCH).unknown()
    ),
    "Einsum": _einsum,
    "BatchToSpaceND": _dilated_convolution,
    "Cast": _cast,
    "Cumsum": _cumsum,
    "OneHot": _one_hot,
    "AddN": _sum_of_several,
    "SquaredDifference": _squared_difference,
    "DivNoNan": _divide_or_zero,
    "Pack": _stack,
    "ConcatV2": lambda _, call: concatenated(call.inputs[:-1], int(call.inputs[-1].value)),
    "Softmax": lambda _, call: call.as_layer("softmax"),
    "LogSoftmax": lambda _, call: call.as_layer("log_softmax"),
    "LogicalNot": lambda _, call: call.pointwise("equal", call.x, constant(0)),
    "Reciprocal": lambda _, call: call.pointwise("div", constant(1), call.x),
    "Log1p": lambda _, call: call.pointwise(
        "log", call.pointwise("add", call.x, constant(1), value=call.x.value + 1)
    ),
    "LeakyRelu": lambda operator, call: call.pointwise("leaky", call.x, constant(operator.get_attr("alpha"))),
}


def _move(tensor: Tensor, call: Operation) -> Node | None:
    """Return the node of an operator that only moves values, by doing the same to their positions."""
    operator = tensor.op
    name = operator.type
    if (
        name == "GatherV2"
        and call.x.kind == "constant"
        and len(call.x.shape) == 2
        and not call.inputs[2].value
    ):
        return replace(call, inputs=call.inputs[1:2]).as_layer("embedding", {"table": call.x.value})
    data = call.inputs[1 if name == "Split" else 0] if call.inputs else None
    others = [node for node in call.inputs if node is not data]
    if data is None or any(node.kind != "constant" for node in others):
        return None
    x = positions(data.shape)
    options = [node.value for node in others]
    moves: dict[str, Callable[[], Any]] = {
        "Transpose": lambda: x.transpose(options[0]),
        "Unpack": lambda: np.take(x, tensor.value_index, operator.get_attr("axis")),
        "Split": lambda: np.split(x, len(operator.outputs), int(options[0]))[tensor.value_index],
        "SplitV": lambda: tf.split(x, options[0], int(options[1]))[tensor.value_index],
        "Pad": lambda: np.pad(x, options[0], constant_values=ZERO),
        "MirrorPad": lambda: tf.pad(x, options[0], operator.get_attr("mode").decode()),
        "ReverseV2": lambda: np.flip(x, tuple(options[0])),
        "Roll": lambda: tf.roll(x, *options),
        "Tile": lambda: np.tile(x, options[0]),
        "BroadcastTo": lambda: np.broadcast_to(x, options[0]),
        "GatherV2": lambda: tf.gather(
            x, options[0], axis=options[1], batch_dims=operator.get_attr("batch_dims")
        ),
        "Slice": lambda: tf.slice(x, *options),
        "StridedSlice": lambda: tf.strided_slice(x, *options, *map(operator.get_attr, _SLICE_MASKS)),
    }
    if name == "PadV2" and not options[1]:
        name = "Pad"
    return call.as_move(np.asarray(moves[name]()), data) if name in moves else None
