"""Actors that compute a log-std beside their means, as SAC's does."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from twinrl.core.distributions.gaussian import NormalOptions
from twinrl.core.errors import InputError
from twinrl.core.foreign.graph import ZERO, Node, gather
from twinrl.core.foreign.network import Batch, ForeignNetwork
from twinrl.core.foreign.simplifying import simplify
from twinrl.core.model.plan import Plan
from twinrl.interop.native.chains import CLIPS, clip_layer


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
    clip = clip_layer(clamp)
    for key, bound in (("min_log_std", clip.low), ("max_log_std", clip.high)):
        if bound is None:
            continue
        if getattr(options, key) not in (bound, type(options).model_fields[key].default):
            raise InputError(f"spec: {key} is {getattr(options, key):g}, but the source clamps at {bound:g}.")
        spec["head"]["distribution"][key] = bound

    inputs = tuple(clamp.variables()[0] if node is clamp else node for node in scores.inputs)
    value = gather([node.value for node in inputs], scores.settings["index"], ZERO)
    unclamped = dataclasses.replace(scores, inputs=inputs, value=value)
    simplify([unclamped])
    return Plan(spec, plan.observation_space, plan.action_space), unclamped


def _clamp_of_log_std(scores: Node) -> Node | None:
    """Return the clamp that gives the second half of `scores`, if one does."""
    second_half = scores.value[..., scores.shape[-1] // 2 :]
    for node in scores.inputs:
        is_clamp = node.settings.get("function") in CLIPS and len(node.variables()) == 1
        if is_clamp and np.array_equal(node.value, second_half):
            return node
    return None
