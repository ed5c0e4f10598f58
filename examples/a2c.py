"""Advantage actor-critic (Mnih et al., 2016), written once for every framework.

twinrl train a2c --env CartPole-v1 --import examples/a2c.py --out runs/a2c
"""

import twinrl


class A2c(twinrl.Algorithm):
    experience = "rollout"

    # Every rollout algorithm has these options. A2C takes one step on each short rollout.
    rollout_steps: int = 8
    batch_size: int = 64
    epochs: int = 1
    normalize_advantages: bool = False

    # These are its own.
    value_weight: float = 0.5
    entropy_weight: float = 0.001

    def update(self, learner, batch):
        def loss(model):
            outputs = model(batch.obs)
            policy = model.distribution(outputs)

            policy_loss = -batch.advantage * policy.log_prob(batch.action)
            value_loss = learner.value_loss(outputs, batch)
            entropy = learner.entropy(policy)

            learner.log(policy_loss=policy_loss, value_loss=value_loss)
            return policy_loss + self.value_weight * value_loss - self.entropy_weight * entropy

        learner.minimize("model", loss)


twinrl.register_algorithm("a2c", A2c)
