"""Train with the tuned settings on Box2D and MuJoCo tasks, and compare with published results.

    python benchmarks/tuned.py                            # everything
    python benchmarks/tuned.py ppo-Hopper dqn-MountainCar    # these rows; the others keep their earlier results

Writes tuned.json and tuned.md. Exits with 1 if a target is missed. Run it again to go on after a stop.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

from learning import FIRST_EPISODE_SEED, THREAD_LIMITS
from reporting import describe_machine, markdown_table, report_misses, write_page, write_text

ROOT = Path(__file__).parents[1]
FOUR_SEEDS = ((0, "torch"), (1, "torch"), (2, "tf"), (3, "tf"))
TWO_SEEDS = ((0, "torch"), (2, "tf"))


class Row(NamedTuple):
    algorithm: str
    env: str
    steps: int
    target: float | None = None
    published: str = ""
    judged_by: str = "evaluation"
    """Or `training`, where the published figure is a training return."""
    seeds: tuple[tuple[int, str], ...] = FOUR_SEEDS
    episodes: int = 20
    tuned: bool = True

    @property
    def name(self) -> str:
        return f"{self.algorithm}-{self.env.rpartition('-v')[0]}{'' if self.tuned else '-defaults'}"

    @property
    def title(self) -> str:
        return f"{self.algorithm.upper()}, {self.env}"


PUBLISHED = [
    Row("ppo", "Hopper-v4", 1_000_000, 2383, "CleanRL 2,383 ± 272", judged_by="training"),
    Row("ppo", "HalfCheetah-v4", 1_000_000, 4000, "CleanRL 1,443; the zoo 5,819 on v3", judged_by="training"),
    Row("ppo", "Walker2d-v4", 1_000_000, 2288, "CleanRL 2,288 ± 572", judged_by="training"),
    Row("ppo", "LunarLander-v3", 500_000, 242, "the zoo 242 at 1M, on v2", episodes=100),
    Row("dqn", "LunarLander-v3", 100_000, 154, "the zoo 154, on v2", episodes=100),
    Row("dqn", "MountainCar-v0", 120_000, -110, "the zoo -101", episodes=100),
    Row(
        "sac",
        "LunarLanderContinuous-v3",
        150_000,
        200,
        "the zoo 260 at 500k, on v2",
        seeds=TWO_SEEDS,
        episodes=100,
    ),
    Row(
        "td3",
        "LunarLanderContinuous-v3",
        150_000,
        200,
        "the zoo 208 at 300k, on v2",
        seeds=TWO_SEEDS,
        episodes=100,
    ),
]
EASY = [
    Row("ppo", "InvertedPendulum-v5", 200_000, 950, "solved at 950"),
    Row("ppo", "InvertedDoublePendulum-v5", 200_000, 9100, "solved at 9,100"),
]
UNSEEN = [Row("ppo", env, 200_000) for env in ("Pendulum-v1", "Reacher-v5", "BipedalWalker-v3")]
ROWS = {row.name: row for row in (*PUBLISHED, *EASY, *UNSEEN, *(row._replace(tuned=False) for row in UNSEEN))}


def run(row: Row, seed: int, backend: str, folder: Path) -> dict[str, Any]:
    """Train as `twinrl train ALGORITHM --env ENV --tuned` does, and then play the final episodes."""
    import twinrl
    from twinrl.training.runs import read_metrics

    shutil.rmtree(folder, ignore_errors=True)  # Left by a stop. Resuming it would spoil the time.
    config = {
        "algorithm": row.algorithm,
        "env": row.env,
        "steps": row.steps,
        "seed": seed,
        "tuned": row.tuned,
    }
    start = time.perf_counter()
    twinrl.train(config, backend, folder, progress=False)
    minutes = (time.perf_counter() - start) / 60
    played = twinrl.evaluate(twinrl.load(folder, "numpy"), episodes=row.episodes, seed=FIRST_EPISODE_SEED)
    training = float(read_metrics(folder)["return"][1][-1])
    return {"training": training, "evaluation": played.mean_return, "minutes": minutes}


def runs_of(row: Row, results: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Return the results of the row's seeds, or None if any is missing."""
    keys = [f"{row.name} {seed}" for seed, _ in row.seeds]
    return [results[key] for key in keys] if all(key in results for key in keys) else None


def mean(runs: list[dict[str, Any]], figure: str) -> float:
    return statistics.mean(each[figure] for each in runs)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}"


def each_seed(runs: list[dict[str, Any]], figure: str) -> str:
    return f"{' / '.join(number(each[figure]) for each in runs)}: **{number(mean(runs, figure))}**"


def minutes(runs: list[dict[str, Any]]) -> str:
    return " / ".join(f"{each['minutes']:.1f}" for each in runs)


def report(results: dict[str, Any], out: Path) -> list[str]:
    """Write the tables. Return the figures that miss their targets."""
    misses = []
    against_published = []
    for row in (*PUBLISHED, *EASY):
        if runs := runs_of(row, results):
            figures = [each_seed(runs, "training"), each_seed(runs, "evaluation"), minutes(runs)]
            against_published.append([row.title, f"{row.steps:,}", *figures, row.published])
            if mean(runs, row.judged_by) < row.target:
                misses.append(f"{row.title}: {number(mean(runs, row.judged_by))} is below {row.target}")
    against_defaults = []
    for row in UNSEEN:
        tuned, default = runs_of(row, results), runs_of(row._replace(tuned=False), results)
        if tuned and default:
            figures = [each_seed(tuned, "evaluation"), each_seed(default, "evaluation"), minutes(tuned)]
            against_defaults.append([row.title, f"{row.steps:,}", *figures])
            if mean(tuned, "evaluation") <= mean(default, "evaluation"):
                misses.append(f"{row.title}: the general settings do not beat the defaults")

    blocks = [
        f"{describe_machine('mujoco', 'box2d')}. Each run has one thread, and two go at a time.",
        "Each cell gives seeds 0 and 1 on torch, seeds 2 and 3 on TensorFlow, and then their mean. SAC and TD3 have "
        "seeds 0 and 2. The training return is the mean over a run's last 100 training episodes. The evaluation is of "
        "its last model, with its best actions, on episode seeds from 2,000,000.",
        markdown_table(
            ["task", "steps", "training", "evaluation", "minutes", "published"], against_published
        ),
        "The general PPO settings, on tasks that took no part in choosing them:",
        markdown_table(["task", "steps", "general settings", "defaults", "minutes"], against_defaults),
    ]
    write_page(out / "tuned.md", "Tuned settings", blocks)
    return misses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"any of: {', '.join(ROWS)}")
    parser.add_argument("--again", action="store_true", help="train afresh, in place of earlier results")
    parser.add_argument("--runs", type=Path, default=ROOT / "runs" / "tuned")
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "results")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"unknown rows: {', '.join(sorted(unknown))}")
    os.environ.update(dict.fromkeys(THREAD_LIMITS, "1"))
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

    file = arguments.out / "tuned.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        keys = {}
        for name in arguments.rows or ROWS:
            for seed, backend in ROWS[name].seeds:
                if arguments.again or f"{name} {seed}" not in results:
                    folder = arguments.runs / name / f"seed-{seed}"
                    keys[pool.submit(run, ROWS[name], seed, backend, folder)] = f"{name} {seed}"
        for done in as_completed(keys):
            results[keys[done]] = done.result()
            print(keys[done], done.result(), flush=True)
            write_text(file, json.dumps(dict(sorted(results.items())), indent=1))
    return report_misses(report(results, arguments.out))


if __name__ == "__main__":
    sys.exit(main())
