"""Behaviour cloning (Pomerleau, 1989): make the logged actions as likely as possible."""

from twinrl.core.distributions.gaussian import SquashedGaussian
from twinrl.core.execution.learner import Learner
from twinrl.core.execution.network import BoundModel
from twinrl.core.learning.action_scale import is_continuous
from twinrl.core.learning.batches import ReplayBatch
from twinrl.core.learning.losses import huber, squared_error
from twinrl.core.ops import Tensor
from twinrl.training.algorithm import ALGORITHMS, LogAlgorithm

_INNERMOST_BOUND = 0.99
"""A squashed Gaussian reaches its bounds only at infinity, so an action on one is taken as this far out."""
_HUBER_THRESHOLD = 1.345
"""The usual one, in deviations: on Gaussian errors it costs 5% of the mean's precision."""
_LEAST_ERROR = 1e-3
"""For actions scaled to [-1, 1]."""


@ALGORITHMS.register("bc")
class Bc(LogAlgorithm):
    head = "twinrl.policy"

    def update(self, learner: Learner, batch: ReplayBatch) -> None:
        learner.minimize("model", lambda model: imitation_loss(learner, model, batch))


def imitation_loss(learner: Learner, model: BoundModel, batch: ReplayBatch) -> Tensor:
    """Return each logged action's negative log-probability `[B]`; under a deterministic policy, its squared error.

    A squashed Gaussian's likelihood would pull its mode far towards any actions that were clipped to a bound. So
    that likelihood only fits the spread, and the mode is fitted to the actions themselves, by Huber's loss.
    """
    ops = learner.ops
    policy = model.distribution(model(batch.obs))
    if not is_continuous(learner.plan.actions):
        return -policy.log_prob(batch.action)
    scaled = learner.scale_action(batch.action)
    if not learner.plan.acting_head().factors.noise_size:
        return ops.sum(squared_error(learner.scale_action(policy.mode()), scaled), -1)
    within_bounds = learner.unscale_action(ops.clip(scaled, -_INNERMOST_BOUND, _INNERMOST_BOUND))
    if not all(isinstance(part, SquashedGaussian) for part in policy.parts):
        return -policy.log_prob(within_bounds)

    error = learner.scale_action(policy.mode()) - scaled
    usual_error = ops.stop_gradient(ops.sqrt(ops.mean(error * error, axis=0))) + _LEAST_ERROR
    mode_loss = ops.sum(huber(ops, error / (_HUBER_THRESHOLD * usual_error)), -1)
    for part in policy.parts:
        part.params = {**part.params, "mean": ops.stop_gradient(part.params["mean"])}
    return _HUBER_THRESHOLD**2 * mode_loss - policy.log_prob(within_bounds)
