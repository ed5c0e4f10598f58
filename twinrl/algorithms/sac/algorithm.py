"""SAC's options, models and update."""

import math
from collections.abc import Mapping
from typing import Any, Self

from gymnasium import spaces

from twinrl.algorithms.sac import continuous, discrete
from twinrl.algorithms.sac.actions import ActionKind, Critics
from twinrl.core.errors import SpecError
from twinrl.core.execution.engine import Arrays
from twinrl.core.execution.learner import Learner
from twinrl.core.execution.network import BoundModel
from twinrl.core.graph.encoder import Encoder
from twinrl.core.graph.head import Head
from twinrl.core.learning.batches import ReplayBatch
from twinrl.core.learning.losses import squared_error, td_target
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import Number, Positive, Size
from twinrl.core.specs.places import at
from twinrl.training.action_noise import NoiseColor
from twinrl.training.algorithm import ALGORITHMS, Rate, ReplayAlgorithm
from twinrl.training.default_model import relu_network
from twinrl.training.exploration import Exploration, SampleFromPolicy
from twinrl.training.side_models import Critic

_WARM_TEMPERATURE = 0.1
_REPORTED = (
    "critic_loss",
    "actor_loss",
    "critic_grad_norm",
    "actor_grad_norm",
    "entropy",
    "temperature",
    "q",
)


@ALGORITHMS.register("sac")
class Sac(ReplayAlgorithm):
    head = "policy"
    targets = ("critics",)
    evaluate_every = 5000

    replay_size: Size = 300_000
    critic: Critic = Critic()
    target_update_rate: Rate = 0.005
    """The paper's tau."""
    temperature: Positive = 1.0
    """The paper's alpha, at the start."""
    learn_temperature: bool = True
    target_entropy: Number | None = None
    """Left out: minus the number of continuous actions, scaled to [-1, 1]; or a share of the most possible."""
    noise_color: NoiseColor = 0.0

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        for path, leaf in () if _is_discrete(action_space) else tree.leaves(action_space):
            if not isinstance(leaf, spaces.Box):
                raise SpecError(
                    "sac needs continuous actions, or one Discrete; for others use ppo or dqn. "
                    f"{tree.dotted('action', path)} is a {leaf!s:.200}."
                )

    def for_actions(self, action_space: Space) -> Self:
        if not _is_discrete(action_space):
            return self
        left_out = {
            name: value for name, value in discrete.DEFAULTS.items() if name not in self.model_fields_set
        }
        return self.replace(**left_out)

    def for_warm_start(self) -> Self:
        """A trained policy is not to be pushed back towards chance, so the temperature starts low."""
        return self if "temperature" in self.model_fields_set else self.replace(temperature=_WARM_TEMPERATURE)

    def default_model(self, encoder: Encoder, action_space: Space) -> dict[str, Any]:
        if not _is_discrete(action_space):
            return {"encoder": relu_network(encoder, (256, 256)), "head": {"type": "policy"}}
        spec = {"encoder": relu_network(encoder, discrete.HIDDEN), "head": {"type": "policy"}}
        return spec | {"preprocessors": ["normalize"]} if encoder.type == "mlp" else spec

    def complete_head(self, head: Head, action_space: Space) -> Head:
        return head if _is_discrete(action_space) else continuous.squashed(head, action_space)

    def check_model(self, model: Plan) -> None:
        _kind(model).check_model(model)

    def networks(self, model: Plan) -> Mapping[str, Any]:
        with at("algorithm", "critic"):
            critics = _kind(model).critic_plans(model, self.critic)
        return {"critics": critics, "log_temperature": math.log(self.temperature)}

    def explore(self, model: Plan) -> Exploration:
        return SampleFromPolicy(noise_color=self.noise_color)

    def update(self, learner: Learner, batch: ReplayBatch) -> None:
        ops = learner.ops
        kind = _kind(learner.plan)(learner)
        temperature = ops.exp(learner["log_temperature"])

        after = kind.under_policy(learner["model"], learner.target("critics"), batch.next_obs, is_next=True)
        target = td_target(batch.reward, batch.discount, after.q + temperature * after.entropy)

        def critic_loss(critics: Critics) -> Tensor:
            first, second = kind.q_values(critics, batch.obs, batch.action)
            loss = 0.5 * (squared_error(first, target) + squared_error(second, target))
            learner.log(q=first)
            learner.prioritize(ops.sqrt(loss))
            return loss

        def actor_loss(model: BoundModel) -> Tensor:
            now = kind.under_policy(model, learner["critics"], batch.obs, is_next=False)
            target_entropy = (
                now.default_target_entropy if self.target_entropy is None else self.target_entropy
            )
            entropy = ops.mean(now.entropy)
            learner.log(entropy=entropy, entropy_surplus=entropy - target_entropy)
            return -ops.mean(now.q + temperature * now.entropy)

        learner.minimize("critics", critic_loss, log_as="critic")
        surplus = learner.minimize("model", actor_loss, log_as="actor")["entropy_surplus"]
        if self.learn_temperature:  # The temperature rises while the entropy is below its target.
            learner.minimize("log_temperature", lambda log_temperature: log_temperature * surplus)
        learner.polyak_update("critics", self.target_update_rate)
        learner.log(temperature=temperature)

    def summarize(self, metrics: Arrays, batches: ReplayBatch) -> dict[str, float]:
        return super().summarize({name: metrics[name] for name in _REPORTED}, batches)


def _is_discrete(action_space: Space) -> bool:
    return isinstance(action_space, spaces.Discrete)


def _kind(model: Plan) -> type[ActionKind]:
    return discrete.DiscreteActions if _is_discrete(model.action_space) else continuous.ContinuousActions
