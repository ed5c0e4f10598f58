"""Behaviour cloning (Pomerleau, 1989): make the logged actions as likely as possible."""

from twinrl.core.execution.learner import Learner
from twinrl.core.execution.network import BoundModel
from twinrl.core.learning.action_scale import is_continuous
from twinrl.core.learning.batches import ReplayBatch
from twinrl.core.learning.losses import squared_error
from twinrl.core.ops import Tensor
from twinrl.training.algorithm import ALGORITHMS, LogAlgorithm

_INNERMOST_BOUND = 0.99
"""A squashed Gaussian reaches its bounds only at infinity, so an action on one is taken as this far out."""


@ALGORITHMS.register("bc")
class Bc(LogAlgorithm):
    head = "twinrl.policy"

    def update(self, learner: Learner, batch: ReplayBatch) -> None:
        learner.minimize("model", lambda model: imitation_loss(learner, model, batch))


def imitation_loss(learner: Learner, model: BoundModel, batch: ReplayBatch) -> Tensor:
    """Return each logged action's negative log-probability `[B]`; under a deterministic policy, its squared error."""
    ops = learner.ops
    policy = model.distribution(model(batch.obs))
    if not is_continuous(learner.plan.actions):
        return -policy.log_prob(batch.action)
    scaled = learner.scale_action(batch.action)
    if not learner.plan.acting_head().factors.noise_size:
        return ops.sum(squared_error(learner.scale_action(policy.mode()), scaled), -1)
    return -policy.log_prob(learner.unscale_action(ops.clip(scaled, -_INNERMOST_BOUND, _INNERMOST_BOUND)))
