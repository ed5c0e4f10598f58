"""What the loss of a Q head is computed from."""

from collections.abc import Mapping
from dataclasses import dataclass

from twinrl.core.ops import Ops, Tensor


@dataclass(frozen=True)
class Transition:
    """A batch of steps from s, by the action a, to s'. `[...]` stands for `[B]`, or `[B, T]` with memory.

    Attributes:
        ops: The backend's tensor operations.
        outputs: The model's at s, in training mode. Gradients flow through these alone.
        action: The index of a among the Q-values, `[...]`.
        reward: The reward, or the discounted sum of several, `[...]`.
        discount: What the value of s' counts for, `[...]`. It is 0 where nothing follows.
        next_outputs: The target network's at s'.
        next_action: The index of the action a' that the algorithm has chosen at s', `[...]`.
    """

    ops: Ops
    outputs: Mapping[str, Tensor]
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_outputs: Mapping[str, Tensor]
    next_action: Tensor

    def of_action(self, name: str) -> Tensor:
        """Return the entry of a in the output `name`: `[...]` from `[..., A]`, or `[..., K]` from `[..., A, K]`."""
        return _select(self.ops, self.outputs[name], self.action)

    def of_next_action(self, name: str) -> Tensor:
        """Return the entry of a' in the target network's output `name`, shaped as by `of_action`."""
        return _select(self.ops, self.next_outputs[name], self.next_action)


def _select(ops: Ops, per_action: Tensor, action: Tensor) -> Tensor:
    action_axis = len(action.shape)
    later_axes = [None] * (len(per_action.shape) - action_axis - 1)
    is_taken = action[..., None] == ops.arange(per_action.shape[action_axis])
    return ops.sum(ops.where(is_taken[(..., *later_axes)], per_action, 0.0), action_axis)
