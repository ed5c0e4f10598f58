"""The policies of RLlib's old API stack, as a spec and canonical weights."""

import re
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.encoders.rllib import box_rank
from twinrl.core.errors import FormatError, UnsupportedError
from twinrl.core.ops import Array
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Path, Space
from twinrl.interop.imported import NO_CRITICS, NO_TARGET
from twinrl.interop.parts import Encoder, Linear, Part, Tower, assemble, hidden_sizes, join, stream, under
from twinrl.interop.rllib.actions import Actions
from twinrl.interop.rllib.config import Config, contradiction, q_options
from twinrl.interop.rllib.old_models import Body, OldModels, Request

_SAC_ACTOR = {"fcnet_hiddens": [256, 256], "fcnet_activation": "relu", "post_fcnet_hiddens": []}
"""SAC's actor has these defaults, whatever the config's `model` says."""


class PolicyImporter:
    """Reads the policy of DQN, of SAC, or of an actor-critic such as PPO, APPO, IMPALA or A2C.

    Args:
        models: Its weights.
        config: Its settings.
        observation_space: The environment's.
        order: The index that each value of the flat observation has in RLlib.
        actions: The policy's.
    """

    def __init__(
        self, models: OldModels, config: Config, observation_space: Space, order: Array, actions: Actions
    ) -> None:
        self._models = models
        self._config = config
        self._observation_space = observation_space
        self._order = order
        self._actions = actions

    def model(self) -> Part:
        by_algorithm = {"actor_critic": self._actor_critic, "dqn": self._dqn, "sac": self._sac}
        model = by_algorithm[self._models.algorithm(self._config)]()
        self._models.check_all_used()
        return model

    def _actor_critic(self) -> Part:
        tower, body = self._tower(self._config)
        head = _policy_head(tower, body)
        head.spec["distribution"] = self._actions.gaussian(body.log_std is not None, log_std_limit=None)
        if body.value is None:
            return assemble(tower, head)
        head.spec["type"] = "actor_critic"
        value_tower = None if body.value_encoder is None else Tower(body.value_encoder)
        head.weights.update(stream("value", [body.value], value_tower or tower))
        return assemble(tower, head, value_tower)

    def _sac(self) -> Part:
        if self._config.run("_use_beta_distribution") is True:
            raise UnsupportedError("_use_beta_distribution: RLlib's Beta has no equivalent in twinrl.")
        if self._config.run("use_state_preprocessor") is True:
            raise UnsupportedError("use_state_preprocessor: SAC's state preprocessor cannot be imported.")
        own = self._config.run_section("policy_model_config") or self._config.run_section("policy_model")
        config = self._config.with_model(own, defaults=_SAC_ACTOR)
        config.refuse_custom_parts()
        self._models.keep_only_the_actor()
        tower, body = self._tower(config)
        head = _policy_head(tower, body)
        if not isinstance(self._actions.space, spaces.Box) or self._actions.are_normalized():
            head.spec["distribution"] = self._actions.squashed_gaussian(squash_mode=True)
        else:
            head.spec["distribution"] = self._actions.gaussian(body.log_std is not None, log_std_limit=None)
        config.note(NO_CRITICS)
        return assemble(tower, head)

    def _dqn(self) -> Part:
        config = self._config
        if self._models.memory_type(config):
            raise UnsupportedError("a Q network with memory cannot be imported from the old API stack.")
        # Under DQN's own hidden layers, the model ends in an activation.
        has_hiddens = bool(config.run_or_assumed("hiddens"))
        body = self._body(
            config.with_model({"no_final_linear": True}) if has_hiddens else config, has_outputs=True
        )
        count = spaces.flatdim(self._actions.space)
        advantages, value = self._models.q_streams(config, count)
        tower = Tower(body.encoder)
        if body.output is not None:  # The streams read the model's linear outputs.
            advantages = _after(body.output, advantages or [Linear.identity(count)])
            value = value and _after(body.output, value)
        elif not advantages:
            advantages = [Linear.identity(count)]
        if config.run("hiddens") not in (None, hidden_sizes(advantages)):
            raise contradiction("hiddens", config.run("hiddens"), hidden_sizes(advantages))

        spec: dict[str, Any] = {"type": "q", "hidden": hidden_sizes(advantages), "dueling": bool(value)}
        spec |= q_options(config, advantages[-1].size, count)
        if advantages[0].norm:
            spec |= {"layer_norm": True, "norm_last": True, "norm_epsilon": self._models.norm_epsilon}
        if advantages[0].sigmas:
            spec["noisy"] = True
            config.note("Noisy layers use their means in evaluation. RLlib adds their noise there too.")
        config.note(NO_TARGET)
        weights = stream("q", advantages, tower) | (stream("value", value, tower) if value else {})
        return assemble(tower, Part(spec, weights))

    def _tower(self, config: Config) -> tuple[Tower, Body]:
        """Return the encoder with any memory, and the layers that follow them."""
        memory_type = self._models.memory_type(config)
        config.check("use_lstm", memory_type == "lstm")
        config.check("use_attention", memory_type == "gtrxl")
        body = self._body(config, has_outputs=memory_type is None)
        if memory_type is None:
            return Tower(body.encoder), body
        memory = (
            self._lstm(config, body.encoder) if memory_type == "lstm" else self._gtrxl(config, body.encoder)
        )
        return Tower(body.encoder, memory), Body(body.encoder, *self._models.memory_outputs())

    def _body(self, config: Config, has_outputs: bool) -> Body:
        """Take the model that RLlib's catalogue picks for the observation space."""
        space = self._observation_space
        request = Request(config, self._order, has_outputs)
        if box_rank(space) == 3:
            return self._models.vision(request, space.shape or ())
        is_unflattened = config.run("_disable_preprocessor_api") and box_rank(space) != 1
        if is_unflattened or any(box_rank(leaf) > 1 for _, leaf in tree.leaves(space)):
            return self._nested(config, has_outputs)
        return self._models.fully_connected(request)

    def _nested(self, config: Config, has_outputs: bool) -> Body:
        """Take a model for each part of the observation, and the dense layers over all their features."""
        models = self._models
        leaves = {
            _inner_name(index, leaf): (path, leaf)
            for index, (path, leaf) in enumerate(tree.leaves(self._observation_space))
        }
        inner_config = config.with_model(
            {"post_fcnet_hiddens": [], "vf_share_layers": False, "free_log_std": False}
        )
        branches = {}
        for name in models.taking_order(list(leaves)):
            _, leaf = leaves[name]
            request = Request(inner_config, np.arange(spaces.flatdim(leaf)), has_outputs=False, name=name)
            body = (
                models.vision(request, leaf.shape or ())
                if box_rank(leaf) == 3
                else models.fully_connected(request)
            )
            branches[name] = body.encoder
        joined = _join(self._observation_space, {path: branches[name] for name, (path, _) in leaves.items()})

        activation = config.model_or_default("post_fcnet_activation")
        after = {"fcnet_hiddens": config.model("post_fcnet_hiddens") or [], "fcnet_activation": activation}
        request = Request(
            inner_config.with_model(after), joined.order, has_outputs=False, name="post_fc_stack"
        )
        encoder = _followed_by(joined, models.fully_connected(request).encoder)
        return Body(encoder, *models.nested_outputs()) if has_outputs else Body(encoder)

    def _lstm(self, config: Config, encoder: Encoder) -> Part:
        first, recurrent_kernel = self._models.lstm()
        # Ray 1.0 has one key for both. With no config, the width of the LSTM's input shows whether it was set.
        takes_both = config.model("lstm_use_prev_action_reward") is True
        if config.model("use_lstm") is None:
            extra_inputs = len(first.kernel) - len(encoder.order)
            action_width = self._actions.previous().size
            takes_action = config.model_or_assumed("lstm_use_prev_action", extra_inputs >= action_width)
            takes_reward = extra_inputs > takes_action * action_width
        else:
            takes_action = takes_both or config.model("lstm_use_prev_action")
            takes_reward = takes_both or config.model("lstm_use_prev_reward")
        history, first = self._with_history(first, encoder, int(bool(takes_action)), int(bool(takes_reward)))
        spec = {"type": "lstm", "size": len(recurrent_kernel), **history}
        return Part(spec, under("layers.0", first.weights() | {"recurrent_kernel": recurrent_kernel}))

    def _gtrxl(self, config: Config, encoder: Encoder) -> Part:
        first, blocks = self._models.gtrxl(config)
        actions = config.model_or_default("attention_use_n_prev_actions")
        rewards = config.model_or_default("attention_use_n_prev_rewards")
        history, first = self._with_history(first, encoder, actions, rewards)
        heads, head_size = blocks[0].content_bias.shape
        spec = {
            "type": "gtrxl",
            "size": first.size,
            "layers": len(blocks),
            "heads": heads,
            "head_size": head_size,
            "mlp_size": blocks[0].mlp_in.size,
            "window": config.model_or_assumed("attention_memory_inference"),
            "norm_epsilon": self._models.norm_epsilon,
            "zero_padding": True,
        }
        weights = under("input", first.weights())
        for index, block in enumerate(blocks):
            weights |= under(f"layers.{index}", block.weights())
        return Part(spec | history, weights)

    def _with_history(
        self, first: Linear, encoder: Encoder, actions: int, rewards: int
    ) -> tuple[dict[str, Any], Linear]:
        """Return a memory's options for so many previous actions and rewards, and its `first` layer to match.

        RLlib gives them oldest first, and twinrl newest first.
        """
        if rewards and _clips_rewards(self._config):
            raise UnsupportedError(
                "clip_rewards: RLlib fed this memory clipped rewards, and twinrl would feed it the environment's own."
            )
        features = len(encoder.order)
        action = self._actions.previous() if actions else Linear.identity(0)
        if len(first.kernel) != features + actions * action.size + rewards:
            raise FormatError(
                f"the config contradicts the weights: the memory takes {len(first.kernel)} inputs, but there are "
                f"{features} features, {actions} previous actions and {rewards} previous rewards."
            )
        feature_rows, action_rows, reward_rows = np.split(
            first.kernel, [features, len(first.kernel) - rewards]
        )
        newest_first = action_rows.reshape(actions, action.size, first.size)[::-1]
        kernel = np.concatenate(
            [feature_rows[encoder.order], *(action.kernel @ newest_first), reward_rows[::-1]]
        )
        bias = first.bias + (action.bias @ newest_first).sum(axis=0)
        options: dict[str, Any] = {"prev_actions": actions, "prev_rewards": rewards}
        if actions:
            options |= self._actions.memory_options()
        return options, Linear(kernel, bias)


def _clips_rewards(config: Config) -> bool:
    """Left out, `clip_rewards` is on for Atari."""
    written = config.run("clip_rewards")
    if written is not None:
        return bool(written)
    return config.run("_is_atari") is True or bool(
        re.search("ALE/|NoFrameskip|Deterministic-v", str(config.run("env")))
    )


def _policy_head(tower: Tower, body: Body) -> Part:
    weights = {} if body.output is None else stream("policy", [body.output], tower)
    if body.log_std is not None:
        weights["policy.log_std"] = body.log_std
    return Part({"type": "policy", "output_layer": body.output is not None}, weights)


def _after(first: Linear, layers: list[Linear]) -> list[Linear]:
    """Return `layers` with the linear layer `first` folded into the start of them."""
    second, *rest = layers
    if second.sigmas:
        raise UnsupportedError("noisy: a noisy Q network with no `hiddens` cannot be imported.")
    kernel = first.kernel.astype(np.float64) @ second.kernel
    return [second._replace(kernel=kernel, bias=first.bias @ second.kernel + second.bias), *rest]


def _inner_name(index: int, leaf: Space) -> str:
    if box_rank(leaf) == 3:
        return f"cnn_{index}"
    return (
        f"one_hot_{index}" if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete) else f"flatten_{index}"
    )


def _join(space: Space, branches: dict[Path, Encoder], path: Path = ()) -> Encoder:
    """Return the `multi_input` encoder of the part of the space at `path`, from those of its leaves."""
    parts = tree.children(space)
    if parts is None:
        return branches[path] if path else join({"obs": branches[()]})
    return join({key: _join(part, branches, (*path, key)) for key, part in parts if any(tree.leaves(part))})


def _followed_by(joined: Encoder, dense: Encoder) -> Encoder:
    """Return `joined` with the layers of the stack `dense` as its hidden ones."""
    layers = dense.spec["layers"]
    if not layers:
        return joined
    spec = joined.spec | {
        "hidden": [layer["units"] for layer in layers],
        "activation": layers[0]["activation"],
    }
    hidden = {name.replace("layers.", "hidden.", 1): value for name, value in dense.weights.items()}
    return Encoder(spec, joined.weights | hidden, dense.order)
