"""`${NAME}` in the options of an environment and of its wrappers.

A config keeps its references, and so do the files that it is saved to. They are filled in as an environment is made.
"""

import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from twinrl.core import secrets
from twinrl.core.errors import SpecError
from twinrl.envs.config import EnvConfig

_as_written: dict[str, dict[str, Any]] = {}
"""The options that this process has taken secrets out of, by the JSON of what was left."""


def without_secrets(config: EnvConfig) -> EnvConfig:
    """Return the config as it may be saved, with a reference in place of each secret that it spells out."""

    def take_out(options: Mapping[str, Any], place: secrets.Place) -> Any:
        rest = secrets.without_secrets(options, place)
        if rest != options:
            _as_written[json.dumps([config.name, rest], sort_keys=True)] = dict(options)
        return rest

    return _map_options(config, take_out)


def with_values(config: EnvConfig) -> EnvConfig:
    """Return the config with the value of each variable in place of its reference."""

    def fill_in(options: Mapping[str, Any], _: secrets.Place) -> Any:
        if not all(name in os.environ for name in secrets.variables_in(options)):
            options = _as_written.get(json.dumps([config.name, options], sort_keys=True), options)
        filled = secrets.map_values(options, _filled)
        secrets.hide_from_messages(*secrets.find_secrets(filled).values())
        return filled

    return _map_options(config, fill_in)


def without_sources(config: EnvConfig) -> EnvConfig:
    """Return a config that is the same whether a secret is spelled out, or comes from a variable of any name."""

    def blank(value: Any, _: secrets.Place) -> Any:
        return secrets.REFERENCE.sub("${", value) if isinstance(value, str) else value

    return _map_options(without_secrets(config), lambda options, _: secrets.map_values(options, blank))


def _filled(value: Any, place: secrets.Place) -> Any:
    def look_up(reference: re.Match[str]) -> str:
        name = reference["name"]
        if name is None:
            return "${"
        if name not in os.environ:
            raise SpecError(
                f"env: the option {'.'.join(place)} takes its value from the environment variable {name}, which is "
                "not set. Set it, or give a config with the value. For the characters ${ themselves, write $${."
            )
        if secrets.is_secret_name(name):
            secrets.hide_from_messages(os.environ[name])
        return os.environ[name]

    return secrets.REFERENCE.sub(look_up, value) if isinstance(value, str) else value


def _map_options(config: EnvConfig, change: Callable[[Mapping[str, Any], secrets.Place], Any]) -> EnvConfig:
    """Return the config with `change(options, place)` for its own options, and for those of each wrapper."""
    wrappers = tuple(
        wrapper.replace(options=change(wrapper.options, ("wrappers", str(index))))
        for index, wrapper in enumerate(config.wrappers)
    )
    changes = {"options": change(config.options, ()), "wrappers": wrappers}
    return config.replace(**{name: x for name, x in changes.items() if x != getattr(config, name)})
