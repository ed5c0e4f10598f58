"""How often a clean log is refused for a feature that came after the decision, and how often a real one is found.

    python benchmarks/offline_leaks.py [--logs 3000]

Each log draws its own size, features, number of actions, length of episodes and logging policy.
"""

import argparse
from typing import Any

import numpy as np

from twinrl.core.errors import FormatError
from twinrl.offline import read_log

FIRST_SEED = 1_000_000


def feature(rng: np.random.Generator, rows: int) -> np.ndarray:
    """A number, a skewed one, a rare flag, a count, a number with gaps, a trend, or a category."""
    kinds = [
        lambda: rng.normal(size=rows),
        lambda: rng.lognormal(0, 2, rows),
        lambda: (rng.random(rows) < 0.03) * 1.0,
        lambda: rng.poisson(2, rows) * 1.0,
        lambda: np.where(rng.random(rows) < 0.3, np.nan, rng.normal(size=rows)),
        lambda: rng.normal(size=rows).cumsum(),
        lambda: rng.integers(rng.choice([3, 40, 500]), size=rows).astype(str),
    ]
    return kinds[rng.integers(len(kinds))]()


def clean_log(rng: np.random.Generator) -> dict[str, Any]:
    """The policy is uniform, a softmax, nearly greedy or greedy. In long episodes the state holds the last action."""
    length, actions = rng.choice([1, 1, 5, 25]), rng.choice([2, 2, 3, 10, 50])
    rows = int(10 ** rng.uniform(2, 4.3)) // length * length
    columns = {f"x{index}": feature(rng, rows) for index in range(rng.choice([1, 3, 8, 20]))}
    ranks = np.stack([np.unique(x, return_inverse=True)[1] for x in columns.values()], axis=1)
    state = (ranks - ranks.mean(axis=0)) / ranks.std(axis=0).clip(1e-9) / np.sqrt(len(columns))

    scores = state @ rng.normal(size=(len(columns), actions)) + rng.normal(size=actions)
    weights = np.exp(rng.choice([0, 1, 3, 100]) * (scores - scores.max(axis=1, keepdims=True)))
    explored = rng.choice([0, 0.05, 0.3])
    probabilities = (1 - explored) * weights / weights.sum(axis=1, keepdims=True) + explored / actions
    action = (probabilities.cumsum(axis=1)[:, :-1] < rng.random((rows, 1))).sum(axis=1)
    propensity = probabilities[np.arange(rows), action].clip(max=1)
    if rng.random() < 0.3:
        propensity = propensity.round(3).clip(0.001)

    appeal = (state @ rng.normal(size=(len(columns), actions)))[np.arange(rows), action]
    reward = rng.random(rows) < 1 / (1 + np.exp(1.5 - appeal))
    if length > 1:
        columns |= {
            "episode": np.arange(rows) // length,
            "last": np.roll(action, 1),
            "won": np.roll(reward, 1),
        }
    log = columns | {"action": action, "reward": reward, "propensity": propensity}
    if length == 1 and rng.random() < 0.2:  # As a spreadsheet's user may sort it.
        order = np.argsort(action, kind="stable")
        log = {name: column[order] for name, column in log.items()}
    return log


def is_refused(log: dict[str, Any]) -> bool:
    try:
        read_log(log)
    except FormatError as error:
        if "tells more of the logged action" not in str(error):
            raise
        return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=3000)
    count = parser.parse_args().logs
    refused, found = 0, []
    for seed in range(FIRST_SEED, FIRST_SEED + count):
        log = clean_log(np.random.default_rng(seed))
        refused += is_refused(log)
        if len(log["action"]) >= 2000 and np.median(log["propensity"]) < 0.7:
            found.append(is_refused(log | {"revenue": log["reward"] * 10.0 * (1 + log["action"])}))
    print(f"clean logs refused: {refused} of {count:,} (under 1 in 1,000)")
    print(
        f"with a revenue column, of logs that explore and have 2,000 rows: {sum(found)} of {len(found)} refused"
    )


if __name__ == "__main__":
    main()
