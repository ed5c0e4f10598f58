"""How often each estimator's 95% interval holds the true value, on a small MDP that is solved exactly.

python -m benchmarks.offline_coverage [--logs 1000] [--episodes 300]
"""

import argparse
from collections import defaultdict

import numpy as np

import twinrl.offline
from tests.offline import small_mdp
from twinrl.core.text import table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=1000)
    parser.add_argument("--episodes", type=int, default=300)
    arguments = parser.parse_args()
    results = defaultdict(list)
    for seed in range(arguments.logs):
        log = small_mdp.sampled_log(arguments.episodes, np.random.default_rng(seed), small_mdp.GAPS)
        target = small_mdp.TARGET[log["state"]]
        for name, found in twinrl.offline.evaluate(log, target, gamma=small_mdp.GAMMA, seed=seed).items():
            results[name].append((found.value, found.low, found.high))
    rows = []
    for name, found in results.items():
        truth = small_mdp.value(small_mdp.LOGGING if name == "logged" else small_mdp.TARGET, small_mdp.GAPS)
        value, low, high = np.transpose(found)
        errors = (value.mean() - truth, np.sqrt(((value - truth) ** 2).mean()), (high - low).mean())
        rows.append((name, f"{((low <= truth) & (truth <= high)).mean():.1%}", *(f"{x:.4f}" for x in errors)))
    print(table(("estimator", "covered", "bias", "root mean squared error", "mean width"), rows))
    margin = 1.96 * np.sqrt(0.95 * 0.05 / arguments.logs)
    print(f"{arguments.logs} logs of {arguments.episodes} episodes: chance moves coverage by {margin:.1%}.")


if __name__ == "__main__":
    main()
