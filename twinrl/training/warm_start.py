"""Continue from a trained policy without ruining it.

New critics know nothing, and a policy that follows their gradients forgets what it knew. So the policy is held
still while they learn from its experience. Then its steps grow from nothing to their full size. A critic's
gradient with respect to the action stays mostly noise for long after that, so meanwhile a fading anchor also pulls
the policy towards what it did at the start.
"""

import dataclasses
from collections.abc import Collection

import numpy as np

from twinrl.core.execution.network import SOLE_MODEL, Hold, Network, Scalar, Trainable
from twinrl.core.learning.packing import members
from twinrl.core.specs.places import within
from twinrl.training.config_files import Init

_RELEASE_PER_HELD_UPDATE = 10
_SHARE_OF_RANDOM_STEPS = 0.2


def hold_policy(policy: Network, others: Collection[Trainable], critic_updates: int) -> None:
    """Hold the policy's weights at the start of a run, unless nothing else would learn meanwhile.

    Args:
        policy: The network that acts.
        others: The algorithm's other networks and scalars.
        critic_updates: How many updates the policy is held for.
    """
    shapes = members(SOLE_MODEL, policy.learned.shapes)
    is_value = {name: only_serves_the_value(name) for name in shapes}
    is_policy = not policy.models[SOLE_MODEL].plan.acting_head().are_q_values
    has_value = is_policy and any(is_value.values())
    has_critics = any(isinstance(other, Network) for other in others)
    if not critic_updates or not (has_critics or has_value):
        return
    free = {f"{SOLE_MODEL}/{name}": np.full(shape, is_value[name]) for name, shape in shapes.items()}
    policy.hold = Hold(
        free=policy.learned.pack(free, "float64"),
        held_updates=critic_updates,
        release_updates=_RELEASE_PER_HELD_UPDATE * critic_updates,
        is_anchored=is_policy and has_critics,
    )
    # A scalar such as SAC's temperature steers the policy. While that cannot answer, it would run away.
    for scalar in others:
        if isinstance(scalar, Scalar):
            scalar.hold = dataclasses.replace(policy.hold, free=np.zeros(1), is_anchored=False)


def tries_another_action(hold: Hold | None, updates: int, rng: np.random.Generator) -> bool:
    """Return whether the next step should be a random one.

    A trained policy nearly always takes one action in a state, from which a critic cannot learn what others are worth.
    """
    if hold is None or not hold.is_anchored or not hold.is_still(updates):
        return False
    return rng.random() < _SHARE_OF_RANDOM_STEPS


def only_serves_the_value(name: str) -> bool:
    return within(name, "value_tower") or (within(name, "head") and "value" in name.split("."))


def is_warm_start(init: Init | None) -> bool:
    """Return whether a run protects its first policy. It must take enough to act well: an encoder and a head."""
    if init is None or not init.warm_start:
        return False
    return init.only is None or all(
        any(within(part, whole) for part in init.only) for whole in ("encoder", "head")
    )
