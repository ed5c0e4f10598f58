"""Store the kernels of an ONNX file in 16 or 8 bits. The file still computes in float32.

ONNX Runtime's whole-model quantisers do not fit a policy. Its float16 converter clamps the value of a masked logit,
and its 8-bit one scales a layer's inputs over the whole batch, so that one row's action would depend on the others.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from twinrl.core.execution.backend import SMALLEST_QUANTIZED, ExportSource, Quantization
from twinrl.core.ops import Array

_KERNEL_USES = {("Gemm", 1): 1, ("MatMul", 1): -1, ("Conv", 1): 0, ("Gather", 0): 0, ("Transpose", 0): -1}
"""By an operator and the place among its inputs where it reads a kernel, the kernel's axis of output channels."""


def quantize_onnx(source: ExportSource, path: Path, quantization: Quantization) -> None:
    """Replace each large kernel in the file by a smaller one, and a node that widens it again."""
    import onnx

    model = onnx.load(path)
    graph = model.graph
    channel_axes = _channel_axes(graph)
    for initializer in list(graph.initializer):
        name = initializer.name
        kernel = onnx.numpy_helper.to_array(initializer)
        is_large = kernel.dtype == np.float32 and kernel.ndim > 1 and kernel.size >= SMALLEST_QUANTIZED
        if name not in channel_axes or not is_large:
            continue
        if quantization == "int8":
            stored = _as_int8(name, kernel, channel_axes[name])
            widen = onnx.helper.make_node("DequantizeLinear", list(stored), [name], axis=channel_axes[name])
        elif np.abs(kernel).max() <= np.finfo(np.float16).max:
            stored = {f"{name}_float16": kernel.astype(np.float16)}
            widen = onnx.helper.make_node("Cast", list(stored), [name], to=onnx.TensorProto.FLOAT)
        else:
            continue
        graph.initializer.remove(initializer)
        graph.initializer.extend(onnx.numpy_helper.from_array(x, key) for key, x in stored.items())
        graph.node.insert(0, widen)
    onnx.save(model, path, format="protobuf")


def _channel_axes(graph: Any) -> dict[str, int]:
    """Return the axis of output channels of each tensor that is only ever read as a kernel, by its name."""
    uses = defaultdict(list)
    for node in graph.node:
        is_transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
        for place, name in enumerate(node.input):
            axis = _KERNEL_USES.get((node.op_type, place))
            uses[name].append(0 if is_transposed and axis is not None else axis)
    return {name: axes[0] for name, axes in uses.items() if axes[0] is not None and None not in axes}


def _as_int8(name: str, kernel: Array, axis: int) -> dict[str, Array]:
    """Return the inputs of `DequantizeLinear` by name: the rounded kernel, and a scale for each channel."""
    from onnx import TensorProto
    from onnxruntime.quantization.quant_utils import quantize_data

    channels = []
    scales = []
    for channel in np.moveaxis(kernel, axis, 0):
        *_, scale, rounded = quantize_data(channel, TensorProto.INT8, symmetric=True)
        channels.append(rounded)
        scales.append(scale)
    return {
        f"{name}_int8": np.stack(channels, axis),
        f"{name}_scale": np.array(scales, np.float32),
        f"{name}_zero_point": np.zeros(len(scales), np.int8),
    }
