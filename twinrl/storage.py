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
from twinrl.core import secrets
from twinrl.core.errors import (
    FormatError,
    InputError,
    MissingFileError,
    OverwriteError,
    SpecError,
    TwinRLError,
)
from twinrl.core.execution.pickling import MODEL_FORMAT
from twinrl.core.execution.runtime import BackendName, BuiltModel, DeviceLike, DTypeLike, float_type
from twinrl.core.files import read_arrays, read_bytes, replacing, write_arrays
from twinrl.core.model.plan import Plan
from twinrl.core.model.spec import ModelSpec
from twinrl.core.ops import Array
from twinrl.core.spaces.serial import space_from_json, space_to_json
from twinrl.core.specs.arguments import Flag, PathName, checked
from twinrl.core.specs.naming import SAVED_KEY, names_as_saved
from twinrl.migrations.models import upgrade_description
from twinrl.models import checked_weights, portable, refuse_foreign_weights

FORMAT = "twinrl-model"
DESCRIPTION = "model.json"
WEIGHTS = "weights.safetensors"
ENVIRONMENT = "environment"
"""The entry of a model's metadata that holds the config of its environment."""
RUN_INFO = "run.json"
"""The file that marks the folder of a run."""
_MODELS_OF_A_RUN = ("model", "best")
MAX_DESCRIPTION_BYTES = 256 << 20
_DAMAGE_ERRORS = (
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
def save(model: BuiltModel, path: PathName, *, force: Flag = False) -> None:
    """Write a model, whole or not at all, so that `load` opens it on any backend.

    Args:
        model: A built model.
        path: The folder to write. Only an earlier saved model, or an empty folder, is ever replaced.
        force: Also replace the last or the best model of a run, or a model that is damaged beyond recognition.
    """
    runtime = backends.runtime(model)
    runtime.refuse_edits()
    folder = Path(path)
    dtype = portable(runtime.dtype)
    weights = runtime.get_weights()
    # What `load` would refuse must not replace a good model.
    checked_weights(runtime.shapes(), weights, dtype)
    description = {
        "format": FORMAT,
        "format_version": MODEL_FORMAT,
        "dtype": dtype,
        **runtime.plan.saved_spec(),
        "observation_space": space_to_json(runtime.plan.observation_space),
        "action_space": space_to_json(runtime.plan.action_space),
        "metadata": _shareable(runtime.metadata),
        "weights_sha256": _weights_checksum(weights),
    }
    refuse_secrets({"spec": description["spec"]})
    text = json.dumps(
        {**description, "sha256": _description_checksum(description)}, indent=1, allow_nan=False
    )
    with names_as_saved(runtime.plan.built_in):
        read_back = _resolved_spec(description["spec"])
    if _plain_values(read_back) != _plain_values(runtime.plan.spec):
        raise SpecError(
            "the options of a piece would not read back from JSON as they are. Give each an exact type, "
            "such as dict[int, float]."
        )
    _check_replaceable(folder, force)
    with replacing(folder) as draft:
        draft.mkdir()
        (draft / DESCRIPTION).write_text(text, encoding="utf-8")
        write_arrays(draft / WEIGHTS, weights)


def _shareable(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metadata with no secret in the record of the environment."""
    return {key: secrets.without_secrets(x) if key == ENVIRONMENT else x for key, x in metadata.items()}


def refuse_secrets(values: Mapping[str, Any]) -> None:
    """Raise `SpecError` if options that are about to be saved hold a secret."""
    for place in secrets.find_secrets(values, surely=True):
        raise SpecError(
            f"{'.'.join(place)}: is a secret, and options are saved to files that people share. Take this option "
            "out, and read an environment variable where the secret is used."
        )


def _resolved_spec(data: Any) -> ModelSpec:
    """Read a spec without the size limits of `ModelSpec.read`, which one with every default written out may pass."""
    return ModelSpec(**data)


def _plain_values(node: Any) -> Any:
    """Return all that a spec holds, in a form in which a list equals a tuple and a NaN itself."""
    if isinstance(node, type):  # A distribution, whose name has already been found again.
        return None
    if isinstance(node, BaseModel) or is_dataclass(node):
        return _plain_values(vars(node))
    if isinstance(node, Mapping):
        return {key: _plain_values(item) for key, item in node.items()}
    if isinstance(node, list | tuple):
        return list(map(_plain_values, node))
    return "nan" if node != node else node


def _weights_checksum(weights: Mapping[str, Array]) -> str:
    checksum = hashlib.sha256()
    for name in sorted(weights):
        checksum.update(name.encode())
        checksum.update(np.ascontiguousarray(weights[name]).reshape(-1).view(np.uint8).data)
    return checksum.hexdigest()


def _description_checksum(description: Mapping[str, Any]) -> str:
    """Return a checksum of the values alone, which other line ends or another layout leave as it is."""
    plain = json.loads(json.dumps({key: value for key, value in description.items() if key != "sha256"}))
    return hashlib.sha256(json.dumps(plain, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _is_description(file: Path) -> bool:
    """Return whether `file` describes a saved model, even if it is damaged. A user's spec of that name does not."""
    try:
        content = read_bytes(file, MAX_DESCRIPTION_BYTES)
    except (FormatError, MissingFileError):
        return False
    return not content or f'"{FORMAT}"'.encode() in content or b'"weights_sha256"' in content


def _check_replaceable(folder: Path, force: bool) -> None:
    if not os.path.exists(folder):
        return
    if not folder.is_dir():
        raise OverwriteError(f"{folder}: is a file, and a saved model is a folder. Choose another path.")
    ours = {".DS_Store"}
    if force or _is_description(folder / DESCRIPTION):
        ours |= {DESCRIPTION, WEIGHTS}
    if others := sorted(set(os.listdir(folder)) - ours):
        raise OverwriteError(
            f"{folder}: holds {others[0]}, which saving there would delete. Choose another path."
        )
    if folder.resolve() == Path.cwd().resolve():
        raise OverwriteError(
            f"{folder}: is the working folder, which saving would replace. Name a folder inside it."
        )
    place = folder.resolve()
    if not force and place.name in _MODELS_OF_A_RUN and (place.parent / RUN_INFO).exists():
        raise OverwriteError(
            f"{folder}: is a model that a run has saved. To replace it, give --force (in Python, force=True)."
        )


@dataclass
class Saved:
    """A saved model, read with no framework."""

    folder: Path
    plan: Plan
    dtype: str
    metadata: dict[str, Any]
    digest: str
    """The checksum that its weights should have."""


def find_model(path: str | os.PathLike[str]) -> Path:
    """Return the folder of the model that `path` means: itself, or a run's last model."""
    folder = Path(path)
    for candidate in (folder, folder / "model"):
        if os.path.exists(candidate / DESCRIPTION):
            return candidate
    if not os.path.exists(folder):
        raise MissingFileError(f"{folder}: no such model or run.")
    if inner := next(folder.glob(f"seed-*/model/{DESCRIPTION}"), None):
        raise FormatError(
            f"{folder}: holds one run for each seed. Name one of them, such as {inner.parents[1]}."
        )
    raise FormatError(
        f"{folder}: not a saved model, which is a folder with {DESCRIPTION}, nor a run that has saved one."
    )


def describe(path: str | os.PathLike[str]) -> Saved:
    """Read and check the description of the model that `path` means, but not its weights."""
    folder = find_model(path)
    file = folder / DESCRIPTION
    content = read_bytes(file, MAX_DESCRIPTION_BYTES)
    try:
        data = json.loads(content)
        if data["format"] != FORMAT or type(data["format_version"]) is not int or data["format_version"] < 1:
            raise FormatError("it is not the description of a twinrl model.")
        if data["format_version"] > MODEL_FORMAT:
            raise FormatError(
                f"it has format version {data['format_version']}, and this twinrl reads up to {MODEL_FORMAT}. "
                "Upgrade twinrl."
            )
        is_intact = data["sha256"] == _description_checksum(data)
        data = upgrade_description(data)
        spaces = [space_from_json(data[key]) for key in ("observation_space", "action_space")]
        with names_as_saved(data[SAVED_KEY]):
            plan = Plan(_resolved_spec(data["spec"]), *spaces)
        if not is_intact:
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
    except _DAMAGE_ERRORS as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else f"{error!s:.200}"
        raise FormatError(f"{file}: truncated or damaged: {cause}.") from None


def _read(path: str | os.PathLike[str]) -> tuple[Saved, dict[str, Array], bool]:
    """Return the description, the weights, and whether they belong together.

    A run that is still going may swap the folder between the two reads; then both are read again.
    """
    saved = describe(path)
    while True:
        weights = read_arrays(saved.folder / WEIGHTS)
        if _weights_checksum(weights) == saved.digest:
            return saved, weights, True
        before, saved = saved, describe(path)
        if saved.digest == before.digest:
            return saved, weights, False


@checked
def load(
    path: PathName, backend: BackendName | None = None, *, dtype: DTypeLike = None, device: DeviceLike = None
) -> BuiltModel:
    """Return a saved model, in evaluation mode.

    Args:
        path: The model's folder. A run's folder means its last model, and `RUN/best` its best.
        backend: `torch`, `tf`, `jax` or `numpy`, whichever saved it. The default is as in `build`.
        dtype: The model's float type. The default is the saved one.
        device: `cpu` (the default), `gpu`, `gpu:N` or `auto`.
    """
    saved, weights, is_intact = _read(path)
    file = saved.folder / WEIGHTS
    plan = saved.plan
    float_name = float_type(saved.dtype if dtype is None else dtype)

    def check(shapes: Mapping[str, tuple[int, ...]]) -> None:
        try:
            checked_weights(shapes, weights, float_name)
        except InputError as error:
            raise FormatError(f"{file}: {error}") from None

    if not plan.native:  # Before the model is allocated: a damaged spec may describe a huge one.
        check({name: parameter.shape for name, parameter in plan.parameters.items()})
    if not is_intact:
        raise FormatError(
            f"{file}: damaged, or from another model: its checksum is not the one in {DESCRIPTION}."
        )
    model = backends.load(backend).from_plan(plan, {}, float_name, device)
    runtime = backends.runtime(model)
    if plan.native:
        refuse_foreign_weights(runtime, weights)
        check(runtime.shapes())
    runtime.set_weights(weights)
    runtime.metadata.update(saved.metadata)
    return model
