"""What an update learns from.

Inside an update, a batch is as its class describes it. Outside, it holds the minibatches of several updates as arrays
`[updates, B, ...]`, and `action` is a dict from the name of each of the action's fields to its array. There a field
that is costly to make may be a function that gives it, which is called only if the update reads that field.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from twinrl.core.ops import Array, Tensor

Observations: TypeAlias = Mapping[str, Tensor]


class RolloutBatch(NamedTuple):
    """Steps that the present policy has just taken. The leading axes are `[B]`, or `[B, T]` with memory.

    Attributes:
        obs: All that a model reads, masks and memory included. Pass it to a network as it is. `obs[name]` is the
            part of the observation that has this name in the space.
        action: The action that was taken, nested as the action space is.
        log_prob: Its log-probability, when it was taken. None unless it was sampled from the policy.
        value: V(s), when the action was taken. For a Q head, that is the highest Q-value.
        advantage: `returns - value`, normalised if the algorithm's options say so.
        returns: The value's target, from the algorithm's `compute_returns`.
        weight: Each row's share of the loss.
        reward: The step's reward.
        discount: `gamma`, or 0 where the episode truly ended.
        next_obs: The observation that was reached, in the form of `obs`. Where an episode ended, its final one.
    """

    obs: Observations
    action: Any
    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    returns: Tensor
    weight: Tensor
    reward: Tensor = None
    discount: Tensor = None
    next_obs: Any = None


class Trajectories(NamedTuple):
    """A whole rollout, as NumPy arrays `[steps, envs]`.

    Attributes:
        reward: Each step's reward.
        discount: `gamma`, or 0 where the episode truly ended.
        value: V(s) before the step. For a Q head, that is the highest Q-value; for a policy with no value, 0.
        next_value: V(s') after it. At a time limit, that is the value of the final observation.
        end: True where an episode ended, for any reason.
    """

    reward: Array
    discount: Array
    value: Array
    next_value: Array
    end: Array


class ReplayBatch(NamedTuple):
    """Transitions from a replay or from a log. The leading axes are `[B]`, or `[B, T]` with memory.

    Attributes:
        obs: All that a model reads, masks and memory included. Pass it to a network as it is. `obs[name]` is the
            part of the observation that has this name in the space.
        action: The action that was taken, nested as the action space is.
        reward: The reward. With `n_step` above 1, it is the discounted sum of that many.
        discount: `gamma ** steps`, or 0 where the episode truly ended.
        next_obs: The observation that was reached, in the form of `obs`.
        weight: Each row's share of the loss. None means equal shares.
    """

    obs: Observations
    action: Any
    reward: Tensor
    discount: Tensor
    next_obs: Observations
    weight: Tensor | None = None
    next_action: Any = None
    """The action that a log took next, if the algorithm asks for it."""


Batch: TypeAlias = Any
"""One of the above, or another named tuple of the same form."""
