"""The defaults that SAC and TD3 share."""

from typing import Any, ClassVar, Self

from twinrl.core.graph.encoder import Encoder
from twinrl.core.learning.action_scale import is_continuous
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import AutoOrFlag, Size
from twinrl.training.algorithm import Rate, ReplayAlgorithm
from twinrl.training.default_model import layers_for, relu_network
from twinrl.training.networks import Critic
from twinrl.training.task import Task

_MOST_STEPS_FOR_AN_UPDATE_EACH = 30_000
_LONGEST_RANDOM_START = 10_000


class ActorAndCritics(ReplayAlgorithm):
    """A policy that follows twin critics, which have targets."""

    evaluate_every = 5000
    first_learning_rate: ClassVar[float]

    normalize_rewards: AutoOrFlag = "auto"
    replay_size: Size = 300_000
    critic: Critic = Critic()
    target_update_rate: Rate = 0.005
    """The papers' tau."""

    def default_model(self, encoder: Encoder, action_space: Space) -> dict[str, Any]:
        return {"encoder": relu_network(encoder, layers_for(action_space)), "head": self.default_head()}

    def for_warm_start(self) -> Self:
        """A trained policy needs no long random start."""
        return self.with_defaults(learning_starts=self.learning_starts)

    def for_task(self, task: Task) -> Self:
        critic = self.critic.with_defaults(hidden=layers_for(task.model.action_space))
        # Layer norm keeps a critic from overrating the actions that it has not seen (Ball et al., 2023).
        algorithm = self.replace(critic=critic.with_defaults(layer_norm=bool(critic.hidden)))
        if task.steps is None:
            return algorithm
        updates = 32 if task.steps <= _MOST_STEPS_FOR_AN_UPDATE_EACH else 16
        return algorithm.with_default_pace(task, 32, updates).with_defaults(
            batch_size=128,
            gamma=0.995 if task.is_long else 0.99,
            # Some tasks pay only for a rare run of luck, which a policy soon stops trying for.
            learning_starts=min(max(task.steps // 10, self.learning_starts), _LONGEST_RANDOM_START),
            n_step=5 if is_continuous(task.model.actions) else 3,
            target_update_rate=0.02,
            learning_rate=task.annealed(self.first_learning_rate),
        )
