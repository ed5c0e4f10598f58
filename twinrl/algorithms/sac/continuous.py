"""SAC for continuous actions. One reparameterised sample stands for each expectation."""

from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.algorithms.sac.actions import TWINS, ActionKind, Critics, Expectation
from twinrl.core.distributions.bounded import bounded_components, can_squash
from twinrl.core.distributions.deterministic import Deterministic
from twinrl.core.distributions.gaussian import Gaussian, SquashedGaussian
from twinrl.core.errors import SpecError
from twinrl.core.execution.engine import Tensors
from twinrl.core.execution.learner import Learner
from twinrl.core.execution.network import BoundModel
from twinrl.core.graph.head import Head
from twinrl.core.heads.policy import PolicyHead
from twinrl.core.learning.action_scale import ActionScale
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Tensor
from twinrl.core.spaces.tree import Space
from twinrl.training.default_model import for_each_box
from twinrl.training.side_models import Critic, plan_features, vector_space

_SQUASHED_GAUSSIAN = {"type": "squashed_gaussian"}
_UNBOUNDED_GAUSSIAN = {"type": "gaussian", "log_std": "network", "max_log_std": 2.0}


def squashed(head: Head, action_space: Space) -> Head:
    """Return `head` with a squashed Gaussian, unless it names a distribution or there are no bounds."""
    if not isinstance(head, PolicyHead) or head.distribution or head.box_distribution:
        return head
    distribution = for_each_box(
        action_space, lambda box: _SQUASHED_GAUSSIAN if can_squash(box) else _UNBOUNDED_GAUSSIAN
    )
    return head.replace(distribution=distribution)


class ContinuousActions(ActionKind):
    """Each twin is two models: `TWIN.encoder`, and `TWIN.head` over its features and the scaled action."""

    def __init__(self, learner: Learner) -> None:
        super().__init__(learner)
        self._scale = ActionScale(learner.plan.actions)
        self._noise = learner.action_noise()
        self._next_noise = learner.action_noise()

    @staticmethod
    def check_model(model: Plan) -> None:
        factors = model.acting_head().factors
        if not factors.reparameterized:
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

    @staticmethod
    def critic_plans(model: Plan, critic: Critic) -> dict[str, Plan]:
        preprocessors = model.spec.preprocessors if critic.preprocessors is None else critic.preprocessors
        encoder = plan_features(model, preprocessors, critic.encoder, for_critic=True)
        features_and_action = vector_space(encoder.feature_size + model.actions.width)
        head_spec = {"encoder": {"type": "mlp", "hidden": ()}, "head": critic.spec("q")["head"]}
        head = Plan(head_spec, features_and_action, spaces.Discrete(1))
        plans: dict[str, Plan] = {}
        for twin in TWINS:
            plans |= {f"{twin}.encoder": encoder, f"{twin}.head": head}
        return plans

    def q_values(self, critics: Critics, obs: Tensors, action: Any) -> list[Tensor]:
        ops = self.ops
        scaled_action = self.learner.scale_action(action)
        values = []
        for twin in TWINS:
            features = critics[f"{twin}.encoder"](obs)["features"]
            q = critics[f"{twin}.head"]({"obs": ops.concat([features, scaled_action])})["q_values"]
            values.append(ops.reshape(q, (-1,)))
        return values

    def under_policy(self, model: BoundModel, critics: Critics, obs: Tensors, is_next: bool) -> Expectation:
        noise = self._next_noise if is_next else self._noise
        action, log_prob = model.distribution(model(obs)).sample_and_log_prob(noise=noise)
        if not _stays_in_bounds(model.plan):
            # The critics have only ever seen actions as the environment got them.
            layout = model.plan.actions
            values = zip(layout.fields, layout.flatten(action), strict=True)
            action = layout.nest([field.nearest(self.ops, x) for field, x in values])
        # The density is that of the action scaled to [-1, 1], so that no setting depends on the action's units.
        log_radius = float(np.log(self._scale.radius).sum())
        return Expectation(
            q=self.ops.minimum(*self.q_values(critics, obs, action)),
            entropy=-log_radius - log_prob,
            default_target_entropy=-float(np.sum(~self._scale.fixed)),
        )


def _stays_in_bounds(plan: Plan) -> bool:
    factors: Any = plan.acting_head().factors.factors
    return all(
        factor.cls is SquashedGaussian
        and factor.options.bounds is None
        and bounded_components(factor.layout.space).all()
        for factor in factors
    )
