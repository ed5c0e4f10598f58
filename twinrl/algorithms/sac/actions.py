"""What SAC needs from a kind of action."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from twinrl.core.execution.engine import Tensors
from twinrl.core.execution.learner import Learner
from twinrl.core.execution.network import BoundModel
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Tensor
from twinrl.training.side_models import Critic

TWINS = ("first", "second")
Critics = Mapping[str, BoundModel]


class Expectation(NamedTuple):
    """Expectations over the policy's action in each row."""

    q: Tensor
    """Of the lower of the twins' values, `[B]`."""
    entropy: Tensor
    """Of `-log p(action)`, `[B]`."""
    default_target_entropy: Tensor
    """A scalar."""


class ActionKind(ABC):
    """It is made anew for each update."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self.ops = learner.ops

    @staticmethod
    @abstractmethod
    def check_model(model: Plan) -> None:
        """Raise a `SpecError` for a policy that SAC cannot train."""

    @staticmethod
    @abstractmethod
    def critic_plans(model: Plan, critic: Critic) -> dict[str, Plan]:
        """Return the plans of the models that make up both twins."""

    @abstractmethod
    def q_values(self, critics: Critics, obs: Tensors, action: Any) -> list[Tensor]:
        """Return each twin's Q(s, a), `[B]`, for a batch's actions."""

    @abstractmethod
    def under_policy(self, model: BoundModel, critics: Critics, obs: Tensors, is_next: bool) -> Expectation:
        """Return the expectations at `obs`. `is_next` is whether those are the batch's next observations."""
