"""The config that an online run goes on with."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from twinrl.core.errors import InputError, MissingFileError, SpecError
from twinrl.envs.config import FROM_METHOD
from twinrl.training.assignments import Assignment
from twinrl.training.config import RunConfig, read_config
from twinrl.training.config_files import with_released_start
from twinrl.training.runs import RunFolder
from twinrl.training.runs.folder import CONFIG_NAME


def read_saved_config(
    run: str | os.PathLike[str], assignments: Sequence[Assignment] = (), **overrides: Any
) -> RunConfig:
    """Return the run's own config.

    A file that it imports may have moved, if the caller has imported it from its new place.
    """
    saved = with_present_imports(_online_config(run), run)
    try:
        with RunFolder.saved_names(run):
            return read_config(saved, assignments, **overrides)
    except SpecError as error:
        raise SpecError(f"{Path(run) / CONFIG_NAME}: {error}") from None


def as_it_began(config: RunConfig, run: str | os.PathLike[str]) -> RunConfig:
    """Return the config to resume `run` with. One that would change the run's course is refused.

    What the config leaves open is as the run began, whatever today's defaults are: its masks, model and start.
    """
    saved = _saved_config(run, config)
    if config.env.masks and saved.env.masks == FROM_METHOD:
        config = config.replace(env=config.env.replace(masks=FROM_METHOD))
    if "compile" not in config.model_fields_set:
        config = config.replace(compile=saved.compile)
    _require_same(("env", "seed", "dtype", "compile"), config, saved, run)
    if config.algorithm.type != saved.algorithm.type:
        _require_same(("algorithm",), config, saved, run)
    return config.replace(model=config.model or saved.model).with_start_of(saved)


def check_same_course(config: RunConfig, run: str | os.PathLike[str]) -> None:
    """Refuse a config whose algorithm or model, with every default filled in, is not the run's."""
    _require_same(("algorithm", "model"), config, _saved_config(run, config), run)


def _saved_config(run: str | os.PathLike[str], given: RunConfig) -> RunConfig:
    saved = _online_config(run)
    if isinstance(saved["env"], dict):  # These change how an environment is made, and not what it does.
        saved["env"] |= {key: given.env.to_dict()[key] for key in ("factory", "processes")}
    try:
        with RunFolder.saved_names(run):
            return RunConfig.read(saved)
    except SpecError as error:
        raise SpecError(f"{os.fspath(run)}: its saved config does not fit this one: {error}") from None


def _require_same(
    names: Sequence[str], given: RunConfig, saved: RunConfig, run: str | os.PathLike[str]
) -> None:
    given_values, saved_values = given.to_dict(), saved.to_dict()
    for name in names:
        if given_values[name] != saved_values[name]:
            raise InputError(
                f"{os.fspath(run)}: was started with another {name}. To change it, start a new run with `init`."
            )


def _online_config(run: str | os.PathLike[str]) -> dict[str, Any]:
    saved = with_released_start(RunFolder.read_config(run))
    if "env" not in saved:
        raise InputError(
            f"{os.fspath(run)}: its config names no env. If it learns from a log, use twinrl.offline.train."
        )
    return saved


def with_present_imports(saved: dict[str, Any], run: str | os.PathLike[str]) -> dict[str, Any]:
    """Return a run's saved config, with each file that it imports at the place where that is now."""
    if not isinstance(saved.get("imports"), list):
        return saved
    return saved | {"imports": [_present_place(name, run) for name in saved["imports"]]}


def _present_place(name: Any, run: str | os.PathLike[str]) -> Any:
    if not (isinstance(name, str) and name.endswith(".py")) or os.path.isfile(name):
        return name
    if file := getattr(sys.modules.get(Path(name).stem), "__file__", None):
        return file
    raise MissingFileError(
        f"{os.fspath(run)}: imports {name}, which is no longer there. Import it from its new place (--import FILE)."
    )
