"""Train with the defaults on tasks in awkward units, or with a wild value, and on a machine that is busy.

    python benchmarks/units.py [--backend torch] [ROW ...]

Writes units.json and units.md. Exits with 1 if a target is missed. Run it again to go on after a stop. Nothing else
may run beside the row `busy`, which is timed by the clock.
"""

import argparse
import functools
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation, TransformReward
from learning import FIRST_EPISODE_SEED
from reporting import describe_machine, markdown_table, report_misses, write_page, write_text

import twinrl

RESULTS = Path(__file__).parents[1] / "docs" / "results"
EPISODES = 100
MOST_SLOWDOWN = 1.5


class Battery(gym.Env):
    """Trade energy for 48 hours, at a price that swings around 0.05 each day. A positive action buys."""

    capacity, power = 40_000.0, 10_000.0

    def __init__(self, discrete: bool = False) -> None:
        self.observation_space = spaces.Dict(
            charge=spaces.Box(0, self.capacity, (1,)),
            price=spaces.Box(0, 1, (1,)),
            hour=spaces.Box(0, 48, (1,)),
        )
        self.action_space = (
            spaces.Discrete(3, start=-1) if discrete else spaces.Box(-self.power, self.power, (1,))
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.charge, self.hour = 0.0, 0
        return self.observe(), {}

    def step(self, action: Any) -> Any:
        wanted = action[0] if np.ndim(action) else action * self.power
        bought = float(np.clip(wanted, -self.charge, self.capacity - self.charge))
        reward = -bought * self.price
        self.charge, self.hour = self.charge + bought, self.hour + 1
        return self.observe(), reward, self.hour == 48, False, {}

    def observe(self) -> dict[str, Any]:
        self.price = max(0.05 - 0.03 * np.sin(np.pi * self.hour / 12) + self.np_random.normal(0, 0.005), 0.0)
        return {key: np.float32([getattr(self, key)]) for key in self.observation_space}


def rules_return() -> float:
    """Return what a simple rule earns in `Battery`: buy below 0.04, and sell above 0.06."""
    env, total = Battery(discrete=True), 0.0
    for episode in range(EPISODES):
        env.reset(seed=FIRST_EPISODE_SEED + episode)
        total += sum(env.step(int(env.price < 0.04) - int(env.price > 0.06))[1] for _ in range(48))
    return float(total / EPISODES)


def in_other_units(env_id: str) -> gym.Env:
    """Return the task with its observations scaled by 1e-3 to 1e4 and shifted, and its rewards times 1,000."""
    env = gym.make(env_id)
    scale = np.logspace(-3, 4, env.observation_space.shape[0])
    space = spaces.Box(-np.inf, np.inf, scale.shape)
    env = TransformObservation(env, lambda obs: np.float32((obs + 5) * scale), space)
    return TransformReward(env, lambda reward: 1000 * reward)


class Glitch(gym.Wrapper):
    """CartPole, in which the process's 5,000th step has a wild reward, or two wild sensors."""

    def __init__(self, kind: str, steps: Any) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self.kind, self.steps = kind, steps

    def step(self, action: Any) -> Any:
        obs, reward, *rest = super().step(action)
        if next(self.steps) == 5000:
            reward = -1e6 if self.kind == "reward" else reward
            obs = np.float32([obs[0], obs[1], -9999, -9999]) if self.kind == "sensors" else obs
        return obs, reward, *rest


def glitch(kind: str) -> Callable[[], gym.Env]:
    steps = itertools.count()
    return lambda: Glitch(kind, steps)


class Row(NamedTuple):
    title: str
    algorithm: str
    env: Callable[[], gym.Env]
    steps: int
    target: float | None
    """None stands for the return of the simple rule."""


ROWS = {
    "battery-ppo": Row("a battery trader", "ppo", Battery, 100_000, None),
    "battery-dqn": Row("a battery trader", "dqn", functools.partial(Battery, True), 30_000, None),
    "battery-sac": Row("a battery trader", "sac", Battery, 20_000, None),
    "pendulum": Row(
        "Pendulum in other units", "ppo", lambda: in_other_units("Pendulum-v1"), 200_000, -200_000
    ),
    "acrobot": Row("Acrobot in other units", "dqn", lambda: in_other_units("Acrobot-v1"), 50_000, -100_000),
    "reward": Row("CartPole, where one step pays -1e6", "ppo", glitch("reward"), 50_000, 475),
    "sensors": Row("CartPole, where two sensors read -9999 once", "ppo", glitch("sensors"), 50_000, 475),
}


def final_return(row: Row, backend: str) -> float:
    config = {"algorithm": row.algorithm, "env": row.env, "steps": row.steps, "evaluation": False}
    model = twinrl.convert(twinrl.train(config, backend, progress=False), "numpy")
    return twinrl.evaluate(model, row.env, episodes=EPISODES, seed=FIRST_EPISODE_SEED).mean_return


def slowdown_when_busy() -> float:
    """Return the time of PPO's defaults on torch over that with `threads: 1`, while every core has other work."""
    config = {"env": "CartPole-v1", "steps": 20_000, "evaluation": False}
    twinrl.train(config, "torch", steps=1, progress=False)
    others = [
        subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count() or 1)
    ]
    seconds = {"auto": 0.0, 1: 0.0}
    try:
        for threads in ("auto", 1, 1, "auto"):
            start = time.perf_counter()
            twinrl.train(config | {"threads": threads}, "torch", progress=False)
            seconds[threads] += time.perf_counter() - start
    finally:
        for process in others:
            process.kill()
    return seconds["auto"] / seconds[1]


def report(results: dict[str, float]) -> list[str]:
    """Write the table. Return the figures that miss their targets."""
    table, misses = [], []
    for (name, row), backend in itertools.product(ROWS.items(), ("torch", "tf")):
        if (found := results.get(f"{name} {backend}")) is not None:
            target = rules_return() if row.target is None else row.target
            cells = [row.algorithm.upper(), f"{row.steps:,}", backend, f"{found:,.0f}", f"{target:,.0f}"]
            table.append([row.title, *cells])
            misses += [f"{name}, {backend}: {found:,.0f} is below {target:,.0f}"] * (found < target)
    blocks = [
        f"{describe_machine()}.",
        f"Each run has the defaults, and the seed 0. A return is the mean of {EPISODES} episodes that the last model "
        "plays with its best actions. The trader's target is what a rule earns that buys below 0.04 and sells above "
        "0.06. In other units, observations are scaled by 1e-3 to 1e4 and shifted, and rewards by 1,000.",
        markdown_table(["task", "algorithm", "steps", "backend", "return", "target"], table),
    ]
    if "busy" in results:
        blocks.append(
            f"While every core has other work, PPO's defaults on torch take {results['busy']:.2f} times as long as "
            "with `threads: 1`."
        )
        misses += [f"busy: {results['busy']:.2f} times as long"] * (results["busy"] > MOST_SLOWDOWN)
    write_page(RESULTS / "units.md", "Other units, and wild values", blocks)
    return misses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"any of: {', '.join(ROWS)}, busy")
    parser.add_argument("--backend", choices=["torch", "tf"], default="torch")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - {*ROWS, "busy"}:
        parser.error(f"unknown rows: {', '.join(sorted(unknown))}")
    file = RESULTS / "units.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    for name in arguments.rows or (*ROWS, "busy"):
        key = name if name == "busy" else f"{name} {arguments.backend}"
        if key not in results:
            results[key] = (
                slowdown_when_busy() if name == "busy" else final_return(ROWS[name], arguments.backend)
            )
            print(key, results[key], flush=True)
            write_text(file, json.dumps(results, indent=1, sort_keys=True))
    return report_misses(report(results))


if __name__ == "__main__":
    sys.exit(main())
