"""Stable-Baselines3's policy networks, as a spec and canonical weights."""

from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import UnsupportedError
from twinrl.core.graph.activations import SPELLINGS
from twinrl.core.ops import Array
from twinrl.interop import pickles
from twinrl.interop.pickles import Record
from twinrl.interop.sb3.features import Features, Transfer, extractor, reorder
from twinrl.interop.sb3.spaces import Spaces

_EXTRACTORS = {
    f"stable_baselines3.common.torch_layers.{name}"
    for name in ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
}
# Those that are not read here show in the weights' names and shapes, or matter only in training.
_SETTINGS = {
    "activation_fn", "clip_mean", "device", "enable_critic_lstm", "features_extractor_class",
    "features_extractor_kwargs", "full_std", "log_std_init", "lstm_hidden_size", "lstm_kwargs", "n_critics",
    "n_lstm_layers", "net_arch", "normalize_images", "optimizer_class", "optimizer_kwargs", "ortho_init",
    "sde_net_arch", "share_features_extractor", "shared_lstm", "squash_output", "use_expln", "use_sde",
}  # fmt: skip
_NO_SDE = (
    "State-dependent exploration is not carried over. Deterministic actions are exact; sampled ones get plain "
    "Gaussian noise, at the mean of the saved log-stds."
)


class Translation:
    """Each of `actor_critic`, `dqn` and `sac` gives a spec, and leaves its weights in `transfer.weights`."""

    def __init__(self, weights: dict[str, Array], settings: dict[str, Any], given: Spaces) -> None:
        self.transfer, self.settings = Transfer(weights), settings
        self.saved, self.space, self.actions = given
        self.notes: list[str] = []
        custom = settings.get("features_extractor_class")
        if custom is not None and not (isinstance(custom, Record) and custom.name in _EXTRACTORS):
            raise UnsupportedError(
                f"the custom feature extractor {_name(custom)} cannot be imported: its code is not in the file. "
                "Write it as a twinrl encoder, and move its weights with twinrl.set_weights."
            )
        if unknown := sorted(set(map(str, settings)) - _SETTINGS):
            raise UnsupportedError(
                f"the policy setting {unknown[0]} is unknown, so its effect cannot be carried over."
            )

    def _activation(self, default: str) -> str:
        given = self.settings.get("activation_fn")
        if given is None:
            return default
        module, _, name = (
            given.name.rpartition(".") if isinstance(given, Record) and given.args is None else ("", "", "")
        )
        if not module.startswith("torch.nn.modules.") or name.lower() not in SPELLINGS:
            raise UnsupportedError(f"the activation {_name(given)} has no equal in twinrl.")
        return name

    def _features(self, theirs: str, own: str = "encoder") -> Features:
        scale = bool(self.settings.get("normalize_images", True))
        return extractor(self.transfer, theirs, own, self.saved, self.space, scale)

    def _stream(self, layers: list[str], own: str, order: Array | None) -> list[int]:
        """Move hidden layers and then an output layer; return the hidden sizes."""
        names = [*(f"{own}.hidden.{index}" for index in range(len(layers) - 1)), f"{own}.output"]
        pairs = enumerate(zip(layers, names, strict=True))
        return [
            self.transfer.dense(theirs, name, None if index else order) for index, (theirs, name) in pairs
        ][:-1]

    def _free_log_std(self, name: str) -> None:
        log_std, size = self.transfer.take(name), len(self.transfer.weights["head.policy.output.bias"])
        if log_std.ndim == 2:
            log_std = np.broadcast_to(log_std.mean(0), size)
            self.notes.append(_NO_SDE)
        self.transfer.weights["head.policy.log_std"] = log_std

    def dqn(self) -> dict[str, Any]:
        encoder, order = self._features("q_net.features_extractor")
        hidden = self._stream(self.transfer.linears("q_net.q_net"), "head.q", order)
        self.transfer.drop("q_net_target.")
        self.notes.append("The target network and epsilon-greedy exploration are not carried over.")
        return {
            "encoder": encoder,
            "head": {"type": "q", "hidden": hidden, "activation": self._activation("relu")},
        }

    def sac(self) -> dict[str, Any]:
        transfer, (encoder, order) = self.transfer, self._features("actor.features_extractor")
        body, clipped = transfer.linears("actor.latent_pi"), "actor.mu.0.weight" in transfer.source
        hidden = self._stream([*body, "actor.mu.0" if clipped else "actor.mu"], "head.policy", order)
        distribution: dict[str, Any] = {"type": "squashed_gaussian"}
        if "actor.log_std" in transfer.source:
            self._free_log_std("actor.log_std")
            limit = float(pickles.array(self.settings.get("clip_mean", 2.0)))
            distribution |= {"log_std": "free", "max_mean": limit if clipped else None}
        else:
            transfer.dense("actor.log_std", "log_std", None if body else order)
            for key in ("kernel", "bias"):
                both = (transfer.weights[f"head.policy.output.{key}"], transfer.weights.pop(f"log_std.{key}"))
                transfer.weights[f"head.policy.output.{key}"] = np.concatenate(both, -1)
        transfer.drop("critic.", "critic_target.", "actor.sde_features_extractor.")
        self.notes.append("The critics and the temperature are not carried over.")
        head = {
            "type": "policy",
            "hidden": hidden,
            "activation": self._activation("relu"),
            "distribution": distribution,
        }
        return {"encoder": encoder, "head": head}

    def actor_critic(self) -> dict[str, Any]:
        transfer, shared = self.transfer, self.settings.get("share_features_extractor", True)
        encoder, order = self._features("features_extractor")
        spec: dict[str, Any] = {"encoder": encoder}
        if "lstm_actor.weight_ih_l0" in transfer.source:
            spec["memory"] = self._lstm("lstm_actor", "memory", order)
        own_lstm, has_value = (
            "lstm_critic.weight_ih_l0" in transfer.source,
            "critic.weight" not in transfer.source,
        )
        if has_value and (own_lstm or not shared):
            spec["value_tower"] = "separate"
            self._features("features_extractor" if shared else "vf_features_extractor", "value_tower.encoder")
            if own_lstm:
                self._lstm("lstm_critic", "value_tower.memory", order)
        rows, trunk = None if "memory" in spec else order, transfer.linears("mlp_extractor.shared_net")
        if trunk or (own_lstm and shared and any(name.startswith("encoder.") for name in transfer.weights)):
            self.notes.append("Layers that the policy and the value shared are now a copy for each.")
        hidden = self._stream(
            [*trunk, *transfer.linears("mlp_extractor.policy_net"), "action_net"], "head.policy", rows
        )
        head: dict[str, Any] = {"type": "policy", "hidden": hidden, "activation": self._activation("tanh")}
        if has_value:
            layers = [*trunk, *transfer.linears("mlp_extractor.value_net"), "value_net"]
            head |= {"type": "actor_critic", "value_hidden": self._stream(layers, "head.value", rows)}
        else:
            transfer.drop("critic.", "mlp_extractor.value_net.", "value_net.")
            self.notes.append("The value is not carried over: it had no memory while the policy has one.")
        if isinstance(self.actions, spaces.Box):
            head["distribution"] = self._gaussian()
        # The first is another name for `features_extractor`, and so is the second where that is shared.
        transfer.drop("pi_features_extractor.", "vf_features_extractor.", "sde_features_extractor.")
        return spec | {"head": head}

    def _gaussian(self) -> dict[str, Any]:
        squashed = self.settings.get("squash_output")
        if squashed and self.transfer.take("log_std").ndim == 1:
            raise UnsupportedError(
                "squash_output without use_sde rescales actions but does not squash them, "
                "which has no equal in twinrl."
            )
        self._free_log_std("log_std")
        return {"type": "squashed_gaussian" if squashed else "gaussian", "log_std": "free", "max_log_std": 20}

    def _lstm(self, theirs: str, own: str, order: Array) -> dict[str, Any]:
        transfer, layers = self.transfer, 0
        while f"{theirs}.weight_ih_l{layers}" in transfer.source:
            kernel, recurrent = (
                transfer.take(f"{theirs}.weight_{part}_l{layers}").T for part in ("ih", "hh")
            )
            biases = [
                name
                for part in ("ih", "hh")
                if (name := f"{theirs}.bias_{part}_l{layers}") in transfer.source
            ]
            transfer.weights |= {
                f"{own}.layers.{layers}.kernel": reorder(kernel, None if layers else order),
                f"{own}.layers.{layers}.recurrent_kernel": recurrent,
                f"{own}.layers.{layers}.bias": sum(map(transfer.take, biases), np.zeros(kernel.shape[1])),
            }
            layers += 1
        return {"type": "lstm", "size": len(recurrent), "layers": layers}


def _name(value: Any) -> str:
    return repr(value) if isinstance(value, Record | str) else type(value).__name__
