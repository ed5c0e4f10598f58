"""Train each config in examples/training on both backends and report every run.

    python benchmarks/learning.py                       # everything; run it again to go on after a stop
    python benchmarks/learning.py ppo-cartpole ppo-taxi # these rows; the others keep their earlier results

Each run's last model plays on episode seeds that nothing else uses. Writes learning.json, learning.md and
learning.png. Exits with 1 if a target is missed.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

from learning_report import report
from learning_rows import EXAMPLES, ROWS
from reporting import describe_machine, report_misses, write_text

FIRST_EPISODE_SEED = 2_000_000
THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)


class Job(NamedTuple):
    row: str
    backend: str
    seed: int
    folder: Path


def run_job(job: Job) -> dict[str, Any]:
    """Train, or go on from a checkpoint, and then play the final episodes."""
    import twinrl
    from twinrl.envs import evaluate
    from twinrl.training.config.online import read_config
    from twinrl.training.runs import read_metrics
    from twinrl.training.runs.curves import thin

    row, start = ROWS[job.row], time.process_time()
    config = read_config(row.config, seed=job.seed)
    resume = (job.folder / "config.json").exists()
    twinrl.train(
        config, backend=job.backend, out=job.folder, resume=job.folder if resume else None, progress=False
    )
    seconds = time.process_time() - start
    model = twinrl.load(job.folder, backend="numpy")
    envs = [config.env.replace(options=config.env.options | options) for options in row.variants]
    played = [evaluate(model, env, episodes=row.episodes, seed=FIRST_EPISODE_SEED) for env in envs]
    returns = [each.mean_return for each in played]
    if row.exported:
        returns = [play_exported(model, job.folder / "policy.onnx", row.episodes)]
    return {
        "row": job.row,
        "backend": job.backend,
        "seed": job.seed,
        "settings": row.fingerprint(),
        "steps": config.steps,
        "returns": returns,
        "illegal_actions": sum(each.illegal_actions for each in played),
        "seconds": None if resume else round(seconds, 1),
        "curve": [part.round(3).tolist() for part in thin(*read_metrics(job.folder)["return"], points=50)],
        "machine": describe_machine(),
    }


def play_exported(model: Any, file: Path, episodes: int) -> float:
    """Return the mean return of an asymmetric model's ONNX file. It must not ask for a privileged part."""
    import onnxruntime

    import twinrl

    twinrl.export(model, file, "onnx")
    session = onnxruntime.InferenceSession(file)
    keys = [port.name.removeprefix("obs_") for port in session.get_inputs()]
    if {".".join(key) if isinstance(key, tuple) else key for key in model.spec.privileged} & set(keys):
        raise RuntimeError(f"{file} reads a privileged part: {keys}")
    total = 0.0
    with twinrl.model_env(model) as env:
        for episode in range(episodes):
            obs, _ = env.reset(seed=FIRST_EPISODE_SEED + episode)
            is_over = False
            while not is_over:
                (action,) = session.run(["action"], {f"obs_{key}": obs[key][None] for key in keys})
                obs, reward, terminated, truncated, _ = env.step(action[0])
                total += float(reward)
                is_over = terminated or truncated
    return total / episodes


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"any of: {', '.join(ROWS)}")
    parser.add_argument("--backends", nargs="+", choices=["torch", "tf"], default=["torch", "tf"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one thread")
    parser.add_argument("--runs", type=Path, default=EXAMPLES.parents[1] / "runs" / "learning")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "results")
    parser.add_argument("--again", action="store_true", help="train afresh, in place of earlier results")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"unknown rows: {', '.join(sorted(unknown))}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    os.environ.update(dict.fromkeys(THREAD_LIMITS, "1"), TF_CPP_MIN_LOG_LEVEL="3")
    file = arguments.out / "learning.json"
    results = {
        (result["row"], result["backend"], result["seed"]): result
        for result in (json.loads(file.read_text()) if file.exists() else [])
        if result["row"] in ROWS and result["settings"] == ROWS[result["row"]].fingerprint()
    }
    jobs = []
    for key in itertools.product(arguments.rows or ROWS, arguments.backends, arguments.seeds):
        folder = arguments.runs / f"{key[0]}-{ROWS[key[0]].fingerprint()}" / f"{key[1]}-{key[2]}"
        if arguments.again:
            results.pop(key, None)
            shutil.rmtree(folder, ignore_errors=True)
        if key not in results:
            jobs.append(Job(*key, folder))
    _save(file, results)
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        try:
            for number, done in enumerate(as_completed(pool.submit(run_job, job) for job in jobs), start=1):
                result = done.result()
                key = result["row"], result["backend"], result["seed"]
                results[key] = result
                _save(file, results)
                print(f"{number}/{len(jobs)}", *key, result["returns"], f"{result['seconds']} s", flush=True)
        finally:
            pool.shutdown(cancel_futures=True)
    return report_misses(report([results[key] for key in sorted(results)], arguments.out))


def _save(file: Path, results: dict[tuple[str, str, int], dict[str, Any]]) -> None:
    write_text(file, "[\n" + ",\n".join(json.dumps(results[key]) for key in sorted(results)) + "\n]")


if __name__ == "__main__":
    sys.exit(main())
