"""Conservative Q-learning (Kumar et al., 2020): Q-learning from a log, which distrusts actions that it lacks."""

from typing import Annotated, Any, Literal, Self

from twinrl.core.execution.learner import Learner
from twinrl.core.execution.network import BoundModel
from twinrl.core.execution.q_learning import ErrorLoss, action_index, q_head, td_loss
from twinrl.core.graph.encoder import Encoder
from twinrl.core.learning.batches import ReplayBatch
from twinrl.core.ops import Ops, Tensor
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import AnyCase, Count, NonNegative
from twinrl.logs.log import Log
from twinrl.training.algorithm import ALGORITHMS, BatchSize, LogAlgorithm, Rate
from twinrl.training.default_model import relu_network

_DEFAULT_WEIGHT = 2.0
_BANDIT_WEIGHT_PER_REWARD_STD = 0.1


@ALGORITHMS.register("cql")
class Cql(LogAlgorithm):
    head = "twinrl.q"
    targets = ("model",)

    batch_size: BatchSize = 128
    target: Annotated[Literal["max", "sarsa"], AnyCase] = "max"
    """Whether the next action is the best one, or the one that the log took."""
    conservative_weight: NonNegative | None = None
    """Left out: 2, or on a log of one-step episodes a tenth of the rewards' standard deviation."""
    reward_burnin: Count = 0
    """How many first updates learn the reward alone."""
    target_update_rate: Rate = 0.01
    double: bool = True
    loss: ErrorLoss = "mse"

    def default_model(self, encoder: Encoder, action_space: Space) -> dict[str, Any]:
        return {"encoder": relu_network(encoder, hidden=(64, 64)), "head": self.default_head()}

    def for_log(self, log: Log, reward_scale: float) -> Self:
        """Return the algorithm with the defaults that depend on the log filled in."""
        if self.conservative_weight is not None:
            return self
        if not log.decisions.terminal.all():
            return self.replace(conservative_weight=_DEFAULT_WEIGHT)
        # With nothing to bootstrap, errors do not compound, and a heavy penalty only imitates the log.
        reward_std = float(log.decisions.reward.std())
        return self.replace(conservative_weight=_BANDIT_WEIGHT_PER_REWARD_STD * reward_std * reward_scale)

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
            penalty = conservative_penalty(ops, outputs[q_key], action_index(ops, plan, batch.action))
            learner.log(penalty=penalty)
            return td.loss + self.conservative_weight * penalty

        learner.minimize("model", loss)
        learner.polyak_update("model", 1.0 if learns_reward_alone else self.target_update_rate)


def conservative_penalty(ops: Ops, q_values: Tensor, action: Tensor) -> Tensor:
    """Return `logsumexp(Q(s, .)) - Q(s, a)`, `[B]`. Masked actions add nothing.

    Args:
        q_values: `[B, A]`.
        action: The index of the logged action, `[B]`.
    """
    return -ops.pick(ops.log_softmax(q_values), action)
