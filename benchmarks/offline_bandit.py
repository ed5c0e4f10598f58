"""The true value of policies learned from small, noisy bandit logs, with the defaults.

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
            model = twinrl.offline.train(log, {"evaluate_every": None}, arguments.backend, progress=False)
            values.append(noisy_offers.value_of(model))
        rows.append((f"{size:,}", scale, f"{np.mean(values):.2f}"))
    print(table(("decisions", "rewards times", "true value"), rows))
    print("The logging policy earns {:.2f}, and the best {:.2f}.".format(*noisy_offers.values()))


if __name__ == "__main__":
    main()
