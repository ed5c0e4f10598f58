"""Near ties between actions, which two right implementations may settle in different ways."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from twinrl.core.graph.reading import keep_or_fill
from twinrl.core.ops import Array
from twinrl.numpy_backend.ops import NUMPY_OPS
from twinrl.parity.comparing import Arrays
from twinrl.parity.rounding import Rounding

_SCORES_IN_A_BATCH = 1_000_000
_LAST_PLACES = 4 * float(np.finfo(np.float32).eps)


class Decider(NamedTuple):
    """How a model gets from its scores to its actions.

    Attributes:
        scores_key: The name of the scores `[rows, size]` among its results.
        decide: `decide(scores, rows)` gives all that follows from `scores [N, size]`, by name. Each row of them
            takes its noise from the row of the batch that `rows [N]` names.
        choices: The names of the results that are choices. Any other whole number is a rounded quantity.
    """

    scores_key: str
    decide: Callable[[Array, Array], Arrays]
    choices: frozenset[str]


def choices_from_scores(found: Mapping[str, Array], decider: Decider) -> Arrays:
    """Return the choices that a side's own scores lead to. There are none if it gives no scores."""
    scores = found.get(decider.scores_key)
    if scores is None:
        return {}
    by_row = scores.reshape(-1, scores.shape[-1])
    with np.errstate(all="ignore"):
        decided = decider.decide(by_row, np.arange(len(by_row)))
    return {
        name: x.reshape(*scores.shape[:-1], *x.shape[1:])
        for name, x in decided.items()
        if name in decider.choices and x.dtype.kind != "f"
    }


def settle_ties(expected: Arrays, found: Mapping[str, Array], decider: Decider, rounding: Rounding) -> Arrays:
    """Return `expected`, with the decisions in `found` for each row in which the two differ by a near tie.

    Two actions are nearly tied if moving each score by its rounding can turn one into the other. If any row differs
    by more than that, nothing is settled.
    """
    shared = [name for name, x in found.items() if name in expected and x.shape == expected[name].shape]
    differing = {
        name: found[name]
        for name in shared
        if found[name].dtype.kind != "f" and not np.array_equal(found[name], expected[name])
    }
    if not differing or decider.scores_key not in rounding.widest():
        return expected
    is_tied = _tied_rows(expected, differing, decider, rounding)
    if is_tied is None:
        return expected

    # What follows from the action, such as its log-probability, is settled with it. One row shows the names.
    scores = expected[decider.scores_key]
    decided = decider.decide(scores.reshape(-1, scores.shape[-1])[:1], np.zeros(1, int))
    return expected | {
        name: keep_or_fill(NUMPY_OPS, found[name], is_tied, expected[name])
        for name in shared
        if name in decided
    }


def _tied_rows(expected: Arrays, differing: Arrays, decider: Decider, rounding: Rounding) -> Array | None:
    """Return booleans `[B]` or `[B, T]` for the rows whose actions differ, or None if one of them is no near tie.

    Args:
        expected: All the results of the model.
        differing: The other side's results in whole numbers that are not the `expected` ones.
    """
    batch_shape = expected[decider.scores_key].shape[:-1]

    def by_row(x: Array) -> Array:
        return x.reshape(-1, *x.shape[len(batch_shape) :])

    scores = by_row(expected[decider.scores_key])
    reach = by_row(rounding.widest()[decider.scores_key])
    found = {name: by_row(x) for name, x in differing.items()}
    plain_run, *trials = (
        {name: by_row(run[name]) for name in found} for run in (expected, *rounding.decisions)
    )

    is_different = np.zeros(len(scores), bool)
    for name, x in found.items():
        is_different |= (x != plain_run[name]).reshape(len(scores), -1).any(axis=1)

    for row in np.flatnonzero(is_different).tolist():
        # The model can reach the actions that it took in any run, and those of its nudged scores.
        reachable = [{name: x[[row]] for name, x in run.items()} for run in (plain_run, *trials)]
        reachable += _nudged_decisions(decider, scores, reach, row)
        for name, x in found.items():
            actions = np.concatenate([each[name] for each in reachable if name in each])
            if not _is_among(x[row], actions, name in decider.choices):
                return None
    return is_different.reshape(batch_shape)


def settle_by_trials(expected: Arrays, found: Mapping[str, Array], *roundings: Rounding) -> Arrays:
    """As `settle_ties`, for networks whose scores are not known: a whole number may differ if jitter changes it."""
    settled = dict(expected)
    for name, x in found.items():
        if x.dtype.kind == "f" or np.array_equal(x, expected[name]):
            continue
        # Jitter in either network may reach the other's value.
        for rounding, goal in zip(roundings, (x, expected[name]), strict=True):
            rounding.widest()
            for trial in rounding.decisions:
                settled[name] = np.where(trial[name] == goal, x, settled[name])
    return settled


def best_entries(expected: Arrays, found: Mapping[str, Array], *roundings: Rounding) -> tuple[Arrays, Arrays]:
    """Return where each row of each output is largest, on the `expected` side and on the `found` one.

    That is the action, if the output holds scores. Where the two are nearly tied, both get the latter.
    """
    best_expected, best_found = {}, {}
    for name, x in found.items():
        if x.dtype.kind != "f" or x.ndim < 2 or np.array_equal(x.argmax(-1), expected[name].argmax(-1)):
            continue
        scores, chosen = expected[name].astype(np.float64), x.argmax(-1)
        gap = scores.max(-1) - np.take_along_axis(scores, chosen[..., None], -1)[..., 0]
        reach = sum(np.max(each.widest().get(name, np.zeros(x.shape)), -1) for each in roundings)
        is_tie = gap <= reach + _LAST_PLACES * np.abs(scores.max(-1))
        best_found[f"the best of {name}"] = chosen
        best_expected[f"the best of {name}"] = np.where(is_tie, chosen, scores.argmax(-1))
    return best_expected, best_found


def has_near_tie(results: Arrays, decider: Decider, rounding: Rounding) -> bool:
    """Return whether rounding could change an action that is in whole numbers, in any row of a model's `results`."""
    scores = results[decider.scores_key]
    reach = rounding.widest().get(decider.scores_key, np.zeros(scores.shape))
    return any(
        (x != results[name][row]).any()
        for row in range(len(scores))
        for decided in _nudged_decisions(decider, scores, reach, row)
        for name, x in decided.items()
    )


def _nudged_decisions(decider: Decider, scores: Array, reach: Array, row: int) -> Iterator[Arrays]:
    """Yield batches of the decisions in whole numbers that one row can reach.

    In each decision one score is raised by its `reach`, and the others are lowered by theirs. In the last, all are
    lowered.
    """
    size = scores.shape[1]
    batch = max(_SCORES_IN_A_BATCH // size, 1)
    for first in range(0, size + 1, batch):
        raised = np.arange(first, min(first + batch, size + 1))
        signs = np.where(raised[:, None] == np.arange(size), 1, -1)
        decided = decider.decide(
            (scores[row] + signs * reach[row]).astype(scores.dtype), np.full(len(raised), row)
        )
        yield {name: x for name, x in decided.items() if x.dtype.kind != "f"}


def _is_among(found: Array, reached: Array, is_choice: bool) -> bool:
    """Return whether each entry of `found` is among those of `reached [N, ...]`, or for a quantity between them."""
    if is_choice:
        return bool((reached == found).any(axis=0).all())
    return bool(((reached.min(axis=0) <= found) & (found <= reached.max(axis=0))).all())
