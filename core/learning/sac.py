"""Soft actor-critic's update (Haarnoja et al., 2018)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinrl.core.distributions.bounded import bounded_components
from twinrl.core.distributions.gaussian import SquashedGaussian
from twinrl.core.distributions.product import Factor
from twinrl.core.execution.learner import Learner, Tensors
from twinrl.core.learning import losses
from twinrl.core.learning.descent import Descent
from twinrl.core.learning.network import Models, Network
from twinrl.core.learning.optimizers import polyak_update
from twinrl.core.learning.packing import members
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.core.spaces.layout import Layout

TWINS = ("first", "second")


def action_scale(actions: Layout) -> tuple[Array, Array]:
    """Return the centre and radius of each component of continuous actions, both `[A]`.

    They are 0 and 1 where a component is unbounded. One of `fixed_components` is its own centre, with radius 1.
    """
    low = np.concatenate([field.low for field in actions.fields], axis=None, dtype=np.float64)
    high = np.concatenate([field.high for field in actions.fields], axis=None, dtype=np.float64)
    bounded = (low < high) & (low > -1e30) & (high < 1e30)
    centre = np.where(fixed_components(actions), low, 0.0)
    low = np.where(bounded, low, centre - 1)
    high = np.where(bounded, high, centre + 1)
    return (low + high) / 2, (high - low) / 2


def fixed_components(actions: Layout) -> Array:
    """Return `[A]` booleans: true where a component of a `Box` with finite bounds has only one value.

    A `Box` with an infinite bound may be under a plain Gaussian, to which no component is fixed.
    """
    fixed = [
        (field.low == field.high) & np.isfinite([field.low, field.high]).all() for field in actions.fields
    ]
    return np.concatenate(fixed, axis=None)


@dataclass(frozen=True, eq=False)
class SacUpdate:
    """One step each for the critics, the policy and the temperature; then the critics' targets move.

    `critics` has the models `TWIN.encoder` and `TWIN.head` for each of `TWINS`. A head reads the features and
    the action, scaled to [-1, 1]. For each row the batch holds the observation under `inputs/` and its
    successor under `next/`, the flat `action`, `reward`, `discount`, the sampling `noise` and `next_noise`,
    and perhaps a `weight`. It also holds `coefficients`, and each encoder's own noise under its name.
    """

    learner: Learner
    policy: Network
    critics: Network
    temperature: Descent
    """Of the temperature's logarithm."""
    target_entropy: float | None
    """None keeps the temperature as it is."""
    target_rate: float

    def __call__(self, state: Tensors, batch: Tensors) -> tuple[Tensors, Tensors]:
        ops, coefficients = self.learner.ops, batch["coefficients"]
        temperature = ops.exp(state[self.temperature.name])[0]
        target = self._target(state, batch, temperature)
        changes, critic = self.critics.minimize(
            self.learner, state, lambda models: self._critic_loss(models, batch, target), coefficients
        )
        critics = self.critics.bind(ops, {**state, **changes})
        moved, actor = self.policy.minimize(
            self.learner,
            state,
            lambda models: self._actor_loss(models, critics, batch, temperature),
            coefficients,
        )
        lagging = f"{self.critics.name}.target"
        changes[lagging] = polyak_update(state[lagging], changes[self.critics.name], self.target_rate)
        changes |= moved | self._tune_temperature(state, ops.stop_gradient(actor["log_prob"]), coefficients)
        return changes, {
            "critic_loss": critic["loss"],
            "critic_grad_norm": critic["grad_norm"],
            "actor_loss": actor["loss"],
            "actor_grad_norm": actor["grad_norm"],
            "entropy": -actor["log_prob"],
            "temperature": temperature,
            "q": critic["q"],
            "error": critic["error"],
        }

    def _target(self, state: Tensors, batch: Tensors, temperature: Tensor) -> Tensor:
        ops, following = self.learner.ops, members("next", batch)
        action, log_prob = _sample(
            self.policy.bind(ops, state), following, batch["next_noise"], training=False
        )
        first, second = self._values(self.critics.bind_target(ops, state), following, action)
        value = losses.soft_value(ops, first, second, log_prob, temperature)
        return losses.td_target(batch["reward"], batch["discount"], value)

    def _critic_loss(self, critics: Models, batch: Tensors, target: Tensor) -> tuple[Tensor, Tensors]:
        ops = self.learner.ops
        first, second = self._values(critics, members("inputs", batch), batch["action"], noise=batch)
        total = (losses.squared_error(first, target) + losses.squared_error(second, target)) * 0.5
        return losses.weighted(ops, total, batch.get("weight")), {"q": first, "error": ops.sqrt(total)}

    def _actor_loss(
        self, policy: Models, critics: Models, batch: Tensors, temperature: Tensor
    ) -> tuple[Tensor, Tensors]:
        ops, inputs = self.learner.ops, members("inputs", batch)
        action, log_prob = _sample(policy, inputs, batch["noise"], training=True)
        first, second = self._values(critics, inputs, action)
        value = losses.soft_value(ops, first, second, log_prob, temperature)
        return -ops.mean(value), {"log_prob": ops.mean(log_prob)}

    def _tune_temperature(self, state: Tensors, log_prob: Tensor, coefficients: Tensor) -> dict[str, Tensor]:
        ops, entropy = self.learner.ops, self.target_entropy
        if entropy is None:
            return {}

        def loss(weights: Sequence[Tensor]) -> tuple[Tensor, Tensors]:
            return losses.temperature_loss(weights[0][0], log_prob, entropy), {}

        gradient, _ = self.learner.gradient(loss, [state[self.temperature.name]])
        return self.temperature.step(ops, state, gradient, coefficients)[0]

    def _values(
        self, critics: Models, inputs: Tensors, action: Tensor, noise: Tensors | None = None
    ) -> list[Tensor]:
        """Each twin's value of `action`; in training mode if there is `noise`."""
        ops, values = self.learner.ops, []
        scaled = _scaled(ops, self.policy.models["model"].plan.actions, action)
        for twin in TWINS:
            own = members(f"{twin}.encoder", noise or {})
            features = critics[f"{twin}.encoder"]({**inputs, **own}, noise is not None)["features"]
            q = critics[f"{twin}.head"]({"obs": ops.concat([features, scaled])})["q_values"]
            values.append(ops.reshape(q, (-1,)))
        return values


def _sample(policy: Models, inputs: Tensors, noise: Tensor, training: bool) -> tuple[Tensor, Tensor]:
    model = policy["model"]
    action, log_prob = model.distribution(model(inputs, training)).sample_and_log_prob(noise=noise)
    layout = model.plan.actions
    if not all(map(_stays_in_bounds, model.plan.acting_head().factors.factors)):
        # The critics have only ever seen actions as the environment got them.
        values = zip(layout.fields, layout.flatten(action), strict=True)
        action = layout.nest([field.nearest(model.ops, x) for field, x in values])
    # The density is that of the action scaled to [-1, 1], so that no setting depends on the action's units.
    log_radius = float(np.log(action_scale(model.plan.actions)[1]).sum())
    return model.plan.actions.encode(model.ops, action, scale=False), log_prob + log_radius


def _stays_in_bounds(factor: Factor) -> bool:
    box: Any = factor.layout.space
    return factor.cls is SquashedGaussian and bool(bounded_components(box).all())


def _scaled(ops: Ops, actions: Layout, action: Tensor) -> Tensor:
    centre, radius = action_scale(actions)
    return (action - ops.asarray(centre)) / ops.asarray(radius)
