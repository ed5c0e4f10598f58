"""Actors that compute a log-std beside their means, as SAC's does."""

from collections.abc import Mapping

import numpy as np

from twinrl.core.distributions.gaussian import NormalOptions
from twinrl.core.errors import InputError
from twinrl.core.foreign.graph import Node
from twinrl.core.foreign.moves import concatenated
from twinrl.core.foreign.network import Batch, ForeignNetwork
from twinrl.core.foreign.simplifying import simplify
from twinrl.core.model.plan import Plan
from twinrl.interop.native.pointwise import CLIPS, clip_bounds


def refuse_a_learned_spread(
    plan: Plan, network: ForeignNetwork, left_over: Mapping[str, int], batch: Batch
) -> None:
    """An actor whose log-std depends on the observation is often SAC's, whose actions are not its means."""
    sizes = [field.size for field in plan.actions.fields if not (field.discrete or field.binary)]
    for name, width in left_over.items():
        if width in (*sizes, sum(sizes)) and np.ptp(network.run(batch)[name], axis=0).any():
            raise InputError(
                f"{network.name}'s {name} may be a log-std, and nothing shows whether the actions are squashed. Give "
                "spec=, with the distribution squashed_gaussian as in SAC, or {type: gaussian, log_std: network}. If "
                "it is the value, return it under the key `value`."
            )


def move_clamp_to_spec(plan: Plan, scores: Node) -> tuple[Plan, Node]:
    """Let the plan's Gaussian clip its log-std as the source does. Return that plan, and `scores` with no clamp."""
    factors = () if plan.head is None else plan.head.factors.factors
    options = factors[0].options if len(factors) == 1 else None
    clamp = _clamp_of_log_std(scores)
    if clamp is None or not isinstance(options, NormalOptions) or options.log_std == "free":
        return plan, scores

    spec = plan.spec.to_dict()
    for key, bound in zip(("min_log_std", "max_log_std"), clip_bounds(clamp), strict=True):
        if bound is None:
            continue
        if getattr(options, key) not in (bound, type(options).model_fields[key].default):
            raise InputError(f"spec: {key} is {getattr(options, key):g}, but the source clamps at {bound:g}.")
        spec["head"]["distribution"][key] = bound

    inputs = tuple(clamp.variables()[0] if node is clamp else node for node in scores.inputs)
    unclamped = concatenated(inputs, -1)
    simplify([unclamped])
    return Plan(spec, plan.observation_space, plan.action_space), unclamped


def _clamp_of_log_std(scores: Node) -> Node | None:
    """Return the clamp that gives the second half of `scores`, if one does."""
    second_half = scores.value[..., scores.shape[-1] // 2 :]
    for node in scores.inputs if scores.kind == "concat" else ():
        is_clamp = node.settings.get("function") in CLIPS and len(node.variables()) == 1
        has_one_range = all(
            np.ptp(each.value) == 0 for each in node.inputs if each.kind == "constant" and each.value.size > 1
        )
        if is_clamp and has_one_range and np.array_equal(node.value, second_half):
            return node
    return None
