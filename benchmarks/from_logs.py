"""Learn policies from Pendulum logs, continue them online, and report every run.

    python -m benchmarks.from_logs MEDIUM.parquet EXPERT.parquet SAC.zip [ROW ...]

The logs are RLlib's `pendulum_medium` and `pendulum_expert`, with actions in the environment's units. The agent is
any Stable-Baselines3 SAC for Pendulum-v1. Every algorithm has its defaults. Run it again to go on after a stop.
Writes from_logs.json and from_logs.md. Exits with 1 if a target is missed.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.reporting import describe_machine, markdown_table, report_misses, write_page, write_text

ROOT = Path(__file__).resolve().parents[1]
ENV = "Pendulum-v1"
EPISODES = 100
FIRST_EPISODE_SEED = 2_000_000
ONLINE_EVALUATIONS = 10
MOST_HARM = 0.15


class FromLog(NamedTuple):
    title: str
    algorithm: str
    log: str
    target: float


class WarmStart(NamedTuple):
    title: str
    algorithm: str
    steps: int
    start: str
    """The row whose model it continues; or `agent`, the imported one."""


ROWS = {
    "iql": FromLog("IQL, medium log", "iql", "medium", -200),
    "td3_bc": FromLog("TD3+BC, medium log", "td3_bc", "medium", -200),
    "bc": FromLog("cloning, expert log", "bc", "expert", -180),
    "bc-ppo": WarmStart("cloning, then PPO", "ppo", 50_000, "bc"),
    "bc-sac": WarmStart("cloning, then SAC", "sac", 10_000, "bc"),
    "agent-sac": WarmStart("an imported SAC, then SAC", "sac", 10_000, "agent"),
}


def run(name, backend, seed, arguments):
    """Train one row. Return its result: a mean return, or the returns of its evaluations."""
    import twinrl
    from twinrl.training.runs import read_metrics

    row = ROWS[name]
    out = arguments.runs / name / f"{backend}-{seed}"
    resume = out if (out / "config.json").exists() else None
    if isinstance(row, FromLog):
        config = {"algorithm": row.algorithm, "seed": seed, "imports": [str(ROOT / "examples/td3_bc.py")]}
        log = getattr(arguments, row.log)
        twinrl.offline.train(log, None if resume else config, backend, out, resume=resume, progress=False)
        return twinrl.evaluate(
            twinrl.load(out, "numpy"), ENV, episodes=EPISODES, seed=FIRST_EPISODE_SEED
        ).mean_return

    start = arguments.runs / row.start / f"{backend}-{seed}"
    if row.start == "agent":
        twinrl.save(twinrl.import_sb3(arguments.agent, backend="numpy")[0], start)
    evaluation = {"every": row.steps // ONLINE_EVALUATIONS, "episodes": 20}
    config = {"env": ENV, "algorithm": row.algorithm, "init": start, "steps": row.steps, "seed": seed}
    twinrl.train(config | {"evaluation": evaluation}, backend, out, resume=resume, progress=False)
    return read_metrics(out)["eval_return"][1].round(1).tolist()


def report(results, out):
    """Write the tables. Return the figures that miss their targets."""
    from_logs, warm_starts, misses = [], [], []
    for (name, row), backend in itertools.product(ROWS.items(), ("torch", "tf")):
        found = [result for key, result in sorted(results.items()) if key.startswith(f"{name} {backend} ")]
        if not found:
            continue
        if isinstance(row, FromLog):
            median = statistics.median(found)
            from_logs.append((row.title, backend, ", ".join(f"{x:.1f}" for x in found), f"{median:.1f}"))
            if median < row.target:
                misses.append(f"{row.title}, {backend}: {median:.1f} is below {row.target}")
        else:
            harm = statistics.median((returns[0] - min(returns)) / abs(returns[0]) for returns in found)
            courses = "; ".join(
                f"{returns[0]:.0f}, {min(returns):.0f}, {returns[-1]:.0f}" for returns in found
            )
            warm_starts.append((row.title, backend, f"{row.steps:,}", courses, f"{harm:.1%}"))
            if harm > MOST_HARM:
                misses.append(f"{row.title}, {backend}: a harm of {harm:.1%} is above {MOST_HARM:.0%}")
    sections = [
        f"{describe_machine()}.",
        f"A return is the mean over {EPISODES} episodes that the last model plays with its best actions, after "
        f"10,000 updates, on seeds from {FIRST_EPISODE_SEED:,}.",
        markdown_table(("from a log", "backend", "return of each seed", "median"), from_logs),
        f"A warm start is evaluated at its start and {ONLINE_EVALUATIONS} more times, on the same 20 episodes. Its "
        "harm is how far its worst evaluation is below its first.",
        markdown_table(
            ("warm start", "backend", "steps", "each seed's first, worst and last", "median harm"),
            warm_starts,
        ),
    ]
    write_page(out / "from_logs.md", "Policies from logs, and warm starts", sections)
    return misses


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("medium", "expert", "agent"):
        parser.add_argument(name, type=Path)
    parser.add_argument("rows", nargs="*", help=f"any of: {', '.join(ROWS)}")
    parser.add_argument("--backends", nargs="+", choices=["torch", "tf"], default=["torch", "tf"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one thread")
    parser.add_argument("--runs", type=Path, default=ROOT / "runs/from_logs")
    parser.add_argument("--out", type=Path, default=ROOT / "docs/results")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"unknown rows: {', '.join(sorted(unknown))}")
    threads = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS")
    os.environ.update(dict.fromkeys(threads, "1"), TF_CPP_MIN_LOG_LEVEL="3")

    file = arguments.out / "from_logs.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for kind in (FromLog, WarmStart):  # The warm starts need the models from the logs.
            names = [name for name in arguments.rows or ROWS if isinstance(ROWS[name], kind)]
            jobs = itertools.product(names, arguments.backends, arguments.seeds)
            running = {" ".join(map(str, job)): pool.submit(run, *job, arguments) for job in jobs}
            for key, future in running.items():
                results[key] = future.result()
                write_text(file, json.dumps(results, indent=1, sort_keys=True))
                print(key, results[key], flush=True)
    return report_misses(report(results, arguments.out))


if __name__ == "__main__":
    sys.exit(main())
