"""The step that DQN and CQL share: move Q(s, a) towards the reward plus the next state's discounted value."""

from typing import Annotated, Any, Literal, NamedTuple

from twinrl.core.execution.engine import Tensors
from twinrl.core.heads.actions import QActions
from twinrl.core.learning import losses
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Ops, Tensor
from twinrl.core.specs.options import AnyCase

ErrorLoss = Annotated[Literal["huber", "mse"], AnyCase]


class TdLoss(NamedTuple):
    """Each is `[...]`, with one value for each row."""

    loss: Tensor
    error: Tensor
    """The temporal-difference error; or with atoms, the cross-entropy."""
    q: Tensor
    """The value of the action that was taken."""


def q_head(plan: Plan) -> QActions:
    assert isinstance(plan.head, QActions)
    return plan.head


def action_index(ops: Ops, plan: Plan, action: Any) -> Tensor:
    """Return the column of the Q-values `[...]` for each of a batch's actions."""
    head = q_head(plan)
    (values,) = plan.actions.flatten(action)
    batch_shape = tuple(values.shape)[: len(values.shape) - len(head.field.shape)]
    if len(batch_shape) == 1:
        return head.index(ops, values)
    return ops.reshape(head.index(ops, ops.reshape(values, (-1, *head.field.shape))), batch_shape)


def td_loss(
    ops: Ops,
    plan: Plan,
    outputs: Tensors,
    action: Tensor,
    reward: Tensor,
    discount: Tensor,
    next_outputs: Tensors,
    next_action: Tensor,
    kind: ErrorLoss,
) -> TdLoss:
    """Return the loss of Q(s, a) against `reward + discount * Q_target(s', a')`.

    Args:
        plan: The model's.
        outputs: The model's at s, in training mode.
        action: The index of a, `[...]`.
        reward: `[...]`.
        discount: `[...]`.
        next_outputs: The target network's at s'.
        next_action: The index of a', `[...]`.
        kind: The loss of a head without atoms. With atoms it is the cross-entropy (Bellemare et al., 2017).
    """
    head = q_head(plan)
    q = ops.pick(outputs[head.scores_key], action)
    next_q = ops.pick(next_outputs[head.scores_key], next_action)
    if "action_mask" in next_outputs:  # A state with no possible action has no future.
        discount = ops.where(next_q > ops.lowest, discount, 0.0)

    support = plan.spec.head.branches()[0].support()  # type: ignore[union-attr]
    if support is None:
        error = q - losses.td_target(reward, discount, next_q)
        return TdLoss(losses.huber(ops, error) if kind == "huber" else error * error, error, q)

    returns = losses.td_target(reward[..., None], discount[..., None], ops.asarray(support))
    next_probabilities = ops.softmax(_of_action(ops, next_outputs["atom_logits"], next_action))
    target = losses.project_distribution(ops, support, returns, next_probabilities)
    cross_entropy = losses.cross_entropy(ops, target, _of_action(ops, outputs["atom_logits"], action))
    return TdLoss(cross_entropy, cross_entropy, q)


def _of_action(ops: Ops, per_action: Tensor, action: Tensor) -> Tensor:
    """From `per_action [..., A, N]`, return the row `[..., N]` of each `action [...]`."""
    is_taken = action[..., None] == ops.arange(per_action.shape[-2])
    return ops.sum(ops.where(is_taken[..., None], per_action, 0.0), -2)
