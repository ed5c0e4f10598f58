"""Losses and targets. Each gives one value for each row, so that the caller can weight the rows."""

import numpy as np

from twinrl.core.ops import Array, Ops, Tensor


def generalized_advantages(
    rewards: Array, values: Array, next_values: Array, discounts: Array, ends: Array, gae_lambda: float
) -> Array:
    """GAE (Schulman et al., 2016) over arrays `[time, ...]`.

    `discounts` is 0 at a true end. `ends` also marks time limits, where `next_values` is the value of the
    final observation: the step bootstraps, and nothing flows back from the next episode.
    """
    advantages: Array = rewards + discounts * next_values - values
    carried = np.where(ends, 0, discounts * gae_lambda)
    for time in range(len(advantages) - 2, -1, -1):
        advantages[time] += carried[time] * advantages[time + 1]
    return advantages


def clipped_surrogate(ops: Ops, ratio: Tensor, advantage: Tensor, clip_range: Tensor) -> Tensor:
    """PPO's policy loss (Schulman et al., 2017): `-min(ratio * A, clip(ratio) * A)`.

    That minimum caps the gain over a ratio of 1 at `clip_range * |A|`, which takes fewer operations.
    """
    gain, cap = (ratio - 1) * advantage, clip_range * ops.abs(advantage)
    return -advantage - ops.where(gain > cap, cap, gain)


def squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    error = prediction - target
    return error * error


def clipped_value_error(ops: Ops, value: Tensor, old_value: Tensor, target: Tensor, limit: float) -> Tensor:
    """The squared error of a value that may move at most `limit` from `old_value`."""
    return squared_error(old_value + ops.clip(value - old_value, -limit, limit), target)


def huber(ops: Ops, error: Tensor) -> Tensor:
    """`error ** 2 / 2` up to 1, and linear beyond."""
    slope = ops.clip(ops.stop_gradient(error), -1.0, 1.0)
    # With the slope held constant this has the loss's value and its gradient, and a short backward pass.
    return slope * (error - slope * 0.5)


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """`discount` is 0 at a true end, and `gamma ** steps` otherwise: at a time limit too."""
    return reward + discount * next_value


def project_distribution(ops: Ops, support: Array, returns: Tensor, probabilities: Tensor) -> Tensor:
    """Move the mass at `returns [..., M]` to the nearest of the evenly spaced atoms `support [N]`.

    This is the projection of C51 (Bellemare et al., 2017). Returns beyond the support go to its ends.
    """
    low, high, count = float(support[0]), float(support[-1]), len(support)
    places = ops.clip((returns - low) * ((count - 1) / (high - low)), 0.0, count - 1.0)
    shares = ops.relu(1 - ops.abs(places[..., None] - ops.cast(ops.arange(count))))
    return (probabilities[..., None, :] @ shares)[..., 0, :]


def cross_entropy(ops: Ops, target: Tensor, logits: Tensor) -> Tensor:
    return -ops.sum(target * ops.log_softmax(logits), -1)


def conservative_penalty(ops: Ops, q_values: Tensor, action: Tensor) -> Tensor:
    """CQL (Kumar et al., 2020): `logsumexp(Q) - Q[action]`. Masked actions add nothing."""
    return -ops.pick(ops.log_softmax(q_values), action)


def soft_value(ops: Ops, first_q: Tensor, second_q: Tensor, log_prob: Tensor, temperature: Tensor) -> Tensor:
    """SAC's value of a sampled action (Haarnoja et al., 2018). Its negative is the actor's loss."""
    return ops.minimum(first_q, second_q) - temperature * log_prob


def temperature_loss(log_temperature: Tensor, log_prob: Tensor, target_entropy: float) -> Tensor:
    """Raises SAC's temperature while the policy's entropy is below the target."""
    return -log_temperature * (log_prob + target_entropy)


def surprise(ops: Ops, predicted: Tensor, actual: Tensor) -> Tensor:
    """Curiosity's forward loss (Pathak et al., 2017): `0.5 * |predicted - actual| ** 2`."""
    return ops.sum(squared_error(predicted, actual), -1) * 0.5


def curiosity_loss(inverse: Tensor, forward: Tensor, beta: float) -> Tensor:
    return inverse * (1 - beta) + forward * beta


def weighted(ops: Ops, rows: Tensor, weight: Tensor | None) -> Tensor:
    """The sum of `rows` with each one's share as its `weight`; with no weights, their mean."""
    return ops.mean(rows) if weight is None else ops.sum(rows * weight)
