"""Implicit Q-learning (Kostrikov et al., 2022): improve on a log without ever valuing an action that it lacks.

V(s) is an upper expectile of Q(s, a) over the logged actions, and Q(s, a) is the reward plus the discounted V(s').
The policy clones the log, with more weight on actions whose Q is above V.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from twinrl import LogAlgorithm
from twinrl.algorithms.bc import Bc
from twinrl.algorithms.critics import Critic
from twinrl.losses import expectile_loss, squared_error, td_target
from twinrl.typing import (
    AutoOrFlag,
    BoundModel,
    Learner,
    NonNegative,
    Number,
    Plan,
    Positive,
    Rate,
    ReplayBatch,
    Tensor,
)


class Iql(LogAlgorithm):
    """Implicit Q-learning."""

    head = "twinrl.policy"
    targets = ("critic",)

    normalize_rewards: AutoOrFlag = "auto"
    critic: Critic = Critic(hidden=(128, 128))
    """The layers of both Q networks, and of V."""
    expectile: Annotated[Number, Field(gt=0, lt=1)] = 0.7
    """The paper's tau. At 0.5, V is the logging policy's value; towards 1, that of the log's best actions."""
    inverse_temperature: NonNegative = 3.0
    """The paper's beta. At 0, the policy only clones."""
    normalize_advantages: bool = True
    """Whether advantages are divided by their root mean square in the minibatch, so that their units do not matter."""
    max_weight: Positive = 100.0
    target_update_rate: Rate = 0.01

    def networks(self, model: Plan) -> Mapping[str, Any]:
        return {
            "critic": self.critic.spec("twinrl.critic", ensemble=2),
            "value": self.critic.spec("twinrl.value"),
        }

    def update(self, learner: Learner, batch: ReplayBatch) -> None:
        learner.minimize("value", lambda value: self.compute_value_loss(learner, value, batch))
        learner.minimize(
            "model", lambda model: self.compute_actor_loss(learner, model, batch), log_as="actor"
        )
        learner.minimize("critic", lambda critic: self.compute_critic_loss(learner, critic, batch))
        learner.polyak_update("critic", self.target_update_rate)

    def compute_value_loss(self, learner: Learner, value: BoundModel, batch: ReplayBatch) -> Tensor:
        """Return each row's expectile loss of V(s) against Q(s, a)."""
        q = _logged_q(learner, batch)
        learner.log(q=q)
        return expectile_loss(learner.ops, q - value(batch.obs)["value"], self.expectile)

    def compute_actor_loss(self, learner: Learner, model: BoundModel, batch: ReplayBatch) -> Tensor:
        """Return each row's loss of cloning, weighted by the exponential of its advantage."""
        ops = learner.ops
        advantage = _logged_q(learner, batch) - learner["value"](batch.obs)["value"]
        if self.normalize_advantages:
            advantage = advantage / ops.sqrt(learner.mean(advantage * advantage) + 1e-12)
        weight = ops.exp(ops.minimum(self.inverse_temperature * advantage, math.log(self.max_weight)))
        return weight * Bc().compute_loss(learner, model, batch)

    def compute_critic_loss(self, learner: Learner, critic: BoundModel, batch: ReplayBatch) -> Tensor:
        """Return each row's squared error of both twins, against the reward plus the discounted V(s')."""
        target = td_target(batch.reward, batch.discount, learner["value"](batch.next_obs)["value"])
        twins = critic(batch.obs, action=batch.action)["action_values"]
        return learner.ops.sum(squared_error(twins, target[..., None]), -1)


def _logged_q(learner: Learner, batch: ReplayBatch) -> Tensor:
    """Return the lower of the target twins' values of each row's logged action."""
    twins = learner.target("critic")(batch.obs, action=batch.action)["action_values"]
    return learner.ops.minimum(twins[..., 0], twins[..., 1])
