"""A saved run can name code, in its config and in its checkpoint. Another user must trust it first."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from twinrl.core.errors import InputError
from twinrl.core.specs.options import spelled
from twinrl.envs import EnvConfig
from twinrl.envs.saved import named_code
from twinrl.training.config.moved import imported_file, present_import
from twinrl.training.config.reading import as_list
from twinrl.training.runs import RunFolder
from twinrl.trust import is_trusted, trust

_NAMING_CODE = ("env", "imports")


def trust_config(saved: Mapping[str, Any]) -> None:
    """Remember that this user runs what a config names, and each of its files by its content, in case it moves."""
    if not _imports(saved) and not _steps_of_env(saved):
        return
    trust(_subject(saved))
    for name in _imports(saved):
        if name.endswith(".py") and os.path.isfile(name):
            trust(_content(name))


def require_trust(
    run: Path, saved: Mapping[str, Any], own: Mapping[str, Any], keeps_imports: bool = True
) -> None:
    """Refuse a run that names code which the user has not agreed to. Nothing is imported.

    Args:
        run: The run's folder.
        saved: Its config, not yet validated.
        own: The `env` and the `imports` that the caller gives, if any. What these name needs no further consent.
        keeps_imports: Whether the run's own `imports` are imported too.
    """
    is_own_run = is_trusted(_subject(saved))
    untrusted = []
    for name in _imports(saved) if keeps_imports else ():
        place = present_import(name, run)
        is_known = (
            is_own_run if place == name else place == imported_file(name) or is_trusted(_content(place))
        )
        if not is_known and not _is_given(name, own):
            untrusted.append(f"import {place}")
    if not is_own_run:
        untrusted += [step for step in _steps_of_env(saved) if step not in _steps_of_env(own)]
    untrusted += _steps_of_calls(RunFolder.untrusted_calls(run))
    if untrusted:
        steps = "".join(f"\n  {each:.300}" for each in untrusted)
        raise InputError(
            f"{run}: you did not start this run here, or it has changed since. Resuming it would:{steps}\n"
            "If you trust this run, give --trust (in Python, trust=True). That is needed only once."
        )


def _steps_of_env(config: Mapping[str, Any]) -> list[str]:
    env = spelled(config, _NAMING_CODE).get("env")
    return [] if env is None else named_code(EnvConfig.of(env))


def _steps_of_calls(calls: Sequence[Any]) -> list[str]:
    """A curriculum calls one method many times, so each is listed once, with its first arguments."""
    steps = []
    for name, count in Counter(call[0] for call in calls).items():
        arguments = next(json.dumps(call[1:3])[1:-1] for call in calls if call[0] == name)
        steps.append(f"call the environment's method {name!r} ({count:,} in all, the first with {arguments})")
    return steps


def _imports(config: Mapping[str, Any]) -> list[str]:
    return [str(name) for name in as_list(spelled(config, _NAMING_CODE).get("imports"))]


def _is_given(name: str, own: Mapping[str, Any]) -> bool:
    """A file that the caller imports takes the place of the run's file of that name."""
    return os.path.basename(name) in map(os.path.basename, _imports(own))


def _subject(config: Mapping[str, Any]) -> Any:
    """The arguments count as well as the names, since they decide what a function does."""
    return {key: spelled(config, _NAMING_CODE).get(key) for key in _NAMING_CODE}


def _content(file: str) -> Any:
    return {"file": hashlib.sha256(Path(file).read_bytes()).hexdigest()}
