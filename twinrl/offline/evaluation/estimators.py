"""Importance sampling and doubly robust estimators of the discounted return per episode.

The functions share these arguments:

    episodes: The log's rewards and importance ratios.
    q: `[decisions]`: a value model's Q(s, a) of each logged action.
    v: `[decisions]`: its V(s), the mean of Q under the target policy.
    counts: `[resamples, episodes]`: how often each resample holds each episode. Ones give the estimate itself.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from twinrl.core.ops import Array
from twinrl.offline.evaluation.trajectories import Trajectories

_MIN_LOG_SCALE = -1e300
"""Stands in for a log scale of minus infinity, which would give a NaN when every weight is 0."""


def importance_sampling(episodes: Trajectories) -> Array:
    """Return `[episodes]`: the per-decision importance-sampled returns (Precup, Sutton and Singh, 2000)."""
    zeros = np.zeros(len(episodes.reward))
    return doubly_robust(episodes, q=zeros, v=zeros)


def doubly_robust(episodes: Trajectories, q: Array, v: Array) -> Array:
    """Return `[episodes]`: the sequential doubly robust returns (Jiang and Li, 2016)."""
    with np.errstate(over="ignore", invalid="ignore"):
        weight = np.exp(episodes.log_weight)
        previous_weight = episodes.previous(weight, initial=1.0)
        return episodes.returns(weight * (episodes.reward - q) + previous_weight * v)


def weighted_importance_sampling(episodes: Trajectories, counts: Array) -> Array:
    """Return `[resamples]`: per-decision importance sampling, with each step's weights scaled to sum to 1."""
    zeros = np.zeros(len(episodes.reward))
    return partial_returns(episodes, zeros, zeros, counts)[:, -1]


def partial_returns(episodes: Trajectories, q: Array, v: Array, counts: Array) -> Array:
    """Return the off-policy j-step returns of Thomas and Brunskill (2016), `[resamples, steps + 1]`.

    Column j is weighted doubly robust for the first j steps, and the value model from there on. So column 0 is
    the model alone, and the last column is the weighted doubly robust estimate.
    """
    counts = counts[:, episodes.by_length]
    td_errors = _discounted_td_errors(episodes, q, v)
    start_value = counts @ v[episodes.steps[0]] / counts.sum(axis=1)
    terms = [start_value]
    for rows, weights, normaliser in _weights_by_step(episodes, counts):
        running_counts = counts[:, : len(rows)]
        terms.append(running_counts @ (weights * td_errors[rows]) * normaliser)
    return np.cumsum(np.transpose(terms), axis=1)


def partial_return_shares(episodes: Trajectories, q: Array, v: Array, lengths: Sequence[int]) -> Array:
    """Return each episode's term in the j-step returns, for each j in `lengths`.

    The result is `[episodes, len(lengths)]`, in the order of `by_length`. Its columns sum to `partial_returns`.
    """
    num_episodes = len(episodes.lengths)
    td_errors = _discounted_td_errors(episodes, q, v)
    share = v[episodes.steps[0]] / num_episodes
    shares = [share.copy()] if 0 in lengths else []
    each_once = np.ones((1, num_episodes))
    for length, (rows, weights, normaliser) in enumerate(_weights_by_step(episodes, each_once), start=1):
        share[: len(rows)] += weights * normaliser * td_errors[rows]
        if length in lengths:
            shares.append(share.copy())
    return np.transpose(shares)


def effective_sample_size(episodes: Trajectories) -> float:
    """Return how many equally weighted episodes would be as informative as these (Kish, 1965)."""
    log_weights = episodes.log_weight[episodes.last]
    largest = log_weights.max()
    if not np.isfinite(largest):
        return 0.0
    weights = np.exp(log_weights - largest)
    return float(weights.sum() ** 2 / (weights**2).sum())


def _discounted_td_errors(episodes: Trajectories, q: Array, v: Array) -> Array:
    """Return `[decisions]`: `r - Q(s, a) + gamma * V(s')`, discounted from the episode's start."""
    next_value = np.append((episodes.cumulative_discount * v)[1:], 0.0)
    next_value[episodes.last] = 0.0
    return np.asarray(episodes.cumulative_discount * (episodes.reward - q) + next_value)


def _weights_by_step(episodes: Trajectories, counts: Array) -> Iterator[tuple[Array, Array, Array]]:
    """Yield the importance weights of each time step, for the weighted estimators.

    An episode that has ended keeps its last weight, which still counts in the total. To avoid overflow, the
    weights of one step are divided by a common scale, which the normaliser cancels.

    Args:
        episodes: The log's importance ratios.
        counts: `[resamples, episodes]`, with the episodes in the order of `by_length`.

    Yields:
        The step's decisions `[running]`, their scaled weights `[running]`, and the normaliser `[resamples]`: one
        over each resample's total weight, or 0 if that is 0.
    """
    # The total weight of the ended episodes is `ended_total * exp(ended_log_scale)`.
    ended_total = np.zeros(len(counts))
    ended_log_scale = -np.inf
    for step, rows in enumerate(episodes.steps):
        running = len(rows)
        log_weights = episodes.log_weight[rows]
        log_scale = max(log_weights.max(), ended_log_scale, _MIN_LOG_SCALE)
        weights = np.exp(log_weights - log_scale)
        total = counts[:, :running] @ weights + ended_total * np.exp(ended_log_scale - log_scale)
        normaliser = np.divide(1.0, total, out=np.zeros(len(total)), where=total > 1e-300)
        yield rows, weights, normaliser

        continuing = len(episodes.steps[step + 1]) if step + 1 < len(episodes.steps) else running
        if continuing < running:
            ending_log_weights = log_weights[continuing:]
            log_scale = max(ending_log_weights.max(), ended_log_scale, _MIN_LOG_SCALE)
            ending_total = counts[:, continuing:running] @ np.exp(ending_log_weights - log_scale)
            ended_total = ended_total * np.exp(ended_log_scale - log_scale) + ending_total
            ended_log_scale = log_scale
