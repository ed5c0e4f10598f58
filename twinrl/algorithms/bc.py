"""Behaviour cloning (Pomerleau, 1989): make the logged actions as likely as possible."""

from twinrl import LogAlgorithm
from twinrl.losses import huber, squared_error
from twinrl.typing import BoundModel, Learner, ReplayBatch, Tensor

_INNERMOST_BOUND = 0.99
"""A squashed Gaussian reaches its bounds only at infinity, so an action on one is taken as this far out."""
_HUBER_THRESHOLD = 1.345
"""The usual one, in deviations: on Gaussian errors it costs 5% of the mean's precision."""
_LEAST_ERROR = 1e-3
"""For actions scaled to [-1, 1]."""
_FITTED_BY_ITS_MODE = "squashed_gaussian"
"""Its likelihood would pull its mode far towards any actions that were clipped to a bound."""


class Bc(LogAlgorithm):
    """Behaviour cloning."""

    head = "twinrl.policy"

    def update(self, learner: Learner, batch: ReplayBatch) -> None:
        learner.minimize("model", lambda model: self.compute_loss(learner, model, batch))

    def compute_loss(self, learner: Learner, model: BoundModel, batch: ReplayBatch) -> Tensor:
        """Return each logged action's negative log-probability; under a deterministic policy, its squared error.

        A squashed Gaussian's likelihood only fits its spread. Its mode is fitted to the actions, by Huber's loss.
        """
        ops, plan = learner.ops, learner.plan
        policy = model.distribution(model(batch.obs))
        if not plan.continuous_actions:
            return -policy.log_prob(batch.action)
        scaled = learner.scale_action(batch.action)
        if not any(part.is_random for part in plan.distributions):
            return ops.sum(squared_error(learner.scale_action(policy.mode()), scaled), -1)
        within_bounds = learner.unscale_action(ops.clip(scaled, -_INNERMOST_BOUND, _INNERMOST_BOUND))
        if any(part.type != _FITTED_BY_ITS_MODE for part in plan.distributions):
            return -policy.log_prob(within_bounds)

        error = learner.scale_action(policy.mode()) - scaled
        usual_error = ops.stop_gradient(ops.sqrt(learner.mean(error * error))) + _LEAST_ERROR
        mode_loss = ops.sum(huber(ops, error / (_HUBER_THRESHOLD * usual_error)), -1)
        for part in policy.parts:
            part.params = {**part.params, "mean": ops.stop_gradient(part.params["mean"])}
        return _HUBER_THRESHOLD**2 * mode_loss - policy.log_prob(within_bounds)
