"""Deep Q-learning (Mnih et al., 2015), with Rainbow's additions (Hessel et al., 2018) and R2D2's memory.

Dueling, atoms and noisy layers belong to the head. Priorities and n-step returns belong to the replay.
"""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from twinrl.core.encoders.stacks import Mlp
from twinrl.core.errors import SpecError
from twinrl.core.execution.learner import Learner
from twinrl.core.execution.network import BoundModel
from twinrl.core.execution.q_learning import ErrorLoss, q_head, td_loss
from twinrl.core.graph.encoder import Encoder
from twinrl.core.learning.batches import ReplayBatch
from twinrl.core.learning.schedules import Schedule, ScheduledFraction
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Tensor
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import AutoOrFlag, Count, Positive, Size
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
from twinrl.training.task import Task

# A saved run holds null for this default, so it can never change.
_DEFAULT_TARGET_UPDATE_EVERY = 500
_SHARE_OF_EXPLORING = 0.12
_FEWEST_EXPLORING_STEPS = 2000


@ALGORITHMS.register("dqn")
class Dqn(ReplayAlgorithm):
    head = "twinrl.q"
    targets = ("model",)

    normalize_rewards: AutoOrFlag = "auto"
    batch_size: BatchSize = 64
    max_grad_norm: Positive | None = 10.0
    train_every: Repeats = 4
    n_step: NStep = 3
    double: bool = True
    """Whether the model chooses the next action, and the target only values it (van Hasselt et al., 2016)."""
    loss: ErrorLoss = "huber"
    epsilon: ScheduledFraction | None = None
    """Left out: none with noisy layers, else falling over the first part of the run."""
    target_update_every: Size | None = None
    """Environment steps between copies, unless there is a `target_update_rate`."""
    target_update_rate: Rate | None = None
    sequence_length: Annotated[Size, Field(le=10_000)] = 8
    burn_in: Annotated[Count, Field(le=10_000)] = 4

    @model_validator(mode="after")
    def _one_kind_of_target(self) -> Self:
        if self.target_update_every and self.target_update_rate:
            raise ValueError("give target_update_every (a copy) or target_update_rate (a blend), not both.")
        return self

    def default_model(self, encoder: Encoder, action_space: Space) -> dict[str, Any]:
        encoder = relu_network(encoder, hidden=(128, 128))
        if isinstance(encoder, Mlp):  # It keeps values steady under a target that is copied often.
            encoder = encoder.replace(layer_norm=True)
        return {"encoder": encoder, "head": {"type": "twinrl.q", "dueling": True}}

    def for_warm_start(self) -> Self:
        """A trained model explores little, as `EpsilonGreedy` does by itself."""
        return self.with_defaults(epsilon=None)

    def for_task(self, task: Task) -> Self:
        if task.steps is None:
            return self
        defaults: dict[str, object] = {"learning_rate": task.annealed(1e-3)}
        assert task.model.spec.head is not None
        if not all(head.has_noisy_layers() for head in task.model.spec.head.branches()):
            exploring = max(round(_SHARE_OF_EXPLORING * task.steps), _FEWEST_EXPLORING_STEPS)
            defaults["epsilon"] = Schedule(start=1, end=0.03, steps=exploring)
        if task.has_convolutions or task.model.has_memory:
            return self.with_defaults(**defaults)
        defaults |= {"batch_size": 128, "replay_size": min(max(task.steps // 3, 50_000), 1_000_000)}
        if not self.target_update_rate:
            defaults["target_update_every"] = 100
        if not task.is_short:
            defaults |= {"gamma": 0.995, "n_step": 5}
        return self.with_default_pace(task, 32, 12).with_defaults(**defaults)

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
