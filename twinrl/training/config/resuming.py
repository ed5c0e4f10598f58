"""What a run goes on with, whether it learns from environments or from a log: its config, and its saved model."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from twinrl import storage
from twinrl.core.errors import InputError, MissingFileError
from twinrl.core.specs.options import written_values
from twinrl.training.config.assignments import Assignment
from twinrl.training.config.merging import over
from twinrl.training.config.reading import TrainingConfig, naming_file, with_present_imports
from twinrl.training.config.trusting import require_trust
from twinrl.training.runs import RunFolder
from twinrl.training.runs.folder import CONFIG_NAME, MODEL_NAME

Folder: TypeAlias = str | os.PathLike[str]
Config = TypeVar("Config", bound=TrainingConfig)

LOG_SOURCE = "offline_source"
"""The entry of a saved config that says which log the run learns from."""


def is_offline_run(run: Folder) -> bool:
    """Return whether the run in this folder learns from a log."""
    return isinstance(RunFolder.read_config(run).get(LOG_SOURCE), dict)


def resumed_config(
    kind: type[Config],
    run: Folder,
    given: Config | None,
    flags: Mapping[str, Any],
    assignments: Sequence[Assignment],
    trust: bool,
) -> Config:
    """Return the config to resume a run with. One that would change the run's course is refused.

    Whatever the caller leaves out is as the run began, whatever today's defaults are.

    Args:
        kind: The class of the config.
        run: The run's folder.
        given: The config, if the caller has given it again. It already holds the flags and the assignments.
        flags: As in `TrainingConfig.load`. Likewise `assignments`.
        trust: Whether to run the code that the run names, even if it is not the user's own.
    """
    written = _saved_values(kind, run)
    with RunFolder.saved_names(run), naming_file(str(Path(run) / CONFIG_NAME)):
        if not trust:  # Validating a config imports what it names.
            own = flags if given is None else written_values(given)
            require_trust(Path(run), written, own, keeps_imports=given is None)
        if given is None:
            present = with_present_imports(written, Path(run))
            _refuse_missing_imports(present, run)
            given = kind.load(present, flags, assignments)
        saved = kind.load(written | {"imports": []}, {})
        changes = {name: over(getattr(saved, name), x) for name, x in written_values(given).items()}
        if given.model is None:
            changes.pop("model", None)
        # What is `auto` was settled when the run began.
        settled = [name for name in ("compile", "threads") if changes.get(name) == "auto"]
        for name in ("hindsight", "self_play"):
            if getattr(changes.get("algorithm"), name, None) == "auto" and name in written["algorithm"]:
                changes["algorithm"] = changes["algorithm"].replace(**{name: written["algorithm"][name]})
        config = saved.replace(**{name: x for name, x in changes.items() if name not in settled})
        require_same(config.course(), saved.course(), run)
    return config


def require_same(given: Mapping[str, Any], saved: Mapping[str, Any], run: Folder) -> None:
    """Refuse to resume `run` if one of the `given` settings is not the `saved` one."""
    for name, value in given.items():
        if value != saved[name]:
            raise InputError(
                f"{os.fspath(run)}: was started with another {name}. To change it, start a new run with `init`."
            )


def has_started(run: Folder | None) -> bool:
    """Return whether there is a run to resume that has a checkpoint, and so needs no first weights."""
    return run is not None and RunFolder.has_checkpoint(run)


def saved_model(run: Folder | None) -> storage.Saved | None:
    """Return the description of the last model of the run to resume, if there is one."""
    path = Path(run or "") / MODEL_NAME
    return storage.describe(path) if has_started(run) and path.exists() else None


def _saved_values(kind: type[TrainingConfig], run: Folder) -> dict[str, Any]:
    is_for_logs = "log" in kind.model_fields
    if is_offline_run(run) and not is_for_logs:
        raise InputError(f"{os.fspath(run)}: this run learns from a log. Use twinrl.offline.train.")
    if is_for_logs and not is_offline_run(run):
        raise InputError(f"{os.fspath(run)}: this run did not learn from a log. Use twinrl train --resume.")
    return {key: value for key, value in RunFolder.read_config(run).items() if key != LOG_SOURCE}


def _refuse_missing_imports(saved: Mapping[str, Any], run: Folder) -> None:
    for name in saved["imports"]:
        if name.endswith(".py") and not os.path.isfile(name):
            raise MissingFileError(
                f"{os.fspath(run)}: imports {name}, which is no longer there. "
                "Import it from its new place (--import FILE)."
            )
