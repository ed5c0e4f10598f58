"""The step that algorithms with rollouts share: move V(s) towards the return."""

from twinrl.core.errors import SpecError
from twinrl.core.execution.engine import Tensors
from twinrl.core.heads.building import check_loss
from twinrl.core.learning.batches import RolloutBatch
from twinrl.core.learning.losses import squared_error
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Ops, Tensor


def value_loss(
    ops: Ops, plan: Plan, outputs: Tensors, batch: RolloutBatch, clip: float | None = None
) -> Tensor:
    """Return the loss `[...]` of the value against `batch.returns`: the head's own, or else the squared error.

    Args:
        plan: The model's.
        outputs: The model's for `batch.obs`.
        clip: If given, how far the value may move from its estimate during the rollout.
    """
    head = plan.spec.head
    assert head is not None
    value = outputs["value"]
    own_loss = head.value_loss(ops, outputs, batch.returns)
    if own_loss is not None:
        if clip is not None:
            raise SpecError(
                "algorithm.value_clip: applies to the squared error, and this head has its own value_loss."
            )
        return check_loss(head, "value_loss", own_loss, like=value)

    if clip is not None:
        value = batch.value + ops.clip(value - batch.value, -clip, clip)
    return squared_error(value, batch.returns)
