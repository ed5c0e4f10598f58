"""The `policy` and `actor_critic` heads."""

import math
from typing import NamedTuple, Self

from twinrl.core.distributions.choice import DistributionSpec, choices, resolve_distribution
from twinrl.core.graph.actions import Actions
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.distribution import Free
from twinrl.core.graph.factors import Factors
from twinrl.core.graph.head import (
    HEADS,
    Head,
    HeadContext,
    HeadForward,
    HeadInputs,
    check_scores_from_encoder,
)
from twinrl.core.graph.initializers import HIDDEN, SMALL, UNIT, Init, Initializer
from twinrl.core.graph.primitives import Weight
from twinrl.core.graph.scope import Scope
from twinrl.core.heads.actions import PolicyActions
from twinrl.core.ops import Tensor
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import Sizes, as_shape
from twinrl.core.specs.places import at


@HEADS.register("policy")
class PolicyHead(Head):
    """Gives `dist_inputs`, the parameters of a distribution over the actions."""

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

    def plan_actions(self, scope: Scope, actions: Layout) -> Actions:
        assert self.distribution is not None
        return PolicyActions(scope, actions, self.distribution)

    def build(self, scope: Scope, context: HeadContext) -> HeadForward:
        scope = scope.child("policy")
        factors = context.actions.factors
        computed_sizes = [
            math.prod(shape)
            for factor in factors.factors
            for name, shape in factor.shapes.items()
            if name not in factor.free
        ]
        mlp = None
        if not self.output_layer:
            layer_options = {"hidden": self.hidden, "layer_norm": self.layer_norm}
            check_scores_from_encoder(context, sum(computed_sizes), layer_options)
        elif computed_sizes:
            mlp = self._mlp(scope, context.feature_size, self.hidden, sum(computed_sizes), self.output_init)
        parameters = _declare_parameters(scope, factors)
        has_free_parameters = len(computed_sizes) < len(parameters)

        def forward(call: Call, inputs: HeadInputs) -> dict[str, Tensor]:
            dist_inputs = inputs.features if mlp is None else mlp(call, inputs.features)
            if has_free_parameters:
                dist_inputs = _insert_free_parameters(call, dist_inputs, computed_sizes, parameters)
            return {"dist_inputs": dist_inputs}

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

    value_hidden: Sizes | None = None
    """Left out, it is `hidden`."""
    value_init: Init = UNIT

    def has_value(self) -> bool:
        return True

    def build(self, scope: Scope, context: HeadContext) -> HeadForward:
        policy = super().build(scope, context)
        hidden = self.hidden if self.value_hidden is None else self.value_hidden
        value_mlp = self._mlp(scope.child("value"), context.feature_size, hidden, 1, self.value_init)

        def forward(call: Call, inputs: HeadInputs) -> dict[str, Tensor]:
            outputs = policy(call, inputs)
            if call.with_value:
                outputs["value"] = call.ops.reshape(value_mlp(call, inputs.value_features), (-1,))
            return outputs

        return forward


class _Parameter(NamedTuple):
    """A parameter of the distribution: its number of columns, and its weight unless the network computes it."""

    size: int
    weight: Weight | None


def _declare_parameters(scope: Scope, factors: Factors) -> list[_Parameter]:
    """Return every parameter in the order of `dist_inputs`, and declare a weight for each free one."""
    parameters = []
    for factor in factors.factors:
        for name, shape in factor.shapes.items():
            size = math.prod(shape)
            weight = None
            if name in factor.free:
                weight = scope.child(*factor.path).weight(name, (size,), factor.free[name])
            parameters.append(_Parameter(size, weight))
    return parameters


def _insert_free_parameters(
    call: Call, computed: Tensor, computed_sizes: list[int], parameters: list[_Parameter]
) -> Tensor:
    """Return `dist_inputs`: the network's columns `computed [N, ...]`, with each free parameter in its place."""
    ops = call.ops
    computed_columns = iter(ops.split(computed, computed_sizes) if computed_sizes else ())
    rows = ops.shape(computed)[0]
    columns: list[Tensor] = []
    for size, weight in parameters:
        if weight is None:
            columns.append(next(computed_columns))
        else:
            columns.append(ops.broadcast_to(weight(call), (rows, size)))
    return ops.concat(columns)
