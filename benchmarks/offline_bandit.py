"""The true value of policies learned from small, noisy bandit logs: with the defaults, and with 10,000 steps.

python -m benchmarks.offline_bandit [--logs 10] [--backend tf]
"""

import argparse

import numpy as np

import twinrl.offline
from tests.offline import noisy_offers
from twinrl.core.text import table

CASES = ((500, 1), (3000, 1), (3000, 0.01), (3000, 100), (20_000, 1))
FIRST_SEED = 100
"""The rule that shortens a run was chosen on seeds below this."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=10)
    parser.add_argument("--backend", default="tf")
    arguments = parser.parse_args()
    rows = []
    for size, scale in CASES:
        values = []
        for seed in range(FIRST_SEED, FIRST_SEED + arguments.logs):
            log = noisy_offers.sampled_log(size, np.random.default_rng(seed))[0]
            log["reward"] = log["reward"] * scale
            configs = ({"evaluate_every": None}, {"evaluate_every": None, "steps": 10_000})
            models = [twinrl.offline.train(log, each, arguments.backend, progress=False) for each in configs]
            values.append([noisy_offers.value_of(model) for model in models])
        rows.append((f"{size:,}", scale, *(f"{mean:.2f}" for mean in np.mean(values, axis=0))))
    print(table(("decisions", "rewards times", "defaults", "10,000 steps"), rows))
    print("The logging policy earns {:.2f}, and the best {:.2f}.".format(*noisy_offers.values()))


if __name__ == "__main__":
    main()
