"""The evaluator's own model of the target policy's action values: linear, in a basis of states and actions.

Q(s, a) is `basis(s) @ weights @ embedding(a)`. The fit is a ridge regression, so it needs no framework, no
tuning and no seed, and the influence of each episode on it has a closed form.

The penalty that best predicts single values shrinks the differences between actions, and so draws any policy's
value towards the logging policy's. A mean over many states averages the noise away, but keeps that bias. So
there are two penalties: the predictive one, and a light one for the fits whose mean is the estimate.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from twinrl.core.ops import Array
from twinrl.logs import parts
from twinrl.offline.evaluation.trajectories import Trajectories

_CHUNK = 4096
_PENALTIES = 10.0 ** np.arange(-3.0, 6.5, 0.5)
_MAX_ITERATIONS = 2000
_DECISIONS_PER_FREEDOM = 4
"""The light penalty leaves a fit at most one degree of freedom for this many decisions."""


@dataclass(frozen=True)
class Design:
    """The regression's inputs. A decision's features are the outer product of its basis and an embedding."""

    basis: Array
    """`[decisions, basis]`: the state's features. The first is the constant 1."""
    logged: Array
    """`[decisions, embedding]`: the logged action's embedding. Its first entry is the constant 1."""
    expected: Array
    """`[decisions, embedding]`: the mean embedding under the target policy."""

    def values(self, weights: Array) -> tuple[Array, Array]:
        """Return Q of each logged action and V of each state, both `[decisions]`, for `[basis * embedding]` weights."""
        matrix = weights.reshape(self.basis.shape[1], -1)
        scores = (matrix.T @ self.basis.T).T
        q = np.einsum("ij,ij->i", scores, self.logged)
        v = np.einsum("ij,ij->i", scores, self.expected)
        return q, v

    def project(self, targets: Array) -> Array:
        """Return `features.T @ targets`, `[basis * embedding]`, without forming the features."""
        return np.asarray((self.logged.T * targets) @ self.basis).T.ravel()


@dataclass(frozen=True)
class Fit:
    """A fitted value function, whose values are kept from `low` to `high`."""

    weights: Array
    """`[basis * embedding]`."""
    jacobian: Array
    """The derivative of the equations that the fit solves, with respect to `weights`."""
    low: float
    high: float

    def values(self, design: Design) -> tuple[Array, Array]:
        """Return Q of each logged action and V of each state, both `[decisions]`."""
        q, v = design.values(self.weights)
        return q.clip(self.low, self.high), v.clip(self.low, self.high)


class _Penalties(NamedTuple):
    predictive: float
    light: float
    fitted_noise: float
    """The share of the targets' noise that a fit with the light penalty reproduces."""


class ValueModel:
    """Fits the target policy's action values. No value is bootstrapped past an episode's last decision.

    Args:
        episodes: The rewards and discounts.
        design: The features of the same decisions.
    """

    def __init__(self, episodes: Trajectories, design: Design) -> None:
        self._episodes = episodes
        self._design = design
        self._discount = episodes.discount.copy()
        self._discount[episodes.last] = 0.0
        self._low, self._high = episodes.value_bounds()
        self._gram = self._gram_matrix()
        self._transition = self._transition_matrix(self._discount)
        self._penalties = self._choose_penalties()

    def direct(self) -> Fit:
        """Fit a linear model of the reward and of the next state's features, and solve it exactly, as LSTD does."""
        system = self._ridge(self._penalties.light) - self._transition
        weights = _solve(system, self._design.project(self._episodes.reward))
        return Fit(weights, system, self._low, self._high)

    def fitted_q(self, predictive: bool = False) -> Fit:
        """Regress on the TD targets until they settle: fitted Q evaluation (Le, Voloshin and Yue, 2019).

        Next values are clipped to what the rewards allow, so unlike `direct` it cannot diverge.

        Args:
            predictive: Use the penalty that best predicts single values, and not the light one.
        """
        ridge = self._ridge(self._penalties.predictive if predictive else self._penalties.light)
        inverse = np.linalg.inv(ridge)
        iterations = min(50 + 2 * int(self._episodes.lengths.max()), _MAX_ITERATIONS)
        targets = self._episodes.reward
        for _ in range(iterations):
            weights = inverse @ self._design.project(targets)
            previous_targets = targets
            targets = self._td_targets(weights)
            if np.abs(targets - previous_targets).mean() <= 1e-5 * np.abs(targets).mean():
                break

        # A clipped next value does not depend on the weights, so its transition leaves the derivative.
        _, v = self._design.values(weights)
        next_v = np.roll(v, -1)
        is_clipped = (next_v < self._low) | (next_v > self._high)
        jacobian = ridge - self._transition + self._transition_matrix(self._discount * is_clipped)
        return Fit(weights, jacobian, self._low, self._high)

    def influences(self, fit: Fit, gradient: Array) -> Array:
        """Return `[episodes]`: how far `gradient @ fit.weights` moves if an episode counts once more in the fit."""
        q, _ = self._design.values(fit.weights)
        leverage, _ = self._design.values(_solve(fit.jacobian.T, gradient))
        # A fit's errors on its own data are smaller than on new data, by the share of the noise that it fits.
        errors = (self._td_targets(fit.weights) - q) / (1 - self._penalties.fitted_noise)
        return np.asarray(np.add.reduceat(leverage * errors, self._episodes.starts[:-1]))

    def _td_targets(self, weights: Array) -> Array:
        _, v = self._design.values(weights)
        next_v = np.roll(v.clip(self._low, self._high), -1)
        return np.asarray(self._episodes.reward + self._discount * next_v)

    def _gram_matrix(self) -> Array:
        """Return `features.T @ features`."""
        design = self._design
        total = self._zero_matrix()
        for rows in parts.chunks(np.arange(len(design.basis)), _CHUNK):
            features = _outer(design.basis[rows], design.logged[rows])
            total += features.T @ features
        return total

    def _transition_matrix(self, discount: Array) -> Array:
        """Return `features.T @ (discount * next_features)`, where the target policy takes the next action."""
        design = self._design
        total = self._zero_matrix()
        for rows in parts.chunks(np.flatnonzero(discount), _CHUNK):
            features = _outer(design.basis[rows], design.logged[rows])
            next_features = _outer(design.basis[rows + 1], design.expected[rows + 1] * discount[rows, None])
            total += features.T @ next_features
        return total

    def _zero_matrix(self) -> Array:
        num_weights = self._design.basis.shape[1] * self._design.logged.shape[1]
        return np.zeros((num_weights, num_weights))

    def _ridge(self, penalty: float) -> Array:
        """Return the Gram matrix plus the penalty. The constant has none, so the fit's errors average zero."""
        diagonal = np.full(len(self._gram), penalty)
        diagonal[0] = 0.0
        return np.asarray(self._gram + np.diag(diagonal))

    def _choose_penalties(self) -> _Penalties:
        """Choose among `_PENALTIES` by generalised cross-validation, on the TD targets of a first rough fit."""
        rough_system = self._ridge(1.0) - self._transition
        targets = self._td_targets(_solve(rough_system, self._design.project(self._episodes.reward)))
        count = len(targets)

        # Centring takes the constant out. In the eigenbasis of the rest, every penalty's fit has a closed form.
        targets = targets - targets.mean()
        feature_means = self._gram[0, 1:] / count
        centred_gram = self._gram[1:, 1:] - count * np.outer(feature_means, feature_means)
        eigenvalues, eigenvectors = np.linalg.eigh(centred_gram)
        eigenvalues = eigenvalues.clip(0.0)
        squared_projections = (eigenvectors.T @ self._design.project(targets)[1:]) ** 2
        inverse = 1 / (eigenvalues + _PENALTIES[:, None])  # [penalties, weights]
        explained = (squared_projections * inverse * (2 - eigenvalues * inverse)).sum(axis=1)
        squared_error = targets @ targets - explained
        freedom = (eigenvalues * inverse).sum(axis=1)

        # Counting each degree of freedom 1.4 times guards against too small a penalty (Kim and Gu, 2004).
        scores = np.maximum(squared_error, 1e-12) / np.maximum(count - 1 - 1.4 * freedom, 1e-9) ** 2
        best = int(np.argmin(scores))
        # A penalty above 1, the weight of one decision, biases the fit. Far below, rare actions' values run wild.
        least_penalty = min(1.0, _PENALTIES[best] / 101)
        too_light = (freedom * _DECISIONS_PER_FREEDOM > count) | (least_penalty > _PENALTIES)
        light = min(best, int(too_light.sum()))
        return _Penalties(_PENALTIES[best], _PENALTIES[light], fitted_noise=freedom[light] / count)


def _outer(basis: Array, embedding: Array) -> Array:
    """Return the features `[B, basis * embedding]` of each row."""
    return np.asarray(basis[:, :, None] * embedding[:, None, :]).reshape(len(basis), -1)


def _solve(matrix: Array, vector: Array) -> Array:
    """Solve `matrix @ x = vector`, by least squares if the matrix is singular."""
    try:
        return np.linalg.solve(matrix, vector)
    except np.linalg.LinAlgError:
        return np.asarray(np.linalg.lstsq(matrix, vector)[0])
