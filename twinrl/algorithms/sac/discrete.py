"""SAC for a `Discrete` action. Each critic values every action, so expectations are exact sums."""

import math
from typing import Any

from twinrl.algorithms.sac.actions import TWINS, ActionKind, Critics, Expectation
from twinrl.core.distributions.discrete import Categorical
from twinrl.core.errors import SpecError
from twinrl.core.execution.engine import Tensors
from twinrl.core.execution.network import BoundModel
from twinrl.core.heads.policy import PolicyHead
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Tensor
from twinrl.training.side_models import Critic, plan_network

HIDDEN = (128, 128)
DEFAULTS = {
    "batch_size": 128,
    "learning_rate": 3e-3,
    "train_every": 4,
    "n_step": 3,
    "target_update_rate": 0.02,
    "temperature": 0.2,
    "critic": Critic(hidden=HIDDEN),
}
"""These take the place of the defaults for continuous actions."""
TARGET_ENTROPY_SHARE = 0.5
"""Of the entropy of a uniform choice among the allowed actions."""


class DiscreteActions(ActionKind):
    @staticmethod
    def check_model(model: Plan) -> None:
        (factor,) = model.acting_head().factors.factors
        if factor.cls is not Categorical:
            raise SpecError("model.head.distribution: for a Discrete action, sac needs a categorical.")
        assert model.spec.head is not None
        if any(isinstance(head, PolicyHead) and head.candidates_key for head in model.spec.head.branches()):
            raise SpecError(
                "model.head: sac's critics do not see candidates. Use ppo, or dqn with parametric_q."
            )

    @staticmethod
    def critic_plans(model: Plan, critic: Critic) -> dict[str, Plan]:
        return dict.fromkeys(TWINS, plan_network(model, critic.spec("q")))

    def q_values(self, critics: Critics, obs: Tensors, action: Any) -> list[Tensor]:
        (field,) = self.learner.plan.actions.fields
        return [
            self.ops.pick(critics[twin](obs)["q_values"], field.index(self.ops, action)) for twin in TWINS
        ]

    def under_policy(self, model: BoundModel, critics: Critics, obs: Tensors, is_next: bool) -> Expectation:
        ops = self.ops
        outputs = model(obs)
        log_probs = ops.log_softmax(outputs["dist_inputs"])
        probabilities = ops.exp(log_probs)
        q = ops.minimum(*(critics[twin](obs)["q_values"] for twin in TWINS))

        allowed = outputs.get("action_mask")
        if allowed is None:
            most_entropy = math.log(q.shape[-1])
        else:  # Masked actions count for nothing. A state with no other has no future.
            log_probs = ops.where(allowed, log_probs, 0.0)
            q = ops.where(allowed, q, 0.0)
            most_entropy = ops.mean(ops.log(ops.maximum(ops.sum(ops.cast(allowed), -1), 1.0)))
        return Expectation(
            q=ops.sum(probabilities * q, -1),
            entropy=-ops.sum(probabilities * log_probs, -1),
            default_target_entropy=TARGET_ENTROPY_SHARE * most_entropy,
        )
