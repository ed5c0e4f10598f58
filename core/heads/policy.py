"""The `policy` and `actor_critic` heads."""

import math
from typing import Self

from twinrl.core.distributions.choice import DistributionSpec, choices, resolve_distribution
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.distribution import Free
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
from twinrl.core.heads.free_parameters import build_free_parameters
from twinrl.core.ops import Tensor
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import Sizes, as_shape
from twinrl.core.specs.places import at


@HEADS.register("policy")
class PolicyHead(Head):
    """Gives `dist_inputs`, the parameters of a distribution over the actions."""

    outputs = ("dist_inputs",)

    hidden: Sizes = ()
    activation: Activation = "tanh"
    layer_norm: bool = False
    distribution: DistributionSpec | None = None
    box_distribution: DistributionSpec | None = None
    """For each `Box` that `distribution` leaves open, in place of the default Gaussian."""
    output_layer: bool = True
    """If false, the encoder's output serves as the parameters."""
    init: Init = HIDDEN
    output_init: Init = SMALL

    def resolve(self, space: Space, actions: Layout) -> Self:
        with at("distribution"):
            resolved = resolve_distribution(self.distribution, actions.space, self.box_distribution)
        return self.replace(distribution=resolved, box_distribution=None)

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
        return {"distribution": self.distribution}

    def build(self, scope: Scope, context: HeadContext) -> HeadForward:
        assert context.actions is not None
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

    def _mlp(
        self, scope: Scope, inputs: int, hidden: Sizes, outputs: int, output_init: Initializer
    ) -> Forward:
        body, size = scope.hidden(inputs, hidden, self.activation, self.init, self.layer_norm)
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
