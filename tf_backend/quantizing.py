"""Store the kernels of a LiteRT file in 16 or 8 bits.

The converter's own quantisers take all kernels or none. Its float16 one also rounds every other constant: the value of
a masked logit, the bounds of the actions, and the statistics that normalise observations.
"""

import copy
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.execution.backend import SMALLEST_QUANTIZED, Quantization
from twinrl.tf_backend.export import editing_litert


class _Use(NamedTuple):
    """How an operator reads a kernel.

    Attributes:
        place: The kernel's place among its inputs.
        axis: The kernel's axis of output channels.
        version_for_int8: The operator's version that computes with a kernel of 8 bits. None if it needs floats.
    """

    place: int
    axis: int
    version_for_int8: int | None = None


_USES = {
    "FULLY_CONNECTED": _Use(1, 0, 12),
    "CONV_2D": _Use(1, 0, 5),
    "DEPTHWISE_CONV_2D": _Use(1, 3, 6),
    "BATCH_MATMUL": _Use(1, -1),
    "GATHER": _Use(0, 0),
}
_DEQUANTIZE_VERSIONS = {"float16": 3, "int8": 5}
_LARGEST_INT8 = 127


def quantize_litert(path: Path, widths: Mapping[str, Quantization]) -> dict[str, int]:
    """Narrow the kernels that `widths` names. Return the size of each kernel that could be narrowed, by name."""
    from ai_edge_litert import schema_py_generated as schema

    sizes = {}
    with editing_litert(path) as model:
        for index, readers in _kernel_readers(model, schema).items():
            kernel = model.subgraphs[0].tensors[index]
            values = model.buffers[kernel.buffer].data.view(np.float32).reshape(kernel.shape)
            if values.size < SMALLEST_QUANTIZED or np.abs(values).max() > np.finfo(np.float16).max:
                continue
            sizes[str(index)] = values.size
            if width := widths.get(str(index)):
                _narrow(model, schema, index, values, width, readers)
    return sizes


def _narrow(
    model: Any, schema: Any, index: int, values: Any, width: Quantization, readers: list[tuple[Any, _Use]]
) -> None:
    graph = model.subgraphs[0]
    kernel = graph.tensors[index]
    stored = copy.copy(kernel)
    stored.name += f"_{width}".encode()
    stored.type = getattr(schema.TensorType, width.upper())
    if width == "int8":
        stored.quantization = schema.QuantizationParametersT()
        values = _as_int8(values, readers[0][1].axis % values.ndim, stored.quantization)
    stored.buffer = len(model.buffers)
    model.buffers.append(schema.BufferT())
    model.buffers[-1].data = values.astype(width).ravel().view(np.uint8)

    former_buffer = kernel.buffer
    if width == "int8" and all(use.version_for_int8 for _, use in readers):
        graph.tensors[index] = stored
        for operator, use in readers:
            code = model.operatorCodes[operator.opcodeIndex].builtinCode
            operator.opcodeIndex = _operator_code(model, schema, code, use.version_for_int8)
            if code == schema.BuiltinOperator.FULLY_CONNECTED:
                operator.builtinOptions.asymmetricQuantizeInputs = True
    else:  # The kernel's own tensor is now computed. Buffer 0 is the empty one.
        kernel.buffer = 0
        graph.tensors.append(stored)
        widen = schema.OperatorT()
        dequantize = schema.BuiltinOperator.DEQUANTIZE
        widen.opcodeIndex = _operator_code(model, schema, dequantize, _DEQUANTIZE_VERSIONS[width])
        widen.inputs = [len(graph.tensors) - 1]
        widen.outputs = [index]
        graph.operators.insert(0, widen)
    if all(tensor.buffer != former_buffer for tensor in graph.tensors):
        model.buffers[former_buffer].data = None


def _as_int8(values: Any, axis: int, parameters: Any) -> Any:
    """Return a kernel as whole numbers, and put a scale for each channel along `axis` in `parameters`."""
    other_axes = tuple(each for each in range(values.ndim) if each != axis)
    largest = np.abs(values).max(other_axes, keepdims=True)
    scale = np.where(largest > 0, largest / _LARGEST_INT8, 1).astype(np.float32)
    parameters.scale = scale.ravel()
    parameters.zeroPoint = np.zeros(scale.size, np.int64)
    parameters.quantizedDimension = axis
    return np.round(values / scale)


def _operator_code(model: Any, schema: Any, builtin: int, version: int | None) -> int:
    """Return the index of an operator's code at this version, which is added if the file lacks it."""
    for index, code in enumerate(model.operatorCodes):
        if (code.builtinCode, code.version) == (builtin, version):
            return index
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = builtin
    code.version = version
    model.operatorCodes.append(code)
    return len(model.operatorCodes) - 1


def _kernel_readers(model: Any, schema: Any) -> dict[int, list[tuple[Any, _Use]]]:
    """Return the operators that read each constant float32 tensor, by its index, if all read it as their kernel."""
    graph = model.subgraphs[0]
    uses = {getattr(schema.BuiltinOperator, name): use for name, use in _USES.items()}
    readers = defaultdict(list)
    read_otherwise = set()
    for operator in graph.operators:
        use = uses.get(model.operatorCodes[operator.opcodeIndex].builtinCode)
        for place, index in enumerate(map(int, operator.inputs)):
            if use is not None and place == use.place:
                readers[index].append((operator, use))
            else:
                read_otherwise.add(index)

    def is_kernel(index: int) -> bool:
        tensor = graph.tensors[index]
        is_constant = model.buffers[tensor.buffer].data is not None
        return is_constant and tensor.type == schema.TensorType.FLOAT32 and index not in read_otherwise

    return {index: readers[index] for index in sorted(readers) if is_kernel(index)}
