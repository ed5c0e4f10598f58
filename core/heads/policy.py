"""The `policy` and `actor_critic` heads."""

import math
from collections.abc import Mapping
from typing import ClassVar, Self

from pydantic import model_validator

from twinrl.core.distributions.choice import DistributionSpec, choices, resolve_distribution
from twinrl.core.errors import SpecError
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.distribution import Free
from twinrl.core.graph.encoder import EncoderSpec, ObservationUse
from twinrl.core.graph.head import (
    HEADS,
    Head,
    HeadContext,
    HeadForward,
    HeadInputs,
    check_scores_from_encoder,
)
from twinrl.core.graph.initializers import HIDDEN, SMALL, UNIT, Init, Initializer
from twinrl.core.graph.scope import Scope
from twinrl.core.heads.candidates import (
    NO_OUTPUT_LAYER,
    build_candidate_scores,
    declare_candidates,
    resolve_candidate_encoder,
)
from twinrl.core.heads.free_parameters import build_free_parameters
from twinrl.core.ops import Tensor
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Key, Space
from twinrl.core.specs.options import Positive, Sizes, as_shape, canonical_word
from twinrl.core.specs.places import at

_HIDDEN_FOR_CANDIDATES = (64,)


@HEADS.register("policy")
class PolicyHead(Head):
    """Gives `dist_inputs`, the parameters of a distribution over the actions."""

    outputs: ClassVar[tuple[str, ...]] = ("dist_inputs",)

    hidden: Sizes = ()
    """With a `candidates_key`, the default is one layer of 64."""
    activation: Activation = "tanh"
    layer_norm: bool = False
    norm_epsilon: Positive = 1e-5
    distribution: DistributionSpec | None = None
    box_distribution: DistributionSpec | None = None
    """For each `Box` that `distribution` leaves open, in place of the default Gaussian."""
    output_layer: bool = True
    """If false, the encoder's output serves as the parameters."""
    init: Init = HIDDEN
    output_init: Init = SMALL
    candidates_key: Key | None = None
    """If given, the `Sequence` in the observation whose items are the actions. Each gets one logit."""
    candidate_encoder: EncoderSpec | None = None

    @model_validator(mode="before")
    @classmethod
    def _hidden_layer_for_candidates(cls, data: object) -> object:
        """With no hidden layer the features would add the same to every logit, and so count for nothing."""
        if not isinstance(data, Mapping):
            return data
        written = {canonical_word(key): value for key, value in data.items()}
        if written.get("candidates_key") is None or "hidden" in written:
            return data
        return {**data, "hidden": _HIDDEN_FOR_CANDIDATES}

    def declare_use(self, space: Space, actions: Layout, use: ObservationUse) -> None:
        if self.candidates_key is not None:
            declare_candidates(self.candidates_key, self.candidate_encoder, space, actions, use)
        elif self.candidate_encoder is not None:
            raise SpecError("candidate_encoder needs a candidates_key, which says where the candidates are.")

    def resolve(self, space: Space, actions: Layout) -> Self:
        with at("distribution"):
            distribution = resolve_distribution(self.distribution, actions.space, self.box_distribution)
        resolved = self.replace(distribution=distribution, box_distribution=None)
        if self.candidates_key is None:
            return resolved
        encoder = resolve_candidate_encoder(self.candidates_key, self.candidate_encoder, space)
        return resolved.replace(candidate_encoder=encoder)

    def scores_from_encoder(self, actions: Layout) -> int | None:
        if self.output_layer or self.distribution is None:
            return None
        count = 0
        for _, space, choice in choices(self.distribution, actions.space):
            for shape in choice.cls.parameters(space, choice.options).values():
                if not isinstance(shape, Free):
                    count += math.prod(as_shape(shape))
        return count

    def shared_options(self) -> dict[str, object]:
        return {"distribution": self.distribution, "candidates_key": self.candidates_key}

    def build(self, scope: Scope, context: HeadContext) -> HeadForward:
        assert context.actions is not None
        if self.candidates_key is not None:
            return self._build_pointer(scope, context, self.candidates_key)
        scope = scope.child("policy")
        mlp = None
        if not self.output_layer:
            layer_options = {"hidden": self.hidden, "layer_norm": self.layer_norm}
            check_scores_from_encoder(context, context.score_size, layer_options)
        elif context.score_size:
            mlp = self._mlp(scope, context.feature_size, self.hidden, context.score_size, self.output_init)
        insert_free_parameters = build_free_parameters(scope, context.actions.factors)

        def forward(call: Call, inputs: HeadInputs) -> dict[str, Tensor]:
            computed = inputs.features if mlp is None else mlp(call, inputs.features)
            return {"dist_inputs": insert_free_parameters(call, computed)}

        return forward

    def _build_pointer(self, scope: Scope, context: HeadContext, key: Key) -> HeadForward:
        actions = context.actions
        assert actions is not None
        if not self.output_layer:
            raise SpecError(NO_OUTPUT_LAYER)
        if actions.mask.refusal or actions.factors.sizes != [actions.mask.size] or not context.score_size:
            raise SpecError(
                "distribution: candidates need one whose only parameter is a logit for each, and that takes "
                "masks, such as categorical."
            )

        def build_mlp(inputs: int) -> Forward:
            return self._mlp(scope.child("policy"), inputs, self.hidden, 1, self.output_init)

        score = build_candidate_scores(scope, context, key, self.candidate_encoder, build_mlp)

        def forward(call: Call, inputs: HeadInputs) -> dict[str, Tensor]:
            logits, exists = score(call, inputs)
            return {"dist_inputs": logits, "action_mask": exists}

        return forward

    def _mlp(
        self, scope: Scope, inputs: int, hidden: Sizes, outputs: int, output_init: Initializer
    ) -> Forward:
        body, size = scope.hidden(
            inputs, hidden, self.activation, self.init, self.layer_norm, norm_epsilon=self.norm_epsilon
        )
        output = scope.dense("output", size, outputs, output_init)
        return lambda call, x: output(call, body(call, x))


@HEADS.register("actor_critic")
class ActorCriticHead(PolicyHead):
    """Gives a policy's `dist_inputs` and the state's `value`. Each has its own `hidden` layers."""

    outputs = ("dist_inputs", "value")

    value_hidden: Sizes | None = None
    """Left out, it is `hidden`."""
    value_init: Init = UNIT

    def build(self, scope: Scope, context: HeadContext) -> HeadForward:
        policy = super().build(scope, context)
        hidden = self.hidden if self.value_hidden is None else self.value_hidden
        value_mlp = self._mlp(scope.child("value"), context.value_feature_size, hidden, 1, self.value_init)

        def forward(call: Call, inputs: HeadInputs) -> dict[str, Tensor]:
            outputs = policy(call, inputs)
            if call.with_value:
                outputs["value"] = call.ops.reshape(value_mlp(call, inputs.value_features), (-1,))
            return outputs

        return forward
