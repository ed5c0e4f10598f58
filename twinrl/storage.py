"""A saved model is a folder: `model.json` and `weights.safetensors`. Opening one runs none of its content."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from twinrl import backends
from twinrl.core.errors import (
    FormatError,
    InputError,
    MissingFileError,
    OverwriteError,
    SpecError,
    TwinRLError,
)
from twinrl.core.execution.runtime import float_type
from twinrl.core.files import read_arrays, read_bytes, replacing, write_arrays
from twinrl.core.model.plan import Plan
from twinrl.core.model.spec import ModelSpec
from twinrl.core.ops import Array
from twinrl.core.spaces.serial import space_from_json, space_to_json
from twinrl.core.specs.arguments import PathName, checked
from twinrl.models import checked_weights, portable, refuse_foreign_weights

FORMAT, VERSION = "twinrl-model", 1
DESCRIPTION, WEIGHTS = "model.json", "weights.safetensors"
MAX_DESCRIPTION_BYTES = 256 << 20
_DAMAGE = (
    ValueError,
    TypeError,
    KeyError,
    IndexError,
    AttributeError,
    AssertionError,
    OverflowError,
    RecursionError,
    SyntaxError,  # From NumPy, for a dtype with a comma in it.
)


@checked
def save(model: Any, path: PathName) -> None:
    """Write `model` to the folder `path`, whole or not at all. Only an earlier saved model is ever replaced."""
    runtime, folder = backends.runtime(model), Path(path)
    dtype = portable(runtime.dtype)
    weights = runtime.get_weights()
    # What `load` would refuse must not replace a good model.
    checked_weights(runtime.shapes(), weights, dtype)
    description = {
        "format": FORMAT,
        "format_version": VERSION,
        "dtype": dtype,
        "spec": runtime.plan.spec.to_dict(),
        "observation_space": space_to_json(runtime.plan.observation_space),
        "action_space": space_to_json(runtime.plan.action_space),
        "metadata": runtime.metadata,
        "weights_sha256": _digest(weights),
    }
    text = json.dumps({**description, "sha256": _seal(description)}, indent=1, allow_nan=False)
    if _values(_resolved_spec(description["spec"])) != _values(runtime.plan.spec):
        raise SpecError(
            "the options of a piece would not read back from JSON as they are. Give each an exact type, "
            "such as dict[int, float]."
        )
    _check_replaceable(folder)
    with replacing(folder) as draft:
        draft.mkdir()
        (draft / DESCRIPTION).write_text(text, encoding="utf-8")
        write_arrays(draft / WEIGHTS, weights)


def _resolved_spec(data: Any) -> ModelSpec:
    """With every default written out, a spec may well pass the limits on one that is typed."""
    return ModelSpec(**data)


def _values(node: Any) -> Any:
    """All that a spec holds, in a form in which a list equals a tuple and a NaN itself."""
    if isinstance(node, type):  # A distribution, whose name has already been found again.
        return None
    if isinstance(node, BaseModel) or is_dataclass(node):
        return _values(vars(node))
    if isinstance(node, Mapping):
        return {key: _values(item) for key, item in node.items()}
    if isinstance(node, list | tuple):
        return list(map(_values, node))
    return "nan" if node != node else node


def _digest(weights: Mapping[str, Array]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(weights[name]).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _seal(description: Mapping[str, Any]) -> str:
    """A checksum of the values alone, which other line ends or another layout leave as it is."""
    plain = json.loads(json.dumps({key: value for key, value in description.items() if key != "sha256"}))
    return hashlib.sha256(json.dumps(plain, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _is_foreign(file: Path) -> bool:
    """Whether `file` is sound JSON of another kind, such as a spec. A damaged description may be replaced."""
    try:
        data = json.loads(read_bytes(file, MAX_DESCRIPTION_BYTES))
    except (ValueError, RecursionError, MissingFileError):
        return False
    return not (isinstance(data, dict) and (data.get("format") == FORMAT or "weights_sha256" in data))


def _check_replaceable(folder: Path) -> None:
    if not os.path.exists(folder):
        return
    if not folder.is_dir():
        raise OverwriteError(f"{folder}: is a file, and a saved model is a folder. Choose another path.")
    ours = (
        {WEIGHTS, ".DS_Store"} if _is_foreign(folder / DESCRIPTION) else {DESCRIPTION, WEIGHTS, ".DS_Store"}
    )
    if others := sorted(set(os.listdir(folder)) - ours):
        raise OverwriteError(
            f"{folder}: holds {others[0]}, which saving there would delete. Choose another path."
        )
    if folder.resolve() == Path.cwd().resolve():
        raise OverwriteError(
            f"{folder}: is the working folder, which saving would replace. Name a folder inside it."
        )


@dataclass
class Saved:
    """A saved model, read with no framework."""

    folder: Path
    plan: Plan
    dtype: str
    metadata: dict[str, Any]
    digest: str


def find_model(path: str | os.PathLike[str]) -> Path:
    """The folder of the model that `path` means: itself, or a run's last model."""
    folder = Path(path)
    for candidate in (folder, folder / "model"):
        if os.path.exists(candidate / DESCRIPTION):
            return candidate
    if not os.path.exists(folder):
        raise MissingFileError(f"{folder}: no such model or run.")
    raise FormatError(
        f"{folder}: not a saved model, which is a folder with {DESCRIPTION}, nor a run that has saved one."
    )


def describe(path: str | os.PathLike[str]) -> Saved:
    folder = find_model(path)
    file = folder / DESCRIPTION
    content = read_bytes(file, MAX_DESCRIPTION_BYTES)
    try:
        data = json.loads(content)
        if data["format"] != FORMAT or type(data["format_version"]) is not int or data["format_version"] < 1:
            raise FormatError("it is not the description of a twinrl model.")
        if data["format_version"] > VERSION:
            raise FormatError(
                f"it has format version {data['format_version']}, and this twinrl reads up to {VERSION}. "
                "Upgrade twinrl."
            )
        spaces = [space_from_json(data[key]) for key in ("observation_space", "action_space")]
        plan = Plan(_resolved_spec(data["spec"]), *spaces)
        if data["sha256"] != _seal(data):
            raise FormatError(
                "damaged or edited: its checksum does not match. To change a model, build the new spec and use "
                "set_weights."
            )
        return Saved(
            folder, plan, float_type(data["dtype"]), dict(data["metadata"]), str(data["weights_sha256"])
        )
    except SpecError as error:
        raise SpecError(f"{file}: spec: {error}") from None
    except TwinRLError as error:
        raise FormatError(f"{file}: {error}") from None
    except _DAMAGE as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else f"{error!s:.200}"
        raise FormatError(f"{file}: truncated or damaged: {cause}.") from None


def _read(path: str | os.PathLike[str]) -> tuple[Saved, dict[str, Array], bool]:
    """The description, the weights, and whether they belong together.

    A run that is still going may swap the folder between the two reads; then both are read again.
    """
    saved = describe(path)
    while True:
        weights = read_arrays(saved.folder / WEIGHTS)
        if _digest(weights) == saved.digest:
            return saved, weights, True
        before, saved = saved, describe(path)
        if saved.digest == before.digest:
            return saved, weights, False


@checked
def load(path: PathName, backend: str | None = None, *, dtype: Any = None, device: Any = None) -> Any:
    """Open a saved model on any backend. A run means its last model, and `RUN/best` its best."""
    saved, weights, sound = _read(path)
    file, plan, kind = saved.folder / WEIGHTS, saved.plan, float_type(saved.dtype if dtype is None else dtype)

    def check(shapes: Mapping[str, tuple[int, ...]]) -> None:
        try:
            checked_weights(shapes, weights, kind)
        except InputError as error:
            raise FormatError(f"{file}: {error}") from None

    if not plan.native:  # Before the model is allocated: a damaged spec may describe a huge one.
        check({name: parameter.shape for name, parameter in plan.parameters.items()})
    if not sound:
        raise FormatError(
            f"{file}: damaged, or from another model: its checksum is not the one in {DESCRIPTION}."
        )
    model = backends.load(backend).from_plan(plan, {}, kind, device)
    runtime = backends.runtime(model)
    if plan.native:
        refuse_foreign_weights(runtime, weights)
        check(runtime.shapes())
    runtime.set_weights(weights)
    runtime.metadata.update(saved.metadata)
    return model
