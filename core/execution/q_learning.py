"""The loss that all Q-learning shares: move Q(s, a) towards the reward plus the next state's discounted value."""

from typing import Annotated, Any, Literal, NamedTuple

from twinrl.core.distributions.discrete import joint_index
from twinrl.core.errors import InputError
from twinrl.core.execution.engine import Tensors
from twinrl.core.graph.transition import Transition
from twinrl.core.heads.actions import QActions
from twinrl.core.heads.building import check_loss
from twinrl.core.learning import losses
from twinrl.core.learning.batches import ReplayBatch
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Ops, Tensor
from twinrl.core.specs.options import AnyCase

ErrorLoss = Annotated[Literal["huber", "mse"], AnyCase]


class TdLoss(NamedTuple):
    """Each is `[...]`, with one value for each row."""

    loss: Tensor
    error: Tensor
    """The temporal-difference error; or if the head brings its own loss, that loss."""
    q: Tensor
    """The value of the action that was taken."""


def q_head(plan: Plan) -> QActions:
    assert isinstance(plan.head, QActions)
    return plan.head


def action_index(ops: Ops, plan: Plan, action: Any) -> Tensor:
    """Return the column of the Q-values `[...]` for each of a batch's actions."""
    field, *others = plan.actions.fields
    if others or not field.discrete:
        raise InputError(
            f"only a Discrete or MultiDiscrete action has an index, and not {plan.action_space!s:.200}."
        )
    (values,) = plan.actions.flatten(action)
    batch_shape = tuple(values.shape)[: len(values.shape) - len(field.shape)]
    if len(batch_shape) == 1:
        return joint_index(ops, field, values)
    return ops.reshape(joint_index(ops, field, ops.reshape(values, (-1, *field.shape))), batch_shape)


def td_loss(
    ops: Ops,
    plan: Plan,
    outputs: Tensors,
    batch: ReplayBatch,
    next_outputs: Tensors,
    next_action: Tensor,
    kind: ErrorLoss,
) -> TdLoss:
    """Return the loss of Q(s, a) against `reward + discount * Q_target(s', a')`.

    Args:
        plan: The model's.
        outputs: The model's at s, in training mode.
        batch: It gives a, the reward and the discount, each `[...]`.
        next_outputs: The target network's at s'.
        next_action: The index of a', `[...]`.
        kind: The loss of the error, unless the head brings its own `q_loss`, as one with atoms or quantiles does.
    """
    head = q_head(plan)
    action = action_index(ops, plan, batch.action)
    reward, discount = batch.reward, batch.discount
    q = ops.pick(outputs[head.scores_key], action)
    next_q = ops.pick(next_outputs[head.scores_key], next_action)
    if "action_mask" in next_outputs:  # A state with no possible action has no future.
        discount = ops.where(next_q > ops.lowest, discount, 0.0)

    spec = plan.spec.head
    assert spec is not None
    transition = Transition(ops, outputs, action, reward, discount, next_outputs, next_action)
    own_loss = spec.q_loss(ops, transition)
    if own_loss is not None:
        return TdLoss(check_loss(spec, "q_loss", own_loss, like=q), own_loss, q)

    error = q - losses.td_target(reward, discount, next_q)
    return TdLoss(losses.huber(ops, error) if kind == "huber" else error * error, error, q)
