"""Score each episode with value models that were fitted on other episodes."""

from dataclasses import dataclass

import numpy as np

from twinrl.core.ops import Array
from twinrl.logs import parts, scratch
from twinrl.logs.log import Log
from twinrl.offline.evaluation.basis import Basis, state_basis
from twinrl.offline.evaluation.trajectories import Trajectories
from twinrl.offline.evaluation.value_model import Design, ValueModel

_MAX_FITTED = 30_000
"""A value model is fitted on about this many decisions at most: far more than it has weights."""
_CHUNK = 8192


@dataclass(frozen=True)
class ModelValues:
    """What the value models say of a log. Each value comes from a model that was not fitted to its episode."""

    q: Array
    """`[decisions]`: Q of the logged action, from the fitted Q evaluation that best predicts single values."""
    v: Array
    """`[decisions]`: V of the state, from the same fit."""
    fqe_q: Array
    """`[decisions]`: as `q`, from the less biased fit of `fqe`. MAGIC takes it, since it keeps some model bias."""
    fqe_v: Array
    start_values: dict[str, Array]
    """For `dm` and `fqe`, `[episodes]`: the value of each episode's first state."""
    influences: dict[str, Array]
    """For the same, `[episodes]`: how far each episode, through the fit, moves the sum of the others' values."""
    bounds: tuple[float, float]
    """The least and the greatest value that the log's rewards allow."""


def trajectories(log: Log, gamma: float, ratio: Array | None = None) -> Trajectories:
    """Return the log's episodes under the discount `gamma`, with the importance ratios `[decisions]` if given."""
    decisions = log.decisions
    return Trajectories(decisions.starts, decisions.reward, log.discounts(gamma), ratio)


def cross_fit(log: Log, embed: Basis, expected: Array, gamma: float, rng: np.random.Generator) -> ModelValues:
    """Split the episodes in two, and score each half with models that were fitted to the other.

    Args:
        log: At least two episodes.
        embed: The embedding of actions.
        expected: `[decisions, embedding]`: the mean embedding under the target policy.
        gamma: The discount.
        rng: The source of the split and of the state basis.
    """
    design_of = _DesignMaker(log, embed, expected, rng)
    num_episodes = len(log.lengths)
    q, v, fqe_q, fqe_v = scratch.full((4, len(log.decisions.reward)), 0.0)
    start_values = {name: scratch.full(num_episodes, 0.0) for name in ("dm", "fqe")}
    influences = {name: scratch.full(num_episodes, 0.0) for name in start_values}

    halves = np.array_split(parts.permutation(num_episodes, rng), 2)
    for training_half, scored_half in (halves, halves[::-1]):
        scored = parts.copy(scored_half)
        scored.sort()  # So that the log is read from front to back.
        num_fitted = np.searchsorted(log.lengths[training_half[:_MAX_FITTED]].cumsum(), _MAX_FITTED) + 1
        fitted = training_half[:num_fitted]
        model = ValueModel(trajectories(log.select(fitted), gamma), design_of(log.decisions_of(fitted)))
        fits = {"dm": model.direct(), "fqe": model.fitted_q()}
        predictor = model.fitted_q(predictive=True)

        for rows in parts.chunks(log.decisions_of(scored), _CHUNK):
            design = design_of(rows)
            q[rows], v[rows] = predictor.values(design)
            fqe_q[rows], fqe_v[rows] = fits["fqe"].values(design)

        # The gradient of the summed start values, with respect to a fit's weights.
        gradient = np.zeros_like(predictor.weights)
        for episodes in parts.chunks(scored, _CHUNK):
            design = design_of(log.decisions.starts[episodes])
            gradient += (design.basis.T @ design.expected).ravel()
            for name, fit in fits.items():
                # These are not clipped one by one: cutting off the noise on one side would bias their mean.
                _, start_values[name][episodes] = design.values(fit.weights)
        for name, fit in fits.items():
            influence = model.influences(fit, gradient)
            influences[name][fitted] = influence - influence.mean()

    bounds = trajectories(log, gamma).value_bounds()
    return ModelValues(q, v, fqe_q, fqe_v, start_values, influences, bounds)


class _DesignMaker:
    """Called with decisions' indices, it returns their `Design`."""

    def __init__(self, log: Log, embed: Basis, expected: Array, rng: np.random.Generator) -> None:
        self._log = log
        self._embed = embed
        self._expected = expected
        embedding_size = self._logged_embeddings(np.arange(1)).shape[1]
        self._basis = state_basis(log, embedding_size, rng)

    def __call__(self, rows: Array) -> Design:
        return Design(self._basis(rows), self._logged_embeddings(rows), self._expected[rows])

    def _logged_embeddings(self, rows: Array) -> Array:
        choices = self._log.choices
        states = self._log.decisions.state[rows]
        actions = choices.taken[states] if choices.vectors is None else choices.vectors[states]
        return self._embed(actions)
