"""TD3+BC (Fujimoto and Gu, 2021): TD3, with a term that keeps the policy near a log's actions.

twinrl offline train log.parquet --algorithm td3_bc --import examples/td3_bc.py --out runs/td3_bc
"""

import twinrl
from twinrl.losses import squared_error, td_target


class Td3Bc(twinrl.Algorithm):
    experience = "replay"
    head = {"type": "policy", "distribution": "squashed_deterministic"}  # noqa: RUF012
    targets = ("model", "critic")

    alpha: float = 5.0
    """How much the critic counts beside the log."""
    gamma: float = 0.97
    """With `tau`, it lets the critic settle within the default 10,000 updates. The paper takes a million."""
    tau: float = 0.02
    policy_delay: int = 2
    target_noise: float = 0.2
    target_noise_clip: float = 0.5

    def networks(self, model):
        return {"critic": {"head": {"type": "critic", "ensemble": 2, "hidden": [128, 128]}}}

    def update(self, learner, batch):
        ops = learner.ops

        def act(model, obs):
            return model.distribution(model(obs)).mode()

        # The target: the lower critic's value of a noisy next action. The noise is for actions in [-1, 1].
        next_action = learner.scale_action(act(learner.target("model"), batch.next_obs))
        noise = self.target_noise * learner.normal(next_action.shape)
        noise = ops.clip(noise, -self.target_noise_clip, self.target_noise_clip)
        next_action = learner.unscale_action(next_action + noise)
        next_q = learner.target("critic")(batch.next_obs, action=next_action)["action_values"]
        target = td_target(batch.reward, batch.discount, ops.minimum(next_q[:, 0], next_q[:, 1]))

        def critic_loss(critic):
            q = critic(batch.obs, action=batch.action)["action_values"]
            return ops.sum(squared_error(q, target[:, None]), axis=1)

        def actor_loss(model):
            action = act(model, batch.obs)
            q = learner["critic"](batch.obs, action=action)["action_values"][:, 0]
            q_weight = self.alpha / ops.stop_gradient(ops.mean(ops.abs(q)))
            cloning_loss = squared_error(learner.scale_action(action), learner.scale_action(batch.action))
            learner.log(q=q, cloning_loss=cloning_loss)
            return ops.mean(cloning_loss) - q_weight * ops.mean(q)

        learner.minimize("critic", critic_loss)
        if learner.every(self.policy_delay):
            learner.minimize("model", actor_loss)
            learner.polyak_update("critic", self.tau)
            learner.polyak_update("model", self.tau)


twinrl.register_algorithm("td3_bc", Td3Bc)
