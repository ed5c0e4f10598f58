"""The config that an online run goes on with."""

import os
import sys
from pathlib import Path
from typing import Any

from twinrl.core.errors import InputError, MissingFileError, SpecError
from twinrl.core.model.spec import ModelSpec
from twinrl.envs.config import FROM_METHOD
from twinrl.training.config import RunConfig, read_config
from twinrl.training.runs import RunFolder
from twinrl.training.runs.folder import CONFIG_NAME

_FIXED = ("env", "algorithm", "model", "seed", "dtype")


def read_saved_config(run: str | os.PathLike[str], **overrides: Any) -> RunConfig:
    """A file that the run imports may have moved, if the caller has imported it from its new place."""
    saved = _online_config(run)
    if isinstance(saved.get("imports"), list):
        saved["imports"] = [_present_place(name, run) for name in saved["imports"]]
    try:
        return read_config(saved, **overrides)
    except SpecError as error:
        raise SpecError(f"{Path(run) / CONFIG_NAME}: {error}") from None


def check_unchanged(config: RunConfig, run: str | os.PathLike[str]) -> None:
    saved, given = _online_config(run), config.to_dict()
    if isinstance(saved["env"], dict):  # These change how an environment is made, and not what it does.
        saved["env"] |= {key: given["env"][key] for key in ("factory", "processes")}
    try:
        earlier = RunConfig.read(saved).to_dict()
    except SpecError as error:
        raise SpecError(f"{os.fspath(run)}: its saved config does not fit this one: {error}") from None
    for name in _FIXED:
        if earlier[name] != given[name]:
            raise InputError(
                f"{os.fspath(run)}: was started with another {name}. To change it, start a new run with `init`."
            )


def began_with_mask_method(run: str | os.PathLike[str]) -> bool:
    """Return whether the run takes its masks from `action_masks()`. One that does has recorded so."""
    env = _online_config(run)["env"]
    return isinstance(env, dict) and env.get("masks") == FROM_METHOD


def began_with_model(run: str | os.PathLike[str], spec: ModelSpec) -> bool:
    """Return whether `spec`, a resolved one, is that of the run's model."""
    try:
        return ModelSpec.read(dict(_online_config(run)["model"])).to_dict() == spec.to_dict()
    except (KeyError, TypeError, ValueError, SpecError):
        return False  # `check_unchanged` reports a damaged config.


def _online_config(run: str | os.PathLike[str]) -> dict[str, Any]:
    if "env" not in (saved := RunFolder.read_config(run)):
        raise InputError(
            f"{os.fspath(run)}: its config names no env. If it learns from a log, use twinrl.offline.train."
        )
    return saved


def _present_place(name: Any, run: str | os.PathLike[str]) -> Any:
    if not (isinstance(name, str) and name.endswith(".py")) or os.path.isfile(name):
        return name
    if file := getattr(sys.modules.get(Path(name).stem), "__file__", None):
        return file
    raise MissingFileError(
        f"{os.fspath(run)}: imports {name}, which is no longer there. Import it from its new place (--import FILE)."
    )
