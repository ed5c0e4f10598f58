"""Deep Q-learning (Mnih et al., 2015), with Rainbow's additions (Hessel et al., 2018) and R2D2's memory.

Dueling, atoms and noisy layers belong to the head. Priorities and n-step returns belong to the replay.
"""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from twinrl.core.errors import SpecError
from twinrl.core.execution.learner import Learner
from twinrl.core.execution.network import BoundModel
from twinrl.core.execution.q_learning import ErrorLoss, q_head, td_loss
from twinrl.core.graph.encoder import Encoder
from twinrl.core.learning.batches import ReplayBatch
from twinrl.core.learning.schedules import ScheduledFraction
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Tensor
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import Count, Positive, Size
from twinrl.training.algorithm import (
    ALGORITHMS,
    BatchSize,
    NStep,
    Rate,
    Repeats,
    ReplayAlgorithm,
    ReplayWindow,
)
from twinrl.training.default_model import relu_network
from twinrl.training.experience.exploration import EpsilonGreedy, Exploration

# A saved run holds null for this default, so it can never change.
_DEFAULT_TARGET_UPDATE_EVERY = 500


@ALGORITHMS.register("dqn")
class Dqn(ReplayAlgorithm):
    head = "twinrl.q"
    targets = ("model",)

    batch_size: BatchSize = 64
    max_grad_norm: Positive | None = 10.0
    train_every: Repeats = 4
    n_step: NStep = 3
    double: bool = True
    """Whether the model chooses the next action, and the target only values it (van Hasselt et al., 2016)."""
    loss: ErrorLoss = "huber"
    epsilon: ScheduledFraction | None = None
    """Left out: none with noisy layers, else from 1 to 0.05 over 10,000 steps."""
    target_update_every: Size | None = None
    """Environment steps between copies. Left out: 500, unless there is a `target_update_rate`."""
    target_update_rate: Rate | None = None
    sequence_length: Annotated[Size, Field(le=10_000)] = 8
    burn_in: Annotated[Count, Field(le=10_000)] = 4

    @model_validator(mode="after")
    def _one_kind_of_target(self) -> Self:
        if self.target_update_every and self.target_update_rate:
            raise ValueError("give target_update_every (a copy) or target_update_rate (a blend), not both.")
        return self

    def default_model(self, encoder: Encoder, action_space: Space) -> dict[str, Any]:
        return {"encoder": relu_network(encoder, hidden=(128, 128)), "head": {"type": "twinrl.q"}}

    def check_model(self, model: Plan) -> None:
        for name in ("sequence_length", "burn_in"):
            if getattr(self, name) != Dqn.model_fields[name].default and not model.has_memory:
                raise SpecError(
                    f"algorithm.{name}: applies only to a model with memory, and this model has none."
                )

    def explore(self, model: Plan) -> Exploration:
        return EpsilonGreedy(epsilon=self.epsilon)

    def replay_window(self) -> ReplayWindow:
        return ReplayWindow(self.burn_in, self.sequence_length)

    def copy_targets_every(self) -> int | None:
        if self.target_update_rate:
            return None
        return self.target_update_every or _DEFAULT_TARGET_UPDATE_EVERY

    def update(self, learner: Learner, batch: ReplayBatch) -> None:
        ops, plan = learner.ops, learner.plan
        next_outputs = learner.target("model")(batch.next_obs)
        chooser = learner["model"](batch.next_obs) if self.double else next_outputs
        next_action = ops.argmax(chooser[q_head(plan).scores_key])

        def loss(model: BoundModel) -> Tensor:
            td = td_loss(ops, plan, model(batch.obs), batch, next_outputs, next_action, self.loss)
            learner.log(q=td.q)
            learner.prioritize(td.error)
            return td.loss

        learner.minimize("model", loss)
        if self.target_update_rate:
            learner.polyak_update("model", self.target_update_rate)
