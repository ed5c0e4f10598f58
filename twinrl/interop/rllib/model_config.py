"""Translate an RLlib model config into a spec."""

import re
from collections.abc import Mapping
from typing import Any

from twinrl.core.errors import InputTypeError, SpecError, closest, suggest

_INITIALIZED = (
    "fcnet_weights", "fcnet_bias", "conv_kernel", "conv_bias", "conv_transpose_kernel", "conv_transpose_bias",
    "post_fcnet_weights", "post_fcnet_bias", "lstm_weights", "lstm_bias",
)  # fmt: skip
_MODEL_DEFAULTS: dict[str, Any] = {
    "fcnet_hiddens": [256, 256],
    "fcnet_activation": "tanh",
    "conv_filters": None,
    "conv_activation": "relu",
    "post_fcnet_hiddens": [],
    "post_fcnet_activation": "relu",
    "free_log_std": False,
    "log_std_clip_param": 20.0,
    "no_final_linear": False,
    "vf_share_layers": True,
    "use_lstm": False,
    "lstm_cell_size": 256,
    "lstm_use_prev_action": False,
    "lstm_use_prev_reward": False,
    "lstm_use_prev_action_reward": -1,
    "use_attention": False,
    "attention_num_transformer_units": 1,
    "attention_dim": 64,
    "attention_num_heads": 1,
    "attention_head_dim": 32,
    "attention_memory_inference": 50,
    "attention_memory_training": 50,
    "attention_position_wise_mlp_dim": 32,
    "attention_init_gru_gate_bias": 2.0,
    "attention_use_n_prev_actions": 0,
    "attention_use_n_prev_rewards": 0,
    "custom_model": None,
    "custom_model_config": {},
    "custom_action_dist": None,
    "custom_preprocessor": None,
    **{f"{part}_initializer{suffix}": None for part in _INITIALIZED for suffix in ("", "_config")},
    "max_seq_len": 20,
    "always_check_shapes": False,
    "framestack": True,
    "dim": 84,
    "grayscale": False,
    "zero_mean": True,
    "encoder_latent_dim": None,
    "_time_major": False,
    "_use_default_native_models": -1,
    "_disable_preprocessor_api": False,
    "_disable_action_flattening": False,
    # Earlier versions of Ray have these too.
    "custom_options": {},
    "state_shape": None,
    "num_framestacks": "auto",
    "squash_to_range": False,
    "channel_major": False,
}
_DQN_DEFAULTS: dict[str, Any] = {
    "hiddens": [256],
    "dueling": True,
    "num_atoms": 1,
    "noisy": False,
    "sigma0": 0.5,
    "v_min": -10.0,
    "v_max": 10.0,
    "add_layer_norm": False,
}
DEFAULTS = _MODEL_DEFAULTS | _DQN_DEFAULTS
"""What RLlib takes for a key that a config leaves out."""
_NEW_STACK_KEYS = (
    r"(head_fcnet|fusionnet|fcnet_kernel|lstm_kernel)_\w+|\w+_initializer_kwargs|fcnet_use_layernorm"
)
_ALIASES = {"q_hiddens": "hiddens", "use_noisy": "noisy"}
# Where one of these is set and not read, the network is still the one that RLlib would build.
_HARMLESS = (
    "max_seq_len",  # A setting of training.
    "always_check_shapes|_disable_",  # twinrl always checks shapes, and never flattens a space.
    "_use_default_native_models",  # It picked between two implementations of one network.
    "lstm_(cell|use)|attention_",  # That memory is off.
    "custom_model_config|custom_options",  # There is no custom model.
    "free_log_std|log_std_clip_param",  # The head has no Gaussian of twinrl's own.
    "vf_share_layers",  # A Q head has no separate value network.
    "no_final_linear",  # Memory, or DQN's hidden layers, bring their own output layer.
)


def _as_plain(value: object) -> object:
    """Return a tuple or a NumPy value as the list or the number that YAML would give."""
    if isinstance(value, tuple):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


class _Config:
    """Gives RLlib's default for what is left out, and knows which keys have been read."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.given: dict[str, Any] = {}
        self.read: set[str] = set()
        # An algorithm's config has the model's keys under `model`, and DQN's beside it.
        nested = config["model"] if isinstance(config.get("model"), Mapping) else {}
        top_level = [(key, value) for key, value in config.items() if value is not nested]
        for written_key, written_value in [*nested.items(), *top_level]:
            key = _ALIASES.get(written_key, written_key)
            value = _as_plain(written_value)
            if key in self.given and self.given[key] != value:
                raise SpecError(f"RLlib config: {key} is given twice, with different values.")
            self.given[key] = value

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        default = DEFAULTS[key]
        value = self.given.get(key, default)
        if isinstance(default, bool) and value not in (True, False, None):
            raise SpecError(f"RLlib config: {key}: expected True or False, got {value!r}.")
        if key.endswith("_config") and not isinstance(value or {}, Mapping):
            raise SpecError(f"RLlib config: {key}: expected a dict, got {value!r}.")
        return value

    def initializer(self, part: str, key: str) -> dict[str, Any]:
        """Return `{key: initialiser}` for the torch or Keras initialiser of `part`, or nothing if it has none."""
        if (name := self[f"{part}_initializer"]) is None:
            return {}
        settings = self[f"{part}_initializer_config"] or {}
        if set(settings) - {"gain"}:
            raise SpecError(
                f"RLlib config: {part}_initializer_config: only `gain` can be honoured, got {settings}."
            )
        class_name = str(getattr(name, "__name__", name))
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", class_name).strip("_")
        if words.lower() in ("uniform", "normal", "constant"):
            raise SpecError(
                f"RLlib config: {part}_initializer: {words} means one thing in torch and another in Keras. "
                "Remove it, and set `init` in the spec."
            )
        return {key: {"type": words, **settings}}

    def refuse_unread(self) -> None:
        """Refuse each key that was set and not read, unless it would not change RLlib's network either."""
        refused = []
        for key, value in self.given.items():
            if re.fullmatch(_NEW_STACK_KEYS, str(key)):
                refused.append(f"{key} is a key of RLlib's new API stack, which is not translated.")
            elif key not in DEFAULTS:
                hint = f" {suggest(key, DEFAULTS)}" if closest(key, DEFAULTS) else ""
                refused.append(f"{key} is not a key of a model config.{hint}")
            elif key not in self.read and value != DEFAULTS[key] and not re.match("|".join(_HARMLESS), key):
                refused.append(f"{key}: {value!r} cannot be honoured.")
        if refused:
            raise SpecError(f"RLlib config: {' '.join(refused)} Remove what you can do without.")


def translate(source: Mapping[str, Any]) -> dict[str, Any]:
    """Return the spec for an RLlib model config, as a mapping. Any of DQN's keys makes the head a Q head."""
    if not isinstance(source, Mapping):
        raise InputTypeError(f"expected an RLlib model config, which is a dict, got {type(source).__name__}.")
    config = _Config(source)
    spec: dict[str, Any] = {"encoder": _encoder(config), "memory": _memory(config)}
    if _DQN_DEFAULTS.keys() & config.given.keys():
        spec["head"] = _q_head(config)
    else:
        spec["head"] = _actor_critic(config, spec["memory"] is not None)
        # RLlib's value always reads the memory, whatever `vf_share_layers` says.
        is_shared = config["vf_share_layers"] or spec["memory"] is not None
        spec["value_tower"] = "shared" if is_shared else "separate"
    if spec["memory"] is None and not spec["head"].get("hidden") and config["no_final_linear"]:
        spec["head"]["output_layer"] = False
    if config["custom_preprocessor"] is not None:
        spec["preprocessors"] = [config["custom_preprocessor"]]
    if config.given.get("lstm_use_prev_action_reward") is False:  # That was its default, before -1.
        config.read.add("lstm_use_prev_action_reward")
    config.refuse_unread()
    return spec


def _encoder(config: _Config) -> dict[str, Any]:
    if config["custom_model"] is not None:
        options = config["custom_model_config"] or config["custom_options"] or {}
        if "type" in options:
            raise SpecError(
                "RLlib config: custom_model_config: `type` names the encoder. Rename that option."
            )
        return {**options, "type": config["custom_model"]}
    keys = ["fcnet_hiddens", "fcnet_activation", "conv_filters", "conv_activation", "post_fcnet_hiddens"]
    encoder = {"type": "rllib", **{key: config[key] for key in keys}}
    if "post_fcnet_activation" in config.given:
        encoder["post_fcnet_activation"] = config["post_fcnet_activation"] or "linear"
    encoder |= config.initializer("fcnet_weights", "fcnet_init")
    encoder |= config.initializer("conv_kernel", "conv_init")
    encoder |= config.initializer("post_fcnet_weights", "post_fcnet_init")
    return encoder


def _memory(config: _Config) -> dict[str, Any] | None:
    if config["use_lstm"] and config["use_attention"]:
        raise SpecError("RLlib config: use_lstm and use_attention cannot both be set.")
    if config["use_lstm"]:
        return _lstm(config)
    if config["use_attention"]:
        return _gtrxl(config)
    return None


def _lstm(config: _Config) -> dict[str, Any]:
    both = config["lstm_use_prev_action_reward"] is True
    return {
        "type": "lstm",
        "size": config["lstm_cell_size"],
        "prev_actions": 1 if config["lstm_use_prev_action"] or both else 0,
        "prev_rewards": 1 if config["lstm_use_prev_reward"] or both else 0,
        **config.initializer("lstm_weights", "init"),
    }


def _gtrxl(config: _Config) -> dict[str, Any]:
    acting_window = config["attention_memory_inference"]
    training_window = config["attention_memory_training"]
    if acting_window != training_window:
        raise SpecError(
            f"RLlib config: attention_memory_inference is {acting_window} and attention_memory_training is "
            f"{training_window}. twinrl acts and trains with one window, so make them equal."
        )
    return {
        "type": "gtrxl",
        "window": acting_window,
        "layers": config["attention_num_transformer_units"],
        "size": config["attention_dim"],
        "heads": config["attention_num_heads"],
        "head_size": config["attention_head_dim"],
        "mlp_size": config["attention_position_wise_mlp_dim"],
        "gate_bias": config["attention_init_gru_gate_bias"],
        "prev_actions": config["attention_use_n_prev_actions"],
        "prev_rewards": config["attention_use_n_prev_rewards"],
    }


def _actor_critic(config: _Config, has_memory: bool) -> dict[str, Any]:
    init = "glorot_uniform" if has_memory else {"type": "normc", "gain": 0.01}
    head = {"type": "actor_critic", "output_init": init, "value_init": init}
    if config["custom_action_dist"] is not None:
        return {**head, "distribution": config["custom_action_dist"]}
    limit = config["log_std_clip_param"]
    log_std = "free" if config["free_log_std"] else "network"
    if not isinstance(limit, int | float):
        raise SpecError(f"RLlib config: log_std_clip_param: expected a number, got {limit!r}.")
    bounds = {"min_log_std": -min(limit, 1e30), "max_log_std": min(limit, 1e30)}
    return {
        **head,
        "box_distribution": {"type": "gaussian", "log_std": log_std, **bounds},
    }


def _q_head(config: _Config) -> dict[str, Any]:
    same = {key: config[key] for key in ("dueling", "num_atoms", "noisy", "sigma0", "v_min", "v_max")}
    head = {"type": "q", "hidden": config["hiddens"] or [], "layer_norm": config["add_layer_norm"], **same}
    return head if same["noisy"] else {**head, "init": "glorot_uniform"}
