"""Train with only the algorithm, the environment and `steps` given, and compare with the zoo's tuned results.

    python benchmarks/defaults.py                               # everything
    python benchmarks/defaults.py ppo-Hopper dqn-MountainCar    # these rows; the others keep their earlier results

It needs the box2d and mujoco extras, and MinAtar. Writes defaults.json and defaults.md. Exits with 1 if a target is
missed. Run it again to go on after a stop.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

from learning import FIRST_EPISODE_SEED, THREAD_LIMITS
from reporting import describe_machine, markdown_table, report_misses, write_page, write_text

ROOT = Path(__file__).parents[1]
FOUR_SEEDS = ((0, "torch"), (1, "torch"), (2, "tf"), (3, "tf"))
EPISODES = 100
MOST_MINUTES = 10
LOGGED_EPISODES = 100

Results = dict[str, dict[str, float]]
"""The figures of each run, by its row's name and its seed."""
Jobs = dict[str, tuple[Any, ...]]
"""By such a key, the function that gives those figures, and its arguments."""


class Row(NamedTuple):
    algorithm: str
    env: str
    steps: int | None
    """None for a row that learns from a log."""
    target: float
    published: str = ""
    held_out: bool = False
    """Whether the task took no part in choosing the defaults."""
    tuned: bool = False
    seeds: tuple[tuple[int, str], ...] = FOUR_SEEDS

    @property
    def name(self) -> str:
        return f"{self.algorithm}-{self.env.rpartition('-v')[0].rpartition('/')[2]}{'-tuned' * self.tuned}"

    @property
    def title(self) -> str:
        return f"{self.algorithm.upper()}, {self.env}{'' if self.steps else ', from a log'}"


ROWS = [
    Row("ppo", "LunarLander-v3", 500_000, 245, "242 at 1M"),
    Row("ppo", "Hopper-v5", 500_000, 2400, "2,410 at 1M"),
    Row("ppo", "Walker2d-v5", 1_000_000, 3500, "3,479 at 1M", held_out=True),
    Row("ppo", "BipedalWalker-v3", 1_000_000, 250, "213 at 5M", held_out=True),
    Row("ppo", "MinAtar/Breakout-v1", 2_000_000, 15, "gymnax: 28 at 10M"),
    Row("dqn", "LunarLander-v3", 100_000, 200, "154 at 100k", held_out=True),
    Row("dqn", "MountainCar-v0", 120_000, -105, "-101 at 120k"),
    Row("sac", "Acrobot-v1", 40_000, -100),
    Row("sac", "MountainCarContinuous-v0", 50_000, 90, "95 at 50k"),
    Row("sac", "LunarLanderContinuous-v3", 200_000, 250, "260 at 500k"),
    Row("sac", "Hopper-v5", 300_000, 2400, "2,326 at 1M", held_out=True),
    Row("td3", "LunarLanderContinuous-v3", 150_000, 210, "207 at 300k"),
    Row("iql", "Pendulum-v1", None, -250),
]


def register(env_id: str) -> None:
    import gymnasium as gym

    if env_id.startswith("MinAtar/") and env_id not in gym.registry:
        import minatar.gym

        minatar.gym.register_envs()


def half_random_log(env_id: str, seed: int) -> dict[str, Any]:
    """Return the columns of a log that a good agent has played, with half of its actions random."""
    import gymnasium as gym
    import numpy as np

    import twinrl

    config = {"algorithm": "sac", "env": env_id, "steps": 10_000, "seed": seed, "evaluation": False}
    agent = twinrl.Policy(twinrl.convert(twinrl.train(config, "tf", progress=False), "numpy"))
    rng, env, rows = np.random.default_rng(seed), gym.make(env_id), []
    env.action_space.seed(seed)
    for episode in range(LOGGED_EPISODES):
        obs, _ = env.reset(seed=None if episode else seed)
        truncated = False
        while not truncated:
            action = env.action_space.sample() if rng.random() < 0.5 else agent.act(obs, deterministic=True)
            next_obs, reward, _, truncated, _ = env.step(action)
            rows.append((episode, obs, action, reward, next_obs, truncated))
            obs = next_obs
    names = ("mdp_id", "obs", "action", "reward", "next_obs", "truncated")
    return {name: np.array(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)}


def run(row: Row, seed: int, backend: str) -> dict[str, float]:
    """Train, and then play the final episodes."""
    import twinrl
    import twinrl.offline

    register(row.env)
    config = {"algorithm": row.algorithm, "seed": seed}
    log = None if row.steps else half_random_log(row.env, seed)

    start = sum(os.times()[:4])  # Processor time, with that of the compiler.
    if log is None:
        config |= {"env": row.env, "steps": row.steps, "tuned": row.tuned}
        model = twinrl.train(config, backend, progress=False)
    else:
        model = twinrl.offline.train(log, config, backend, progress=False)
    minutes = (sum(os.times()[:4]) - start) / 60

    return play(twinrl.convert(model, "numpy"), row) | {"minutes": minutes}


def play(player: Any, row: Row) -> dict[str, float]:
    """Return the final figure of a model, or of `random`."""
    import twinrl

    register(row.env)
    return {
        "return": twinrl.evaluate(player, row.env, episodes=EPISODES, seed=FIRST_EPISODE_SEED).mean_return
    }


def runs_of(row: Row, results: Results) -> list[dict[str, float]]:
    """Return the results of the row's seeds, or none if any is missing."""
    keys = [f"{row.name} {seed}" for seed, _ in row.seeds]
    return [results[key] for key in keys] if all(key in results for key in keys) else []


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 200 else f"{value:.1f}"


def each_seed(runs: list[dict[str, float]]) -> str:
    return " / ".join(number(each["return"]) for each in runs)


def report(results: Results, out: Path) -> list[str]:
    """Write the table. Return the figures that miss their targets."""
    table, misses = [], []
    for row in ROWS:
        if not (runs := runs_of(row, results)):
            misses.append(f"{row.title}: has not been run")
            continue
        returns = [each["return"] for each in runs]
        median, chance = statistics.median(returns), results[f"{row.name} random"]["return"]
        minutes = runs[0]["minutes"]
        table.append([
            row.title + ", held out at first" * row.held_out, f"{row.steps:,}" if row.steps else "", each_seed(runs),
            f"**{number(median)}**", f"{row.target:,}", number(chance), f"{minutes:.1f}", row.published,
        ])  # fmt: skip
        if median < row.target:
            misses.append(f"{row.title}: {number(median)} is below {row.target}")
        if min(returns) < (chance + row.target) / 2:
            misses.append(f"{row.title}: one seed's {number(min(returns))} is not halfway from random play")
        if (slowest := max(each.get("minutes", 0) for each in runs)) > MOST_MINUTES:
            misses.append(f"{row.title}: a run takes {slowest:.1f} minutes")
    header = ["task", "steps", "each seed", "median", "target", "random play", "minutes", "the zoo, tuned"]
    blocks = [
        f"{describe_machine('mujoco', 'box2d')}.",
        f"Seeds 0 and 1 run on torch, and 2 and 3 on TensorFlow. A return is the mean of {EPISODES} episodes that the "
        f"last model plays with its best actions, on seeds from {FIRST_EPISODE_SEED:,}. The minutes are the processor "
        "time of seed 0 on one thread, with compiling and the run's own evaluations.",
        markdown_table(header, table),
    ]
    write_page(out / "defaults.md", "The defaults", blocks)
    return misses


def jobs_of(row: Row) -> Jobs:
    trained = {f"{row.name} {seed}": (run, row, seed, backend) for seed, backend in row.seeds}
    return trained | {f"{row.name} random": (play, "random", row)}


def main(
    description: str,
    rows: list[Any],
    name: str,
    write: Callable[[Results, Path], list[str]],
    jobs_of: Callable[[Any], Jobs] = jobs_of,
) -> int:
    """Run what is missing from NAME.json, and `write` the report."""
    by_name = {row.name: row for row in rows}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"any of: {', '.join(by_name)}")
    parser.add_argument("--again", action="store_true", help="train afresh, in place of earlier results")
    parser.add_argument("--seeds", nargs="+", help="run only these of each row's seeds")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one thread")
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "results")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(by_name):
        parser.error(f"unknown rows: {', '.join(sorted(unknown))}")
    os.environ.update(dict.fromkeys(THREAD_LIMITS, "1"))
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

    jobs = {}
    for row in (by_name[each] for each in arguments.rows or by_name):
        jobs |= jobs_of(row)
    if arguments.seeds:
        jobs = {key: job for key, job in jobs.items() if key.rpartition(" ")[2] in arguments.seeds}
    file = arguments.out / f"{name}.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        keys = {pool.submit(*job): key for key, job in jobs.items() if arguments.again or key not in results}
        for done in as_completed(keys):
            results[keys[done]] = done.result()
            print(keys[done], done.result(), flush=True)
            write_text(file, json.dumps(dict(sorted(results.items())), indent=1))
    return report_misses(write(results, arguments.out))


if __name__ == "__main__":
    sys.exit(main(__doc__, ROWS, "defaults", report))
