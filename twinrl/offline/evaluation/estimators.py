"""Importance sampling and doubly robust estimators of the discounted return per episode.

`q` is a value model's estimate for each logged action, and `v` its mean under the target policy.
`counts [resamples, episodes]` says how often each resample holds each episode; ones give the estimate itself.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from twinrl.core.ops import Array
from twinrl.offline.evaluation.trajectories import Trajectories


def importance_sampling(episodes: Trajectories) -> Array:
    """Each episode's per-decision importance-sampled return (Precup, Sutton and Singh, 2000)."""
    nothing = np.zeros(len(episodes.reward))
    return doubly_robust(episodes, nothing, nothing)


def doubly_robust(episodes: Trajectories, q: Array, v: Array) -> Array:
    """Each episode's sequential doubly robust return (Jiang and Li, 2016)."""
    with np.errstate(over="ignore", invalid="ignore"):
        weight = np.exp(episodes.log_weight)
        return episodes.totals(weight * (episodes.reward - q) + episodes.before(weight, 1.0) * v)


def effective_sample_size(episodes: Trajectories) -> float:
    """How many equally weighted episodes would be as informative (Kish, 1965)."""
    weights = _scaled(episodes.log_weight[episodes.starts[1:] - 1])
    return float(weights.sum() ** 2 / (weights**2).sum()) if weights.any() else 0.0


def _scaled(log_weights: Array) -> Array:
    top = log_weights.max()
    return np.exp(log_weights - top) if np.isfinite(top) else np.zeros(len(log_weights))


def _normalised(episodes: Trajectories, counts: Array) -> Iterator[tuple[Array, Array, Array]]:
    """For each step: its decisions, their weights on some scale, and one over each resample's total weight.

    An episode that is over keeps its last weight, and still counts in the total.
    """
    over, over_top = np.zeros(len(counts)), -np.inf
    for step, rows in enumerate(episodes.steps):
        logs = episodes.log_weight[rows]
        top = max(logs.max(), over_top, -1e300)
        weights = np.exp(logs - top)
        total = counts[:, : len(rows)] @ weights + over * np.exp(over_top - top)
        yield rows, weights, np.divide(1.0, total, out=np.zeros(len(total)), where=total > 1e-300)
        running = len(episodes.steps[step + 1]) if step + 1 < len(episodes.steps) else len(rows)
        if running < len(rows):
            new_top = max(logs[running:].max(), over_top, -1e300)
            ending = counts[:, running : len(rows)] @ np.exp(logs[running:] - new_top)
            over, over_top = over * np.exp(over_top - new_top) + ending, new_top


def _step_terms(episodes: Trajectories, q: Array, v: Array) -> tuple[Array, Array]:
    """What a decision's weight multiplies: its own error, and the model's value of the next state."""
    onward = np.append((episodes.worth * v)[1:], 0.0)
    onward[episodes.starts[1:] - 1] = 0.0
    return episodes.worth * (episodes.reward - q), onward


def partial_returns(episodes: Trajectories, q: Array, v: Array, counts: Array) -> Array:
    """`[resamples, steps + 1]`: weighted doubly robust for the first j steps, and the model from there on.

    Column 0 is the model alone, and the last is weighted doubly robust (Thomas and Brunskill, 2016).
    """
    counts = counts[:, episodes.by_length]
    error, onward = _step_terms(episodes, q, v)
    terms = [counts @ v[episodes.steps[0]] / counts.sum(axis=1)]
    for rows, weights, scale in _normalised(episodes, counts):
        terms.append(counts[:, : len(rows)] @ (weights * (error[rows] + onward[rows])) * scale)
    return np.cumsum(np.transpose(terms), axis=1)


def weighted_importance_sampling(episodes: Trajectories, counts: Array) -> Array:
    """Per-decision importance sampling, with each step's weights scaled to sum to one."""
    nothing = np.zeros(len(episodes.reward))
    return partial_returns(episodes, nothing, nothing, counts)[:, -1]


def partial_return_shares(episodes: Trajectories, q: Array, v: Array, lengths: Sequence[int]) -> Array:
    """`[episodes, len(lengths)]`: each episode's part of `partial_returns`, in the order of `by_length`."""
    count = len(episodes.lengths)
    error, onward = _step_terms(episodes, q, v)
    share = v[episodes.steps[0]] / count
    shares = [share.copy()] if 0 in lengths else []
    for step, (rows, weights, scale) in enumerate(_normalised(episodes, np.ones((1, count))), 1):
        share[: len(rows)] += weights * scale * (error[rows] + onward[rows])
        if step in lengths:
            shares.append(share.copy())
    return np.transpose(shares)
