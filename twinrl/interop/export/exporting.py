"""Write a model as one deployable file, and keep it only if its real runtime agrees with the source."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

from twinrl import backends
from twinrl.core.errors import InputError, OverwriteError, RunError, TwinRLError, UnsupportedError, suggest
from twinrl.core.execution.runtime import TAKES_MASK, BackendName, BuiltModel
from twinrl.core.files import replacing
from twinrl.core.model.serving import Serving
from twinrl.core.specs.arguments import Flag, PathName, checked
from twinrl.core.specs.options import NonNegative
from twinrl.core.specs.registry import loose
from twinrl.interop.export.verification import TOLERANCE, sample_inputs, verify
from twinrl.models import convert

FormatName: TypeAlias = Literal[
    "onnx", "torch", "litert", "savedmodel", "saved_model", "tflite", "pt2", "torch.export", "pytorch"
]
"""What a type checker accepts as a format. When the program runs, letter case does not matter either."""
FORMATS: dict[FormatName, BackendName] = {
    "onnx": "torch",
    "torch": "torch",
    "litert": "tf",
    "savedmodel": "tf",
}
"""The backend that writes each format."""
_OTHER_NAMES = {"tflite": "litert", "pt2": "torch", "torch.export": "torch", "pytorch": "torch"}
_SAVEDMODEL_ENTRIES = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}


class ExportCheckError(RunError):
    """The exported file does not give what the model gives."""


@dataclass(frozen=True)
class Export:
    """What was written. `inputs` and `outputs` give each name's dtype and its shape after the batch axis."""

    path: Path
    format: str
    error: float
    inputs: dict[str, tuple[str, tuple[int, ...]]]
    outputs: dict[str, tuple[str, tuple[int, ...]]]


def format_name(name: str) -> FormatName:
    """Return the key of `FORMATS` that a format's name, as typed, means."""
    chosen = _OTHER_NAMES.get(loose(str(name)), loose(str(name)))
    if chosen not in FORMATS:
        raise InputError(f"there is no export format {name!r}. {suggest(chosen, FORMATS)}")
    return chosen


@checked
def export(
    model: BuiltModel,
    path: PathName,
    format: FormatName,
    *,
    action_mask: Flag | None = None,
    temperature: NonNegative | None = None,
) -> Export:
    """Write the whole policy as one file, in float32 and with a free batch size.

    The file is run in its own runtime and compared with the model. If they differ, nothing is written.

    Args:
        model: A built model, on any backend.
        path: The file to write; for `savedmodel`, the folder.
        format: `onnx`, `litert`, `savedmodel` or `torch`.
        action_mask: Whether the file takes an input of that name. By default it does if the model was trained
            with such masks.
        temperature: Makes a Q head's `probabilities` a softmax, in place of one-hot.

    Returns:
        The path, the largest error in the comparison, and the file's inputs and outputs.
    """
    format = format_name(format)
    source = backends.runtime(model)
    target = Path(path)
    _check_target(target, format)
    takes_mask = bool(source.metadata.get(TAKES_MASK)) if action_mask is None else action_mask
    serving = Serving(source.plan, takes_mask, temperature)
    writer = backends.load(FORMATS[format]).export_formats()[format]
    twin = backends.runtime(convert(model, FORMATS[format], dtype="float32"))
    example = sample_inputs(serving, np.random.default_rng(0), batch=3)
    with replacing(target) as draft, twin.exact():
        try:
            writer.write(serving, twin, example, draft)
            run = writer.open(draft)
            outputs = run(example)
        except (TwinRLError, OSError):
            raise
        except Exception as error:  # Each converter has its own exceptions.
            raise UnsupportedError(f"{format} cannot express this model: {_cause(error)}") from error
        verdict = verify(serving, model, run)
        if not verdict.ok:
            raise ExportCheckError(
                f"the {format} file differs from the model in {verdict.where} by {verdict.error:.1e}, "
                f"over the tolerance of {TOLERANCE:.0e}. Nothing was written."
            )
    input_types = {port.name: (port.dtype, port.shape) for port in serving.inputs}
    output_types = {name: (x.dtype.name, x.shape[1:]) for name, x in sorted(outputs.items())}
    return Export(target, format, verdict.error, input_types, output_types)


def _check_target(target: Path, format: str) -> None:
    if format == "savedmodel" and "[" in os.path.realpath(target):
        raise InputError(
            f"{target}: TensorFlow cannot load a SavedModel whose path holds a [. Choose another."
        )
    if not os.path.exists(target):
        return
    if not (target.is_dir() if format == "savedmodel" else target.is_file()):
        wanted = "folder" if format == "savedmodel" else "file"
        raise OverwriteError(f"{target}: is not a {wanted}, as the {format} export is. Choose another path.")
    if format == "savedmodel" and (target.resolve() == Path.cwd() or not _holds_only_a_savedmodel(target)):
        raise OverwriteError(
            f"{target}: is not an earlier SavedModel, and exporting would replace it. Choose another path."
        )


def _holds_only_a_savedmodel(folder: Path) -> bool:
    """An empty folder counts too. An export leaves `assets` empty, so what lies there is the user's."""
    entries = {entry.name for entry in folder.iterdir()}
    if not entries:
        return True
    return "saved_model.pb" in entries and entries <= _SAVEDMODEL_ENTRIES and not any(folder.glob("assets/*"))


def _cause(error: BaseException) -> str:
    """Return the operators that a converter lacks, or else the first line of its innermost complaint."""
    while error.__cause__ is not None:
        error = error.__cause__
    lacking = sorted(set(re.findall(r"'tf\.(\w+)' op is neither", str(error))))
    if lacking:
        return f"it has no built-in operator for {', '.join(lacking)}."
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"
