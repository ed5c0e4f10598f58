"""Train on tasks with goals, with the defaults. Then time SAC with hindsight against Stable-Baselines3's.

    python benchmarks/goals.py sac-FetchReach sac-PointMaze dqn-bits dqn-bits-without
    python benchmarks/goals.py speed-small speed-large --jobs 1    # on a quiet machine

It needs Gymnasium-Robotics, and that needs MuJoCo 3.10 or earlier. So run it in a virtual environment of its own:

    pip install '.[torch,tf]' stable-baselines3 gymnasium-robotics 'mujoco<3.11'

Writes goals.json and goals.md. Exits with 1 if a target is missed. Run it again to go on after a stop.
"""

import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
from defaults import EPISODES, FOUR_SEEDS, Jobs, Results, main, runs_of
from learning import FIRST_EPISODE_SEED
from reporting import describe_machine, markdown_table, write_page

FETCH_REACH = "gymnasium_robotics:FetchReach-v4"
POINT_MAZE = {"id": "gymnasium_robotics:PointMaze_UMaze-v3", "info_keys": ["success"]}
BITS = {"factory": "bit_flipping:BitFlipping"}


class Row(NamedTuple):
    name: str
    title: str
    algorithm: dict[str, Any]
    env: Any
    steps: int
    figure: str
    """`return`, or `success`: the share of episodes whose last step is at the goal."""
    target: float | None
    published: str = ""
    seeds: tuple[tuple[int, str], ...] = FOUR_SEEDS


class Speed(NamedTuple):
    """Some work that twinrl and its peer both do: one update for each step, in rounds of `train_every`."""

    name: str
    title: str
    hidden: list[int]
    batch_size: int
    train_every: int


SAC, DQN, PLAIN_DQN = {"type": "sac"}, {"type": "dqn"}, {"type": "dqn", "hindsight": False}
ROWS = [
    Row("sac-FetchReach", "SAC, FetchReach-v4", SAC, FETCH_REACH, 20_000, "return", -1.8, "TQC: -1.66"),
    Row("sac-PointMaze", "SAC, PointMaze_UMaze-v3", SAC, POINT_MAZE, 100_000, "success", 0.9),
    Row("dqn-bits", "DQN, flipping 20 bits", DQN, BITS, 200_000, "success", 0.95),
    Row(
        "dqn-bits-without",
        "The same, no hindsight, on two seeds",
        PLAIN_DQN,
        BITS,
        200_000,
        "success",
        None,
        seeds=FOUR_SEEDS[:2],
    ),
]

PEER = "Stable-Baselines3"
SPEEDS = [
    Speed("speed-small", "twinrl's default sizes: 128-128, 128 rows, rounds of 32", [128, 128], 128, 32),
    Speed("speed-large", f"{PEER}'s default sizes: 256-256, 256 rows, rounds of 1", [256, 256], 256, 1),
]
CONTENDERS = {
    PEER: None,
    "torch": ("torch", False),
    "torch, compiled": ("torch", True),
    "TensorFlow": ("tf", False),
}
"""For twinrl, the backend and `compile`."""
SPEED_TARGET = 2.0
ROUNDS = 3
WARM_UP_STEPS = 512
TIMED_STEPS = 1024
SHARED = {"learning_starts": 300, "learning_rate": 3e-4, "gamma": 0.98}


def run(row: Row, seed: int, backend: str) -> dict[str, float]:
    """Train, and then play the final episodes."""
    import twinrl

    start = sum(os.times()[:4])  # Processor time, with that of the compiler.
    config = {"algorithm": row.algorithm, "env": row.env, "steps": row.steps, "seed": seed}
    model = twinrl.train(config, backend, progress=False)
    minutes = (sum(os.times()[:4]) - start) / 60

    result = twinrl.evaluate(
        twinrl.convert(model, "numpy"), row.env, episodes=EPISODES, seed=FIRST_EPISODE_SEED
    )
    success = result.metrics.get("success_rate", result.metrics.get("info/success"))
    return {"return": result.mean_return, "success": success, "minutes": minutes}


class Clocked(gym.Wrapper):
    """Notes when its warm-up and its timed steps are over. A copy that does not train never gets that far."""

    def __init__(self, times: list[float]) -> None:
        super().__init__(gym.make(FETCH_REACH, disable_env_checker=True))
        self._times = times
        self._steps = 0

    def step(self, action: Any) -> Any:
        self._steps += 1
        if self._steps in (WARM_UP_STEPS, WARM_UP_STEPS + TIMED_STEPS):
            self._times.append(time.perf_counter())
        return super().step(action)


def train_twinrl(work: Speed, times: list[float], backend: str, compile: bool) -> None:
    import twinrl

    algorithm = {
        "type": "sac",
        "hindsight": {"strategy": "future", "goals": 4},
        "batch_size": work.batch_size,
        "train_every": work.train_every,
        "updates": work.train_every,
        "n_step": 1,
        "replay_size": 10_000,
        "target_update_rate": 0.005,
        "critic": {"hidden": work.hidden, "layer_norm": False},
        "noise_color": "white",
        "target_entropy": None,
        "normalize_rewards": False,
    }
    config = {
        "env": lambda: Clocked(times),
        "model": {
            "preprocessors": [],
            "encoder": {"type": "mlp", "hidden": work.hidden, "activation": "relu"},
        },
        "algorithm": algorithm | SHARED,
        "steps": WARM_UP_STEPS + TIMED_STEPS,
        "compile": compile,
        "threads": 1,
        "evaluation": False,
    }
    twinrl.train(config, backend, progress=False)


def train_peer(work: Speed, times: list[float]) -> None:
    from timing.workloads import import_sb3

    sb3 = import_sb3()
    model = sb3.SAC(
        "MultiInputPolicy",
        Clocked(times),
        replay_buffer_class=sb3.HerReplayBuffer,
        replay_buffer_kwargs={"goal_selection_strategy": "future", "n_sampled_goal": 4},
        buffer_size=10_000,
        policy_kwargs={"net_arch": work.hidden},
        device="cpu",
        seed=0,
        batch_size=work.batch_size,
        train_freq=work.train_every,
        gradient_steps=work.train_every,
        **SHARED,
    )
    model.learn(WARM_UP_STEPS + TIMED_STEPS)


def time_one(work: Speed, contender: str) -> dict[str, float]:
    times = [time.perf_counter()]
    if contender == PEER:
        train_peer(work, times)
    else:
        train_twinrl(work, times, *CONTENDERS[contender])
    return {"start_up": times[1] - times[0], "steps_per_second": TIMED_STEPS / (times[2] - times[1])}


def time_in_a_fresh_process(work: Speed, contender: str) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(time_one, work, contender).result()


def jobs_of(row: Row | Speed) -> Jobs:
    if isinstance(row, Speed):  # The contenders take turns.
        return {
            f"{row.name} {name} {turn}": (time_in_a_fresh_process, row, name)
            for turn in range(ROUNDS)
            for name in CONTENDERS
        }
    return {f"{row.name} {seed}": (run, row, seed, backend) for seed, backend in row.seeds}


def learning_table(results: Results, misses: list[str]) -> str:
    table = []
    for row in ROWS:
        if not (runs := runs_of(row, results)):
            misses.append(f"{row.title}: has not been run")
            continue
        shown = ("{:.2f}" if row.figure == "return" else "{:.0%}").format
        figures = [each[row.figure] for each in runs]
        median = statistics.median(figures)
        table.append([
            row.title, f"{row.steps:,}", row.figure, " / ".join(map(shown, figures)), f"**{shown(median)}**",
            "" if row.target is None else shown(row.target), f"{max(each['minutes'] for each in runs):.1f}",
            row.published,
        ])  # fmt: skip
        if row.target is not None and median < row.target:
            misses.append(f"{row.title}: {shown(median)} is below {shown(row.target)}")
    header = ["task", "steps", "figure", "each seed", "median", "target", "minutes", "the zoo, tuned"]
    return markdown_table(header, table)


def speed_table(results: Results, misses: list[str]) -> str:
    def median(work: Speed, name: str, figure: str) -> float:
        return statistics.median(results[f"{work.name} {name} {turn}"][figure] for turn in range(ROUNDS))

    table = []
    for work in SPEEDS:
        if jobs_of(work).keys() - results.keys():
            misses.append(f"{work.name}: has not been run")
            continue
        for name in CONTENDERS:
            speed, start_up = (median(work, name, figure) for figure in ("steps_per_second", "start_up"))
            ratio = speed / median(work, PEER, "steps_per_second")
            table.append([work.title, name, f"{speed:,.0f}", f"{ratio:.2f}", f"{start_up:.0f}"])
            if name != PEER and ratio < SPEED_TARGET:
                misses.append(f"{work.name}, {name}: {ratio:.2f} times {PEER}'s speed")
    return markdown_table(["work", "trained by", "steps a second", "ratio", "start-up, in seconds"], table)


def report(results: Results, out: Path) -> list[str]:
    """Write the tables. Return the figures that miss their targets."""
    misses: list[str] = []
    blocks = [
        f"{describe_machine('mujoco', 'gymnasium-robotics', 'stable-baselines3')}.",
        f"Seeds 0 and 1 run on torch, and 2 and 3 on TensorFlow. A figure is the mean of {EPISODES} episodes that the "
        f"last model plays with its best actions, on seeds from {FIRST_EPISODE_SEED:,}. An episode is a success if its "
        "last step is at the goal. The minutes are the processor time of the slowest seed on one thread.",
        learning_table(results, misses),
        "SAC with hindsight on FetchReach, on the same work: equal networks and batches, one update for each step, "
        f"and one thread. Each figure is the median of {ROUNDS} runs of {TIMED_STEPS:,} steps. Start-up is the "
        f"imports, any compiling, and the {WARM_UP_STEPS} steps before those.",
        speed_table(results, misses),
    ]
    write_page(out / "goals.md", "Goals", blocks)
    return misses


if __name__ == "__main__":
    sys.exit(main(__doc__, [*ROWS, *SPEEDS], "goals", report, jobs_of))
