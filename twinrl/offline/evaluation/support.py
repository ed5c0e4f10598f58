"""Say plainly what a log can and cannot support."""

from collections.abc import Iterator, Mapping

import numpy as np

from twinrl.logs.log import Log
from twinrl.logs.wording import counted
from twinrl.offline.evaluation.results import Estimate, Verdict
from twinrl.offline.evaluation.target_summary import TargetSummary
from twinrl.offline.evaluation.trajectories import Trajectories

MIN_EFFECTIVE_EPISODES = 30
_WEIGHTED = ("is", "wis", "dr", "wdr", "magic")
_MODELLED = ("dm", "dr", "wdr", "magic", "fqe")


def missing_estimators(log: Log) -> dict[str, str]:
    missing: dict[str, str] = {}
    if len(log.lengths) < 2:
        missing |= dict.fromkeys(_MODELLED, "a value model needs other episodes than the one that it scores.")
    if log.continuous:
        missing |= dict.fromkeys(
            _WEIGHTED, "the actions are continuous, so the target never repeats a logged one."
        )
    elif log.decisions.propensity is None:
        missing |= dict.fromkeys(_WEIGHTED, "the log has no propensities.")
    return missing


def judge(
    log: Log,
    target: TargetSummary,
    episodes: Trajectories,
    found: Mapping[str, Estimate],
    improvement: Estimate | None,
    size: float | None,
) -> tuple[Verdict, tuple[str, ...]]:
    """The verdict, and the warnings. Any doubt about the log's support withholds the verdict."""
    doubts = list(_doubts(target, episodes, size))
    warnings = (*doubts, *_cautions(log, episodes, found))
    if doubts or improvement is None:
        return "unsupported", warnings
    rounding = 1e-9 * max(abs(found["logged"].value), 1e-9)
    if improvement.low > rounding:
        return "better", warnings
    return "worse" if improvement.high < -rounding else "unclear", warnings


def _doubts(target: TargetSummary, episodes: Trajectories, size: float | None) -> Iterator[str]:
    if (unlogged := 1 - target.total_probability.mean()) > 0.01:
        yield f"The target puts {unlogged:.0%} of its probability on actions that the log never took."
    if episodes.ratio is None or size is None:
        yield "dm and fqe rest on the value model alone. Their intervals hold its noise, but not its bias."
        return
    if size < MIN_EFFECTIVE_EPISODES:
        yield (
            f"The effective sample size is {size:.1f} episodes, under the {MIN_EFFECTIVE_EPISODES} that an "
            "interval needs. Log more episodes, or evaluate a policy nearer to the logging one."
        )
    # Whatever the target, ratios average 1 if the propensities are right and cover what it does.
    mean, error = episodes.ratio.mean(), episodes.ratio.std() / np.sqrt(len(episodes.ratio))
    if abs(mean - 1) > max(4 * error, 0.05):
        yield (
            f"The importance ratios average {mean:.3g}, not 1: the target takes actions that the logging "
            "policy never would, or the propensities are wrong."
        )


def _reach(estimate: Estimate) -> float:
    """Half its interval; or where that is empty, how far an iterated fit stops short of an exact one."""
    return max((estimate.high - estimate.low) / 2, 0.01 * abs(estimate.value), 1e-9)


def _cautions(log: Log, episodes: Trajectories, found: Mapping[str, Estimate]) -> Iterator[str]:
    last = episodes.starts[1:] - 1
    cut = ~log.decisions.terminal[last]
    if (cut * episodes.worth[last] * episodes.discount[last]).mean() > 0.05:
        yield f"Cut off: {cut.sum():,} of {counted(len(cut), 'episode')}. Estimates count rewards up to the cut."
    gaps, discounts = (np.delete(each, last) for each in (log.decisions.time_diff, episodes.discount))
    if len(gaps) and np.median(gaps) > 1 and np.median(discounts) < 0.01:
        yield (
            f"A typical step has a time_diff of {np.median(gaps):,.0f}, and gamma applies to each unit of that, "
            "so later rewards count for next to nothing."
        )
    if "dm" in found and abs(found["dm"].value - found["fqe"].value) > _reach(found["fqe"]):
        yield "dm and fqe disagree, so the value model is unstable on this log. Disregard dm, and doubt fqe."
    if "dr" in found and (found["dr"].low > found["fqe"].high or found["fqe"].low > found["dr"].high):
        yield "fqe and dr disagree. With correct propensities dr is unbiased, so the value model is off here."
