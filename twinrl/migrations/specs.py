"""The specs in files of format 1, and what their names meant."""

from collections.abc import Collection, Iterable
from typing import Any

# No user's piece could have these names, so a file did not list them. They are all the names of release 1.0, and
# those of the aux outputs.
_UNLISTED_NAMES = {
    "algorithm": "dqn ppo sac",
    "aux output": "dense features",
    "distribution": "bernoulli beta categorical deterministic diag_gaussian diagonal_gaussian gaussian "
    "multi_categorical normal squashed_gaussian",
    "encoder": "cnn mlp multi_input rllib set stack",
    "head": "actor_critic parametric_q policy q routed",
    "layer": "activation average_pool avg_pool avg_pool2d batch_norm conv conv2d dense dropout embedding flatten "
    "layer_norm max_pool max_pool2d residual scale_features",
    "memory": "gru gtrxl lstm",
    "preprocessor": "normalise normalize scale_features",
}
UNLISTED = tuple(f"{kind} {name}" for kind, names in _UNLISTED_NAMES.items() for name in names.split())

_ADDED_TO_A_SPEC: dict[str, Any] = {
    "privileged": [],
    "aux": {},
    "normalize_extras": False,
    "scale_values": False,
}
_POLICY = {"norm_epsilon": 1e-5, "candidates_key": None, "candidate_encoder": None}
_Q = {"norm_epsilon": 1e-5, "norm_last": False, "quantiles": None}
_ADDED_IN_1_1: dict[str, dict[str, Any]] = {
    "algorithm ppo": {"noise_color": 0.0},
    "algorithm sac": {"noise_color": 0.0},
    "distribution gaussian": {"rescale": False},
    "distribution squashed_gaussian": {"bounds": None, "squash_mode": True},
    "encoder multi_input": {"share": []},
    "encoder set": {"attention": None},
    "head actor_critic": _POLICY,
    "head parametric_q": _Q,
    "head policy": _POLICY,
    "head q": _Q,
    "memory gru": {"scale_actions": False},
    "memory gtrxl": {"scale_actions": False, "norm_epsilon": 1e-5, "zero_padding": False},
    "memory lstm": {"scale_actions": False},
    "preprocessor normalize": {"one_hot": False},
}
"""The options that each part has gained, with the values at which it does what it did without them."""

ADDED_IN_2_0: dict[str, dict[str, Any]] = {
    "encoder set": {"with_length": False},
    "head actor_critic": {"candidate_attention": None, "candidates": {}},
    "head critic": {"input_norm": False},
    "head parametric_q": {"candidate_attention": None},
    "head policy": {"candidate_attention": None, "candidates": {}},
    "layer conv1d": {"dilation": 1, "groups": 1},
    "layer conv2d": {"dilation": [1, 1], "groups": 1},
    "layer dense": {"flatten": True},
    "layer embedding": {"count": None},
    "layer residual": {"shortcut": []},
    "memory gru": {"clip_actions": True},
    "memory gtrxl": {"clip_actions": True},
    "memory lstm": {"clip_actions": True},
    "preprocessor normalize": {"clip_from_start": True},
}
"""Likewise. At its default, that of `normalize` would change what the part does."""

_KIND_UNDER = {
    "box_distribution": "distribution",
    "candidate_encoder": "encoder",
    "critic": "spec",
    "curiosity": "spec",
    "distribution": "distribution",
    "element": "encoder",
    "encoder": "encoder",
    "head": "head",
    "inputs": "encoder",
    "layers": "layer",
    "memory": "memory",
    "preprocessors": "preprocessor",
    "routes": "head",
}
"""The keys that hold such parts, at any depth. A `spec` stands for any options that have no type."""


def upgrade_names(listed: Iterable[str]) -> list[str]:
    """Return all the names that meant twinrl's parts in a file which `listed` these."""
    return sorted({*UNLISTED, *listed})


def upgrade_spec(spec: dict[str, Any], built_in: Collection[str]) -> dict[str, Any]:
    """Return a resolved spec with every option that it relied on written out. `built_in` is from `upgrade_names`."""
    return _ADDED_TO_A_SPEC | _upgrade_inner_parts(spec, built_in)


def upgrade_part(entry: Any, kind: str, built_in: Collection[str]) -> Any:
    """Return a resolved part of this `kind`, or a list or a mapping of some, with every option written out."""
    if isinstance(entry, list):
        return [upgrade_part(each, kind, built_in) for each in entry]
    if not isinstance(entry, dict):
        return entry
    if kind == "spec":
        return _upgrade_inner_parts(entry, built_in)
    if not isinstance(entry.get("type"), str):
        return {key: upgrade_part(each, kind, built_in) for key, each in entry.items()}
    name = f"{kind} {entry['type']}"
    if name not in built_in:  # A user's own piece.
        return entry
    return _ADDED_IN_1_1.get(name, {}) | ADDED_IN_2_0.get(name, {}) | _upgrade_inner_parts(entry, built_in)


def _upgrade_inner_parts(options: dict[str, Any], built_in: Collection[str]) -> dict[str, Any]:
    return {
        key: upgrade_part(value, _KIND_UNDER[key], built_in) if key in _KIND_UNDER else value
        for key, value in options.items()
    }
