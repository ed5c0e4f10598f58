"""What an update learns from.

Inside an update the fields are tensors with the leading axes `[B]`, or `[B, T]` with memory. `obs` is whatever
a model reads, masks and memory included: pass it to the model as it is. `action` is nested as the action space.
`weight` is each row's share of the loss; None means equal shares.

Outside, a batch holds the minibatches of several updates as arrays `[updates, B, ...]`, and `action` is a dict
from the name of each of the action's fields to its array.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from twinrl.core.ops import Tensor

Observations: TypeAlias = Mapping[str, Tensor]


class RolloutBatch(NamedTuple):
    """Steps that the present policy has just taken."""

    obs: Observations
    action: Any
    log_prob: Tensor
    """Of the action, when it was taken."""
    value: Tensor
    """V(s), when the action was taken."""
    advantage: Tensor
    returns: Tensor
    """The value's target: `value` plus the advantage, before that was normalised."""
    weight: Tensor


class ReplayBatch(NamedTuple):
    """Transitions from a replay or from a log."""

    obs: Observations
    action: Any
    reward: Tensor
    """With `n_step` above 1, the discounted sum of that many."""
    discount: Tensor
    """`gamma ** steps`, or 0 where the episode truly ended."""
    next_obs: Observations
    weight: Tensor | None = None
    next_action: Any = None
    """The action that a log took next, if the algorithm asks for it."""


class SequenceBatch(NamedTuple):
    """Windows `[B, T]` of a replay, for a model with memory. `obs` holds the memory at each window's start."""

    obs: Observations
    action: Any
    reward: Tensor
    discount: Tensor
    next_row: Tensor
    """Where each step's next observation is, among all `B * T` rows."""
    learn: Tensor
    """False for steps that only warm the memory up or give a next observation. Their values are filler."""
    weight: Tensor


Batch: TypeAlias = Any
"""One of the above, or another named tuple of the same form."""
