"""Train several agents with the defaults. Then time training against the environment alone, and Stable-Baselines3.

    python benchmarks/agents.py ppo-spread ppo-speaker ppo-tictactoe dqn-tictactoe ppo-connect-four
    python benchmarks/agents.py speed --jobs 1    # on a quiet machine

It needs the agents extra, mpe2 and SuperSuit. Writes agents.json and agents.md. Exits with 1 if a target is missed.
Run it again to go on after a stop.
"""

import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from defaults import EPISODES, FOUR_SEEDS, Jobs, Results, main
from learning import FIRST_EPISODE_SEED
from reporting import describe_machine, markdown_table, write_page

GAMES_IN_A_SEAT = 1000
SPREAD = "mpe2.simple_spread_v4:parallel_env"
SPEAKER = "mpe2.simple_speaker_listener_v4:parallel_env"
TIC_TAC_TOE = "pettingzoo.classic.tictactoe_v3:env"
CONNECT_FOUR = "pettingzoo.classic.connect_four_v3:env"


class Row(NamedTuple):
    name: str
    title: str
    env: str
    steps: int
    figure: str
    """`return`; or against random play, the `wins` in both seats or the `losses` in the worse one."""
    target: float


ROWS = [
    Row("ppo-spread", "PPO, simple_spread", SPREAD, 2_000_000, "return", -13),
    Row("ppo-speaker", "PPO, simple_speaker_listener", SPEAKER, 1_000_000, "return", -12),
    Row("ppo-tictactoe", "PPO, tic-tac-toe", TIC_TAC_TOE, 500_000, "losses", 0.02),
    Row("dqn-tictactoe", "DQN, tic-tac-toe", TIC_TAC_TOE, 500_000, "losses", 0.02),
    Row("ppo-connect-four", "PPO, Connect Four", CONNECT_FOUR, 2_000_000, "wins", 0.97),
]


class Speed(NamedTuple):
    name: str = "speed"


ALONE, PEER = "the environment alone", "Stable-Baselines3 with SuperSuit"
CONTENDERS = (ALONE, PEER, "torch", "tf")
COPIES, ROLLOUT_STEPS, BATCH_SIZE, EPOCHS = 8, 256, 256, 10
ROLLOUT = COPIES * ROLLOUT_STEPS
TIMED_ROLLOUTS = 3
ROUNDS = 3
LEAST_SHARE_OF_ENVIRONMENT = 0.8


def run(row: Row, seed: int, backend: str) -> dict[str, float]:
    """Train, and then play the final episodes."""
    import twinrl

    start = sum(os.times()[:4])  # Processor time, with that of the compiler.
    config = {"algorithm": row.name.partition("-")[0], "env": row.env, "steps": row.steps, "seed": seed}
    model = twinrl.convert(twinrl.train(config, backend, progress=False), "numpy")
    minutes = (sum(os.times()[:4]) - start) / 60

    if row.figure == "return":
        result = twinrl.evaluate(model, row.env, episodes=EPISODES, seed=FIRST_EPISODE_SEED)
        return {"return": result.mean_return, "minutes": minutes}
    games = 2 * GAMES_IN_A_SEAT
    result = twinrl.evaluate(model, row.env, episodes=games, seed=FIRST_EPISODE_SEED, opponent="random")
    losses = [sum(each < 0 for each in seat) / len(seat) for seat in result.returns_by_agent.values()]
    return {"wins": result.win_rate, "losses": max(losses), "minutes": minutes}


def spread(times: list[float]) -> Any:
    """Return simple_spread. It notes when its first rollout is over, and when the timed ones are."""
    from mpe2 import simple_spread_v4

    env = simple_spread_v4.parallel_env()
    step, steps = env.step, iter(range(sys.maxsize))

    def clocked(actions: Any) -> Any:
        if next(steps) in (ROLLOUT_STEPS + 1, (TIMED_ROLLOUTS + 1) * ROLLOUT_STEPS + 1):
            times.append(time.perf_counter())
        return step(actions)

    env.step = clocked
    return env


def step_alone(times: list[float]) -> None:
    envs = [spread(times) for _ in range(COPIES)]
    for step in range((TIMED_ROLLOUTS + 2) * ROLLOUT_STEPS):
        for env in envs:
            if not step or not env.agents:
                env.reset()
            env.step(dict.fromkeys(env.agents, step % 5))


def train_twinrl(times: list[float], backend: str) -> None:
    import twinrl

    sizes = {"num_envs": COPIES, "rollout_steps": ROLLOUT_STEPS, "batch_size": BATCH_SIZE, "epochs": EPOCHS}
    config = {
        "env": lambda: spread(times),
        "algorithm": {"type": "ppo", **sizes},
        "model": {
            "encoder": {"type": "mlp", "hidden": [64, 64]},
            "value_tower": "separate",
            "privileged": [],
        },
        "steps": (TIMED_ROLLOUTS + 2) * ROLLOUT,
        "compile": True,
        "threads": 1,
        "evaluation": False,
    }
    twinrl.train(config, backend, progress=False)


def train_peer(times: list[float]) -> None:
    from supersuit import pettingzoo_env_to_vec_env_v1
    from supersuit.vector import ConcatVecEnv
    from supersuit.vector.sb3_vector_wrapper import SB3VecEnvWrapper
    from timing.workloads import import_sb3

    copies = ConcatVecEnv([lambda: pettingzoo_env_to_vec_env_v1(spread(times))] * COPIES)
    sizes = {"n_steps": ROLLOUT_STEPS, "batch_size": BATCH_SIZE, "n_epochs": EPOCHS}
    model = import_sb3().PPO("MlpPolicy", SB3VecEnvWrapper(copies), device="cpu", **sizes)
    model.learn((TIMED_ROLLOUTS + 2) * ROLLOUT_STEPS * copies.num_envs)


def time_one(contender: str) -> dict[str, float]:
    times: list[float] = []
    if contender == ALONE:
        step_alone(times)
    elif contender == PEER:
        train_peer(times)
    else:
        train_twinrl(times, contender)
    return {"steps_per_second": TIMED_ROLLOUTS * ROLLOUT / (times[COPIES] - times[0])}


def time_in_a_fresh_process(contender: str) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(time_one, contender).result()


def jobs_of(row: Row | Speed) -> Jobs:
    if isinstance(row, Speed):  # The contenders take turns.
        return {
            f"speed {name} {turn}": (time_in_a_fresh_process, name)
            for turn in range(ROUNDS)
            for name in CONTENDERS
        }
    return {f"{row.name} {seed}": (run, row, seed, backend) for seed, backend in FOUR_SEEDS}


def learning_table(results: Results, misses: list[str]) -> str:
    table = []
    for row in ROWS:
        by_seed = [results.get(f"{row.name} {seed}") for seed, _ in FOUR_SEEDS]
        runs = [each for each in by_seed if each]
        if len(runs) < len(by_seed):
            misses.append(f"{row.title}: {len(runs)} of {len(by_seed)} seeds have been run")
        if not runs:
            continue
        shown = ("{:.1f}" if row.figure == "return" else "{:.1%}").format
        median = statistics.median(each[row.figure] for each in runs)
        seeds = " / ".join(shown(each[row.figure]) if each else "not run" for each in by_seed)
        minutes = max(each["minutes"] for each in runs)
        table.append(
            [
                row.title,
                f"{row.steps:,}",
                row.figure,
                seeds,
                f"**{shown(median)}**",
                shown(row.target),
                f"{minutes:.0f}",
            ]
        )
        if median >= row.target if row.figure == "losses" else median < row.target:
            misses.append(f"{row.title}: {shown(median)} misses {shown(row.target)}")
    return markdown_table(["task", "steps", "figure", "each seed", "median", "target", "minutes"], table)


def speed_table(results: Results, misses: list[str]) -> str:
    if jobs_of(Speed()).keys() - results.keys():
        misses.append("speed: has not been run")
        return "It has not been run."
    rates = {
        name: statistics.median(results[f"speed {name} {turn}"]["steps_per_second"] for turn in range(ROUNDS))
        for name in CONTENDERS
    }
    for name in ("torch", "tf"):
        if rates[name] < min(2 * rates[PEER], LEAST_SHARE_OF_ENVIRONMENT * rates[ALONE]):
            misses.append(f"speed, {name}: {rates[name] / rates[ALONE]:.0%} of the environment's own rate")
    table = [
        [name, f"{x:,.0f}", f"{x / rates[ALONE]:.0%}", f"{x / rates[PEER]:.2f}"] for name, x in rates.items()
    ]
    return markdown_table(["", "steps a second", "of the environment's rate", "times the peer's"], table)


def report(results: Results, out: Path) -> list[str]:
    """Write the tables. Return the figures that miss their targets."""
    misses: list[str] = []
    blocks = [
        f"{describe_machine('pettingzoo', 'mpe2')}.",
        "Seeds 0 and 1 run on torch, and 2 and 3 on TensorFlow. The last model plays its best actions, on seeds from "
        f"{FIRST_EPISODE_SEED:,}. A return is the mean over the agents and {EPISODES} episodes. A game is played "
        f"{GAMES_IN_A_SEAT:,} times in each seat against random play: wins are of both seats, and losses of the worse "
        "one. The minutes are the processor time of the slowest seed on one thread.",
        learning_table(results, misses),
        f"PPO on simple_spread, on the same work: {COPIES} copies, two 64-64 networks with no central critic, equal "
        f"batches and epochs, and one thread. Each figure is the median of {ROUNDS} runs of {TIMED_ROLLOUTS} rollouts, "
        "after one that is not timed.",
        speed_table(results, misses),
    ]
    write_page(out / "agents.md", "Several agents", blocks)
    return misses


if __name__ == "__main__":
    sys.exit(main(__doc__, [*ROWS, Speed()], "agents", report, jobs_of))
