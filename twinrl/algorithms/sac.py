"""Soft actor-critic, with a learned temperature (Haarnoja et al., 2018)."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.distributions.bounded import bounded_components, can_squash
from twinrl.core.distributions.deterministic import Deterministic
from twinrl.core.distributions.gaussian import Gaussian, SquashedGaussian
from twinrl.core.errors import SpecError
from twinrl.core.execution.engine import Arrays, Tensors
from twinrl.core.execution.learner import Learner
from twinrl.core.execution.network import BoundModel
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.encoder import Encoder, EncoderSpec
from twinrl.core.graph.head import Head
from twinrl.core.graph.preprocessor import PreprocessorSpec
from twinrl.core.heads.policy import PolicyHead
from twinrl.core.learning.batches import ReplayBatch
from twinrl.core.learning.losses import squared_error, td_target
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Ops, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import Number, Options, Positive, Size, Sizes
from twinrl.core.specs.places import at
from twinrl.training.action_scale import ActionScale
from twinrl.training.algorithm import ALGORITHMS, NetworkSpec, Rate, ReplayAlgorithm
from twinrl.training.default_model import for_each_box, relu_network
from twinrl.training.side_models import plan_features, vector_space

TWINS = ("first", "second")
Critics = Mapping[str, BoundModel]
"""For each of `TWINS`, the models `TWIN.encoder` and `TWIN.head`."""
_UNBOUNDED_GAUSSIAN = {"type": "gaussian", "log_std": "network", "max_log_std": 2.0}
_REPORTED = (
    "critic_loss",
    "actor_loss",
    "critic_grad_norm",
    "actor_grad_norm",
    "entropy",
    "temperature",
    "q",
)


class Critic(Options):
    """Each of SAC's critics: `encoder` reads the observation, and `hidden` its features and the action."""

    preprocessors: tuple[PreprocessorSpec, ...] | None = None
    """Left out: those of the model."""
    encoder: EncoderSpec | None = None
    hidden: Sizes = (256, 256)
    activation: Activation = "relu"
    layer_norm: bool = False


@ALGORITHMS.register("sac")
class Sac(ReplayAlgorithm):
    heads = ("policy",)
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
    """For actions scaled to [-1, 1]. Left out: minus their number."""

    def default_model(self, encoder: Encoder, action_space: Space) -> dict[str, Any]:
        return {"encoder": relu_network(encoder, hidden=(256, 256)), "head": {"type": "policy"}}

    def complete_head(self, head: Head, action_space: Space) -> Head:
        """The policy is a squashed Gaussian, unless the head says otherwise or there are no bounds."""
        if not isinstance(head, PolicyHead) or head.distribution or head.box_distribution:
            return head
        for path, leaf in tree.leaves(action_space):
            if not isinstance(leaf, spaces.Box):
                raise SpecError(
                    f"sac needs continuous actions; for others use ppo or dqn. {tree.dotted('action', path)} "
                    f"is a {leaf!s:.200}."
                )
        squashed = {"type": "squashed_gaussian"}
        return head.replace(
            distribution=for_each_box(
                action_space, lambda box: squashed if can_squash(box) else _UNBOUNDED_GAUSSIAN
            )
        )

    def check_model(self, plan: Plan) -> None:
        factors = plan.acting_head().factors
        is_continuous = not any(field.discrete or field.binary for field in plan.actions.fields)
        if not (is_continuous and factors.reparameterized):
            raise SpecError(
                "model.head.distribution: sac needs continuous actions whose samples have gradients, "
                "as squashed_gaussian gives."
            )
        for factor in factors.factors:
            box: Any = factor.layout.space
            needs_squashing = factor.cls is Gaussian and box.is_bounded() and can_squash(box)
            if factor.cls is Deterministic or needs_squashing:
                raise SpecError(
                    "model.head.distribution: sac rewards entropy, which a deterministic policy lacks and which a "
                    "gaussian gains without end beyond the action's bounds. Use squashed_gaussian."
                )

    def networks(self, plan: Plan) -> Mapping[str, NetworkSpec]:
        critic = self.critic
        preprocessors = plan.spec.preprocessors if critic.preprocessors is None else critic.preprocessors
        q = {
            "type": "q",
            "hidden": critic.hidden,
            "activation": critic.activation,
            "layer_norm": critic.layer_norm,
        }
        with at("algorithm", "critic"):
            encoder = plan_features(plan, preprocessors, critic.encoder, bare=True)
            features_and_action = vector_space(encoder.feature_size + plan.actions.width)
            head = Plan(
                {"encoder": {"type": "mlp", "hidden": ()}, "head": q}, features_and_action, spaces.Discrete(1)
            )
        critics: dict[str, Plan] = {}
        for twin in TWINS:
            critics |= {f"{twin}.encoder": encoder, f"{twin}.head": head}
        return {"critics": critics, "log_temperature": math.log(self.temperature)}

    def update(self, learner: Learner, batch: ReplayBatch) -> None:
        ops = learner.ops
        scale = ActionScale(learner.plan.actions)
        temperature = ops.exp(learner["log_temperature"])
        noise = learner.action_noise()
        next_noise = learner.action_noise()

        next_action, next_log_prob = _sample(learner["model"], scale, batch.next_obs, next_noise)
        next_q = _q_values(ops, learner.target("critics"), batch.next_obs, next_action)
        target = td_target(batch.reward, batch.discount, ops.minimum(*next_q) - temperature * next_log_prob)

        def critic_loss(critics: Critics) -> Tensor:
            action = scale.to_unit(ops, learner.plan.actions.encode(ops, batch.action, scale=False))
            first, second = _q_values(ops, critics, batch.obs, action)
            loss = 0.5 * (squared_error(first, target) + squared_error(second, target))
            learner.log(q=first)
            learner.prioritize(ops.sqrt(loss))
            return loss

        def actor_loss(model: BoundModel) -> Tensor:
            action, log_prob = _sample(model, scale, batch.obs, noise)
            q = ops.minimum(*_q_values(ops, learner["critics"], batch.obs, action))
            learner.log(entropy=-ops.mean(log_prob))
            return ops.mean(temperature * log_prob - q)

        learner.minimize("critics", critic_loss, log_as="critic")
        entropy = learner.minimize("model", actor_loss, log_as="actor")["entropy"]
        if self.learn_temperature:  # The temperature rises while the entropy is below its target.
            surplus = entropy - self._target_entropy(scale)
            learner.minimize("log_temperature", lambda log_temperature: log_temperature * surplus)
        learner.polyak_update("critics", self.target_update_rate)
        learner.log(temperature=temperature)

    def _target_entropy(self, scale: ActionScale) -> float:
        return -int(np.sum(~scale.fixed)) if self.target_entropy is None else self.target_entropy

    def summarize(self, metrics: Arrays, batches: ReplayBatch) -> dict[str, float]:
        return super().summarize({name: metrics[name] for name in _REPORTED}, batches)


def _sample(model: BoundModel, scale: ActionScale, obs: Tensors, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return an action `[B, A]`, scaled to [-1, 1], and its log-density `[B]` in those units."""
    ops, layout = model.ops, model.plan.actions
    action, log_prob = model.distribution(model(obs)).sample_and_log_prob(noise=noise)
    if not _stays_in_bounds(model.plan):
        # The critics have only ever seen actions as the environment got them.
        values = zip(layout.fields, layout.flatten(action), strict=True)
        action = layout.nest([field.nearest(ops, x) for field, x in values])
    log_radius = float(np.log(scale.radius).sum())
    return scale.to_unit(ops, layout.encode(ops, action, scale=False)), log_prob + log_radius


def _stays_in_bounds(plan: Plan) -> bool:
    factors: Any = plan.acting_head().factors.factors
    return all(f.cls is SquashedGaussian and bounded_components(f.layout.space).all() for f in factors)


def _q_values(ops: Ops, critics: Critics, obs: Tensors, action: Tensor) -> list[Tensor]:
    """Return each twin's Q(s, a), `[B]`, for an `action [B, A]` that is scaled to [-1, 1]."""
    values = []
    for twin in TWINS:
        features = critics[f"{twin}.encoder"](obs)["features"]
        q = critics[f"{twin}.head"]({"obs": ops.concat([features, action])})["q_values"]
        values.append(ops.reshape(q, (-1,)))
    return values
