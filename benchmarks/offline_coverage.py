"""How often each estimator's 95% interval holds the true value, on problems that are solved exactly.

python -m benchmarks.offline_coverage [--problem mdp|bandit] [--logs 1000] [--episodes 300]
"""

import argparse
from collections import defaultdict

import numpy as np

import twinrl.offline
from tests.offline import noisy_offers, small_mdp
from twinrl.core.text import table


def mdp(episodes, rng):
    """A log, the target's probabilities, and the true values of the logging policy and of the target."""
    log = small_mdp.sampled_log(episodes, rng, small_mdp.GAPS)
    values = [small_mdp.value(policy, small_mdp.GAPS) for policy in (small_mdp.LOGGING, small_mdp.TARGET)]
    return log, small_mdp.TARGET[log["state"]], *values


def bandit(episodes, rng):
    return *noisy_offers.sampled_log(episodes, rng), *noisy_offers.values()


PROBLEMS = {"mdp": mdp, "bandit": bandit}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problem", choices=PROBLEMS, default="mdp")
    parser.add_argument("--logs", type=int, default=1000)
    parser.add_argument("--episodes", type=int, default=300)
    arguments = parser.parse_args()
    results = defaultdict(list)
    for seed in range(arguments.logs):
        log, target, logged, best = PROBLEMS[arguments.problem](
            arguments.episodes, np.random.default_rng(seed)
        )
        estimates = twinrl.offline.evaluate(log, target, gamma=small_mdp.GAMMA, seed=seed)
        for name, found in (*estimates.items(), ("improvement", estimates.improvement)):
            results[name].append((found.value, found.low, found.high))
    rows = []
    for name, found in results.items():
        truth = {"logged": logged, "improvement": best - logged}.get(name, best)
        value, low, high = np.transpose(found)
        errors = (value.mean() - truth, np.sqrt(((value - truth) ** 2).mean()), (high - low).mean())
        rows.append((name, f"{((low <= truth) & (truth <= high)).mean():.1%}", *(f"{x:.4f}" for x in errors)))
    print(table(("estimator", "covered", "bias", "root mean squared error", "mean width"), rows))
    margin = 1.96 * np.sqrt(0.95 * 0.05 / arguments.logs)
    print(f"{arguments.logs} logs of {arguments.episodes} episodes: chance moves coverage by {margin:.1%}.")


if __name__ == "__main__":
    main()
