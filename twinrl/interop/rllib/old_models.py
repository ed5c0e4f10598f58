"""What the old API stack's default models hold, whether torch or TensorFlow saved them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from twinrl.core.ops import Array, Shape
from twinrl.interop.parts import Encoder, Linear, Weights, under
from twinrl.interop.rllib.config import Config
from twinrl.interop.rllib.stacks import Stack


class Body(NamedTuple):
    """A default model with no memory.

    Attributes:
        encoder: All its layers but `output`.
        output: The linear layer that gives its outputs. None if the encoder's features are those.
        value: The layer that gives the value. None if that is of no use here.
        value_encoder: What that layer reads, if not the features of `encoder`.
        log_std: The free log of the standard deviation, if it has one.
    """

    encoder: Encoder
    output: Linear | None = None
    value: Linear | None = None
    value_encoder: Encoder | None = None
    log_std: Array | None = None


class Request(NamedTuple):
    """Which default model is wanted.

    Attributes:
        config: Its own.
        order: The index that each value of its flat input has in RLlib.
        has_outputs: False for a model that only gives features, to a memory or to a larger model.
        name: For a model inside a larger one, its name there. Otherwise it is empty.
    """

    config: Config
    order: Array
    has_outputs: bool
    name: str = ""


class Gate(NamedTuple):
    """GTrXL's gate: the `w` read the sublayer's output and the `u` the stream, for reset, update and candidate."""

    w_r: Array
    w_z: Array
    w_h: Array
    u_r: Array
    u_z: Array
    u_h: Array
    bias_z: Array

    def weights(self) -> Weights:
        return {
            "y.kernel": np.concatenate([self.w_r, self.w_z, self.w_h], axis=1),
            "x.kernel": np.concatenate([self.u_r, self.u_z], axis=1),
            "reset_x.kernel": self.u_h,
            "bias": self.bias_z,
        }


class AttentionBlock(NamedTuple):
    """One layer of GTrXL. Kernels are `[inputs, outputs]`."""

    content_bias: Array
    position_bias: Array
    query_key_value: Array
    output: Array
    position: Array
    attention_norm: Weights
    attention_gate: Gate
    mlp_norm: Weights
    mlp_in: Linear
    mlp_out: Linear
    mlp_gate: Gate

    def weights(self) -> Weights:
        query, key, value = np.split(self.query_key_value, 3, axis=1)
        attention = {
            "query.kernel": query,
            "key.kernel": key,
            "value.kernel": value,
            "position.kernel": self.position,
            "content_bias": self.content_bias,
            "position_bias": self.position_bias,
            "output.kernel": self.output,
            "output.bias": np.zeros(self.output.shape[1]),
        }
        weights = under("attention", attention)
        weights |= under("attention_norm", self.attention_norm) | under("mlp_norm", self.mlp_norm)
        weights |= under("attention_gate", self.attention_gate.weights()) | under(
            "mlp_gate", self.mlp_gate.weights()
        )
        return weights | under("mlp_in", self.mlp_in.weights()) | under("mlp_out", self.mlp_out.weights())


class QStreams(NamedTuple):
    """The layers that DQN puts on a default model. Either list may be empty."""

    advantages: list[Linear]
    value: list[Linear]


class OldModels(ABC):
    """Takes the layers of RLlib's default models from one framework's weights. Each can be taken once."""

    is_tensorflow: bool
    norm_epsilon: float
    """The framework's default, which RLlib keeps."""

    @abstractmethod
    def algorithm(self, config: Config) -> str:
        """Return `dqn`, `sac` or `actor_critic`."""

    @abstractmethod
    def memory_type(self, config: Config) -> str | None:
        """Return `lstm`, `gtrxl` or None."""

    @abstractmethod
    def fully_connected(self, request: Request) -> Body: ...

    @abstractmethod
    def vision(self, request: Request, shape: Shape) -> Body: ...

    def taking_order(self, names: Sequence[str]) -> list[str]:
        """Return the names of a nested model's inner ones, in the order in which they must be taken."""
        return list(names)

    @abstractmethod
    def nested_outputs(self) -> tuple[Linear, Linear]:
        """Return the output layer and the value layer of a nested model."""

    @abstractmethod
    def lstm(self) -> tuple[Linear, Array]:
        """Return the LSTM's input layer, and its recurrent kernel."""

    @abstractmethod
    def gtrxl(self, config: Config) -> tuple[Linear, list[AttentionBlock]]:
        """Return GTrXL's input layer, and its blocks."""

    @abstractmethod
    def memory_outputs(self) -> tuple[Linear, Linear]:
        """Return the output layer and the value layer that follow a memory."""

    @abstractmethod
    def q_streams(self, config: Config, actions: int) -> QStreams: ...

    @abstractmethod
    def keep_only_the_actor(self) -> None:
        """From here on take the layers of SAC's actor, and leave its critics behind."""

    @abstractmethod
    def check_all_used(self) -> None: ...

    def dense_encoder(self, request: Request, layers: Sequence[Linear]) -> Encoder:
        """Return the hidden `layers` of a fully connected model. One activation follows them all."""
        config = request.config
        key = "post_fcnet_activation" if config.model("fcnet_hiddens") == [] else "fcnet_activation"
        stack = Stack(None, request.order)
        for layer in layers:
            stack.add_dense(layer, config.activation(key, self.is_tensorflow))
        return stack.finished()

    def convolutions(self, request: Request, shape: Shape, layers: Sequence[Linear]) -> Stack:
        stack = Stack(shape, request.order)
        stack.add_convolutions(layers, request.config, "valid", self.is_tensorflow)
        return stack


def check_hiddens(config: Config, layers: Sequence[Linear], last_is_resized: bool) -> None:
    """Refuse a config whose sizes are not those of a fully connected model's hidden `layers`.

    With `last_is_resized`, as under `no_final_linear`, the last layer is as wide as the model's outputs.
    """
    written = config.model("fcnet_hiddens")
    if written is None:
        return
    after = config.model("post_fcnet_hiddens") or []
    expected = [*written, *after]
    found = [layer.size for layer in layers]
    if expected[:-1] != found[:-1] or (not last_is_resized and expected != found):
        config.check("fcnet_hiddens", found[: len(found) - len(after)])
        config.check("post_fcnet_hiddens", found[len(written) :])
