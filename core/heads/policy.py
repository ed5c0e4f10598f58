"""The policy and actor-critic heads."""

import math
from typing import Any, Self

from twinrl.core.distributions.choice import DistributionSpec, choices, resolve_distribution
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.distribution import Free
from twinrl.core.graph.head import HEADS, Head, Score, Site, Trunk, check_direct_scores
from twinrl.core.graph.initializers import HIDDEN, SMALL, UNIT, Init
from twinrl.core.graph.scope import Scope
from twinrl.core.heads.actions import Actions, PolicyActions
from twinrl.core.ops import Tensor
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import Sizes, as_shape
from twinrl.core.specs.places import at


@HEADS.register("policy")
class PolicyHead(Head):
    hidden: Sizes = ()
    activation: Activation = "tanh"
    layer_norm: bool = False
    distribution: DistributionSpec | None = None
    box_distribution: DistributionSpec | None = None
    """For each `Box` that `distribution` leaves open, in place of the default Gaussian."""
    output_layer: bool = True
    init: Init = HIDDEN
    output_init: Init = SMALL

    def resolve(self, space: Space, actions: Layout) -> Self:
        with at("distribution"):
            resolved = resolve_distribution(self.distribution, actions.space, self.box_distribution)
        return self.replace(distribution=resolved, box_distribution=None)

    def direct_scores(self, actions: Layout) -> int | None:
        if self.output_layer or self.distribution is None:
            return None
        declared = [
            c.cls.parameters(space, c.options) for _, space, c in choices(self.distribution, actions.space)
        ]
        return sum(
            math.prod(as_shape(shape))
            for shapes in declared
            for shape in shapes.values()
            if not isinstance(shape, Free)
        )

    def shared(self) -> dict[str, Any]:
        return {"distribution": self.distribution}

    def plan_actions(self, scope: Scope, actions: Layout) -> Actions:
        assert self.distribution is not None
        return PolicyActions(scope, actions, self.distribution)

    def stream(self, scope: Scope, inputs: int, hidden: Sizes, outputs: int, init: Init) -> Forward:
        body, size = scope.hidden(inputs, hidden, self.activation, self.init, self.layer_norm)
        output = scope.dense("output", size, outputs, init)
        return lambda call, x: output(call, body(call, x))

    def build(self, scope: Scope, site: Site) -> Score:
        scope = scope.child("policy")
        declared = [
            (f, name, math.prod(shape))
            for f in site.actions.factors.factors
            for name, shape in f.shapes.items()
        ]
        sizes = [size for factor, name, size in declared if name not in factor.free]
        network: Forward | None = None
        if not self.output_layer:
            check_direct_scores(site, sum(sizes), {"hidden": self.hidden, "layer_norm": self.layer_norm})
        elif sizes:
            network = self.stream(scope, site.features, self.hidden, sum(sizes), self.output_init)
        free = [
            scope.child(*factor.path).weight(name, (size,), factor.free[name])
            if name in factor.free
            else None
            for factor, name, size in declared
        ]

        def forward(call: Call, trunk: Trunk) -> dict[str, Tensor]:
            ops, x = call.ops, trunk.features if network is None else network(call, trunk.features)
            if len(sizes) < len(free):
                columns, rows = iter(ops.split(x, sizes) if sizes else ()), ops.shape(x)[0]
                x = ops.concat(
                    [
                        next(columns) if w is None else ops.broadcast_to(w(call), (rows, size))
                        for w, (_, _, size) in zip(free, declared, strict=True)
                    ]
                )
            return {"dist_inputs": x}

        return forward


@HEADS.register("actor_critic")
class ActorCriticHead(PolicyHead):
    """The policy and the value each get their own `hidden` layers."""

    value_hidden: Sizes | None = None
    """Left out, it is `hidden`."""
    value_init: Init = UNIT

    def has_value(self) -> bool:
        return True

    def build(self, scope: Scope, site: Site) -> Score:
        policy = super().build(scope, site)
        hidden = self.hidden if self.value_hidden is None else self.value_hidden
        value = self.stream(scope.child("value"), site.features, hidden, 1, self.value_init)

        def forward(call: Call, trunk: Trunk) -> dict[str, Tensor]:
            outputs = policy(call, trunk)
            if call.with_value:
                outputs["value"] = call.ops.reshape(value(call, trunk.value_features), (-1,))
            return outputs

        return forward
