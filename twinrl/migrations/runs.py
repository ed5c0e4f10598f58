"""Runs of format 1, which releases 1.0 and 1.1 wrote: `run.json` and `config.json`.

Only `run.json` gives the version. A resumed run replaces its config first, so a kill can leave a config of today's
format beside an old `run.json`. `upgrade_config` therefore does no harm to such a config.
"""

from typing import Any

from twinrl.migrations.fingerprints import MARK
from twinrl.migrations.models import upgrade_env
from twinrl.migrations.specs import upgrade_names, upgrade_part, upgrade_spec

_CQL_OPTIONS = (
    "target", "gamma", "conservative_weight", "reward_burnin", "target_update_rate", "double", "loss",
    "batch_size", "learning_rate", "optimizer", "max_grad_norm",
)  # fmt: skip


def upgrade_info(info: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a `run.json` in today's format. Its `format_version` stays, for the config."""
    if info["format_version"] > 1:
        return info
    listed = info.get("built_in", [])
    return info | {"built_in": upgrade_names(map(str, listed)) if isinstance(listed, list) else listed}


def upgrade_config(config: dict[str, Any], info: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a `config.json` in today's format. `info` is what `upgrade_info` has returned."""
    if info["format_version"] > 1:
        return config
    upgraded = {"compile": False, "threads": "auto"} | config
    if isinstance(config.get("init"), dict):
        upgraded["init"] = {"warm_start": False, "critic_updates": None} | config["init"]
    is_offline = isinstance(config.get("offline_source"), dict)
    upgraded = (_upgrade_offline if is_offline else _upgrade_online)(upgraded, info["built_in"])
    algorithm = upgraded.get("algorithm")
    if isinstance(algorithm, dict) and (is_offline or "replay_size" in algorithm):
        upgraded["algorithm"] = _with_options_of_memory(algorithm, info["built_in"])
    return upgraded


def _with_options_of_memory(algorithm: dict[str, Any], built_in: list[str]) -> dict[str, Any]:
    """Of the replay algorithms, only DQN had them."""
    upgraded = {"sequence_length": 8, "burn_in": 4} | algorithm
    name = str(algorithm.get("type"))
    is_built_in = name.startswith("twinrl.") or f"algorithm {name}" in built_in
    if is_built_in and isinstance(algorithm.get("critic"), dict):
        upgraded["critic"] = {"memory": None} | algorithm["critic"]
    return upgraded


def _upgrade_online(config: dict[str, Any], built_in: list[str]) -> dict[str, Any]:
    """Whatever was edited by hand into a short form is left to the reader."""
    upgraded = {"tuned": False} | config
    if isinstance(config.get("env"), dict):
        upgraded["env"] = upgrade_env(config["env"])
    if isinstance(config.get("algorithm"), dict):
        has_replay = "replay_size" in config["algorithm"]  # It may be a user's own algorithm.
        added = {"self_play": False} | ({"hindsight": False} if has_replay else {})
        upgraded["algorithm"] = added | upgrade_part(config["algorithm"], "algorithm", built_in)
    if isinstance(config.get("evaluation"), dict):
        upgraded["evaluation"] = {"opponent": None} | config["evaluation"]
    if isinstance(config.get("model"), dict):
        upgraded["model"] = upgrade_spec(config["model"], built_in)
    return upgraded


def _upgrade_offline(config: dict[str, Any], built_in: list[str]) -> dict[str, Any]:
    upgraded: dict[str, Any] = {"imports": [], "action_bounds": None, "time_unit": 1.0} | config
    if "algorithm" not in config:  # The built-in cql had no name, and its options stood at the top level.
        options = {name: upgraded.pop(name) for name in _CQL_OPTIONS if name in config}
        upgraded["algorithm"] = {"type": "cql" if "algorithm cql" in built_in else "twinrl.cql", **options}
    source = dict(config["offline_source"])
    if source.pop("reading_version", 1) == 1:
        source["fingerprint"] = MARK + str(source.get("fingerprint"))
    return upgraded | {"offline_source": source}
