"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from twinrl.algorithms.actor_critic import ActorAndCritics
from twinrl.core.errors import SpecError
from twinrl.core.execution.learner import Learner
from twinrl.core.execution.network import BoundModel
from twinrl.core.learning.action_scale import is_continuous
from twinrl.core.learning.batches import ReplayBatch
from twinrl.core.learning.losses import squared_error, td_target
from twinrl.core.learning.schedules import Schedule
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Tensor
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import NonNegative, Size
from twinrl.training.algorithm import ALGORITHMS
from twinrl.training.experience.exploration import Exploration, NoisyActions
from twinrl.training.task import Task

_FIRST_NOISE = 0.5
_LAST_NOISE = 0.1
_FEWEST_NOISY_STEPS = 10_000


@ALGORITHMS.register("td3")
class Td3(ActorAndCritics):
    head: ClassVar[str | Mapping[str, Any]] = {
        "type": "twinrl.policy",
        "distribution": "twinrl.squashed_deterministic",
    }
    targets = ("model", "critic")
    first_learning_rate = 1e-3

    action_noise: NoisyActions = NoisyActions()
    policy_delay: Size = 2
    """The policy and the targets move once in this many updates."""
    target_noise: NonNegative = 0.2
    """The deviation of the noise that smooths the target's action, for actions scaled to [-1, 1]."""
    target_noise_clip: NonNegative = 0.5

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        if not is_continuous(Layout(action_space, "action")):
            raise SpecError(f"td3 needs continuous actions, not {action_space!s:.200}. Use sac, ppo or dqn.")

    def for_warm_start(self) -> Self:
        """A trained policy needs little noise."""
        return super().for_warm_start().replace(action_noise=self.action_noise.with_defaults(std=_LAST_NOISE))

    def for_task(self, task: Task) -> Self:
        algorithm = super().for_task(task)
        if task.steps is None:
            return algorithm
        std = Schedule(start=_FIRST_NOISE, end=_LAST_NOISE, steps=max(task.steps, _FEWEST_NOISY_STEPS))
        algorithm = algorithm.replace(action_noise=self.action_noise.with_defaults(std=std))
        return algorithm.with_defaults(policy_delay=1, target_noise=0.1)

    def networks(self, model: Plan) -> Mapping[str, Any]:
        return {"critic": self.critic.spec("twinrl.critic", ensemble=2)}

    def explore(self, model: Plan) -> Exploration:
        return self.action_noise

    def update(self, learner: Learner, batch: ReplayBatch) -> None:
        ops = learner.ops

        next_action = learner.scale_action(_best_action(learner.target("model"), batch.next_obs))
        noise = self.target_noise * learner.normal(next_action.shape)
        noise = ops.clip(noise, -self.target_noise_clip, self.target_noise_clip)
        next_action = learner.unscale_action(next_action + noise)
        next_q = learner.target("critic")(batch.next_obs, action=next_action)["action_values"]
        target = td_target(batch.reward, batch.discount, ops.minimum(next_q[:, 0], next_q[:, 1]))

        def critic_loss(critic: BoundModel) -> Tensor:
            q = critic(batch.obs, action=batch.action)["action_values"]
            loss = ops.sum(squared_error(q, target[:, None]), 1)
            learner.log(q=q[:, 0])
            learner.prioritize(ops.sqrt(0.5 * loss))
            return loss

        def actor_loss(model: BoundModel) -> Tensor:
            q = learner["critic"](batch.obs, action=_best_action(model, batch.obs))["action_values"]
            return -ops.mean(q[:, 0])

        learner.minimize("critic", critic_loss)
        if learner.every(self.policy_delay):
            learner.minimize("model", actor_loss, log_as="actor")
            learner.polyak_update("critic", self.target_update_rate)
            learner.polyak_update("model", self.target_update_rate)


def _best_action(model: BoundModel, obs: Mapping[str, Tensor]) -> Any:
    return model.distribution(model(obs)).mode()
