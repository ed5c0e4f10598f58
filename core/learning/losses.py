"""Losses and targets. Each gives one value for each row, so that the caller can weight the rows.

`[...]` stands for the batch's leading axes: `[B]`, or `[B, T]` with memory.
"""

import numpy as np

from twinrl.core.errors import InputError
from twinrl.core.ops import Array, Ops, Tensor


def generalized_advantages(
    rewards: Array, values: Array, next_values: Array, discounts: Array, ends: Array, gae_lambda: float
) -> Array:
    """Generalised advantage estimation (Schulman et al., 2016), in NumPy. All arrays are `[time, ...]`.

    Args:
        rewards: The reward of each step.
        values: V(s) before each step.
        next_values: V(s') after it. At a time limit, that is the value of the final observation.
        discounts: Gamma, or 0 where the episode truly ends.
        ends: True where an episode ends for any reason, so that nothing flows back from the next one.
        gae_lambda: From 0, which gives one-step errors, to 1, which gives whole returns.
    """
    td_errors: Array = rewards + discounts * next_values - values
    decay = np.where(ends, 0, discounts * gae_lambda)
    advantages = td_errors.copy()
    for time in reversed(range(len(advantages) - 1)):
        advantages[time] += decay[time] * advantages[time + 1]
    return advantages


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """Return the temporal-difference target `[...]`.

    Args:
        reward: The reward, or the discounted sum of several, `[...]`.
        discount: `gamma ** steps`, also at a time limit; 0 where the episode truly ends. `[...]`.
        next_value: The value of the state that was reached, `[...]`.
    """
    return reward + discount * next_value


def squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    """Return `(prediction - target) ** 2`, element by element. The two must have the same number of axes."""
    shapes = [tuple(getattr(x, "shape", ())) for x in (prediction, target)]
    if all(shapes) and len(shapes[0]) != len(shapes[1]):  # `[B, 1]` less `[B]` would silently be `[B, B]`.
        raise InputError(
            f"squared_error needs equally many axes, but got the shapes {shapes[0]} and {shapes[1]}."
        )
    error = prediction - target
    return error * error


def huber(ops: Ops, error: Tensor) -> Tensor:
    """Return Huber's loss, element by element: quadratic up to an error of 1, and linear beyond."""
    size = ops.abs(error)
    return ops.where(size <= 1, 0.5 * error * error, size - 0.5)


def expectile_loss(ops: Ops, error: Tensor, expectile: float) -> Tensor:
    """Return the asymmetric squared error of IQL (Kostrikov et al., 2022), element by element.

    Args:
        error: The target less the prediction.
        expectile: The weight of a positive error; a negative one gets the rest of 1. Above 0.5, the prediction
            leans towards the largest targets.
    """
    squared = error * error
    return ops.where(error > 0, expectile * squared, (1 - expectile) * squared)


def cross_entropy(ops: Ops, target: Tensor, logits: Tensor) -> Tensor:
    """Return the cross-entropy `[...]` of `softmax(logits)` under the probabilities `target`, both `[..., N]`."""
    return -ops.sum(target * ops.log_softmax(logits), -1)


def project_distribution(ops: Ops, support: Array, returns: Tensor, probabilities: Tensor) -> Tensor:
    """Share each return's mass between its two nearest atoms, as C51 does (Bellemare et al., 2017).

    Args:
        support: The atoms' values `[N]`, evenly spaced. Returns beyond them go to the ends.
        returns: Where the mass is, `[..., M]`.
        probabilities: The mass at each return, `[..., M]`.

    Returns:
        The mass at each atom, `[..., N]`.
    """
    low, high = float(support[0]), float(support[-1])
    count = len(support)
    atoms_per_unit = (count - 1) / (high - low)
    positions = ops.clip((returns - low) * atoms_per_unit, 0.0, count - 1.0)
    distances = ops.abs(positions[..., None] - ops.cast(ops.arange(count)))
    shares = ops.relu(1 - distances)
    return (probabilities[..., None, :] @ shares)[..., 0, :]


def weighted_mean(ops: Ops, rows: Tensor, weight: Tensor | None) -> Tensor:
    """Return the scalar mean of `rows [...]`, in which each has its `weight [...]` as its share; or an equal one."""
    return ops.mean(rows) if weight is None else ops.sum(rows * weight)


def quantile_huber(ops: Ops, quantiles: Tensor, fractions: Tensor, targets: Tensor) -> Tensor:
    """Return the quantile Huber loss `[...]` (Dabney et al., 2018): summed over quantiles, averaged over targets.

    Args:
        quantiles: The estimates, `[..., N]`.
        fractions: The share of the distribution that should lie below each, `[N]` or `[..., N]`.
        targets: Equally likely values of the distribution, `[..., M]`.
    """
    errors = targets[..., None, :] - quantiles[..., None]
    weights = ops.abs(fractions[..., None] - ops.cast(errors < 0))
    return ops.sum(ops.mean(weights * huber(ops, errors), -1), -1)
