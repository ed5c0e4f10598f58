"""The evaluator's own model of the target policy's action values: linear, in a basis of states and actions.

Q(s, a) is `basis(s) @ weights @ embedding(a)`. The fit is a ridge regression, so it needs no framework, no
tuning and no luck, and the pull of each episode on it has a closed form.

The penalty that predicts single values best shrinks the differences between actions, and so draws any policy's
value towards the logging policy's. A mean over many states averages noise away but keeps that bias. So there
are two penalties: the best predictor's, and a light one for fits whose mean is the estimate.
"""

from dataclasses import dataclass

import numpy as np

from twinrl.core.ops import Array
from twinrl.offline.evaluation.trajectories import Trajectories

_CHUNK = 4096
_PENALTIES = 10.0 ** np.arange(-3.0, 6.5, 0.5)
_MAX_SWEEPS = 2000
_DECISIONS_A_FREEDOM = 4
"""The light penalty leaves a fit one degree of freedom for this many decisions, at most."""


@dataclass(frozen=True)
class Design:
    """One row a decision. The first entry of a basis and of an embedding is the constant 1."""

    basis: Array
    logged: Array
    """The logged action's embedding."""
    expected: Array
    """The mean embedding under the target policy."""

    def values(self, weights: Array) -> tuple[Array, Array]:
        """Q of each logged action, and V of each state."""
        scores = (weights.reshape(self.basis.shape[1], -1).T @ self.basis.T).T
        return np.einsum("ij,ij->i", scores, self.logged), np.einsum("ij,ij->i", scores, self.expected)

    def project(self, targets: Array) -> Array:
        return np.asarray((self.logged.T * targets) @ self.basis).T.ravel()


@dataclass(frozen=True)
class Fit:
    weights: Array
    system: Array
    """The derivative of the fit's equations with respect to `weights`."""
    low: float
    high: float

    def values(self, design: Design) -> tuple[Array, Array]:
        q, v = design.values(self.weights)
        return q.clip(self.low, self.high), v.clip(self.low, self.high)


def _outer(basis: Array, embedding: Array) -> Array:
    return np.asarray(basis[:, :, None] * embedding[:, None, :]).reshape(len(basis), -1)


class ValueModel:
    """Fits to `episodes`, each of which ends where the log's does."""

    def __init__(self, episodes: Trajectories, design: Design) -> None:
        self._episodes, self._design = episodes, design
        self._onward = episodes.discount.copy()
        self._onward[episodes.starts[1:] - 1] = 0.0
        self._low, self._high = episodes.bounds()
        self._gram = self._moments(None)
        self._flow = self._moments(self._onward)
        self._predictive, self._light, self._absorbed = self._choose_penalties()

    def _moments(self, discounts: Array | None) -> Array:
        """Each decision's features times its own; or, given `discounts`, times the next decision's."""
        design = self._design
        rows = np.arange(len(design.basis)) if discounts is None else np.flatnonzero(discounts)
        total = np.zeros((design.basis.shape[1] * design.logged.shape[1],) * 2)
        for chunk in np.array_split(rows, len(rows) // _CHUNK + 1) if len(rows) else ():
            here = _outer(design.basis[chunk], design.logged[chunk])
            if discounts is None:
                total += here.T @ here
            else:
                total += here.T @ _outer(
                    design.basis[chunk + 1], design.expected[chunk + 1] * discounts[chunk, None]
                )
        return total

    def _targets(self, weights: Array) -> Array:
        v = self._design.values(weights)[1].clip(self._low, self._high)
        return np.asarray(self._episodes.reward + self._onward * np.roll(v, -1))

    def _penalised(self, penalty: float) -> Array:
        """The constant is not penalised, so the fit's errors always average zero."""
        return np.asarray(self._gram + np.diag([0.0, *[penalty] * (len(self._gram) - 1)]))

    def _choose_penalties(self) -> tuple[float, float, float]:
        """That of generalised cross-validation, the light one, and the share of the noise that the latter fits."""
        rewards = self._design.project(self._episodes.reward)
        targets = self._targets(_solve(self._penalised(1.0) - self._flow, rewards))
        targets, count, means = targets - targets.mean(), len(targets), self._gram[0, 1:] / len(targets)
        spectrum, directions = np.linalg.eigh(self._gram[1:, 1:] - count * np.outer(means, means))
        spectrum, along = spectrum.clip(0.0), (directions.T @ self._design.project(targets)[1:]) ** 2
        shrink = 1 / (spectrum + _PENALTIES[:, None])
        error = targets @ targets - (along * shrink * (2 - spectrum * shrink)).sum(axis=1)
        freedom = (spectrum * shrink).sum(axis=1)
        # Counting each degree of freedom 1.4 times guards against too small a penalty (Kim and Gu, 2004).
        best = np.argmin(np.maximum(error, 1e-12) / np.maximum(count - 1 - 1.4 * freedom, 1e-9) ** 2)
        # Beyond what one decision weighs, a penalty biases. Far below that, rare actions' values run wild.
        enough = (freedom * _DECISIONS_A_FREEDOM <= count) & (min(1.0, _PENALTIES[best] / 101) <= _PENALTIES)
        light = min(int(best), int((~enough).sum()))
        return _PENALTIES[best], _PENALTIES[light], freedom[light] / count

    def direct(self) -> Fit:
        """Fit a linear model of the reward and of the next state's features, and solve it exactly."""
        system = self._penalised(self._light) - self._flow
        return Fit(_solve(system, self._design.project(self._episodes.reward)), system, self._low, self._high)

    def fitted_q(self, predictive: bool = False) -> Fit:
        """Regress on reward plus discounted next value, again and again (Le, Voloshin and Yue, 2019).

        Next values are held within what the rewards allow, so unlike `direct` it cannot run away.
        """
        ridge = self._penalised(self._predictive if predictive else self._light)
        inverse = np.linalg.inv(ridge)
        weights, targets = np.zeros(len(inverse)), self._episodes.reward
        for _ in range(min(50 + 2 * int(self._episodes.lengths.max()), _MAX_SWEEPS)):
            weights = inverse @ self._design.project(targets)
            previous, targets = targets, self._targets(weights)
            if np.abs(targets - previous).mean() <= 1e-5 * np.abs(targets).mean():
                break
        v = np.roll(self._design.values(weights)[1], -1)
        held = self._onward * ((v < self._low) | (v > self._high))
        return Fit(weights, ridge - self._flow + self._moments(held), self._low, self._high)

    def pulls(self, fit: Fit, gradient: Array) -> Array:
        """How far `gradient @ weights` moves when each episode is counted once more in the fit."""
        q = self._design.values(fit.weights)[0]
        leverage = self._design.values(_solve(fit.system.T, gradient))[0]
        # A fit's errors on its own data are smaller than on new data, by the share that it has absorbed.
        errors = (self._targets(fit.weights) - q) / (1 - self._absorbed)
        return np.asarray(np.add.reduceat(leverage * errors, self._episodes.starts[:-1]))


def _solve(matrix: Array, vector: Array) -> Array:
    try:
        return np.linalg.solve(matrix, vector)
    except np.linalg.LinAlgError:
        return np.asarray(np.linalg.lstsq(matrix, vector)[0])
