"""Run every estimator that a log allows, on the same resamples of its episodes."""

from dataclasses import dataclass, field

import numpy as np

from twinrl.core.ops import Array
from twinrl.logs.log import Log
from twinrl.offline.evaluation import bootstrap, estimators, magic, support
from twinrl.offline.evaluation.basis import action_embedding
from twinrl.offline.evaluation.model_values import ModelValues, cross_fit, trajectories
from twinrl.offline.evaluation.results import TITLES, Estimate, Estimates
from twinrl.offline.evaluation.target_summary import Target, summarise
from twinrl.offline.evaluation.trajectories import Trajectories

_MAGIC_INTERVAL = (0.05, 0.95)
_LEAST = 1e-150
"""A smaller propensity would overflow a float. This one is already reported as an overflow."""


def estimate(
    log: Log, target: Target, gamma: float, confidence: float = 0.95, resamples: int = 1000, seed: int = 0
) -> Estimates:
    fit_rng, resample_rng = np.random.default_rng(seed).spawn(2)
    count, missing = len(log.lengths), support.missing_estimators(log)
    embed = action_embedding(log, fit_rng)
    summary = summarise(log, target, embed)
    ratio = None
    if "is" not in missing and log.decisions.propensity is not None:
        ratio = summary.logged_probability / log.decisions.propensity.clip(_LEAST)
    episodes = trajectories(log, gamma, ratio)
    values = None if "fqe" in missing else cross_fit(log, embed, summary.expected_embedding, gamma, fit_rng)
    statistics = _Statistics(episodes, values)
    missing |= statistics.drop_overflowed()
    points = statistics(np.ones((1, count)))
    blocks = [statistics(counts) for counts in bootstrap.resample(count, resamples, resample_rng)]
    draws = {name: np.concatenate([block[name] for block in blocks]) for name in points}
    if "partial" in points:
        points["magic"], draws["magic"] = statistics.magic(points["partial"][0], draws["partial"])
        for each in (points, draws):
            each["improvement"] = each["wdr"] - each["logged"]

    def result(name: str) -> Estimate:
        value = float(points[name][0])
        if count < 2:
            return Estimate(value, -np.inf, np.inf)
        return Estimate(
            value, *bootstrap.interval(value, draws[name], confidence, statistics.terms.get(name))
        )

    found = {name: result(name) for name in TITLES if name in points}
    if "magic" in found:
        # Resampling misses the model's error, which a blend keeps. MAGIC bounds it by wdr's interval.
        own, wdr = found["magic"], found["wdr"]
        found["magic"] = Estimate(own.value, min(own.low, wdr.low), max(own.high, wdr.high))
    improvement = result("improvement") if "improvement" in points else None
    size = None if ratio is None else estimators.effective_sample_size(episodes)
    verdict, warnings = support.judge(log, summary, episodes, found, improvement, size)
    return Estimates(found, missing, size, improvement, verdict, warnings, count, gamma, confidence)


@dataclass
class _Statistics:
    episodes: Trajectories
    values: ModelValues | None
    terms: dict[str, Array] = field(default_factory=dict)
    """For each estimator that is a mean over episodes, what it is the mean of."""

    def __post_init__(self) -> None:
        episodes, values = self.episodes, self.values
        self.terms["logged"] = episodes.totals(episodes.reward)
        if episodes.ratio is not None:
            self.terms["is"] = estimators.importance_sampling(episodes)
        if values is not None:
            # The pulls sum to zero. In a resample they stand for refitting the model on it, to first order.
            self.terms |= {name: start + values.pulls[name] for name, start in values.starts.items()}
            if episodes.ratio is not None:
                self.terms["dr"] = estimators.doubly_robust(episodes, values.q, values.v)

    def drop_overflowed(self) -> dict[str, str]:
        names = [name for name, terms in self.terms.items() if not (np.abs(terms) < 1e100).all()]
        for name in names:
            del self.terms[name]
        return dict.fromkeys(names, "the importance weights overflow.")

    def __call__(self, counts: Array) -> dict[str, Array]:
        results = {name: counts @ terms / len(terms) for name, terms in self.terms.items()}
        if self.values is not None:
            results |= {name: results[name].clip(*self.values.bounds) for name in self.values.starts}
        if self.episodes.ratio is not None:
            results["wis"] = estimators.weighted_importance_sampling(self.episodes, counts)
            if self.values is not None:
                q, v = self.values.q, self.values.v
                results["wdr"] = estimators.partial_returns(self.episodes, q, v, counts)[:, -1]
                q, v = self.values.blended
                results["partial"] = estimators.partial_returns(self.episodes, q, v, counts)[
                    :, self._lengths()
                ]
        return results

    def _lengths(self) -> list[int]:
        return magic.return_lengths(len(self.episodes.steps))

    def magic(self, returns: Array, resampled: Array) -> tuple[Array, Array]:
        """The blend is chosen anew in each resample, so that the interval holds the luck of that choice."""
        assert self.values is not None
        q, v = self.values.blended
        shares = estimators.partial_return_shares(self.episodes, q, v, self._lengths())
        spread = magic.covariance(shares)
        below, above = np.quantile(resampled[:, -1], _MAGIC_INTERVAL) - returns[-1]
        blends = np.array(
            [
                magic.blend(row, spread, row[-1] + min(below, 0), row[-1] + max(above, 0))
                for row in (returns, *resampled)
            ]
        )
        return blends[:1], blends[1:]
