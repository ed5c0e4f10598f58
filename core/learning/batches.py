"""What an update learns from.

Inside an update, a batch is as its class describes it. Outside, it holds the minibatches of several updates as arrays
`[updates, B, ...]`, and `action` is a dict from the name of each of the action's fields to its array.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from twinrl.core.ops import Tensor

Observations: TypeAlias = Mapping[str, Tensor]


class RolloutBatch(NamedTuple):
    """Steps that the present policy has just taken. The leading axes are `[B]`, or `[B, T]` with memory.

    Attributes:
        obs: All that a model reads, masks and memory included. Pass it to a network as it is.
        action: The action that was taken, nested as the action space is.
        log_prob: Its log-probability, when it was taken.
        value: V(s), when the action was taken.
        advantage: The generalised advantage estimate, normalised if the algorithm's options say so.
        returns: The value's target: `value` plus the advantage, before that was normalised.
        weight: Each row's share of the loss.
    """

    obs: Observations
    action: Any
    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    returns: Tensor
    weight: Tensor


class ReplayBatch(NamedTuple):
    """Transitions from a replay or from a log. The leading axes are `[B]`, or `[B, T]` with memory.

    Attributes:
        obs: All that a model reads, masks included. Pass it to a network as it is.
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
