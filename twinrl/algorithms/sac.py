"""Soft actor-critic (Haarnoja et al., 2018), for continuous actions and for discrete ones (Christodoulou, 2019).

The two differ in their critics, and in how an expectation over the policy is taken. For continuous actions, one
reparameterised sample stands for it. For a `Discrete` action, each critic values every action, and it is an exact sum.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from gymnasium import spaces

from twinrl import SpecError
from twinrl.algorithms.actor_critic import ActorAndCritics, is_continuous
from twinrl.exploration import SampleFromPolicy
from twinrl.losses import squared_error, td_target
from twinrl.typing import (
    Arrays,
    BoundModel,
    Copies,
    Exploration,
    Learner,
    NoiseColor,
    Number,
    Plan,
    Positive,
    ReplayBatch,
    Space,
    Task,
    Tensor,
    Tensors,
)

_TEMPERATURE_IN_OWN_UNITS = 0.006
_WARM_SHARE_OF_TEMPERATURE = 0.1
_TARGET_ENTROPY_OF_A_COMPONENT = -2.5
"""A run that is not long has no time to spare for the paper's -1, whose wider search a long one needs."""
_DISCRETE_TARGET_ENTROPY_SHARE = 0.5
"""Of the entropy of a uniform choice among the allowed actions."""
_NOT_REPORTED = ("entropy_surplus", "log_temperature_loss", "log_temperature_grad_norm")


class Sac(ActorAndCritics):
    """Soft actor-critic."""

    head = "twinrl.policy"
    targets = ("critic",)
    first_learning_rate = 1.5e-3

    temperature: Positive = 1.0
    """The paper's alpha, at the start."""
    learn_temperature: bool = True
    target_entropy: Number | None = None
    """For continuous actions, scaled to [-1, 1]. None: minus their number, or a share of the most possible."""
    noise_color: NoiseColor = 0.0

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        if not (is_continuous(action_space) or _is_discrete(action_space)):
            raise SpecError(
                f"sac needs continuous actions, or one Discrete, and not {action_space!s:.200}. Use ppo or dqn."
            )

    def for_warm_start(self) -> Self:
        """A trained policy is not to be pushed back towards chance, so the temperature starts low."""
        algorithm = super().for_warm_start().with_defaults(noise_color="white")
        return algorithm._with_temperature(_WARM_SHARE_OF_TEMPERATURE)

    def for_task(self, task: Task) -> Self:
        algorithm, components = self, task.model.continuous_actions
        if task.is_long and components and not task.swaps_goals:
            # With a longer horizon a body settles on standing still, and with a shorter one a craft on hovering.
            algorithm = algorithm.with_defaults(gamma=0.992, n_step=3)
        algorithm = super(Sac, algorithm).for_task(task)
        if task.steps is not None:
            algorithm = algorithm.with_defaults(noise_color="pink")
        if task.steps is not None and not task.is_long and components:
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

    def default_distribution(self, is_bounded: bool, is_long: bool) -> Mapping[str, Any] | None:
        if is_bounded:
            return {"type": "twinrl.squashed_gaussian"}
        return {"type": "twinrl.gaussian", "log_std": "network", "max_log_std": 2.0}

    def check_model(self, model: Plan) -> None:
        for part in model.distributions:
            if _is_discrete(model.action_space):
                if part.type != "categorical":
                    raise SpecError(
                        "model.head.distribution: for a Discrete action, sac needs a categorical."
                    )
            elif not part.reparameterized:
                raise SpecError(
                    "model.head.distribution: sac needs continuous actions whose samples have gradients, "
                    "as squashed_gaussian gives."
                )
            elif not part.is_random or (part.type == "gaussian" and part.is_bounded):
                raise SpecError(
                    "model.head.distribution: sac rewards entropy, which a deterministic policy lacks and which a "
                    "gaussian gains without end beyond the action's bounds. Use squashed_gaussian."
                )

    def networks(self, model: Plan) -> Mapping[str, Any]:
        """The twins share an optimiser, but no weights: each has an encoder of its own."""
        if _is_discrete(model.action_space):
            critic = self.critic.spec("twinrl.q")
        else:
            critic = self.critic.spec(
                "twinrl.critic", input_norm=self.critic.layer_norm and not self.critic.hidden
            )
        return {"critic": critic | {"copies": 2}, "log_temperature": math.log(self.temperature)}

    def explore(self, model: Plan) -> Exploration:
        return SampleFromPolicy(noise_color=self.noise_color)

    def update(self, learner: Learner, batch: ReplayBatch) -> None:
        learner.log(temperature=_temperature(learner))
        learner.minimize("critic", lambda critic: self.compute_critic_loss(learner, critic, batch))
        logged = learner.minimize(
            "model", lambda model: self.compute_actor_loss(learner, model, batch), log_as="actor"
        )
        if self.learn_temperature:  # The temperature rises while the entropy is below its target.
            surplus = logged.get("entropy_surplus")
            if surplus is None:  # A subclass has replaced the whole loss.
                surplus = self._entropy_surplus(
                    learner, _expectation(learner, learner["model"], learner["critic"], batch.obs)
                )
            learner.minimize("log_temperature", lambda log_temperature: log_temperature * surplus)
        learner.polyak_update("critic", self.target_update_rate)

    def compute_critic_loss(self, learner: Learner, critic: Copies, batch: ReplayBatch) -> Tensor:
        """Return each row's mean squared error of the twins, against the next state's value with its entropy."""
        ops = learner.ops
        after = _expectation(learner, learner["model"], learner.target("critic"), batch.next_obs)
        target = td_target(batch.reward, batch.discount, after.q + _temperature(learner) * after.entropy)

        q = _values_of(learner, critic, batch.obs, batch.action)
        loss = ops.mean(squared_error(q, target[..., None]), -1)
        learner.log(q=q[..., 0])
        learner.prioritize(ops.sqrt(loss))
        return loss

    def compute_actor_loss(self, learner: Learner, model: BoundModel, batch: ReplayBatch) -> Tensor:
        """Return the negative of the policy's value with its entropy, in each row."""
        now = _expectation(learner, model, learner["critic"], batch.obs)
        learner.log(entropy=learner.mean(now.entropy), entropy_surplus=self._entropy_surplus(learner, now))
        return -(now.q + _temperature(learner) * now.entropy)

    def _entropy_surplus(self, learner: Learner, now: "_Expectation") -> Tensor:
        wanted = now.default_target_entropy
        if self.target_entropy is not None:
            wanted = self.target_entropy * now.share_of_action
        return learner.mean(now.entropy - wanted)

    def summarize(self, metrics: Arrays, batches: ReplayBatch) -> dict[str, float]:
        return super().summarize(
            {name: x for name, x in metrics.items() if name not in _NOT_REPORTED}, batches
        )


class _Expectation(NamedTuple):
    """Expectations over the policy's action, one for each row."""

    q: Tensor
    """Of the lower of the twins' values."""
    entropy: Tensor
    """Of `-log p(action)`."""
    default_target_entropy: Tensor
    share_of_action: Tensor | float = 1.0
    """Of the action's components, the share that is not an agent's padding."""


def _is_discrete(action_space: Space) -> bool:
    return isinstance(action_space, spaces.Discrete)


def _temperature(learner: Learner) -> Tensor:
    return learner.ops.exp(learner["log_temperature"])


def _values_of(learner: Learner, critic: Copies, obs: Tensors, action: Any) -> Tensor:
    """Return each twin's Q(s, a), `[..., 2]`."""
    if not _is_discrete(learner.plan.action_space):
        return critic(obs, action=action)["action_values"]
    ops, index, twins = learner.ops, learner.action_index(action), critic(obs)["q_values"]
    return ops.stack([ops.pick(twins[..., twin], index) for twin in (0, 1)], len(index.shape))


def _expectation(learner: Learner, model: BoundModel, critic: Copies, obs: Tensors) -> _Expectation:
    if _is_discrete(learner.plan.action_space):
        return _sum_over_actions(learner, model, critic, obs)
    policy = model.distribution(model(obs))
    action, log_prob = learner.sample_action(policy)
    components = learner.continuous_actions(policy)
    twins = _values_of(learner, critic, obs, action)
    return _Expectation(
        q=learner.ops.minimum(twins[..., 0], twins[..., 1]),
        entropy=-log_prob,
        default_target_entropy=-components,
        share_of_action=components / max(learner.plan.continuous_actions, 1),
    )


def _sum_over_actions(learner: Learner, model: BoundModel, critic: Copies, obs: Tensors) -> _Expectation:
    ops = learner.ops
    outputs = model(obs)
    log_probs = ops.log_softmax(outputs["dist_inputs"])
    probabilities = ops.exp(log_probs)
    twins = critic(obs)["q_values"]
    q = ops.minimum(twins[..., 0], twins[..., 1])

    allowed = outputs.get("action_mask")
    if allowed is None:
        most_entropy = math.log(q.shape[-1])
    else:  # Masked actions count for nothing. A state with no other has no future.
        log_probs = ops.where(allowed, log_probs, 0.0)
        q = ops.where(allowed, q, 0.0)
        most_entropy = ops.log(ops.maximum(ops.sum(ops.cast(allowed), -1), 1.0))
    return _Expectation(
        q=ops.sum(probabilities * q, -1),
        entropy=-ops.sum(probabilities * log_probs, -1),
        default_target_entropy=_DISCRETE_TARGET_ENTROPY_SHARE * most_entropy,
    )
