"""From a head's outputs to actions: how a mask applies, and which distribution follows."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from twinrl.core.distributions.choice import Choice, PerPart, choices
from twinrl.core.distributions.discrete import JointCategorical, joint_action, joint_index
from twinrl.core.distributions.product import Factor, Factors, Product
from twinrl.core.errors import InputError, SpecError
from twinrl.core.graph.call import Call
from twinrl.core.graph.masks import MaskRule
from twinrl.core.graph.reading import as_tensor
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.core.spaces.layout import Layout
from twinrl.core.specs.options import Options

MAX_JOINT_ACTIONS = 1_000_000


class Actions:
    """What all routes of a head share."""

    key: str
    """The output that masks apply to, and that the distribution is made from."""
    are_q_values = False
    """Whether that output holds a value for each action, in place of a distribution's parameters."""
    factors: Factors
    mask: MaskRule
    """For a mask that is passed in."""
    returned_mask: MaskRule
    """For the `action_mask` among the outputs."""
    support: Array | None = None
    """The value of each atom of a Q head that has several."""

    def widen_mask(self, ops: Ops, mask: Tensor) -> Tensor:
        """The `action_mask` output, from a mask `[N, size]` that was passed in."""
        return mask

    def apply_mask(self, ops: Ops, scores: Tensor, mask: Tensor) -> Tensor:
        return ops.where(mask, scores, ops.lowest)

    def distribution(self, call: Call, outputs: Mapping[str, Any], temperature: float = 1.0) -> Product:
        ops = call.ops
        if not isinstance(outputs, Mapping) or self.key not in outputs:
            raise InputError(f"expected the model's outputs: a dict with {self.key!r}.")
        scores, mask = ops.cast(as_tensor(ops, outputs[self.key], self.key)), outputs.get("action_mask")
        if mask is not None:
            mask = ops.cast(self.returned_mask.gather(ops, mask, ops.shape(scores)[:-1]), "bool")
            scores = self.apply_mask(ops, scores, mask)
        if temperature != 1:
            masked = scores <= ops.lowest
            best = ops.stop_gradient(ops.max(scores, -1, keepdims=True))
            scores = ops.where(masked, ops.lowest, (ops.where(masked, best, scores) - best) / temperature)
        return Product(call, self.factors, scores, mask, self.returned_mask)


class PolicyActions(Actions):
    key = "dist_inputs"

    def __init__(self, scope: Scope, layout: Layout, distribution: Choice | PerPart) -> None:
        factors = [Factor(scope, *chosen) for chosen in choices(distribution, layout.space)]
        self.factors = Factors(layout, factors)
        self._maskable: list[bool] = []
        refusal = ""
        for factor in factors:
            name, flags = (
                factor.cls.masked_parameter,
                sum(sum(field.counts) for field in factor.layout.fields),
            )
            if name is not None and math.prod(factor.shapes.get(name, (0,))) != flags:
                raise SpecError(
                    f"{factor.cls.__name__}.masked_parameter must name a parameter of {flags} logits."
                )
            if flags and name is None:
                refusal = f"{factor.cls.__name__} names no `masked_parameter`"
            self._maskable += [key == name for key in factor.shapes]
        self.mask = self.returned_mask = MaskRule(
            {field.path: field.counts for field in layout.fields}, refusal
        )

    def apply_mask(self, ops: Ops, scores: Tensor, mask: Tensor) -> Tensor:
        if all(self._maskable):
            return ops.where(mask, scores, ops.lowest)
        sizes = self.factors.sizes
        flags = iter(
            ops.split(mask, [size for size, masked in zip(sizes, self._maskable, strict=True) if masked])
        )
        columns = zip(ops.split(scores, sizes), self._maskable, strict=True)
        return ops.concat([ops.where(next(flags), x, ops.lowest) if masked else x for x, masked in columns])


class QActions(Actions):
    """One Q-value for each action; for a `MultiDiscrete`, for each combination."""

    key = "q_values"
    are_q_values = True

    def __init__(self, scope: Scope, layout: Layout, support: Array | None) -> None:
        if len(layout.fields) != 1 or not layout.fields[0].discrete:
            raise SpecError(
                f"a Q head needs a Discrete or MultiDiscrete action space, got {layout.space!s:.200}. "
                "Use actor_critic, or parametric_q with a list of candidates."
            )
        self.field, self.support = layout.fields[0], support
        self.count = math.prod(self.field.counts)
        if self.field.shape and self.count > MAX_JOINT_ACTIONS:
            raise SpecError(
                f"a Q head scores every combination of a MultiDiscrete, and this has more than {MAX_JOINT_ACTIONS:,}."
            )
        factor = Factor(scope, self.field.path, self.field.space, Choice(JointCategorical, Options()))
        self.factors = Factors(layout, [factor])
        self.mask, self.returned_mask = (
            MaskRule({self.field.path: self.field.counts}),
            MaskRule({(): [self.count]}),
        )

    def widen_mask(self, ops: Ops, mask: Tensor) -> Tensor:
        joint, *rest = ops.split(mask, self.field.counts)
        for flags in rest:
            joint = ops.reshape(joint[:, :, None] & flags[:, None, :], (-1, joint.shape[1] * flags.shape[1]))
        return joint

    def index(self, ops: Ops, actions: Tensor) -> Tensor:
        """The column of `q_values` for each of `actions [N, ...]`, the values of the action space's one leaf."""
        return joint_index(ops, self.field, actions)

    def action(self, ops: Ops, index: Tensor) -> Tensor:
        """The inverse of `index`."""
        return joint_action(ops, self.field, index)


def atom_values(count: int, low: float, high: float) -> Array | None:
    return np.linspace(low, high, count) if count > 1 else None
