"""The old API stack's default models, from TensorFlow's variables."""

import itertools
from collections.abc import Sequence

import numpy as np

from twinrl.core.errors import FormatError, UnsupportedError
from twinrl.core.ops import Array, Shape
from twinrl.interop.parts import Linear, Weights
from twinrl.interop.rllib.config import Config
from twinrl.interop.rllib.keras_weights import KerasWeights
from twinrl.interop.rllib.old_models import (
    AttentionBlock,
    Body,
    Gate,
    OldModels,
    QStreams,
    Request,
    check_hiddens,
)
from twinrl.interop.rllib.stacks import conv_filters

_ARRAYS_PER_BLOCK = 27
_INNER_KINDS = ("cnn", "one_hot", "flatten")
_WEIGHTLESS = ""
"""Stands for a layer with no weights, which still counts when Keras orders a model's layers."""


class KerasModels(OldModels):
    is_tensorflow = True
    norm_epsilon = 1e-3

    def __init__(self, weights: KerasWeights) -> None:
        self._weights = weights
        self._has_further_models = False

    def algorithm(self, config: Config) -> str:
        if config.run("twin_q") is not None or self._weights.has("log_alpha"):
            return "sac"
        return "dqn" if config.run("dueling") is not None or self._weights.has("hidden_0") else "actor_critic"

    def memory_type(self, config: Config) -> str | None:
        named = self._weights.are_named
        if self._weights.has("lstm") if named else config.model("use_lstm"):
            return "lstm"
        return "gtrxl" if config.model("use_attention") else None

    def fully_connected(self, request: Request) -> Body:
        config = request.config
        has_output_layer = request.has_outputs and not config.model("no_final_linear")
        is_resized = request.has_outputs and not has_output_layer
        depth = self._depth(request, is_resized)
        names = [f"fc_{number}" for number in range(1, depth + 1)]
        if request.has_outputs:
            names = [*(names[:-1] if is_resized else names), "fc_out"]
        is_separate = self._is_separate(config, "fc_value_1")
        value_names = [f"fc_value_{number}" for number in range(1, depth + 1) if is_separate]

        has_log_std = self._weights.has("log_std") or (request.has_outputs and config.model("free_log_std"))
        log_std = self._weights.take("log_std", "")[0] if has_log_std else None
        layers = self._take_branches(
            [*names, _WEIGHTLESS] if has_log_std else names, [*value_names, "value_out"]
        )
        hidden = [layers[name] for name in (names[:-1] if has_output_layer else names)]
        check_hiddens(config, hidden, is_resized)
        encoder = self.dense_encoder(request, hidden)
        if not request.has_outputs:
            return Body(encoder)

        value_encoder = None
        if value_names:
            value_encoder = self.dense_encoder(request, [layers[name] for name in value_names])
        elif is_resized:  # The value reads the layer before the last.
            value_encoder = self.dense_encoder(request, hidden[:-1])
        return Body(
            encoder,
            layers["fc_out"] if has_output_layer else None,
            layers.get("value_out"),
            value_encoder,
            log_std,
        )

    def _depth(self, request: Request, is_resized: bool) -> int:
        """Return a fully connected model's number of hidden layers. Names show it, if no other model has them."""
        config = request.config
        if self._weights.are_named and not request.name and not self._has_further_models:
            named = next(number for number in itertools.count() if not self._weights.has(f"fc_{number + 1}"))
            return named + is_resized
        hiddens = config.model_or_assumed("fcnet_hiddens")
        return len(hiddens or ()) + len(config.model("post_fcnet_hiddens") or ())

    def _is_separate(self, config: Config, first_layer: str) -> bool:
        if self._weights.are_named and not self._has_further_models:
            return self._weights.has(first_layer)
        return not config.model("vf_share_layers")

    def vision(self, request: Request, shape: Shape) -> Body:
        config = request.config
        count = len(conv_filters(config, shape))
        is_resized = request.has_outputs and bool(config.model("no_final_linear"))
        after = range(len(config.model("post_fcnet_hiddens") or ()))
        names = [f"conv{number}" for number in range(1, count + 1)]
        if is_resized:
            names = [*names[:-1], "conv_out", *(f"post_fcnet_{index}" for index in after)]
        elif request.has_outputs:
            names += ["conv_out", *(f"post_fcnet_{index + 1}" for index in after)]
        else:
            names += [f"post_fcnet_{index}" for index in after]

        is_separate = self._is_separate(config, "conv_value_1")
        value_names = [f"conv_value_{number}" for number in range(1, count + 1)]
        value_branch = [*value_names, "conv_value_out", _WEIGHTLESS] if is_separate else ["value_out"]
        flattened = names if request.has_outputs else [*names[:count], _WEIGHTLESS, *names[count:]]
        layers = self._take_branches(flattened, value_branch)

        has_output_layer = request.has_outputs and not is_resized
        stack = self.convolutions(request, shape, [layers[name] for name in names[:count]])
        before_the_last = None
        for name in names[count : len(names) - has_output_layer]:
            before_the_last = stack.finished()
            stack.add_dense(layers[name], config.activation("post_fcnet_activation", is_tensorflow=True))
        if not request.has_outputs:
            return Body(stack.finished())
        output = layers[names[-1]].as_dense() if has_output_layer else None
        if not is_separate:
            return Body(
                stack.finished(), output, layers.get("value_out"), before_the_last if is_resized else None
            )
        value_encoder = self.convolutions(request, shape, [layers[name] for name in value_names]).finished()
        return Body(stack.finished(), output, layers["conv_value_out"].as_dense(), value_encoder)

    def _take_branches(self, policy: Sequence[str], value: Sequence[str]) -> dict[str, Linear]:
        """Take two chains of layers in Keras's order: the furthest from an output first, and the policy's first."""
        if self._weights.are_named and not self._weights.has(value[-1] or value[-2]):
            value = ()
        by_distance = [
            (index - len(chain), side, name)
            for side, chain in enumerate((policy, value))
            for index, name in enumerate(chain)
        ]
        return {name: self._layer(name) for _, _, name in sorted(by_distance) if name != _WEIGHTLESS}

    def taking_order(self, names: Sequence[str]) -> list[str]:
        if self._weights.are_named:
            return list(names)
        return sorted(names, key=lambda name: _INNER_KINDS.index(name.rpartition("_")[0]))

    def nested_outputs(self) -> tuple[Linear, Linear]:
        return self._layer("logits"), self._layer("value_out")

    def lstm(self) -> tuple[Linear, Array]:
        kernel, recurrent_kernel, bias = self._weights.take("lstm", "kernel", "recurrent_kernel", "bias")
        return Linear(kernel, bias), recurrent_kernel

    def gtrxl(self, config: Config) -> tuple[Linear, list[AttentionBlock]]:
        take = self._weights.take_next
        layers = config.model_or_default("attention_num_transformer_units")
        if not self._weights.are_named and len(self._weights.left()) < layers * _ARRAYS_PER_BLOCK:
            raise UnsupportedError(
                "use_attention: with framework tf2, RLlib saves only some of GTrXL's weights, so the checkpoint "
                "does not hold the model."
            )
        first = self._next_layer()
        blocks = []
        for _ in range(layers):
            content_bias, position_bias, query_key_value, output, position = take(5)
            block = AttentionBlock(
                content_bias,
                position_bias,
                query_key_value,
                output,
                position,
                attention_norm=self._next_norm(),
                attention_gate=Gate(*take(len(Gate._fields))),
                mlp_norm=self._next_norm(),
                mlp_in=self._next_layer(),
                mlp_out=self._next_layer(),
                mlp_gate=Gate(*take(len(Gate._fields))),
            )
            blocks.append(block)
        return first, blocks

    def memory_outputs(self) -> tuple[Linear, Linear]:
        if self._weights.has("values"):
            return self._layer("logits"), self._layer("values")
        return self._next_layer(), self._next_layer()

    def q_streams(self, config: Config, actions: int) -> QStreams:
        depth = len(config.run_or_assumed("hiddens") or ())
        is_noisy = bool(config.run("noisy"))
        advantages = self._q_stream(depth, is_noisy) if depth or is_noisy else []
        is_dueling = config.run("dueling", self._weights.has_more_layers())
        return QStreams(advantages, self._q_stream(depth, is_noisy) if is_dueling else [])

    def _q_stream(self, depth: int, is_noisy: bool) -> list[Linear]:
        if is_noisy:
            return [self._next_noisy_layer() for _ in range(depth + 1)]
        layers = []
        for _ in range(depth):
            layer = self._next_layer()
            has_norm = [each.ndim for each in self._weights.left()[:1]] == [1]
            layers.append(layer._replace(norm=self._next_norm()) if has_norm else layer)
        return [*layers, self._next_layer()]

    def keep_only_the_actor(self) -> None:
        """The actor is the first of SAC's models."""
        self._has_further_models = True

    def check_all_used(self) -> None:
        if not self._has_further_models:
            self._weights.check_all_used()

    def _layer(self, name: str) -> Linear:
        return _checked(*self._weights.take(name, "kernel", "bias"))

    def _next_layer(self) -> Linear:
        return _checked(*self._weights.take_next(2))

    def _next_noisy_layer(self) -> Linear:
        kernel_sigma, bias_sigma, kernel, bias = self._weights.take_next(4)
        return _checked(kernel, bias)._replace(
            sigmas={"kernel_sigma": kernel_sigma, "bias_sigma": bias_sigma}
        )

    def _next_norm(self) -> Weights:
        return dict(zip(("scale", "offset"), self._weights.take_next(2), strict=True))


def _checked(kernel: Array, bias: Array) -> Linear:
    if kernel.ndim not in (2, 4) or bias.shape != kernel.shape[-1:]:
        raise FormatError(
            f"the config contradicts the weights: where it has a layer, they have shapes {kernel.shape} and "
            f"{np.shape(bias)}."
        )
    return Linear(kernel, bias)
