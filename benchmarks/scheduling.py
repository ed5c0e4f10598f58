"""Train PPO with its defaults in the job shop of examples/, and compare with random play, rules and the optimum.

    python benchmarks/scheduling.py [SEED ...]

Writes scheduling.json and scheduling.md. Exits with 1 if a target is missed. Run it again to go on after a stop.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from defaults import EPISODES, FOUR_SEEDS, ROOT, Results
from learning import FIRST_EPISODE_SEED, THREAD_LIMITS
from reporting import describe_machine, markdown_table, report_misses, write_page, write_text

os.environ.update(dict.fromkeys(THREAD_LIMITS, "1"))
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import gymnasium as gym
import numpy as np

import twinrl
from twinrl.training.config.online import read_config

CONFIG = ROOT / "examples" / "training" / "ppo-job-shop.yaml"
ENV = "JobShop-v0"
TARGET = 0.9
RULES: dict[str, Callable[..., Any]] = {
    "the least cost now": lambda cost, hours, done_at: cost * done_at,
    "the earliest finish": lambda cost, hours, done_at: done_at,
    "the fewest hours for its cost": lambda cost, hours, done_at: hours / cost,
    "the earliest finish for its cost": lambda cost, hours, done_at: done_at / cost,
}
"""Each greedy rule takes the legal pair of a job and a machine for which this is least."""


def mean_over_episodes(episode_return: Callable[[gym.Env, Any], float]) -> float:
    env = gym.make(ENV)
    seeds = range(FIRST_EPISODE_SEED, FIRST_EPISODE_SEED + EPISODES)
    return statistics.fmean(episode_return(env, env.reset(seed=seed)[0]) for seed in seeds)


def greedy_return(rule: Callable[..., Any]) -> float:
    def play(env: gym.Env, obs: Any) -> float:
        total, is_over = 0.0, False
        while not is_over:
            scores = np.where(obs["jobs"]["hours"] > 0, rule(**obs["jobs"]), np.inf)
            job, machine = np.unravel_index(scores.argmin(), scores.shape)
            obs, reward, is_over, _, _ = env.step({"job": job, "machine": machine})
            total += reward
        return total

    return mean_over_episodes(play)


def optimal_return(env: gym.Env, obs: Any) -> float:
    """Try every assignment. On one machine, the best order is by hours over cost (Smith, 1956)."""
    hours, cost = obs["jobs"]["hours"], obs["jobs"]["cost"][:, 0]
    assignments = np.array(list(itertools.product(*map(np.flatnonzero, hours))))
    totals = np.zeros(len(assignments))
    for machine, own_hours in enumerate(hours.T):
        order = np.argsort(own_hours / cost)
        is_its = assignments[:, order] == machine
        totals += (is_its * cost[order] * np.cumsum(is_its * own_hours[order], axis=1)).sum(axis=1)
    return -float(totals.min())


def play(player: Any) -> dict[str, float]:
    result = twinrl.evaluate(player, ENV, episodes=EPISODES, seed=FIRST_EPISODE_SEED)
    return {"return": result.mean_return, "illegal": result.illegal_actions}


def run(seed: int, backend: str) -> dict[str, float]:
    """Train, and then play the final episodes. The shop raises an error at any illegal action."""
    start = sum(os.times()[:4])  # Processor time, with that of the compiler.
    model = twinrl.train(read_config(CONFIG, seed=seed), backend, progress=False)
    minutes = (sum(os.times()[:4]) - start) / 60
    return play(twinrl.convert(model, "numpy")) | {"minutes": minutes}


def report(results: Results, steps: int, out: Path) -> list[str]:
    """Write the table. Return the figures that miss their targets."""
    chance = play("random")["return"]
    rules = {f"greedy: {name}": greedy_return(rule) for name, rule in RULES.items()}
    greedy_best = max(rules.values())
    returns = {"random legal play": chance, **rules, "the optimum": mean_over_episodes(optimal_return)}

    def share(value: float) -> float:
        return (value - chance) / (greedy_best - chance)

    table = [[name, f"{value:.1f}", f"{share(value):.1%}", "", ""] for name, value in returns.items()]
    misses = []
    for seed, backend in FOUR_SEEDS:
        if (found := results.get(str(seed))) is None:
            misses.append(f"seed {seed}: has not been run")
            continue
        figures = f"{found['return']:.1f}", f"{share(found['return']):.1%}", found["illegal"]
        table.append([f"PPO, seed {seed}, {backend}", *figures, f"{found['minutes']:.1f}"])
        if share(found["return"]) < TARGET or found["illegal"]:
            misses.append(f"seed {seed}: {figures[1]} of the way, with {found['illegal']} illegal actions")
    blocks = [
        f"{describe_machine()}.",
        f"PPO has its defaults, and {steps:,} steps. A return is the mean of {EPISODES} episodes on seeds from "
        f"{FIRST_EPISODE_SEED:,}, in which the last model plays its best actions. The way is that from random play to "
        f"the best greedy rule, and the target is {TARGET:.0%} of it. The minutes are processor time on one thread.",
        markdown_table(["player", "return", "share of the way", "illegal actions", "minutes"], table),
    ]
    write_page(out / "scheduling.md", "A job shop", blocks)
    return misses


def main() -> int:
    backends = dict(FOUR_SEEDS)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("seeds", nargs="*", type=int, help=f"any of: {', '.join(map(str, backends))}")
    parser.add_argument("--again", action="store_true", help="train afresh, in place of earlier results")
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "results")
    arguments = parser.parse_args()
    if unknown := set(arguments.seeds) - set(backends):
        parser.error(f"unknown seeds: {sorted(unknown)}")

    steps = read_config(CONFIG).steps  # Reading it registers the environment.
    file = arguments.out / "scheduling.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    for seed in arguments.seeds or backends:
        if arguments.again or str(seed) not in results:
            results[str(seed)] = run(seed, backends[seed])
            print(seed, results[str(seed)], flush=True)
            write_text(file, json.dumps(results, indent=1, sort_keys=True))
    return report_misses(report(results, steps, arguments.out))


if __name__ == "__main__":
    sys.exit(main())
