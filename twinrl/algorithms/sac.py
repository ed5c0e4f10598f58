"""Soft actor-critic (Haarnoja et al., 2018), for continuous actions and for discrete ones (Christodoulou, 2019).

The two differ in their critics, and in how an expectation over the policy is taken. For continuous actions, one
reparameterised sample stands for it. For a `Discrete` action, each critic values every action, and it is an exact sum.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from twinrl.algorithms.actor_critic import ActorAndCritics
from twinrl.core.distributions.bounded import bounded_components, can_squash
from twinrl.core.distributions.deterministic import Deterministic
from twinrl.core.distributions.discrete import Categorical
from twinrl.core.distributions.gaussian import Gaussian, SquashedGaussian
from twinrl.core.errors import SpecError
from twinrl.core.execution.engine import Arrays, Tensors
from twinrl.core.execution.learner import Learner
from twinrl.core.execution.network import BoundModel
from twinrl.core.execution.q_learning import action_index
from twinrl.core.graph.call import Call
from twinrl.core.graph.head import Head, HeadContext, HeadForward, HeadInputs
from twinrl.core.graph.initializers import FAN_IN
from twinrl.core.graph.scope import Scope
from twinrl.core.heads.critics import CriticHead
from twinrl.core.heads.policy import PolicyHead
from twinrl.core.learning.action_scale import ActionScale
from twinrl.core.learning.batches import ReplayBatch
from twinrl.core.learning.losses import squared_error, td_target
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import Number, Positive
from twinrl.core.specs.places import at
from twinrl.training.algorithm import ALGORITHMS
from twinrl.training.default_model import for_each_box
from twinrl.training.experience.action_noise import NoiseColor
from twinrl.training.experience.exploration import Exploration, SampleFromPolicy
from twinrl.training.networks import plan_network
from twinrl.training.task import Task

Critics = Mapping[str, BoundModel]
TWINS = ("first", "second")

_SQUASHED_GAUSSIAN = {"type": "twinrl.squashed_gaussian"}
_UNBOUNDED_GAUSSIAN = {"type": "twinrl.gaussian", "log_std": "network", "max_log_std": 2.0}
_TEMPERATURE_IN_OWN_UNITS = 0.006
_WARM_SHARE_OF_TEMPERATURE = 0.1
_TARGET_ENTROPY_OF_A_COMPONENT = -2.5
"""At the paper's -1, the bonus for entropy can pay a policy to put off the end of its episode."""
_NORM_EPSILON = 1e-5
_REPORTED = (
    "critic_loss", "actor_loss", "critic_grad_norm", "actor_grad_norm", "entropy", "temperature", "q",
)  # fmt: skip

_DISCRETE_TARGET_ENTROPY_SHARE = 0.5
"""Of the entropy of a uniform choice among the allowed actions."""


class _NormalizedLinearCritic(CriticHead):
    """A critic with `layer_norm` and no `hidden` layers. It normalises its input, as a `q` head would."""

    def build(self, scope: Scope, context: HeadContext) -> HeadForward:
        actions = Layout(context.action_space, "action")
        scale = ActionScale(actions)
        width = context.feature_size + actions.width
        scope = scope.child("critic")
        norm = scope.layer_norm("norm", width, _NORM_EPSILON)
        output = scope.dense("output", width, 1, FAN_IN)

        def forward(call: Call, inputs: HeadInputs) -> dict[str, Tensor]:
            ops = call.ops
            action = scale.to_unit(ops, actions.encode(ops, inputs.extra["action"], scale=False))
            return {"action_values": output(call, norm(call, ops.concat([inputs.features, action])))}

        return forward


@ALGORITHMS.register("sac")
class Sac(ActorAndCritics):
    head = "twinrl.policy"
    targets = ("critics",)
    first_learning_rate = 1.5e-3

    temperature: Positive = 1.0
    """The paper's alpha, at the start."""
    learn_temperature: bool = True
    target_entropy: Number | None = None
    """For continuous actions, scaled to [-1, 1]. None: minus their number, or a share of the most possible."""
    noise_color: NoiseColor = 0.0

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        for path, leaf in () if _is_discrete(action_space) else tree.leaves(action_space):
            if not isinstance(leaf, spaces.Box):
                raise SpecError(
                    "sac needs continuous actions, or one Discrete; for others use ppo or dqn. "
                    f"{tree.dotted('action', path)} is a {leaf!s:.200}."
                )

    def for_warm_start(self) -> Self:
        """A trained policy is not to be pushed back towards chance, so the temperature starts low."""
        algorithm = super().for_warm_start().with_defaults(noise_color="white")
        return algorithm._with_temperature(_WARM_SHARE_OF_TEMPERATURE)

    def for_task(self, task: Task) -> Self:
        algorithm = super().for_task(task)
        if task.steps is not None and task.model.acting_head().factors.noise_size:
            algorithm = algorithm.with_defaults(noise_color="pink")
        if task.steps is not None and not _is_discrete(task.model.action_space):
            components = int(np.sum(~ActionScale(task.model.actions).fixed))
            algorithm = algorithm.with_defaults(target_entropy=_TARGET_ENTROPY_OF_A_COMPONENT * components)
        return algorithm._with_temperature(share=1.0)

    def _with_temperature(self, share: float) -> Self:
        """Return the algorithm with this share of the usual first temperature, and with its units settled."""
        is_fixed = not self.learn_temperature and "temperature" in self.model_fields_set
        # A fixed temperature that the user gives is in the units of the rewards, which must then stay.
        units = False if is_fixed and self.normalize_rewards == "auto" else self.normalize_rewards
        algorithm = self.with_defaults(normalize_rewards=units)
        usual = _TEMPERATURE_IN_OWN_UNITS if algorithm.normalize_rewards == "auto" else 1.0
        return algorithm.with_defaults(temperature=share * usual)

    def complete_head(self, head: Head, action_space: Space, steps: int | None) -> Head:
        """Continuous actions get a squashed Gaussian, unless the head names a distribution or there are no bounds."""
        is_open = isinstance(head, PolicyHead) and not head.distribution
        if _is_discrete(action_space) or not is_open:
            return head
        distribution = for_each_box(
            action_space, lambda box: _SQUASHED_GAUSSIAN if can_squash(box) else _UNBOUNDED_GAUSSIAN
        )
        return head.replace(distribution=distribution)

    def check_model(self, model: Plan) -> None:
        if _is_discrete(model.action_space):
            _check_discrete_policy(model)
        else:
            _check_continuous_policy(model)

    def networks(self, model: Plan) -> Mapping[str, Any]:
        """The twins share an optimiser, but no weights: each has an encoder of its own."""
        head: str | type[Head] = "twinrl.critic"
        if _is_discrete(model.action_space):
            head = "twinrl.q"
        elif self.critic.layer_norm and not self.critic.hidden:
            head = _NormalizedLinearCritic
        with at("algorithm", "critic"):
            critic = plan_network(model, self.critic.spec(head))
        return {"critics": dict.fromkeys(TWINS, critic), "log_temperature": math.log(self.temperature)}

    def explore(self, model: Plan) -> Exploration:
        return SampleFromPolicy(noise_color=self.noise_color)

    def update(self, learner: Learner, batch: ReplayBatch) -> None:
        ops = learner.ops
        temperature = ops.exp(learner["log_temperature"])
        noise, next_noise = _action_noise(learner), _action_noise(learner)

        after = _expectation(learner["model"], learner.target("critics"), batch.next_obs, next_noise)
        target = td_target(batch.reward, batch.discount, after.q + temperature * after.entropy)

        def critic_loss(critics: Critics) -> Tensor:
            first, second = (_q_value(critics[twin], batch.obs, batch.action) for twin in TWINS)
            loss = 0.5 * (squared_error(first, target) + squared_error(second, target))
            learner.log(q=first)
            learner.prioritize(ops.sqrt(loss))
            return loss

        def actor_loss(model: BoundModel) -> Tensor:
            now = _expectation(model, learner["critics"], batch.obs, noise)
            wanted = now.default_target_entropy if self.target_entropy is None else self.target_entropy
            entropy = ops.mean(now.entropy)
            learner.log(entropy=entropy, entropy_surplus=entropy - wanted)
            return -ops.mean(now.q + temperature * now.entropy)

        learner.minimize("critics", critic_loss, log_as="critic")
        surplus = learner.minimize("model", actor_loss, log_as="actor")["entropy_surplus"]
        if self.learn_temperature:  # The temperature rises while the entropy is below its target.
            learner.minimize("log_temperature", lambda log_temperature: log_temperature * surplus)
        learner.polyak_update("critics", self.target_update_rate)
        learner.log(temperature=temperature)

    def summarize(self, metrics: Arrays, batches: ReplayBatch) -> dict[str, float]:
        return super().summarize({name: metrics[name] for name in _REPORTED}, batches)


class _Expectation(NamedTuple):
    """Expectations over the policy's action in each row."""

    q: Tensor
    """Of the lower of the twins' values, `[B]`."""
    entropy: Tensor
    """Of `-log p(action)`, `[B]`."""
    default_target_entropy: Tensor
    """A scalar."""


def _is_discrete(action_space: Space) -> bool:
    return isinstance(action_space, spaces.Discrete)


def _action_noise(learner: Learner) -> Tensor | None:
    return None if _is_discrete(learner.plan.action_space) else learner.action_noise()


def _q_value(critic: BoundModel, obs: Tensors, action: Any) -> Tensor:
    """Return Q(s, a), `[B]`."""
    ops = critic.ops
    if _is_discrete(critic.plan.action_space):
        return ops.pick(critic(obs)["q_values"], action_index(ops, critic.plan, action))
    return ops.reshape(critic(obs, action=action)["action_values"], (-1,))


def _expectation(model: BoundModel, critics: Critics, obs: Tensors, noise: Tensor | None) -> _Expectation:
    return _sum_over_actions(model, critics, obs) if noise is None else _sample(model, critics, obs, noise)


def _sample(model: BoundModel, critics: Critics, obs: Tensors, noise: Tensor) -> _Expectation:
    ops, layout = model.ops, model.plan.actions
    action, log_prob = model.distribution(model(obs)).sample_and_log_prob(noise=noise)
    if not _stays_in_bounds(model.plan):
        # The critics have only ever seen actions as the environment got them.
        values = zip(layout.fields, layout.flatten(action), strict=True)
        action = layout.nest([field.nearest(ops, x) for field, x in values])
    # The density is that of the action scaled to [-1, 1], so that no setting depends on the action's units.
    scale = ActionScale(layout)
    return _Expectation(
        q=ops.minimum(*(_q_value(critics[twin], obs, action) for twin in TWINS)),
        entropy=-float(np.log(scale.radius).sum()) - log_prob,
        default_target_entropy=-float(np.sum(~scale.fixed)),
    )


def _sum_over_actions(model: BoundModel, critics: Critics, obs: Tensors) -> _Expectation:
    ops = model.ops
    outputs = model(obs)
    log_probs = ops.log_softmax(outputs["dist_inputs"])
    probabilities = ops.exp(log_probs)
    q = ops.minimum(*(critics[twin](obs)["q_values"] for twin in TWINS))

    allowed = outputs.get("action_mask")
    if allowed is None:
        most_entropy = math.log(q.shape[-1])
    else:  # Masked actions count for nothing. A state with no other has no future.
        log_probs = ops.where(allowed, log_probs, 0.0)
        q = ops.where(allowed, q, 0.0)
        most_entropy = ops.mean(ops.log(ops.maximum(ops.sum(ops.cast(allowed), -1), 1.0)))
    return _Expectation(
        q=ops.sum(probabilities * q, -1),
        entropy=-ops.sum(probabilities * log_probs, -1),
        default_target_entropy=_DISCRETE_TARGET_ENTROPY_SHARE * most_entropy,
    )


def _stays_in_bounds(model: Plan) -> bool:
    factors: Any = model.acting_head().factors.factors
    return all(
        factor.cls is SquashedGaussian
        and factor.options.bounds is None
        and bounded_components(factor.layout.space).all()
        for factor in factors
    )


def _check_continuous_policy(model: Plan) -> None:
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


def _check_discrete_policy(model: Plan) -> None:
    (factor,) = model.acting_head().factors.factors
    if factor.cls is not Categorical:
        raise SpecError("model.head.distribution: for a Discrete action, sac needs a categorical.")
    assert model.spec.head is not None
    if any(isinstance(head, PolicyHead) and head.candidates_key for head in model.spec.head.branches()):
        raise SpecError("model.head: sac's critics do not see candidates. Use ppo, or dqn with parametric_q.")
