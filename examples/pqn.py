"""Parallelised Q-learning (Gallici et al., 2024): Q(lambda) on rollouts, with no replay and no target network.

twinrl train pqn --env CartPole-v1 --steps 200000 --import examples/pqn.py --out runs/pqn
"""

import numpy as np

import twinrl
from twinrl.exploration import EpsilonGreedy
from twinrl.losses import squared_error


class Pqn(twinrl.RolloutAlgorithm):
    head = "q"

    num_envs: int = 32
    rollout_steps: int = 32
    batch_size: int = 128
    epochs: int = 4
    max_grad_norm: float = 10.0
    learning_rate: twinrl.Schedule = twinrl.Schedule(start=1e-3, end=0)
    epsilon: twinrl.Schedule = twinrl.Schedule(start=1, end=0.05, fraction=0.2)
    q_lambda: float = 0.9

    def default_model(self, encoder, action_space):
        if encoder.type == "mlp":  # Layer norm is what keeps the values steady without a target network.
            encoder = {"type": "mlp", "hidden": [128, 128], "activation": "relu", "layer_norm": True}
        return {"encoder": encoder}

    def explore(self, model):
        return EpsilonGreedy(epsilon=self.epsilon)

    def compute_returns(self, rollout):
        """Return the paper's lambda-returns. With a Q head, `next_value` is the best next action's."""
        returns = np.zeros_like(rollout.reward)
        later = rollout.next_value[-1]
        for time in reversed(range(len(returns))):
            share = self.q_lambda * ~rollout.end[time]  # Nothing flows back from the next episode.
            future = share * later + (1 - share) * rollout.next_value[time]
            later = returns[time] = rollout.reward[time] + rollout.discount[time] * future
        return returns

    def update(self, learner, batch):
        def loss(model):
            q = learner.ops.pick(model(batch.obs)["q_values"], learner.action_index(batch.action))
            learner.log(q=q)
            return 0.5 * squared_error(q, batch.returns)

        learner.minimize("model", loss)


twinrl.register_algorithm("pqn", Pqn)
