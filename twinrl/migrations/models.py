"""Models of format 1, which releases 1.0 and 1.1 wrote: `model.json`, a `.keras` file's config, a pickle's state."""

import re
from collections.abc import Mapping
from typing import Any

from twinrl.core.secrets import map_values
from twinrl.migrations.fingerprints import MARK
from twinrl.migrations.specs import upgrade_names, upgrade_spec

_UNESCAPED = re.compile(r"(?<!\$)\$\{(?!TWINRL_)")
"""It passes over what a resumed run writes itself, so that a config may be upgraded twice."""


def upgrade_description(description: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the content of a `model.json`, or the config in a `.keras` file, in today's format."""
    if _is_current(description):
        return description
    built_in = upgrade_names(description.get("built_in", ()))
    return {
        **description,
        "spec": upgrade_spec(description["spec"], built_in),
        "built_in": built_in,
        "metadata": _upgrade_metadata(description["metadata"]),
    }


def upgrade_keras_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the config in a `.keras` file in today's format. Format 1 did not say which layers were frozen."""
    if _is_current(config):
        return config
    return {**upgrade_description(config), "trainable": True, "training_settings": {}}


def upgrade_state(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the state of a pickled torch model, or of a NumPy model's runtime, in today's format."""
    if _is_current(state):
        return state
    upgraded = {**state, "metadata": _upgrade_metadata(state["metadata"])}
    if "ops" in state:  # A NumPy model of release 1.0.
        upgraded["dtype"] = state["ops"].dtype
    return upgraded


def upgrade_env(env: Mapping[str, Any]) -> dict[str, Any]:
    """Return the saved config of an environment with every key. Its options named no variables, so they are escaped."""
    literal = {key: map_values(env[key], _escaped) for key in ("options", "wrappers") if key in env}
    return {"vector": None, "info_keys": [], "processes": 0, **env, **literal}


def _escaped(value: Any, _: object) -> Any:
    return _UNESCAPED.sub("$${", value) if isinstance(value, str) else value


def _is_current(model: Mapping[str, Any]) -> bool:
    """Of the files of format 1, only `model.json` gave its version."""
    return bool(model.get("format_version", 1) > 1)


def _upgrade_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    upgraded = dict(metadata)
    if isinstance(metadata.get("environment"), dict):
        upgraded["environment"] = upgrade_env(metadata["environment"])
    match metadata:
        case {"offline_training": {"fingerprint": str(fingerprint)} as training, "log_schema": {**schema}}:
            added = {"time_unit": 1.0, "episodes": 0, "beginning": ""}
            mark = MARK if schema.get("version", 1) == 1 else ""
            upgraded["offline_training"] = added | training | {"fingerprint": mark + fingerprint}
    return upgraded
