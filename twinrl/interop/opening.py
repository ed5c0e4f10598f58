"""Open an ONNX or LiteRT file in its own runtime. Neither needs a framework."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.errors import FormatError, TwinRLError, import_extra
from twinrl.core.files import read_bytes
from twinrl.core.model.serving import Runner
from twinrl.parity.comparing import Arrays

MAX_BYTES = 2**31
_LITERT_MARK = b"TFL3"
_ONNX_FIRST_BYTE = b"\x08"
"""Its writers put the version first."""
_ONNX_TYPES = {"float": "float32", "double": "float64"}


class FileInput(NamedTuple):
    """An input as the file declares it. In its `shape`, None is an axis of any size."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.name} [{', '.join('?' if size is None else str(size) for size in self.shape)}]"


class OpenFile(NamedTuple):
    """A file's inputs, and the function from those to its outputs, all by name."""

    inputs: list[FileInput]
    run: Runner


def open_file(path: str) -> OpenFile:
    """Load a file, whose content tells its format."""
    content = read_bytes(path, MAX_BYTES)
    is_litert = content[4:8] == _LITERT_MARK
    if not is_litert and not content.startswith(_ONNX_FIRST_BYTE):
        raise FormatError(f"{path}: this is neither an ONNX file nor a LiteRT file.")
    try:
        return _open_litert(content) if is_litert else _open_onnx(Path(path))
    except TwinRLError:
        raise
    except Exception as error:  # Each runtime has its own exceptions.
        runtime = "LiteRT" if is_litert else "ONNX Runtime"
        raise FormatError(f"{path}: {runtime} cannot load it: {error!s:.300}") from error


def open_export(path: Path, format: str) -> Runner:
    """Load the `onnx` or `litert` file that an export has written. The runtime's errors are the caller's to explain."""
    return (_open_litert(path.read_bytes()) if format == "litert" else _open_onnx(path)).run


def _open_onnx(path: Path) -> OpenFile:
    """It is opened by its path, since its weights may lie in a second file beside it."""
    onnxruntime = import_extra("onnxruntime", "onnx", "running ONNX")
    options = onnxruntime.SessionOptions()
    # Its idle threads would keep the cores busy while the model takes its turn.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    inputs = []
    for declared in session.get_inputs():
        shape = tuple(size if isinstance(size, int) else None for size in declared.shape)
        element = declared.type.removeprefix("tensor(").removesuffix(")")
        inputs.append(FileInput(declared.name, shape, _ONNX_TYPES.get(element, element)))
    names = [output.name for output in session.get_outputs()]
    return OpenFile(inputs, lambda arrays: dict(zip(names, session.run(None, dict(arrays)), strict=True)))


def _open_litert(content: bytes) -> OpenFile:
    litert = import_extra("ai_edge_litert.interpreter", "litert", "running LiteRT")
    interpreter = litert.Interpreter(model_content=content)
    signatures = list(interpreter.get_signature_list())
    if signatures:  # A signature has the names that the file's writer chose.
        runner = interpreter.get_signature_runner(
            "serving_default" if "serving_default" in signatures else signatures[0]
        )
        inputs = [_litert_input(name, details) for name, details in runner.get_input_details().items()]
        return OpenFile(inputs, lambda arrays: dict(runner(**arrays)))
    declared = interpreter.get_input_details()

    def run(arrays: Any) -> Arrays:
        for details in declared:
            interpreter.resize_tensor_input(details["index"], arrays[details["name"]].shape)
        interpreter.allocate_tensors()
        for details in declared:
            interpreter.set_tensor(details["index"], arrays[details["name"]])
        interpreter.invoke()
        return {
            each["name"]: interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()
        }

    return OpenFile([_litert_input(details["name"], details) for details in declared], run)


def _litert_input(name: str, details: dict[str, Any]) -> FileInput:
    shape = tuple(None if size < 0 else int(size) for size in details["shape_signature"])
    return FileInput(name, shape, np.dtype(details["dtype"]).name)
