"""Train SAC and TD3 with a memory, on Pendulum with its velocity hidden.

    python benchmarks/memory.py

Writes memory.json and memory.md. Exits with 1 if a target is missed. Run it again to go on after a stop.
"""

import os
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
from defaults import EPISODES, FOUR_SEEDS, Jobs, Results, each_seed, main, number, runs_of
from learning import FIRST_EPISODE_SEED
from reporting import describe_machine, markdown_table, write_page

STEPS = 40_000
TARGET = -200


class Row(NamedTuple):
    name: str
    seeds: tuple[tuple[int, str], ...] = FOUR_SEEDS


ROWS = [Row("sac"), Row("td3")]


def without_velocity() -> gym.Env:
    env = gym.make("Pendulum-v1")
    return gym.wrappers.TransformObservation(env, lambda obs: obs[:2], gym.spaces.Box(-1, 1, (2,)))


def run(algorithm: str, seed: int, backend: str) -> dict[str, float]:
    """Train, and then play the final episodes."""
    import twinrl

    start = sum(os.times()[:4])
    config = {"algorithm": algorithm, "env": without_velocity, "model": {"memory": "gru"}}
    model = twinrl.train(config | {"steps": STEPS, "seed": seed}, backend, progress=False)
    minutes = (sum(os.times()[:4]) - start) / 60
    player = twinrl.convert(model, "numpy")
    result = twinrl.evaluate(player, without_velocity, episodes=EPISODES, seed=FIRST_EPISODE_SEED)
    return {"return": result.mean_return, "minutes": minutes}


def jobs_of(row: Row) -> Jobs:
    return {f"{row.name} {seed}": (run, row.name, seed, backend) for seed, backend in row.seeds}


def report(results: Results, out: Path) -> list[str]:
    """Write the table. Return the figures that miss their targets."""
    table, misses = [], []
    for row in ROWS:
        if not (runs := runs_of(row, results)):
            misses.append(f"{row.name}: has not been run")
            continue
        median = statistics.median(each["return"] for each in runs)
        table.append(
            [row.name.upper(), each_seed(runs), f"**{number(median)}**", f"{runs[0]['minutes']:.1f}"]
        )
        misses += [f"{row.name}: {number(median)} is below {TARGET}"] * (median < TARGET)
    blocks = [
        f"{describe_machine()}.",
        f"Each run has `memory: gru`, {STEPS:,} steps and the defaults. Seeds 0 and 1 run on torch, and 2 and 3 on "
        f"TensorFlow. A return is the mean of {EPISODES} episodes that the last model plays with its best actions, on "
        f"seeds from {FIRST_EPISODE_SEED:,}. The minutes are the processor time of seed 0. The target is {TARGET}; "
        "the zoo's recurrent PPO gets -218 in 100,000 steps.",
        markdown_table(["algorithm", "each seed", "median", "minutes"], table),
    ]
    write_page(out / "memory.md", "Replay with memory", blocks)
    return misses


if __name__ == "__main__":
    sys.exit(main(__doc__, ROWS, "memory", report, jobs_of))
