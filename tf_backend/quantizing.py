"""Store the kernels of a LiteRT file in 16 or 8 bits."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from twinrl.core.execution.backend import SMALLEST_QUANTIZED, ExportSource, Quantization
from twinrl.tf_backend.export import write_litert

_KERNEL_PLACES = {"FULLY_CONNECTED": 1, "CONV_2D": 1, "DEPTHWISE_CONV_2D": 1, "BATCH_MATMUL": 1, "GATHER": 0}
"""By an operator's name, the place among its inputs where it reads a kernel."""
_DEQUANTIZE_VERSION_FOR_FLOAT16 = 3
_FILE_IDENTIFIER = b"TFL3"


def quantize_litert(source: ExportSource, path: Path, quantization: Quantization) -> None:
    """Replace the file by one whose large kernels are smaller. `int8` is the converter's dynamic-range form."""
    if quantization == "int8":
        write_litert(source, path, [tf.lite.Optimize.DEFAULT])
    else:
        path.write_bytes(_with_float16_kernels(path.read_bytes()))


def _with_float16_kernels(content: bytes) -> bytes:
    """Return a file in the converter's float16 form, but for the kernels alone.

    The converter itself rounds every constant: the value of a masked logit, the bounds of the actions, and the
    statistics that normalise observations.
    """
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(content, 0)
    graph = model.subgraphs[0]
    dequantize = schema.OperatorCodeT()
    dequantize.builtinCode = dequantize.deprecatedBuiltinCode = schema.BuiltinOperator.DEQUANTIZE
    dequantize.version = _DEQUANTIZE_VERSION_FOR_FLOAT16
    model.operatorCodes.append(dequantize)

    for index in _kernel_indices(model, schema):
        kernel = graph.tensors[index]
        values = model.buffers[kernel.buffer].data.view(np.float32)
        if values.size < SMALLEST_QUANTIZED or np.abs(values).max() > np.finfo(np.float16).max:
            continue
        stored = copy.copy(kernel)
        stored.type = schema.TensorType.FLOAT16
        stored.name += b"_float16"
        stored.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT())
        model.buffers[-1].data = values.astype(np.float16).view(np.uint8)
        graph.tensors.append(stored)

        # The kernel's own tensor is now computed. Buffer 0 is the empty one.
        former_buffer = kernel.buffer
        kernel.buffer = 0
        if all(tensor.buffer != former_buffer for tensor in graph.tensors):
            model.buffers[former_buffer].data = None
        widen = schema.OperatorT()
        widen.opcodeIndex = len(model.operatorCodes) - 1
        widen.inputs = [len(graph.tensors) - 1]
        widen.outputs = [index]
        graph.operators.insert(0, widen)

    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), _FILE_IDENTIFIER)
    return bytes(builder.Output())


def _kernel_indices(model: Any, schema: Any) -> list[int]:
    """Return the index of each constant float32 tensor that an operator reads as its kernel."""
    graph = model.subgraphs[0]
    places = {getattr(schema.BuiltinOperator, name): place for name, place in _KERNEL_PLACES.items()}
    indices = set()
    for operator in graph.operators:
        place = places.get(model.operatorCodes[operator.opcodeIndex].builtinCode)
        if place is None:
            continue
        index = int(operator.inputs[place])
        tensor = graph.tensors[index]
        if tensor.type == schema.TensorType.FLOAT32 and model.buffers[tensor.buffer].data is not None:
            indices.add(index)
    return sorted(indices)
