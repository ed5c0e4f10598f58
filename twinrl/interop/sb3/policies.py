"""Stable-Baselines3's policy networks, as a spec and canonical weights."""

from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import UnsupportedError
from twinrl.core.graph.activations import SPELLINGS
from twinrl.core.ops import Array
from twinrl.interop import pickles
from twinrl.interop.imported import NO_CRITICS, NO_TARGET
from twinrl.interop.parts import Encoder, Linear, Part, Tower, assemble, hidden_sizes, stream, with_lstm
from twinrl.interop.pickles import Record
from twinrl.interop.sb3.features import import_extractor
from twinrl.interop.sb3.spaces import AgentSpaces
from twinrl.interop.source_weights import SourceWeights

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
_NO_SDE = (
    "State-dependent exploration is not carried over. Deterministic actions are exact; sampled ones get plain "
    "Gaussian noise, at the mean of the saved log-stds."
)


class PolicyImporter:
    """Each public method takes one family's layers from `weights`, and returns the whole model.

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
        self.weights = SourceWeights(weights, "Stable-Baselines3")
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

    def dqn(self) -> Part:
        """Import the online Q-network of DQN."""
        tower = Tower(self._encoder("q_net.features_extractor"))
        layers = self._sequential("q_net.q_net")
        self.weights.drop("q_net_target.")
        self.notes.append(NO_TARGET)
        return assemble(tower, self._head("q", layers, tower))

    def qr_dqn(self) -> Part:
        """Import the online quantile network of QR-DQN."""
        tower = Tower(self._encoder("quantile_net.features_extractor"))
        *hidden, output = self._sequential("quantile_net.quantile_net")
        # Its outputs are `[quantiles, actions]`, and twinrl's `[actions, quantiles]`.
        by_action = np.arange(output.size).reshape(-1, spaces.flatdim(self._spaces.actions)).T
        output = Linear(output.kernel[:, by_action.ravel()], output.bias[by_action.ravel()])
        head = self._head("q", [*hidden, output], tower)
        head.spec["quantiles"] = by_action.shape[1]
        self.weights.drop("quantile_net_target.")
        self.notes.append(NO_TARGET)
        return assemble(tower, head)

    def td3(self) -> Part:
        """Import the actor of TD3 or DDPG."""
        tower = Tower(self._encoder("actor.features_extractor"))
        head = self._head("policy", self._sequential("actor.mu"), tower)
        head.spec["distribution"] = "squashed_deterministic"
        self.weights.drop("actor_target.", "critic.", "critic_target.")
        self.notes.append("The critics, the targets and the action noise are not carried over.")
        return assemble(tower, head)

    def sac(self) -> Part:
        """Import the actor of SAC or TQC."""
        weights = self.weights
        tower = Tower(self._encoder("actor.features_extractor"))
        hidden = self._sequential("actor.latent_pi")
        # With `clip_mean`, the mean's layer is the first of a `Sequential`.
        clips_mean = "actor.mu.0.weight" in weights.source
        mean = weights.layer("actor.mu.0" if clips_mean else "actor.mu")

        distribution: dict[str, Any] = {"type": "squashed_gaussian"}
        if "actor.log_std" in weights.source:
            head = self._head("policy", [*hidden, mean], tower)
            self._add_free_log_std(head, "actor.log_std")
            max_mean = float(pickles.array(self._settings.get("clip_mean", 2.0)))
            distribution |= {"log_std": "free", "max_mean": max_mean if clips_mean else None}
        else:
            # twinrl has one output layer, which gives the means and then the log-stds.
            log_std = weights.layer("actor.log_std")
            output = Linear(np.hstack([mean.kernel, log_std.kernel]), np.hstack([mean.bias, log_std.bias]))
            head = self._head("policy", [*hidden, output], tower)
        head.spec["distribution"] = distribution

        weights.drop("critic.", "critic_target.", "actor.sde_features_extractor.")
        self.notes.append(NO_CRITICS)
        return assemble(tower, head)

    def actor_critic(self) -> Part:
        """Import the policy and the value of PPO, A2C, MaskablePPO or RecurrentPPO."""
        weights = self.weights
        shares_extractor = self._settings.get("share_features_extractor", True)
        tower = with_lstm(self._encoder("features_extractor"), weights.lstm_layers("lstm_actor"))
        value_lstm = weights.lstm_layers("lstm_critic")
        shared = self._sequential("mlp_extractor.shared_net")
        if shared or (value_lstm and shares_extractor and tower.encoder.weights):
            self.notes.append("Layers that the policy and the value shared are now a copy for each.")
        layers = [*shared, *self._sequential("mlp_extractor.policy_net"), weights.layer("action_net")]
        head = self._head("policy", layers, tower, default_activation="tanh")

        value_tower = None
        # A recurrent policy's `critic` is a linear layer in place of the value's LSTM, which no spec describes.
        if "critic.weight" in weights.source:
            weights.drop("critic.", "mlp_extractor.value_net.", "value_net.")
            self.notes.append("The value is not carried over: it had no memory while the policy has one.")
        else:
            if value_lstm or not shares_extractor:
                encoder = tower.encoder if shares_extractor else self._encoder("vf_features_extractor")
                value_tower = with_lstm(encoder, value_lstm)
            layers = [*shared, *self._sequential("mlp_extractor.value_net"), weights.layer("value_net")]
            head.spec.update(type="actor_critic", value_hidden=hidden_sizes(layers))
            head.weights.update(stream("value", layers, value_tower or tower))
        if isinstance(self._spaces.actions, spaces.Box):
            head.spec["distribution"] = self._gaussian()
            self._add_free_log_std(head, "log_std")

        # The first is another name for `features_extractor`, and so is the second where that is shared.
        weights.drop("pi_features_extractor.", "vf_features_extractor.", "sde_features_extractor.")
        return assemble(tower, head, value_tower)

    def _head(self, kind: str, layers: list[Linear], tower: Tower, default_activation: str = "relu") -> Part:
        """Return the `policy` or `q` head whose hidden layers and output layer are `layers`."""
        activation = self._activation(default_activation)
        spec = {"type": kind, "hidden": hidden_sizes(layers), "activation": activation}
        return Part(spec, stream(kind, layers, tower))

    def _activation(self, default: str) -> str:
        activation = self._settings.get("activation_fn")
        if activation is None:
            return default
        if isinstance(activation, Record) and activation.args is None:
            module, _, name = activation.name.rpartition(".")
            if module.startswith("torch.nn.modules.") and name.lower() in SPELLINGS:
                return name
        raise UnsupportedError(f"the activation {_name(activation)} has no equivalent in twinrl.")

    def _encoder(self, name: str) -> Encoder:
        scale_images = bool(self._settings.get("normalize_images", True))
        return import_extractor(
            self.weights, name, self._spaces.saved, self._spaces.observations, scale_images
        )

    def _sequential(self, name: str) -> list[Linear]:
        """Take the linear layers of a `Sequential`, where they alternate with activations."""
        layers: list[Linear] = []
        while f"{name}.{2 * len(layers)}.weight" in self.weights.source:
            layers.append(self.weights.layer(f"{name}.{2 * len(layers)}"))
        return layers

    def _add_free_log_std(self, head: Part, name: str) -> None:
        """Give `head` a log-std that does not depend on the observation."""
        log_std = self.weights.take(name)
        if log_std.ndim == 2:  # State-dependent exploration has one for each feature and action.
            log_std = np.broadcast_to(log_std.mean(axis=0), len(head.weights["policy.output.bias"]))
            self.notes.append(_NO_SDE)
        head.weights["policy.log_std"] = log_std

    def _gaussian(self) -> dict[str, Any]:
        squashed = self._settings.get("squash_output")
        if squashed and self.weights.take("log_std").ndim == 1:
            raise UnsupportedError(
                "squash_output without use_sde rescales actions but does not squash them, "
                "which has no equivalent in twinrl."
            )
        return {"type": "squashed_gaussian" if squashed else "gaussian", "log_std": "free", "max_log_std": 20}


def _name(value: object) -> str:
    return repr(value) if isinstance(value, Record | str) else type(value).__name__
