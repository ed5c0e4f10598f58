"""Score each episode with value models that were fitted on other episodes."""

from dataclasses import dataclass

import numpy as np

from twinrl.core.ops import Array
from twinrl.logs.log import Log
from twinrl.offline.evaluation.basis import Basis, state_basis
from twinrl.offline.evaluation.trajectories import Trajectories
from twinrl.offline.evaluation.value_model import Design, ValueModel

_MAX_FITTED = 30_000
"""A value model is fitted on about this many decisions at most: far more than it has weights."""
_CHUNK = 8192


@dataclass(frozen=True)
class ModelValues:
    q: Array
    v: Array
    """For each decision, from the fitted Q evaluation that predicts single values best."""
    blended: Array
    """`[2, decisions]`: the same from that of `fqe`. MAGIC keeps some of its model's bias, so it takes these."""
    starts: dict[str, Array]
    """For `dm` and `fqe`: each episode's estimated value at its start."""
    pulls: dict[str, Array]
    """And how far it moves the other episodes' summed values, through the fit."""
    bounds: tuple[float, float]
    """The least and the most that the log's rewards allow."""


def trajectories(log: Log, gamma: float, ratio: Array | None = None) -> Trajectories:
    decisions = log.decisions
    return Trajectories(decisions.starts, decisions.reward, gamma**decisions.time_diff, ratio)


def cross_fit(log: Log, embed: Basis, expected: Array, gamma: float, rng: np.random.Generator) -> ModelValues:
    """Split the episodes in two, and score each half with the models of the other.

    Args:
        embed: the embedding of actions.
        expected: `[decisions, embedding]`, the mean embedding under the target policy.
    """
    designer = _Designer(log, embed, expected, rng)
    count = len(log.lengths)
    (q, v), blended = np.zeros((2, 2, len(log.decisions.reward)))
    starts = {name: np.zeros(count) for name in ("dm", "fqe")}
    pulls = {name: np.zeros(count) for name in starts}
    halves = np.array_split(rng.permutation(count), 2)
    for fitted, scored in (halves, halves[::-1]):
        fitted = fitted[: np.searchsorted(log.lengths[fitted].cumsum(), _MAX_FITTED) + 1]
        model = ValueModel(trajectories(log.select(fitted), gamma), designer(log.decisions_of(fitted)))
        fits = {"dm": model.direct(), "fqe": model.fitted_q()}
        predictor = model.fitted_q(predictive=True)
        for rows in _chunks(log.decisions_of(scored)):
            design = designer(rows)
            q[rows], v[rows] = predictor.values(design)
            blended[:, rows] = fits["fqe"].values(design)
        gradient: Array | float = 0.0
        for episodes in _chunks(scored):
            first = designer(log.decisions.starts[episodes])
            gradient = gradient + (first.basis.T @ first.expected).ravel()
            for name, fit in fits.items():
                # Not held within bounds one by one: cutting off noise on one side would bias their mean.
                starts[name][episodes] = first.values(fit.weights)[1]
        for name, fit in fits.items():
            pull = model.pulls(fit, np.asarray(gradient))
            pulls[name][fitted] = pull - pull.mean()
    return ModelValues(q, v, blended, starts, pulls, trajectories(log, gamma).bounds())


def _chunks(indices: Array) -> list[Array]:
    return np.array_split(indices, len(indices) // _CHUNK + 1)


class _Designer:
    def __init__(self, log: Log, embed: Basis, expected: Array, rng: np.random.Generator) -> None:
        self._log = log
        self._embed = embed
        self._expected = expected
        self._basis = state_basis(log, self._logged(log.decisions.state[:1]).shape[1], rng)

    def _logged(self, states: Array) -> Array:
        choices = self._log.choices
        return self._embed(choices.taken[states] if choices.vectors is None else choices.vectors[states])

    def __call__(self, rows: Array) -> Design:
        return Design(self._basis(rows), self._logged(self._log.decisions.state[rows]), self._expected[rows])
