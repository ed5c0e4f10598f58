"""Store the kernels of an ONNX file in 16 or 8 bits. The file still computes in float32.

ONNX Runtime's whole-model quantisers do not fit a policy. Its float16 converter clamps the value of a masked logit,
and its 8-bit one scales a layer's inputs over the whole batch, so that one row's action would depend on the others.
"""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from twinrl.core.execution.backend import SMALLEST_QUANTIZED, Quantization
from twinrl.core.ops import Array

_KERNEL_USES = {("Gemm", 1): 1, ("MatMul", 1): -1, ("Conv", 1): 0, ("Gather", 0): 0, ("Transpose", 0): -1}
"""By an operator and the place among its inputs where it reads a kernel, the kernel's axis of output channels."""


def quantize_onnx(path: Path, widths: Mapping[str, Quantization]) -> dict[str, int]:
    """Narrow the kernels that `widths` names. Return the size of each kernel that could be narrowed, by name."""
    import onnx

    model = onnx.load(path, format="protobuf")
    graph = model.graph
    channel_axes = _channel_axes(graph)
    sizes = {}
    for initializer in list(graph.initializer):
        name = initializer.name
        kernel = onnx.numpy_helper.to_array(initializer)
        is_large = kernel.dtype == np.float32 and kernel.ndim > 1 and kernel.size >= SMALLEST_QUANTIZED
        if name not in channel_axes or not is_large or np.abs(kernel).max() > np.finfo(np.float16).max:
            continue
        sizes[name] = kernel.size
        if widths.get(name) == "int8":
            rounded, scale = _as_int8(kernel, channel_axes[name])
            stored = {f"{name}_int8": rounded, f"{name}_scale": scale}
            # A runtime works these out once, as it loads the file. It would run `DequantizeLinear` at every step.
            widen = [
                onnx.helper.make_node(
                    "Cast", [f"{name}_int8"], [f"{name}_unscaled"], to=onnx.TensorProto.FLOAT
                ),
                onnx.helper.make_node("Mul", [f"{name}_unscaled", f"{name}_scale"], [name]),
            ]
        elif widths.get(name) == "float16":
            stored = {f"{name}_float16": kernel.astype(np.float16)}
            widen = [onnx.helper.make_node("Cast", list(stored), [name], to=onnx.TensorProto.FLOAT)]
        else:
            continue
        graph.initializer.remove(initializer)
        graph.initializer.extend(onnx.numpy_helper.from_array(x, key) for key, x in stored.items())
        for position, node in enumerate(widen):
            graph.node.insert(position, node)
    onnx.save(model, path, format="protobuf")
    return sizes


def _channel_axes(graph: Any) -> dict[str, int]:
    """Return the axis of output channels of each tensor that is only ever read as a kernel, by its name."""
    uses = defaultdict(list)
    for node in graph.node:
        is_transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
        for place, name in enumerate(node.input):
            axis = _KERNEL_USES.get((node.op_type, place))
            uses[name].append(0 if is_transposed and axis is not None else axis)
    return {name: axes[0] for name, axes in uses.items() if axes[0] is not None and None not in axes}


def _as_int8(kernel: Array, axis: int) -> tuple[Array, Array]:
    """Return the kernel in 8 bits, and what that is multiplied by: one scale for each channel along `axis`."""
    from onnx import TensorProto
    from onnxruntime.quantization.quant_utils import quantize_data

    channels = []
    scales = []
    for channel in np.moveaxis(kernel, axis, 0):
        *_, scale, rounded = quantize_data(channel, TensorProto.INT8, symmetric=True)
        channels.append(rounded)
        scales.append(scale)
    scale_shape = np.ones(kernel.ndim, int)
    scale_shape[axis] = len(scales)
    return np.stack(channels, axis), np.array(scales, np.float32).reshape(scale_shape)
