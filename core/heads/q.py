"""The `q` and `parametric_q` heads, with dueling, atoms or quantiles, noisy layers and layer norm.

In shapes, `A` is the number of actions, and `K` that of the atoms or quantiles of each. With neither, `K` is 1.
"""

import math
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from twinrl.core.encoders.attention import Attention
from twinrl.core.encoders.sets import masked_mean
from twinrl.core.errors import SpecError
from twinrl.core.graph import primitives
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.encoder import EncoderSpec, ObservationUse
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
from twinrl.core.graph.transition import Transition
from twinrl.core.heads.candidates import NO_OUTPUT_LAYER, ActionScores, Candidates, CandidateScorer
from twinrl.core.learning import losses
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Key, Space
from twinrl.core.specs.options import NonNegative, Number, Positive, Size, Sizes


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
    quantiles: Annotated[Size, Field(le=10_000)] | None = None
    """If given, each Q-value is the mean of this many evenly spaced quantiles of the return."""
    noisy: bool = False
    sigma0: NonNegative = 0.5
    layer_norm: bool = False
    """Between each hidden layer and its activation; with no hidden layers, on the head's input."""
    norm_epsilon: Positive = 1e-5
    norm_last: bool = False
    """Whether each layer norm comes after its activation."""
    output_layer: bool = True
    """If false, the encoder's output serves as the Q-values."""
    init: Init = FAN_IN

    @model_validator(mode="after")
    def _bounds_are_ordered(self) -> Self:
        if not self.v_min < self.v_max:
            raise ValueError(f"v_min ({self.v_min:g}) must be below v_max ({self.v_max:g}).")
        return self

    @model_validator(mode="after")
    def _one_kind_of_distribution(self) -> Self:
        if self.quantiles and self.num_atoms > 1:
            raise ValueError("give quantiles (QR-DQN) or num_atoms (C51), not both.")
        return self

    def output_names(self) -> tuple[str, ...]:
        is_given = {
            "q_values": True,
            "value": self.dueling,
            "atom_logits": self.num_atoms > 1,
            "quantiles": self.quantiles is not None,
        }
        return tuple(name for name in is_given if is_given[name])

    def has_noisy_layers(self) -> bool:
        return self.noisy

    def scores_from_encoder(self, actions: Layout) -> int | None:
        if self.output_layer:
            return None
        return math.prod(actions.fields[0].counts) * self._scores_per_action()

    def shared_options(self) -> dict[str, object]:
        options: dict[str, object] = {"num_atoms": self.num_atoms, "quantiles": self.quantiles}
        if self.num_atoms > 1:
            options |= {"v_min": self.v_min, "v_max": self.v_max}
        return options

    def build(self, scope: Scope, context: HeadContext) -> HeadForward:
        action_count = context.score_size
        per_action = self._scores_per_action()
        is_distributional = self.quantiles is not None or self.num_atoms > 1
        action_stream = self._action_stream(scope, context)
        value_stream = None
        if self.dueling:
            value_stream = self._mlp(scope.child("value"), context.value_feature_size, per_action)
        support = self._support()

        def expected_value(ops: Ops, scores: Tensor) -> Tensor:
            """Return the value `[...]` that `scores [..., K]` stand for."""
            if self.quantiles:
                return ops.mean(scores, axis=-1)
            if self.num_atoms > 1:
                return ops.sum(ops.softmax(scores) * ops.asarray(support), axis=-1)
            return scores[..., 0]

        def forward(call: Call, inputs: HeadInputs) -> dict[str, Tensor]:
            ops = call.ops
            scores, exists = action_stream(call, inputs)
            outputs = {} if exists is None else {"action_mask": exists}
            if value_stream is None and not is_distributional:
                return {"q_values": scores, **outputs}

            scores = ops.reshape(scores, (-1, action_count, per_action))
            if value_stream is not None:
                value = value_stream(call, inputs.value_features)
                scores = _dueling(ops, value, scores, exists)
                outputs["value"] = expected_value(ops, value)
            if is_distributional:
                outputs["quantiles" if self.quantiles else "atom_logits"] = scores
            return {"q_values": expected_value(ops, scores), **outputs}

        return forward

    def q_loss(self, ops: Ops, transition: Transition) -> Tensor | None:
        if self.quantiles:
            return _quantile_loss(ops, transition, self.quantiles)
        if self.num_atoms > 1:
            return _categorical_loss(ops, transition, self._support())
        return None

    def _scores_per_action(self) -> int:
        return self.quantiles or self.num_atoms

    def _support(self) -> Array:
        """Return the value of each atom."""
        return np.linspace(self.v_min, self.v_max, self.num_atoms)

    def _action_stream(self, scope: Scope, context: HeadContext) -> ActionScores:
        score_count = context.score_size * self._scores_per_action()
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
            inputs,
            self.hidden,
            self.activation,
            self.init,
            self.layer_norm,
            self._dense,
            norm_epsilon=self.norm_epsilon,
            norm_last=self.norm_last,
        )
        if self.layer_norm and not self.hidden:
            body = scope.layer_norm("norm", size, self.norm_epsilon)
        output = self._dense(scope, "output", size, outputs, self.init)
        return lambda call, x: output(call, body(call, x))

    def _dense(self, scope: Scope, name: str, inputs: int, outputs: int, init: Initializer) -> Forward:
        if self.noisy:
            return noisy_dense(scope.child(name), inputs, outputs, init, self.sigma0)
        return scope.dense(name, inputs, outputs, init)


def _dueling(ops: Ops, value: Tensor, advantages: Tensor, exists: Tensor | None) -> Tensor:
    """Return `value + advantages - mean(advantages)`, as `[N, A, K]`.

    Args:
        ops: The backend's tensor operations.
        value: V(s), `[N, K]`.
        advantages: A(s, a), `[N, A, K]`.
        exists: Booleans `[N, A]`: the actions that count in the mean. None if all do.
    """
    mean_advantage = ops.mean(advantages, axis=1) if exists is None else masked_mean(ops, advantages, exists)
    return advantages + (value - mean_advantage)[:, None]


def _categorical_loss(ops: Ops, transition: Transition, support: Array) -> Tensor:
    """Return C51's cross-entropy `[...]` (Bellemare et al., 2017). `support [K]` holds each atom's value."""
    reward = transition.reward[..., None]
    discount = transition.discount[..., None]
    returns = losses.td_target(reward, discount, ops.asarray(support))
    next_probabilities = ops.softmax(transition.of_next_action("atom_logits"))
    target = losses.project_distribution(ops, support, returns, next_probabilities)
    return losses.cross_entropy(ops, target, transition.of_action("atom_logits"))


def _quantile_loss(ops: Ops, transition: Transition, count: int) -> Tensor:
    """Return QR-DQN's loss `[...]` (Dabney et al., 2018). Each quantile is the middle of its `1 / count`."""
    reward = transition.reward[..., None]
    discount = transition.discount[..., None]
    targets = losses.td_target(reward, discount, transition.of_next_action("quantiles"))
    fractions = ops.asarray((np.arange(count) + 0.5) / count)
    return losses.quantile_huber(ops, transition.of_action("quantiles"), fractions, targets)


@HEADS.register("parametric_q")
class ParametricQHead(QHead):
    """Gives a Q-value for each candidate in the observation. An action is a candidate's index."""

    hidden: Sizes = (64,)
    candidates_key: Key
    """The `Sequence` in the observation that holds the candidates."""
    candidate_encoder: EncoderSpec | None = None
    candidate_attention: Attention | None = None

    def declare_use(self, space: Space, actions: Layout, use: ObservationUse) -> None:
        Candidates.of(self).declare_use(space, actions.space, use)

    def resolve(self, space: Space, actions: Layout) -> Self:
        return self.replace(candidate_encoder=Candidates.of(self).resolve(space).candidate_encoder)

    def shared_options(self) -> dict[str, object]:
        return {**super().shared_options(), "candidates_key": self.candidates_key}

    def _action_stream(self, scope: Scope, context: HeadContext) -> ActionScores:
        if not self.output_layer:
            raise SpecError(NO_OUTPUT_LAYER)

        def build_mlp(inputs: int) -> Forward:
            return self._mlp(scope.child("q"), inputs, self._scores_per_action())

        score = CandidateScorer(scope, context, Candidates.of(self), self.activation, build_mlp)

        def forward(call: Call, inputs: HeadInputs) -> tuple[Tensor, Tensor]:
            scores, candidates = score(call, inputs)
            return scores, candidates.exists

        return forward
