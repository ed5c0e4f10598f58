"""Implicit Q-learning (Kostrikov et al., 2022): improve on a log without ever valuing an action that it lacks.

V(s) is an upper expectile of Q(s, a) over the logged actions, and Q(s, a) is the reward plus the discounted V(s').
The policy clones the log, with more weight on actions whose Q is above V.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from twinrl.algorithms.bc import imitation_loss
from twinrl.core.execution.learner import Learner
from twinrl.core.execution.network import BoundModel
from twinrl.core.learning.batches import ReplayBatch
from twinrl.core.learning.losses import expectile_loss, squared_error, td_target
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Tensor
from twinrl.core.specs.options import AutoOrFlag, NonNegative, Number, Positive
from twinrl.training.algorithm import ALGORITHMS, LogAlgorithm, Rate
from twinrl.training.networks import Critic


@ALGORITHMS.register("iql")
class Iql(LogAlgorithm):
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
        ops = learner.ops
        twins = learner.target("critic")(batch.obs, action=batch.action)["action_values"]
        q = ops.minimum(twins[:, 0], twins[:, 1])

        def value_loss(value: BoundModel) -> Tensor:
            return expectile_loss(ops, q - value(batch.obs)["value"], self.expectile)

        learner.minimize("value", value_loss)

        advantage = q - learner["value"](batch.obs)["value"]
        if self.normalize_advantages:
            advantage = advantage / ops.sqrt(ops.mean(advantage * advantage) + 1e-12)
        weight = ops.exp(ops.minimum(self.inverse_temperature * advantage, math.log(self.max_weight)))
        learner.minimize(
            "model", lambda model: weight * imitation_loss(learner, model, batch), log_as="actor"
        )

        target = td_target(batch.reward, batch.discount, learner["value"](batch.next_obs)["value"])

        def critic_loss(critic: BoundModel) -> Tensor:
            values = critic(batch.obs, action=batch.action)["action_values"]
            return ops.sum(squared_error(values, target[:, None]), 1)

        learner.minimize("critic", critic_loss)
        learner.polyak_update("critic", self.target_update_rate)
        learner.log(q=q)
