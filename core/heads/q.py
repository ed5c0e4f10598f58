"""The `q` and `parametric_q` heads, with dueling, atoms, noisy layers and layer norm in any combination.

In shapes, `A` is the number of actions.
"""

import math
from collections.abc import Callable
from typing import Annotated, Self, TypeAlias

import numpy as np
from gymnasium import spaces
from pydantic import Field, model_validator

from twinrl.core.encoders.sets import build_item_encoder, masked_mean
from twinrl.core.errors import SpecError
from twinrl.core.graph import primitives
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.encoder import EncoderSpec, ObservationUse, resolve_encoder
from twinrl.core.graph.head import (
    HEADS,
    Head,
    HeadContext,
    HeadForward,
    HeadInputs,
    check_scores_from_encoder,
)
from twinrl.core.graph.initializers import FAN_IN, Init, Initializer
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Key, Space
from twinrl.core.specs.options import NonNegative, Number, Size, Sizes
from twinrl.core.specs.places import at

ActionStream: TypeAlias = Callable[[Call, HeadInputs], tuple[Tensor, Tensor | None]]
"""Gives a score for each action and atom, `[N, A * atoms]`, and booleans `[N, A]` if some actions may not exist."""


def noisy_dense(scope: Scope, inputs: int, outputs: int, init: Initializer, sigma0: float) -> Forward:
    """Declare a linear layer with factorised Gaussian noise in its weights (Fortunato et al., 2018).

    One draw serves the whole batch. Evaluation mode uses the mean weights, unless the call is exploring.

    Args:
        scope: The layer's place.
        inputs: The width of its input.
        outputs: The width of its output.
        init: The initialiser of the mean kernel.
        sigma0: The noise's initial scale is `sigma0 / sqrt(inputs)`.
    """
    bias_init = Initializer(type="uniform", gain=1 / math.sqrt(inputs))
    mean_layer = scope.add(primitives.Dense(inputs, outputs, init, bias_init), (outputs,))
    initial_sigma = sigma0 / math.sqrt(inputs)
    kernel_sigma = scope.weight("kernel_sigma", (inputs, outputs), initial_sigma)
    bias_sigma = scope.weight("bias_sigma", (outputs,), initial_sigma)
    draw_noise = scope.noise("factors", "normal", (inputs + outputs,), per_row=False)

    def forward(call: Call, x: Tensor) -> Tensor:
        ops = call.ops
        mean = mean_layer(call, x)
        if not (call.trains(mean_layer.path) or call.exploring):
            return mean
        noise = draw_noise(call, x)
        root = ops.sqrt(ops.abs(noise))
        signed_root = ops.where(noise < 0, -root, root)
        input_noise, output_noise = ops.split(signed_root, [inputs, outputs])
        return mean + ops.linear(x * input_noise, kernel_sigma(call), bias_sigma(call)) * output_noise

    return forward


def expected_value(ops: Ops, logits: Tensor, support: Array | None) -> Tensor:
    """Return the value `[...]` that `logits [..., atoms]` stand for (Bellemare et al., 2017).

    `support [atoms]` holds each atom's value. With None there is one atom, and its logit is the value.
    """
    if support is None:
        return logits[..., 0]
    return ops.sum(ops.softmax(logits) * ops.asarray(support), axis=-1)


@HEADS.register("q")
class QHead(Head):
    """Gives `q_values`, one for each action.

    With `dueling` (Wang et al., 2016), the advantages and the value each have their own `hidden` layers.
    """

    hidden: Sizes = ()
    activation: Activation = "relu"
    dueling: bool = False
    num_atoms: Annotated[Size, Field(le=100_000)] = 1
    """Over 1, each Q-value is the mean of a distribution over this many values from `v_min` to `v_max`."""
    v_min: Number = -10.0
    v_max: Number = 10.0
    noisy: bool = False
    sigma0: NonNegative = 0.5
    layer_norm: bool = False
    """Between each hidden layer and its activation; with no hidden layers, on the head's input."""
    output_layer: bool = True
    """If false, the encoder's output serves as the Q-values."""
    init: Init = FAN_IN

    @model_validator(mode="after")
    def _bounds_are_ordered(self) -> Self:
        if not self.v_min < self.v_max:
            raise ValueError(f"v_min ({self.v_min:g}) must be below v_max ({self.v_max:g}).")
        return self

    def output_names(self) -> tuple[str, ...]:
        is_given = {"q_values": True, "value": self.dueling, "atom_logits": self.num_atoms > 1}
        return tuple(name for name in is_given if is_given[name])

    def has_noisy_layers(self) -> bool:
        return self.noisy

    def scores_from_encoder(self, actions: Layout) -> int | None:
        if self.output_layer:
            return None
        return math.prod(actions.fields[0].counts) * self.num_atoms

    def shared_options(self) -> dict[str, object]:
        if self.num_atoms == 1:
            return {"num_atoms": 1}
        return {"num_atoms": self.num_atoms, "v_min": self.v_min, "v_max": self.v_max}

    def support(self) -> Array | None:
        """Return the value of each atom, or None if there is only one."""
        return np.linspace(self.v_min, self.v_max, self.num_atoms) if self.num_atoms > 1 else None

    def build(self, scope: Scope, context: HeadContext) -> HeadForward:
        action_count = context.score_size
        support = self.support()
        atoms = self.num_atoms
        action_stream = self._action_stream(scope, context, action_count)
        value_stream = (
            self._mlp(scope.child("value"), context.value_feature_size, atoms) if self.dueling else None
        )

        def forward(call: Call, inputs: HeadInputs) -> dict[str, Tensor]:
            ops = call.ops
            scores, exists = action_stream(call, inputs)
            outputs = {} if exists is None else {"action_mask": exists}
            if value_stream is None and support is None:
                return {"q_values": scores, **outputs}

            scores = ops.reshape(scores, (-1, action_count, atoms))
            if value_stream is not None:
                value = value_stream(call, inputs.value_features)
                scores = _dueling(ops, value, scores, exists)
                outputs["value"] = expected_value(ops, value, support)
            if support is not None:
                outputs["atom_logits"] = scores
            return {"q_values": expected_value(ops, scores, support), **outputs}

        return forward

    def _action_stream(self, scope: Scope, context: HeadContext, action_count: int) -> ActionStream:
        score_count = action_count * self.num_atoms
        if not self.output_layer:
            layer_options = {
                "hidden": self.hidden,
                "dueling": self.dueling,
                "noisy": self.noisy,
                "layer_norm": self.layer_norm,
            }
            check_scores_from_encoder(context, score_count, layer_options)
            return lambda call, inputs: (inputs.features, None)
        mlp = self._mlp(scope.child("q"), context.feature_size, score_count)
        return lambda call, inputs: (mlp(call, inputs.features), None)

    def _mlp(self, scope: Scope, inputs: int, outputs: int) -> Forward:
        body, size = scope.hidden(
            inputs, self.hidden, self.activation, self.init, self.layer_norm, self._dense
        )
        if self.layer_norm and not self.hidden:
            body = scope.layer_norm("norm", size)
        output = self._dense(scope, "output", size, outputs, self.init)
        return lambda call, x: output(call, body(call, x))

    def _dense(self, scope: Scope, name: str, inputs: int, outputs: int, init: Initializer) -> Forward:
        if self.noisy:
            return noisy_dense(scope.child(name), inputs, outputs, init, self.sigma0)
        return scope.dense(name, inputs, outputs, init)


def _dueling(ops: Ops, value: Tensor, advantages: Tensor, exists: Tensor | None) -> Tensor:
    """Return `value + advantages - mean(advantages)`, as `[N, A, atoms]`.

    Args:
        ops: The backend's tensor operations.
        value: V(s), `[N, atoms]`.
        advantages: A(s, a), `[N, A, atoms]`.
        exists: Booleans `[N, A]`: the actions that count in the mean. None if all do.
    """
    mean_advantage = ops.mean(advantages, axis=1) if exists is None else masked_mean(ops, advantages, exists)
    return advantages + (value - mean_advantage)[:, None]


@HEADS.register("parametric_q")
class ParametricQHead(QHead):
    """Gives a Q-value for each candidate in the observation. An action is a candidate's index.

    One network scores each candidate, from the features and that candidate's encoding side by side.
    """

    hidden: Sizes = (64,)
    candidates_key: Key
    """The `Sequence` in the observation that holds the candidates."""
    candidate_encoder: EncoderSpec | None = None

    def declare_use(self, space: Space, actions: Layout, use: ObservationUse) -> None:
        if not isinstance(actions.space, spaces.Discrete):
            raise SpecError(
                "parametric_q needs the action space Discrete(n), where n is the most candidates."
            )
        with at("candidates_key"):
            path, candidates = tree.find(space, self.candidates_key)
            if not isinstance(candidates, spaces.Sequence):
                raise SpecError(f"must name a Sequence, but that part is {candidates!s:.200}.")
        use.require(path, encoder_sees=False)
        use.max_lengths[path] = int(actions.space.n)
        if self.candidate_encoder is not None:
            with at("candidate_encoder"):
                self.candidate_encoder.declare_use(candidates.feature_space, (*path, "values"), use)

    def resolve(self, space: Space, actions: Layout) -> Self:
        _, candidates = tree.find(space, self.candidates_key)
        assert isinstance(candidates, spaces.Sequence)
        with at("candidate_encoder"):
            encoder = resolve_encoder(self.candidate_encoder, candidates.feature_space, inner=True)
        return self.replace(candidate_encoder=encoder)

    def shared_options(self) -> dict[str, object]:
        return {**super().shared_options(), "candidates_key": self.candidates_key}

    def _action_stream(self, scope: Scope, context: HeadContext, action_count: int) -> ActionStream:
        if not self.output_layer:
            raise SpecError(
                "output_layer: false takes the scores from the encoder, which does not see the candidates."
            )
        path, space = tree.find(context.observation_space, self.candidates_key)
        assert self.candidate_encoder is not None and isinstance(space, tree.Padded)
        with at("candidate_encoder"):
            encode_candidates, candidate_size = build_item_encoder(
                scope.child("candidate_encoder"), self.candidate_encoder, space
            )
        feature_size = context.feature_size
        pair_size = feature_size + candidate_size
        score_count = action_count * self.num_atoms
        mlp = self._mlp(scope.child("q"), pair_size, self.num_atoms)

        def forward(call: Call, inputs: HeadInputs) -> tuple[Tensor, Tensor]:
            ops = call.ops
            candidates, exists = encode_candidates(call, tree.get(inputs.obs, path))
            rows = ops.shape(candidates)[0]
            features = ops.broadcast_to(inputs.features[:, None], (rows, action_count, feature_size))
            pairs = ops.reshape(ops.concat([features, candidates]), (-1, pair_size))
            return ops.reshape(mlp(call, pairs), (-1, score_count)), exists

        return forward
