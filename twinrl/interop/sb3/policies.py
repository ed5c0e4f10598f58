"""Stable-Baselines3's policy networks, as a spec and canonical weights."""

from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import UnsupportedError
from twinrl.core.graph.activations import SPELLINGS
from twinrl.core.ops import Array
from twinrl.interop import pickles
from twinrl.interop.pickles import Record
from twinrl.interop.sb3.features import ImportedEncoder, WeightTransfer, import_extractor
from twinrl.interop.sb3.spaces import AgentSpaces
from twinrl.interop.source_weights import reorder

_EXTRACTORS = {
    f"stable_baselines3.common.torch_layers.{name}"
    for name in ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
}
# The known settings. Those that are not read here show in the weights' shapes, or matter only in training.
_SETTINGS = {
    "activation_fn", "clip_mean", "device", "enable_critic_lstm", "features_extractor_class",
    "features_extractor_kwargs", "full_std", "log_std_init", "lstm_hidden_size", "lstm_kwargs", "n_critics",
    "n_lstm_layers", "n_quantiles", "net_arch", "normalize_images", "optimizer_class", "optimizer_kwargs", "ortho_init",
    "sde_net_arch", "share_features_extractor", "shared_lstm", "squash_output", "use_expln", "use_sde",
}  # fmt: skip
_NO_TARGET = "The target network and epsilon-greedy exploration are not carried over."
_NO_SDE = (
    "State-dependent exploration is not carried over. Deterministic actions are exact; sampled ones get plain "
    "Gaussian noise, at the mean of the saved log-stds."
)


class PolicyImporter:
    """Each public method returns a spec, and leaves the weights for it in `transfer`.

    Args:
        weights: The policy's weights, by their torch names.
        settings: The agent's `policy_kwargs`.
        agent_spaces: The agent's spaces, and the model's.

    Attributes:
        notes: What has not been carried over.
    """

    def __init__(
        self, weights: dict[str, Array], settings: dict[str, Any], agent_spaces: AgentSpaces
    ) -> None:
        self.transfer = WeightTransfer(weights)
        self.notes: list[str] = []
        self._settings = settings
        self._spaces = agent_spaces
        extractor = settings.get("features_extractor_class")
        if extractor is not None and not (isinstance(extractor, Record) and extractor.name in _EXTRACTORS):
            raise UnsupportedError(
                f"the custom feature extractor {_name(extractor)} cannot be imported: its code is not in the file. "
                "Write it as a twinrl encoder, and move its weights with twinrl.set_weights."
            )
        if unknown := sorted(set(map(str, settings)) - _SETTINGS):
            raise UnsupportedError(
                f"the policy setting {unknown[0]} is unknown, so its effect cannot be carried over."
            )

    def dqn(self) -> dict[str, Any]:
        """Import the online Q-network of DQN."""
        encoder = self._encoder("q_net.features_extractor")
        hidden = self._mlp(self.transfer.linears("q_net.q_net"), "head.q", encoder.order)
        self.transfer.drop("q_net_target.")
        self.notes.append(_NO_TARGET)
        head = {"type": "q", "hidden": hidden, "activation": self._activation(default="relu")}
        return {"encoder": encoder.spec, "head": head}

    def qr_dqn(self) -> dict[str, Any]:
        """Import the online quantile network of QR-DQN."""
        transfer = self.transfer
        encoder = self._encoder("quantile_net.features_extractor")
        hidden = self._mlp(transfer.linears("quantile_net.quantile_net"), "head.q", encoder.order)
        # Its outputs are `[quantiles, actions]`, and twinrl's `[actions, quantiles]`.
        outputs = np.arange(len(transfer.weights["head.q.output.bias"]))
        by_action = outputs.reshape(-1, spaces.flatdim(self._spaces.actions)).T
        for name in ("head.q.output.kernel", "head.q.output.bias"):
            transfer.weights[name] = transfer.weights[name][..., by_action.ravel()]
        transfer.drop("quantile_net_target.")
        self.notes.append(_NO_TARGET)
        head = {"type": "q", "hidden": hidden, "activation": self._activation(default="relu")}
        return {"encoder": encoder.spec, "head": head | {"quantiles": by_action.shape[1]}}

    def td3(self) -> dict[str, Any]:
        """Import the actor of TD3 or DDPG."""
        encoder = self._encoder("actor.features_extractor")
        head = {
            "type": "policy",
            "hidden": self._mlp(self.transfer.linears("actor.mu"), "head.policy", encoder.order),
            "activation": self._activation(default="relu"),
            "distribution": "squashed_deterministic",
        }
        self.transfer.drop("actor_target.", "critic.", "critic_target.")
        self.notes.append("The critics, the targets and the action noise are not carried over.")
        return {"encoder": encoder.spec, "head": head}

    def sac(self) -> dict[str, Any]:
        """Import the actor of SAC or TQC."""
        transfer = self.transfer
        encoder = self._encoder("actor.features_extractor")
        hidden_layers = transfer.linears("actor.latent_pi")
        # With `clip_mean`, the mean's layer is the first of a `Sequential`.
        clips_mean = "actor.mu.0.weight" in transfer.source
        mean_layer = "actor.mu.0" if clips_mean else "actor.mu"
        hidden = self._mlp([*hidden_layers, mean_layer], "head.policy", encoder.order)

        distribution: dict[str, Any] = {"type": "squashed_gaussian"}
        if "actor.log_std" in transfer.source:
            self._free_log_std("actor.log_std")
            max_mean = float(pickles.array(self._settings.get("clip_mean", 2.0)))
            distribution |= {"log_std": "free", "max_mean": max_mean if clips_mean else None}
        else:
            # twinrl has one output layer, which gives the means and then the log-stds.
            transfer.dense("actor.log_std", "log_std", None if hidden_layers else encoder.order)
            for weight in ("kernel", "bias"):
                output = f"head.policy.output.{weight}"
                parts = (transfer.weights[output], transfer.weights.pop(f"log_std.{weight}"))
                transfer.weights[output] = np.concatenate(parts, axis=-1)

        transfer.drop("critic.", "critic_target.", "actor.sde_features_extractor.")
        self.notes.append("The critics and the temperature are not carried over.")
        head = {
            "type": "policy",
            "hidden": hidden,
            "activation": self._activation(default="relu"),
            "distribution": distribution,
        }
        return {"encoder": encoder.spec, "head": head}

    def actor_critic(self) -> dict[str, Any]:
        """Import the policy and the value of PPO, A2C, MaskablePPO or RecurrentPPO."""
        transfer = self.transfer
        shares_extractor = self._settings.get("share_features_extractor", True)
        has_memory = "lstm_actor.weight_ih_l0" in transfer.source
        value_has_lstm = "lstm_critic.weight_ih_l0" in transfer.source
        # A recurrent policy's `critic` is a linear layer in place of the value's LSTM, which no spec describes.
        keeps_value = "critic.weight" not in transfer.source

        encoder = self._encoder("features_extractor")
        spec: dict[str, Any] = {"encoder": encoder.spec}
        if has_memory:
            spec["memory"] = self._lstm("lstm_actor", "memory", encoder.order)
        if keeps_value and (value_has_lstm or not shares_extractor):
            spec["value_tower"] = "separate"
            value_extractor = "features_extractor" if shares_extractor else "vf_features_extractor"
            self._encoder(value_extractor, "value_tower.encoder")
            if value_has_lstm:
                self._lstm("lstm_critic", "value_tower.memory", encoder.order)

        shared_layers = transfer.linears("mlp_extractor.shared_net")
        encoder_has_weights = any(name.startswith("encoder.") for name in transfer.weights)
        if shared_layers or (value_has_lstm and shares_extractor and encoder_has_weights):
            self.notes.append("Layers that the policy and the value shared are now a copy for each.")
        input_order = None if has_memory else encoder.order
        spec["head"] = self._actor_critic_head(shared_layers, input_order, keeps_value)

        # The first is another name for `features_extractor`, and so is the second where that is shared.
        transfer.drop("pi_features_extractor.", "vf_features_extractor.", "sde_features_extractor.")
        return spec

    def _actor_critic_head(
        self, shared_layers: list[str], input_order: Array | None, keeps_value: bool
    ) -> dict[str, Any]:
        transfer = self.transfer
        policy_layers = [*shared_layers, *transfer.linears("mlp_extractor.policy_net"), "action_net"]
        head: dict[str, Any] = {
            "type": "actor_critic" if keeps_value else "policy",
            "hidden": self._mlp(policy_layers, "head.policy", input_order),
            "activation": self._activation(default="tanh"),
        }
        if keeps_value:
            value_layers = [*shared_layers, *transfer.linears("mlp_extractor.value_net"), "value_net"]
            head["value_hidden"] = self._mlp(value_layers, "head.value", input_order)
        else:
            transfer.drop("critic.", "mlp_extractor.value_net.", "value_net.")
            self.notes.append("The value is not carried over: it had no memory while the policy has one.")
        if isinstance(self._spaces.actions, spaces.Box):
            head["distribution"] = self._gaussian()
        return head

    def _activation(self, default: str) -> str:
        activation = self._settings.get("activation_fn")
        if activation is None:
            return default
        if isinstance(activation, Record) and activation.args is None:
            module, _, name = activation.name.rpartition(".")
            if module.startswith("torch.nn.modules.") and name.lower() in SPELLINGS:
                return name
        raise UnsupportedError(f"the activation {_name(activation)} has no equivalent in twinrl.")

    def _encoder(self, torch_name: str, name: str = "encoder") -> ImportedEncoder:
        scale_images = bool(self._settings.get("normalize_images", True))
        return import_extractor(
            self.transfer, torch_name, name, self._spaces.saved, self._spaces.observations, scale_images
        )

    def _mlp(self, layers: list[str], name: str, input_order: Array | None) -> list[int]:
        """Move hidden layers and then an output layer, given by their torch names. Return the hidden sizes."""
        hidden_names = [f"{name}.hidden.{index}" for index in range(len(layers) - 1)]
        sizes = []
        for torch_name, layer_name in zip(layers, [*hidden_names, f"{name}.output"], strict=True):
            sizes.append(self.transfer.dense(torch_name, layer_name, input_order))
            input_order = None  # Only the first layer reads the encoder's features.
        return sizes[:-1]

    def _free_log_std(self, torch_name: str) -> None:
        """Move a log-std that does not depend on the observation."""
        log_std = self.transfer.take(torch_name)
        if log_std.ndim == 2:  # State-dependent exploration has one for each feature and action.
            action_size = len(self.transfer.weights["head.policy.output.bias"])
            log_std = np.broadcast_to(log_std.mean(axis=0), action_size)
            self.notes.append(_NO_SDE)
        self.transfer.weights["head.policy.log_std"] = log_std

    def _gaussian(self) -> dict[str, Any]:
        squashed = self._settings.get("squash_output")
        if squashed and self.transfer.take("log_std").ndim == 1:
            raise UnsupportedError(
                "squash_output without use_sde rescales actions but does not squash them, "
                "which has no equivalent in twinrl."
            )
        self._free_log_std("log_std")
        return {"type": "squashed_gaussian" if squashed else "gaussian", "log_std": "free", "max_log_std": 20}

    def _lstm(self, torch_name: str, name: str, input_order: Array) -> dict[str, Any]:
        """Move an LSTM's weights, and return its spec."""
        layers = self.transfer.lstm_layers(torch_name)
        layers[0]["kernel"] = reorder(layers[0]["kernel"], input_order)
        for index, layer in enumerate(layers):
            self.transfer.weights |= {f"{name}.layers.{index}.{key}": x for key, x in layer.items()}
        return {"type": "lstm", "size": len(layers[0]["recurrent_kernel"]), "layers": len(layers)}


def _name(value: object) -> str:
    return repr(value) if isinstance(value, Record | str) else type(value).__name__
