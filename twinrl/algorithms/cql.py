"""Conservative Q-learning (Kumar et al., 2020): Q-learning from a log, which distrusts actions that it lacks."""

from typing import Annotated, Literal, Self

from pydantic import PrivateAttr

from twinrl import LogAlgorithm, Ops
from twinrl.typing import (
    AnyCase,
    AutoOrFlag,
    BoundModel,
    Count,
    ErrorLoss,
    Learner,
    LoggedRewards,
    NonNegative,
    Rate,
    ReplayBatch,
    Space,
    Tensor,
)

_WEIGHT = 3.0
_WEIGHT_FOR_REWARDS_NEAR_ONE = 2.0
_BANDIT_WEIGHT = 0.1
"""With nothing to bootstrap, errors do not compound, and a heavy penalty only imitates the log."""


class Cql(LogAlgorithm):
    """Conservative Q-learning."""

    head = "twinrl.q"
    targets = ("model",)

    normalize_rewards: AutoOrFlag = "auto"
    batch_size: int = 128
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

    def default_hidden(self, action_space: Space) -> tuple[int, ...]:
        return (64, 64)

    def for_log(self, rewards: LoggedRewards) -> Self:
        if self.normalize_rewards != "auto":  # The user has chosen the units.
            unit = 1.0
            weight = (
                _BANDIT_WEIGHT * float(rewards.values.std())
                if rewards.is_bandit
                else _WEIGHT_FOR_REWARDS_NEAR_ONE
            )
        else:
            unit = rewards.usual_size
            weight = _BANDIT_WEIGHT if rewards.is_bandit else _WEIGHT
        if self.conservative_weight is not None:
            weight = self.conservative_weight
            unit = rewards.scale if self.normalize_rewards == "auto" else 1.0
        fitted = self.replace(conservative_weight=weight)
        fitted._reward_unit = unit
        return fitted

    def needs_next_action(self) -> bool:
        return self.target == "sarsa"

    def update(self, learner: Learner, batch: ReplayBatch) -> None:
        learns_reward_alone = learner.when(lambda number: number < self.reward_burnin)
        if learns_reward_alone:
            batch = batch._replace(discount=batch.discount * 0.0)
        learner.minimize("model", lambda model: self.compute_loss(learner, model, batch))
        learner.polyak_update("model", 1.0 if learns_reward_alone else self.target_update_rate)

    def compute_loss(self, learner: Learner, model: BoundModel, batch: ReplayBatch) -> Tensor:
        """Return each row's loss of the temporal-difference error, plus its conservative penalty."""
        ops = learner.ops
        next_outputs = learner.target("model")(batch.next_obs)
        if self.target == "sarsa":
            next_action = learner.action_index(batch.next_action)
        else:
            chooser = learner["model"](batch.next_obs) if self.double else next_outputs
            next_action = ops.argmax(chooser["q_values"])

        outputs = model(batch.obs)
        td_loss = learner.q_loss(outputs, batch, next_outputs, next_action, self.loss)
        if not self.conservative_weight:
            return td_loss
        unit = self._reward_unit
        q_values = ops.maximum(outputs["q_values"] / unit, ops.lowest)  # A mask's fill stays finite.
        penalty = conservative_penalty(ops, q_values, learner.action_index(batch.action))
        learner.log(penalty=penalty)
        return td_loss + self.conservative_weight * unit**2 * penalty


def conservative_penalty(ops: Ops, q_values: Tensor, action: Tensor) -> Tensor:
    """Return `logsumexp(Q(s, .)) - Q(s, a)`, `[...]`. Masked actions add nothing.

    Args:
        q_values: `[..., A]`.
        action: The index of the logged action, `[...]`.
    """
    return -ops.pick(ops.log_softmax(q_values), action)
