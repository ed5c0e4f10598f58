"""torch's deployment formats: a `torch.export` program, and ONNX."""

import contextlib
import inspect
import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from twinrl.core.errors import import_extra
from twinrl.core.execution.backend import ExportSource
from twinrl.core.model import elementary
from twinrl.core.model.serving import Runner
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.torch_backend import compat
from twinrl.torch_backend.ops import TorchOps

OPSET = 20
"""Fixed, so that a newer torch does not ask for a newer runtime."""
IR_VERSION = 9
"""The lowest version of the file format that has this opset."""


class _OnnxOps(TorchOps):
    """The same functions, in the operators that ONNX has."""

    def gelu(self, x: Tensor) -> Tensor:
        return Ops.gelu(self, x)

    def lgamma(self, x: Tensor) -> Tensor:
        return elementary.lgamma(self, x)

    def solve_triangular(self, lower: Tensor, b: Tensor) -> Tensor:
        return elementary.solve_triangular(self, lower, b)


class _ServingModule(torch.nn.Module):
    """The serving function, with a copy of the weights as its buffers."""

    def __init__(self, source: ExportSource, ops: Ops) -> None:
        super().__init__()
        weights = source.weights
        self.serving = source.serving
        self.runtime = source.runtime
        self.ops = ops
        self.buffer_names = {name: f"w{index}" for index, name in enumerate(weights)}
        for name, array in weights.items():
            self.register_buffer(self.buffer_names[name], torch.as_tensor(array))

        # torch.export matches the free batch axis to named parameters, and cannot for `**tensors`.
        named = [
            inspect.Parameter(port.name, inspect.Parameter.POSITIONAL_OR_KEYWORD)
            for port in self.serving.inputs
        ]

        def forward(**tensors: Tensor) -> dict[str, Tensor]:
            return self._serve(tensors)

        forward.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
        self.forward = forward

    def _serve(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        weights = {name: getattr(self, buffer) for name, buffer in self.buffer_names.items()}
        return self.serving(self.ops, self.runtime.bind(self.ops, weights), tensors)


def _cpu_tensors(arrays: Mapping[str, Array]) -> dict[str, Tensor]:
    return {name: torch.tensor(x, device="cpu") for name, x in arrays.items()}


def _on_cpu() -> contextlib.AbstractContextManager[Any]:
    """The exporters make tensors of their own, on the default device."""
    return contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    """Work on the CPU, and quietly: the exporters warn of their own internals, and the result is checked later."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), _on_cpu(), compat.export_leaves_precision_alone():
            yield
    finally:
        logging.disable(before)


def _export_program(module: _ServingModule, example: Mapping[str, Array]) -> torch.export.ExportedProgram:
    """Trace `module`. The batch size is free, unless `example` has one row."""
    tensors = _cpu_tensors(example)
    batch = torch.export.Dim("batch")
    shapes = None if _has_one_row(example) else {name: {0: batch} for name in tensors}
    return torch.export.export(module.eval(), (), tensors, dynamic_shapes=shapes)


def _has_one_row(example: Mapping[str, Array]) -> bool:
    return all(len(x) == 1 for x in example.values())


def write_torch(source: ExportSource, path: Path) -> None:
    """Write a `torch.export` program."""
    with _exporting():
        program = _export_program(_ServingModule(source, source.runtime.ops), source.example)
    # Example inputs would be stored as a pickle, and stack traces would hold this machine's paths.
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    # torch's own writer aborts the process when a disk is full.
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    path.write_bytes(buffer.getbuffer())


def open_torch(path: Path) -> Runner:
    """Load a `torch.export` program, as a function from named arrays to named arrays."""
    with _exporting(), path.open("rb") as file:
        module = torch.export.load(file).module()

    def run(inputs: Mapping[str, Array]) -> dict[str, Array]:
        outputs = module(**_cpu_tensors(inputs))
        return {name: x.numpy(force=True) for name, x in outputs.items()}

    return run


def write_onnx(source: ExportSource, path: Path) -> None:
    """Write an ONNX file."""
    for package in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(package, "onnx", "export to ONNX")
    example = source.example
    with _exporting():
        module = _ServingModule(source, _OnnxOps())
        output_names = list(module(**_cpu_tensors(example)))
        program = _export_program(module, example)
        exported = torch.onnx.export(
            program, input_names=list(example), output_names=output_names, opset_version=OPSET, verbose=False
        )
    graph = exported.model.graph
    if not _has_one_row(example):
        for value in (*graph.inputs, *graph.outputs):
            value.shape = type(value.shape)(["batch", *value.shape[1:]])
    # This version has no place for such metadata, which would also hold this machine's paths.
    results = [value for node in graph.all_nodes() for value in node.outputs]
    for each in (graph, *graph.all_nodes(), *graph.inputs, *graph.initializers.values(), *results):
        each.metadata_props.clear()
    exported.model.ir_version = IR_VERSION
    exported.save(path, external_data=False)
