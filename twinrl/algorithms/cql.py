"""Conservative Q-learning (Kumar et al., 2020): Q-learning from a log, which distrusts actions that it lacks."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import PrivateAttr

from twinrl.core.execution.learner import Learner
from twinrl.core.execution.network import BoundModel
from twinrl.core.execution.q_learning import ErrorLoss, action_index, q_head, td_loss
from twinrl.core.graph.encoder import Encoder
from twinrl.core.learning.batches import ReplayBatch
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.core.preprocessors.moments import Moments
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import AnyCase, AutoOrFlag, Count, NonNegative
from twinrl.logs.log import Log
from twinrl.training.algorithm import ALGORITHMS, BatchSize, LogAlgorithm, Rate
from twinrl.training.default_model import relu_network

_WEIGHT = 3.0
_WEIGHT_FOR_REWARDS_NEAR_ONE = 2.0
_BANDIT_WEIGHT = 0.1
"""With nothing to bootstrap, errors do not compound, and a heavy penalty only imitates the log."""


@ALGORITHMS.register("cql")
class Cql(LogAlgorithm):
    head = "twinrl.q"
    targets = ("model",)

    normalize_rewards: AutoOrFlag = "auto"
    batch_size: BatchSize = 128
    target: Annotated[Literal["max", "sarsa"], AnyCase] = "max"
    """Whether the next action is the best one, or the one that the log took."""
    conservative_weight: NonNegative | None = None
    """In the units of the rewards. Left out, it follows from their size."""
    reward_burnin: Count = 0
    """How many first updates learn the reward alone."""
    target_update_rate: Rate = 0.01
    double: bool = True
    loss: ErrorLoss = "mse"
    _reward_unit: float = PrivateAttr(1.0)
    """The reward, as an update gets it, that the penalty and its weight count as 1."""

    def default_model(self, encoder: Encoder, action_space: Space) -> dict[str, Any]:
        return {"encoder": relu_network(encoder, hidden=(64, 64)), "head": self.default_head()}

    def for_log(self, log: Log, reward_scale: float) -> Self:
        rewards = log.decisions.reward * reward_scale
        is_bandit = bool(log.decisions.terminal.all())
        if self.normalize_rewards != "auto":  # The user has chosen the units.
            unit = 1.0
            weight = _BANDIT_WEIGHT * float(rewards.std()) if is_bandit else _WEIGHT_FOR_REWARDS_NEAR_ONE
        else:
            unit = _usual_size(rewards, centred=is_bandit) or 1.0
            weight = _BANDIT_WEIGHT if is_bandit else _WEIGHT
        if self.conservative_weight is not None:
            weight = self.conservative_weight
            unit = reward_scale if self.normalize_rewards == "auto" else 1.0
        fitted = self.replace(conservative_weight=weight)
        fitted._reward_unit = unit
        return fitted

    def needs_next_action(self) -> bool:
        return self.target == "sarsa"

    def update(self, learner: Learner, batch: ReplayBatch) -> None:
        ops, plan = learner.ops, learner.plan
        q_key = q_head(plan).scores_key
        learns_reward_alone = learner.when(lambda number: number < self.reward_burnin)
        if learns_reward_alone:
            batch = batch._replace(discount=batch.discount * 0.0)

        next_outputs = learner.target("model")(batch.next_obs)
        if self.target == "sarsa":
            next_action = action_index(ops, plan, batch.next_action)
        elif self.double:
            next_action = ops.argmax(learner["model"](batch.next_obs)[q_key])
        else:
            next_action = ops.argmax(next_outputs[q_key])

        def loss(model: BoundModel) -> Tensor:
            outputs = model(batch.obs)
            td = td_loss(ops, plan, outputs, batch, next_outputs, next_action, self.loss)
            learner.log(q=td.q)
            if not self.conservative_weight:
                return td.loss
            unit = self._reward_unit
            q_values = ops.maximum(outputs[q_key] / unit, ops.lowest)  # A mask's fill stays finite.
            penalty = conservative_penalty(ops, q_values, action_index(ops, plan, batch.action))
            learner.log(penalty=penalty)
            return td.loss + self.conservative_weight * unit**2 * penalty

        learner.minimize("model", loss)
        learner.polyak_update("model", 1.0 if learns_reward_alone else self.target_update_rate)


def _usual_size(rewards: Array, centred: bool) -> float:
    """Return the mean size of `rewards [N]`, or if `centred` their deviation, whatever a few outliers are."""
    moments = Moments(np.zeros(()), np.zeros(()), 0).with_rows(rewards if centred else np.abs(rewards))
    return float(np.sqrt(moments.variance) if centred else moments.mean)


def conservative_penalty(ops: Ops, q_values: Tensor, action: Tensor) -> Tensor:
    """Return `logsumexp(Q(s, .)) - Q(s, a)`, `[B]`. Masked actions add nothing.

    Args:
        q_values: `[B, A]`.
        action: The index of the logged action, `[B]`.
    """
    return -ops.pick(ops.log_softmax(q_values), action)
