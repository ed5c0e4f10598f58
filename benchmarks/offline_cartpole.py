"""Learn CartPole from a log alone and play it, against the same run at gamma 0, which only imitates.

    python benchmarks/offline_cartpole.py LOG [--backend torch] [--config FILE]

LOG is a log of CartPole decisions, such as ReAgent's or one from `twinrl offline record`.
"""

import argparse
import statistics

import twinrl
from twinrl.envs import evaluate
from twinrl.offline.config import read_config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log")
    parser.add_argument("--backend")
    parser.add_argument("--config")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--episodes", type=int, default=50)
    arguments = parser.parse_args()
    config = read_config(arguments.config, {"evaluate_every": None})
    log = twinrl.offline.read_log(arguments.log, **config.log.to_dict())
    print(f"logged episodes average {log.reward_sum / log.episodes:.1f}")
    for gamma in (config.algorithm.gamma, 0.0):
        returns = []
        for seed in arguments.seeds:
            settings = config.replace(algorithm=config.algorithm.replace(gamma=gamma), seed=seed)
            model = twinrl.convert(
                twinrl.offline.train(log, settings, arguments.backend, progress=False), "numpy"
            )
            returns.append(evaluate(model, "CartPole-v1", episodes=arguments.episodes).mean_return)
        shown = ", ".join(f"{value:.1f}" for value in returns)
        print(f"gamma {gamma:g}: {shown}; median {statistics.median(returns):.1f}", flush=True)


if __name__ == "__main__":
    main()
