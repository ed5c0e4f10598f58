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
from twinrl.core.execution.runtime import Runtime
from twinrl.core.model.serving import Runner, Serving
from twinrl.core.ops import Array, Tensor
from twinrl.torch_backend import compat

OPSET = 20
"""Fixed, so that a newer torch does not ask for a newer runtime."""


class _Policy(torch.nn.Module):
    def __init__(self, serving: Serving, runtime: Runtime) -> None:
        super().__init__()
        weights = runtime.get_weights()
        self.serving, self.runtime = serving, runtime
        self.buffer_names = {name: f"w{index}" for index, name in enumerate(weights)}
        for name, array in weights.items():
            self.register_buffer(self.buffer_names[name], torch.as_tensor(array))

        # torch.export matches the free batch axis to named parameters, and cannot for `**tensors`.
        named = [
            inspect.Parameter(port.name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for port in serving.inputs
        ]

        def forward(**tensors: Tensor) -> dict[str, Tensor]:
            return self._serve(tensors)

        forward.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
        self.forward = forward

    def _serve(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        layers = self.runtime.bind(
            self.runtime.ops, {name: getattr(self, buffer) for name, buffer in self.buffer_names.items()}
        )
        return self.serving(self.runtime.ops, layers, tensors)


def _on_cpu() -> contextlib.AbstractContextManager[Any]:
    """The exporters make tensors of their own, on the default device."""
    return contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    """On the CPU, and quietly: the exporters warn about their own internals, and what matters is checked later."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), _on_cpu(), compat.export_leaves_precision_alone():
            yield
    finally:
        logging.disable(before)


def _program(serving: Serving, runtime: Runtime, example: Mapping[str, Array]) -> Any:
    """`example` must have more than one row, or the batch size is fixed in silence."""
    tensors, batch = (
        {name: torch.tensor(x, device="cpu") for name, x in example.items()},
        torch.export.Dim("batch"),
    )
    shapes = {name: {0: batch} for name in tensors}
    return torch.export.export(_Policy(serving, runtime).eval(), (), tensors, dynamic_shapes=shapes)


def write_torch(serving: Serving, runtime: Runtime, example: Mapping[str, Array], path: Path) -> None:
    with _exporting():
        program = _program(serving, runtime, example)
    # Example inputs would be stored as a pickle, and stack traces would hold this machine's paths.
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    # torch's own writer aborts the process when a disk is full.
    torch.export.save(program, buffer := io.BytesIO())
    path.write_bytes(buffer.getbuffer())


def open_torch(path: Path) -> Runner:
    with _exporting(), path.open("rb") as file:
        module = torch.export.load(file).module()

    def run(inputs: Mapping[str, Array]) -> dict[str, Array]:
        outputs = module(**{name: torch.tensor(x, device="cpu") for name, x in inputs.items()})
        return {name: x.numpy(force=True) for name, x in outputs.items()}

    return run


def write_onnx(serving: Serving, runtime: Runtime, example: Mapping[str, Array], path: Path) -> None:
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "export to ONNX")
    with _exporting():
        outputs = list(
            _Policy(serving, runtime)(**{name: torch.tensor(x, device="cpu") for name, x in example.items()})
        )
        program = _program(serving, runtime, example)
        exported = torch.onnx.export(
            program, input_names=list(example), output_names=outputs, opset_version=OPSET, verbose=False
        )
    graph = exported.model.graph
    for value in (*graph.inputs, *graph.outputs):
        value.shape = type(value.shape)(["batch", *value.shape[1:]])
    for node in graph.all_nodes():
        node.metadata_props.clear()
    exported.save(path, external_data=False)


def open_onnx(path: Path) -> Runner:
    onnxruntime = import_extra("onnxruntime", "onnx", "running ONNX")
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, dict(inputs)), strict=True))
