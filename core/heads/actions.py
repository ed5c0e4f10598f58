"""How the outputs of a head become actions: a policy's parameters, and Q-values."""

import math
from collections.abc import Collection, Mapping

from twinrl.core.distributions.autoregressive import Autoregressive, AutoregressiveOptions, Chain
from twinrl.core.distributions.choice import Choice, PerPart, choices
from twinrl.core.distributions.discrete import JointCategorical, joint_action, joint_index
from twinrl.core.errors import SpecError
from twinrl.core.graph.actions import Actions
from twinrl.core.graph.factors import Factor, Factors, LogitMask
from twinrl.core.graph.masks import MaskRule
from twinrl.core.graph.observed_mask import Allowed
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Ops, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Path
from twinrl.core.specs.options import Options
from twinrl.core.specs.places import at

MAX_JOINT_ACTIONS = 1_000_000


class PolicyActions(Actions):
    """The scores are `dist_inputs`: every parameter of every factor of the distribution, flat and in order."""

    scores_key = "dist_inputs"

    def __init__(
        self,
        scope: Scope,
        layout: Layout,
        distribution: Choice | PerPart,
        pointers: Collection[Path],
        depends_on: Mapping[Path, Path],
    ) -> None:
        """`pointers` and `depends_on` are as in `Chain`."""
        placed = list(choices(distribution, layout.space))
        chains = [path for path, _, choice in placed if choice.cls is Autoregressive]
        for later, earlier in depends_on.items():
            if not any(tree.is_inside(later, path) and tree.is_inside(earlier, path) for path in chains):
                raise SpecError(
                    f"the mask of {tree.dotted('action', later)} depends on {tree.dotted('action', earlier)}, so "
                    "the two cannot be chosen independently. Use autoregressive."
                )
        factors: list[Factor] = []
        for path, space, choice in placed:
            if isinstance(choice.options, AutoregressiveOptions):
                with at(*map(str, path)):
                    factors.append(Chain(scope, path, space, choice.options, pointers, depends_on))
            else:
                factors.append(Factor(scope, path, space, choice.cls, choice.options))
        self.factors = Factors(layout, factors)
        self._logit_mask = LogitMask(factors)
        self.mask = self.returned_mask = self._logit_mask.rule

    def apply_mask(self, ops: Ops, scores: Tensor, allowed: Allowed) -> Tensor:
        return self._logit_mask.apply(ops, scores, allowed.flags, allowed.tables)


class QActions(Actions):
    """The scores are `q_values`: one for each action, or for each combination of a `MultiDiscrete`.

    Attributes:
        field: The action space's only leaf.
        count: The number of Q-values.
    """

    scores_key = "q_values"
    are_q_values = True

    def __init__(self, scope: Scope, layout: Layout) -> None:
        if len(layout.fields) != 1 or not layout.fields[0].discrete:
            raise SpecError(
                f"a Q head needs a Discrete or MultiDiscrete action space, got {layout.space!s:.200}. "
                "Use actor_critic, or parametric_q with a list of candidates."
            )
        self.field = field = layout.fields[0]
        self.count = math.prod(field.counts)
        if field.shape and self.count > MAX_JOINT_ACTIONS:
            raise SpecError(
                f"a Q head scores every combination of a MultiDiscrete, and this has more than {MAX_JOINT_ACTIONS:,}."
            )
        self.factors = Factors(layout, [Factor(scope, field.path, field.space, JointCategorical, Options())])
        self.mask = MaskRule({field.path: field.counts})
        self.returned_mask = MaskRule({(): [self.count]})

    def to_returned_mask(self, ops: Ops, mask: Tensor) -> Tensor:
        """A combination is allowed if the choice in each of its components is."""
        joint, *other_components = ops.split(mask, self.field.counts)
        for flags in other_components:
            pairs = joint[:, :, None] & flags[:, None, :]
            joint = ops.reshape(pairs, (-1, joint.shape[1] * flags.shape[1]))
        return joint

    def index(self, ops: Ops, actions: Tensor) -> Tensor:
        """Return ints `[N]`: the column of `q_values` for each of `actions [N, *field.shape]`."""
        return joint_index(ops, self.field, actions)

    def action(self, ops: Ops, index: Tensor) -> Tensor:
        """Return the actions `[N, *field.shape]` that the columns `index [N]` of `q_values` stand for."""
        return joint_action(ops, self.field, index)
