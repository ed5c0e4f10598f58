"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from twinrl import Schedule, SpecError
from twinrl.algorithms.actor_critic import ActorAndCritics, is_continuous
from twinrl.exploration import NoisyActions
from twinrl.losses import squared_error, td_target
from twinrl.typing import (
    BoundModel,
    Exploration,
    Learner,
    NonNegative,
    Plan,
    ReplayBatch,
    Size,
    Space,
    Task,
    Tensor,
    Tensors,
)

_FIRST_NOISE = 0.5
_LAST_NOISE = 0.1
_FEWEST_NOISY_STEPS = 10_000


class Td3(ActorAndCritics):
    """Twin delayed deep deterministic policy gradient."""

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
        if not is_continuous(action_space):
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
        learner.minimize("critic", lambda critic: self.compute_critic_loss(learner, critic, batch))
        if learner.every(self.policy_delay):
            learner.minimize(
                "model", lambda model: self.compute_actor_loss(learner, model, batch), log_as="actor"
            )
            learner.polyak_update("critic", self.target_update_rate)
            learner.polyak_update("model", self.target_update_rate)

    def compute_critic_loss(self, learner: Learner, critic: BoundModel, batch: ReplayBatch) -> Tensor:
        """Return each row's squared error of both twins, against the lower target's value of a noisy next action."""
        ops = learner.ops
        next_action = learner.scale_action(_best_action(learner.target("model"), batch.next_obs))
        noise = self.target_noise * learner.normal(next_action.shape)
        noise = ops.clip(noise, -self.target_noise_clip, self.target_noise_clip)
        next_action = learner.unscale_action(next_action + noise)
        next_q = learner.target("critic")(batch.next_obs, action=next_action)["action_values"]
        target = td_target(batch.reward, batch.discount, ops.minimum(next_q[..., 0], next_q[..., 1]))

        q = critic(batch.obs, action=batch.action)["action_values"]
        loss = ops.sum(squared_error(q, target[..., None]), -1)
        learner.log(q=q[..., 0])
        learner.prioritize(ops.sqrt(0.5 * loss))
        return loss

    def compute_actor_loss(self, learner: Learner, model: BoundModel, batch: ReplayBatch) -> Tensor:
        """Return the negative of the first twin's value of the policy's action, in each row."""
        q = learner["critic"](batch.obs, action=_best_action(model, batch.obs))["action_values"]
        return -q[..., 0]


def _best_action(model: BoundModel, obs: Tensors) -> Any:
    return model.distribution(model(obs)).mode()
