"""MAGIC: the blend of partial returns with the least estimated squared error (Thomas and Brunskill, 2016)."""

import numpy as np

from twinrl.core.ops import Array

_RETURNS = 10


def return_lengths(horizon: int) -> list[int]:
    """The numbers of importance-sampled steps to blend: none, all, and a geometric series between."""
    return sorted({0, *np.geomspace(1, horizon, _RETURNS).round().astype(int).tolist()})


def covariance(shares: Array) -> Array:
    """Of the partial returns, from each episode's share `[episodes, returns]` of them."""
    return np.atleast_2d(np.cov(shares, rowvar=False) * len(shares))


def blend(returns: Array, spread: Array, low: float, high: float) -> float:
    """A return's bias is taken as its distance from `[low, high]`, an interval for weighted doubly robust."""
    bias = np.maximum(low - returns, 0.0) + np.maximum(returns - high, 0.0)
    return float(least_on_simplex(spread + np.outer(bias, bias)) @ returns)


def least_on_simplex(matrix: Array) -> Array:
    """The `x >= 0` with sum 1 that minimises `x @ matrix @ x`, by Wolfe's (1976) active-set method."""
    size = len(matrix)
    matrix = matrix / max(np.abs(matrix).max(), 1e-300) + 1e-12 * np.eye(size)
    x = np.eye(size)[matrix.diagonal().argmin()]
    for _ in range(4 * size):
        slope = matrix @ x
        if slope.min() >= (x @ slope) * (1 - 1e-9):
            break
        active = x > 0
        active[slope.argmin()] = True
        while True:
            goal = np.zeros(size)
            goal[active] = np.linalg.solve(matrix[active][:, active] + 1.0, np.ones(active.sum()))
            goal /= goal.sum()
            blocking = np.flatnonzero(goal < 0)
            if not len(blocking):
                break
            reach = x[blocking] / (x[blocking] - goal[blocking])
            x = x + reach.min() * (goal - x)
            active[blocking[reach.argmin()]] = False
        x = goal
    return np.asarray(x)
