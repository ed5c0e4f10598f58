"""What every head is, and the policy and actor-critic heads."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Self

from twinrl.core.distributions.base import Free
from twinrl.core.distributions.choice import DistributionSpec, choices, resolve_distribution
from twinrl.core.errors import SpecError
from twinrl.core.networks.actions import Actions, PolicyActions
from twinrl.core.networks.activations import Activation
from twinrl.core.networks.call import Call, Forward
from twinrl.core.networks.encoders import Survey
from twinrl.core.networks.initializers import HIDDEN, SMALL, UNIT, Init
from twinrl.core.networks.scope import Scope, at
from twinrl.core.ops import Tensor
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Path, Space
from twinrl.core.specs.options import Sizes, as_shape
from twinrl.core.specs.registry import AsDict, Piece, Registry, chosen_by, loose

HEADS: Registry["Head"] = Registry("head")


class Trunk(NamedTuple):
    """What reaches a head: rows of features for its policy and for its value, and the raw observation."""

    features: Tensor
    value_features: Tensor
    obs: Any


@dataclass
class Site:
    """Where a head is built: the width of its features, the raw observation's space, and the actions."""

    features: int
    space: Space
    actions: Actions
    has_memory: bool


Score = Callable[[Call, Trunk], dict[str, Tensor]]


class Head(Piece):
    registry = HEADS

    def survey(self, space: Space, actions: Layout, found: Survey) -> dict[Path, bool]:
        """The parts of the raw observation that this head reads, each with whether the encoder may see it too."""
        return {}

    def resolve(self, space: Space, actions: Layout) -> Self:
        return self

    def has_value(self) -> bool:
        return False

    def direct_scores(self, actions: Layout) -> int | None:
        """How many scores the encoder must give, if this head has no output layer."""
        return None

    def shared(self) -> dict[str, Any]:
        """The options on which all routes must agree."""
        raise NotImplementedError

    def plan_actions(self, scope: Scope, actions: Layout) -> Actions:
        raise NotImplementedError

    def build(self, scope: Scope, site: Site) -> Score:
        """Return `forward(call, trunk)`, which gives the outputs before any mask."""
        raise NotImplementedError


HEADS.base = Head


def _choose_head(value: Any) -> Any:
    untyped = isinstance(value, dict) and "type" not in map(loose, map(str, value))
    return Head.choose({"type": "actor_critic", **value} if untyped else value)


HeadSpec = Annotated[Head, chosen_by(_choose_head), AsDict]


def check_direct_scores(site: Site, needed: int, extras: dict[str, Any]) -> None:
    """With `output_layer: false` the encoder's output is the head's."""
    if used := [name for name, value in extras.items() if value]:
        raise SpecError(f"output_layer: false leaves no layers for {' or '.join(used)} to apply to.")
    if site.has_memory:
        raise SpecError(
            "output_layer: false takes the scores from the encoder, which leaves no place for memory."
        )
    if site.features != needed:
        raise SpecError(
            f"with output_layer: false the encoder must give {needed} scores, but it gives {site.features}."
        )


@HEADS.ships("policy")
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


@HEADS.ships("actor_critic")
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
