"""Proximal policy optimisation (Schulman et al., 2017).

The paper's Algorithm 1, in this file's option names:

    repeat:
        run the policy for `rollout_steps` steps in each of `num_envs` environments
        estimate the advantages by GAE, with `gamma` and `gae_lambda`
        for each of `epochs` epochs:
            for each minibatch of `batch_size` steps:
                take a gradient step on the paper's equation 9: `Ppo.update`

Every algorithm that learns from rollouts shares the loops, so they are in `training/trainers/on_policy.py`.
"""

import functools
from typing import Self

import numpy as np

from twinrl.core.execution.engine import Arrays
from twinrl.core.execution.learner import Learner
from twinrl.core.execution.network import BoundModel
from twinrl.core.graph.head import Head
from twinrl.core.heads.policy import PolicyHead
from twinrl.core.learning.action_scale import is_continuous
from twinrl.core.learning.batches import RolloutBatch
from twinrl.core.learning.schedules import Scheduled, constant
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import NonNegative, Positive
from twinrl.training.algorithm import ALGORITHMS, Epochs, RolloutAlgorithm
from twinrl.training.default_model import for_each_box, squashed_gaussian
from twinrl.training.task import Task, is_long

_WARM_TARGET_KL = 0.005


@ALGORITHMS.register("ppo")
class Ppo(RolloutAlgorithm):
    head = "twinrl.actor_critic"

    epochs: Epochs = 10
    clip_range: Scheduled = constant(0.2)
    """The paper's epsilon."""
    value_weight: NonNegative = 0.5
    """The paper's c1."""
    entropy_weight: Scheduled = constant(0.0)
    """The paper's c2."""
    value_clip: Positive | None = None
    """If given, a value may move at most this far from its estimate during the rollout."""
    target_kl: Positive | None = None
    """If given, an epoch that moves the policy further than this is the rollout's last."""

    def complete_head(self, head: Head, action_space: Space, steps: int | None) -> Head:
        """Bounded actions get a squashed Gaussian, whose best action does not overshoot as a clipped one's does."""
        if not isinstance(head, PolicyHead) or head.distribution:
            return head
        choose = functools.partial(squashed_gaussian, log_std=0.0) if is_long(steps) else squashed_gaussian
        return head.replace(distribution=for_each_box(action_space, choose))

    def for_task(self, task: Task) -> Self:
        is_discrete = not is_continuous(task.model.actions)
        defaults: dict[str, object] = {
            "learning_rate": task.annealed(1e-3),
            "entropy_weight": 0.01 * is_discrete,
        }
        if task.is_long:
            defaults["rollout_steps"] = 256
        if task.is_long and not is_discrete:
            # With a shorter horizon a body settles on one lunge and a fall, and with less noise on standing still.
            defaults |= {"gamma": 0.993, "entropy_weight": 0.003}
        if task.has_convolutions:
            defaults["epochs"] = 4
        if task.has_convolutions and task.is_long and not task.is_large:
            # A policy that settles before its filters have learned to see stays blind, so it is kept more random.
            defaults |= {"batch_size": 512, "learning_rate": task.annealed(2e-3)}
            defaults |= {"entropy_weight": 0.03} if is_discrete else {}
        return self.with_defaults(**defaults)

    def for_warm_start(self) -> Self:
        """A trained policy has much to lose from a large step, so each rollout may move it only a little."""
        return self.with_defaults(target_kl=_WARM_TARGET_KL)

    def update(self, learner: Learner, batch: RolloutBatch) -> None:
        ops = learner.ops
        clip_range = learner.value_of(self.clip_range)

        def loss(model: BoundModel) -> Tensor:
            outputs = model(batch.obs)
            policy = model.distribution(outputs)

            log_ratio = policy.log_prob(batch.action) - batch.log_prob
            policy_loss = clipped_surrogate(ops, ops.exp(log_ratio), batch.advantage, clip_range)
            value_loss = learner.value_loss(outputs, batch, self.value_clip)

            learner.log(policy_loss=policy_loss, value_loss=value_loss, log_ratio=log_ratio)
            total = policy_loss + self.value_weight * value_loss
            if self.entropy_weight.start or self.entropy_weight.end:
                total = total - learner.value_of(self.entropy_weight) * learner.entropy(policy)
            return total

        learner.minimize("model", loss)
        learner.log(clip_range=clip_range)

    def summarize(self, metrics: Arrays, batches: RolloutBatch) -> dict[str, float]:
        """Work the diagnostics out here, from each row's `log_ratio`, which spares every update the work."""

        def mean(rows: Array) -> float:
            return float((rows * batches.weight).sum()) / len(rows)

        with np.errstate(all="ignore"):  # The trainer reports a run that has diverged.
            ratio_less_one = np.expm1(metrics["log_ratio"])
            return {
                "loss": float(metrics["loss"].mean()),
                "grad_norm": float(metrics["grad_norm"].mean()),
                "policy_loss": mean(metrics["policy_loss"]),
                "value_loss": mean(metrics["value_loss"]),
                "kl": mean(ratio_less_one - metrics["log_ratio"]),
                "clip_fraction": mean(np.abs(ratio_less_one) > metrics["clip_range"][0]),
            }

    def epoch_limits(self) -> dict[str, float]:
        return {"kl": self.target_kl} if self.target_kl else {}


def clipped_surrogate(ops: Ops, ratio: Tensor, advantage: Tensor, clip_range: Tensor) -> Tensor:
    """Return the policy's loss `[...]`: the negative of the paper's equation 7.

    Args:
        ratio: The probability of each action now, over its probability when it was taken. `[...]`.
        advantage: `[...]`.
        clip_range: How far from 1 the ratio may go and still gain. A scalar.
    """
    clipped_ratio = ops.clip(ratio, 1 - clip_range, 1 + clip_range)
    return -ops.minimum(ratio * advantage, clipped_ratio * advantage)
