"""Time one action of a small and a large policy in C, ONNX Runtime, LiteRT and NumPy.

Also time `Policy.act_many` against a loop of `Policy.act`, for many episodes with an LSTM.

    python benchmarks/latency.py    # about three minutes

Writes latency.json and latency.md. Exits with 1 if a target is missed. Run it on a quiet machine.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from reporting import describe_machine, markdown_table, report_misses, write_page, write_text
from threadpoolctl import threadpool_limits

import twinrl


class Network(NamedTuple):
    encoder: dict
    observation_size: int
    action_space: spaces.Space
    target: float | None
    """How many times as fast as ONNX Runtime the C must be."""


NETWORKS = {
    "4-64-64-2, tanh": Network({"hidden": [64, 64], "activation": "tanh"}, 4, spaces.Discrete(2), None),
    "48-512-256-128-12, ELU": Network(
        {"hidden": [512, 256, 128], "activation": "elu"}, 48, spaces.Box(-1, 1, (12,)), 2.0
    ),
}
C_BUILDS = {"C": ["-O3", "-march=native"], "C at -O2": ["-O2"]}
OBSERVATIONS = 1000
"""A lap acts once on each. They differ, so that the processor cannot learn the branches that one of them takes."""
EPISODES = 256
SERVING_BACKENDS = ("numpy", "torch", "tf")
SERVING_TARGET = 10.0
"""How many times as fast as a loop of `act` a call of `act_many` must be."""
SERVING_STEPS = 4

C_TIMER = """
#include <stdio.h>
#include <time.h>
#include "policy.h"

static policy_inputs observations[OBSERVATIONS];

int main(void) {
    policy_state state;
    policy_outputs out;
    struct timespec start, end;
    if (policy_self_test() || !fread(observations, sizeof observations, 1, stdin)) return 1;
    policy_reset(&state);
    for (int lap = 0; lap < 2; ++lap) { /* The first warms the caches. */
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int i = 0; i < OBSERVATIONS; ++i) policy_act(&state, &observations[i], &out);
        clock_gettime(CLOCK_MONOTONIC, &end);
    }
    printf("%.9f", (end.tv_sec - start.tv_sec) + 1e-9 * (end.tv_nsec - start.tv_nsec));
    return 0;
}
"""

Lap = Callable[[], float]
"""Acts on every observation, and returns the seconds that took."""


def c_lap(export: Path, flags: list[str], observations: np.ndarray, program: Path) -> Lap:
    timer = program.with_suffix(".c")
    timer.write_text(C_TIMER)
    sources = [timer, *export.glob("*.c")]
    command = ["cc", *flags, f"-DOBSERVATIONS={OBSERVATIONS}", "-I", export, *sources, "-o", program, "-lm"]
    subprocess.run(command, check=True)
    return lambda: float(subprocess.check_output([program], input=observations.tobytes()))


def python_lap(act: Callable[[np.ndarray], object], observations: np.ndarray) -> Lap:
    rows = list(observations)

    def lap() -> float:
        for _ in range(2):  # The first warms the caches.
            start = time.perf_counter()
            for row in rows:
                act(row)
        return time.perf_counter() - start

    return lap


def onnx_actor(path: Path) -> Callable[[np.ndarray], object]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda row: session.run(["action"], {"obs": row})


def litert_actor(path: Path) -> Callable[[np.ndarray], object]:
    """The interpreter's own calls, which are faster than its signature runner."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=str(path), num_threads=1)
    interpreter.allocate_tensors()
    obs = interpreter.get_input_details()[0]["index"]
    action = interpreter.get_output_details()[0]["index"]

    def act(row: np.ndarray) -> object:
        interpreter.set_tensor(obs, row)
        interpreter.invoke()
        return interpreter.get_tensor(action)

    return act


def measure(network: Network, laps: int, folder: Path) -> dict[str, list[float]]:
    """Return, for each contender, the microseconds of one action in each lap. They take turns lap by lap."""
    observation_space = spaces.Box(-np.inf, np.inf, (network.observation_size,))
    spec = {"encoder": {"type": "mlp", **network.encoder}}
    model = twinrl.build(spec, observation_space, network.action_space, "numpy")
    for format, name in (("c", "policy"), ("onnx", "policy.onnx"), ("litert", "policy.tflite")):
        twinrl.export(model, folder / name, format, action_only=True)

    rows = np.random.default_rng(0).standard_normal((OBSERVATIONS, 1, network.observation_size), np.float32)
    policy = twinrl.Policy(model)
    contenders = {
        name: c_lap(folder / "policy", flags, rows, folder / f"timer{index}")
        for index, (name, flags) in enumerate(C_BUILDS.items())
    }
    contenders["ONNX Runtime"] = python_lap(onnx_actor(folder / "policy.onnx"), rows)
    contenders["LiteRT"] = python_lap(litert_actor(folder / "policy.tflite"), rows)
    contenders["NumPy"] = python_lap(lambda obs: policy.act(obs, deterministic=True), rows[:, 0])

    microseconds: dict[str, list[float]] = {name: [] for name in contenders}
    with threadpool_limits(1):
        for _ in range(laps):
            for name, lap in contenders.items():
                microseconds[name].append(lap() / OBSERVATIONS * 1e6)
    return microseconds


def speed_ups(microseconds: dict[str, list[float]]) -> list[float]:
    """Return how many times as fast as ONNX Runtime the C was, in each lap."""
    return [onnx / c for onnx, c in zip(microseconds["ONNX Runtime"], microseconds["C"], strict=True)]


def misses_target(name: str, microseconds: dict[str, list[float]]) -> bool:
    target = NETWORKS[name].target
    return target is not None and statistics.median(speed_ups(microseconds)) < target


def table(results: dict[str, dict[str, list[float]]]) -> str:
    rows = []
    for name, microseconds in results.items():
        ratios = speed_ups(microseconds)
        rows.append(
            [
                name,
                *(f"{statistics.median(laps):.1f} us" for laps in microseconds.values()),
                f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            ]
        )
    contenders = next(iter(results.values()))
    return markdown_table(["network", *contenders, "ONNX Runtime over C"], rows)


def measure_serving(backend: str, laps: int) -> dict[str, list[float]]:
    """Return the microseconds of one step of every episode in each lap: by a loop of `act`, and by `act_many`."""
    model = twinrl.build({"memory": "lstm"}, spaces.Box(-np.inf, np.inf, (8,)), spaces.Discrete(4), backend)
    steps = np.random.default_rng(0).standard_normal((SERVING_STEPS, EPISODES, 8), np.float32)
    policy = twinrl.Policy(model)
    # One policy for the whole loop is the loop's best case: with one for each episode, it misses the caches.
    contenders = {
        "act": python_lap(lambda rows: [policy.act(row) for row in rows], steps),
        "act_many": python_lap(lambda rows: policy.act_many(dict(enumerate(rows))), steps),
    }
    microseconds: dict[str, list[float]] = {name: [] for name in contenders}
    with threadpool_limits(1):
        for _ in range(laps):
            for name, lap in contenders.items():
                microseconds[name].append(lap() / SERVING_STEPS * 1e6)
    return microseconds


def serving_speed_ups(microseconds: dict[str, list[float]]) -> list[float]:
    return [loop / many for loop, many in zip(microseconds["act"], microseconds["act_many"], strict=True)]


def serving_table(results: dict[str, dict[str, list[float]]]) -> str:
    rows = []
    for backend, microseconds in results.items():
        ratios = serving_speed_ups(microseconds)
        times = [f"{statistics.median(laps) / 1000:.1f} ms" for laps in microseconds.values()]
        rows.append(
            [backend, *times, f"{statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"]
        )
    return markdown_table(["backend", "a loop of `act`", "`act_many`", "ratio"], rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--laps", type=int, default=15, help="turns that each contender takes")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "results")
    arguments = parser.parse_args()
    if arguments.laps < 1:
        parser.error("--laps must be 1 or more")

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    results = {}
    for name, network in NETWORKS.items():
        with tempfile.TemporaryDirectory() as folder:
            results[name] = measure(network, arguments.laps, Path(folder))
    serving = {backend: measure_serving(backend, arguments.laps) for backend in SERVING_BACKENDS}

    compiler = subprocess.check_output(["cc", "--version"], text=True).splitlines()[0]
    machine = f"{describe_machine('onnxruntime', 'ai-edge-litert', 'emx-onnx-cgen')}; {compiler}"
    setting = f"{machine}. Threads: 1. Laps: {arguments.laps}."
    method = "Each figure is the median over laps. The ratio has its lowest and highest in brackets."
    served = f"One step of {EPISODES} episodes, with two dense layers of 64 and an LSTM of 128:"
    tables = [table(results), served, serving_table(serving)]
    write_page(arguments.out / "latency.md", "Latency", [setting, method, *tables])
    figures = {"machine": machine, "microseconds": results, "serving_microseconds": serving}
    write_text(arguments.out / "latency.json", json.dumps(figures, indent=1))
    print(*tables, sep="\n\n")
    misses = [name for name, microseconds in results.items() if misses_target(name, microseconds)]
    for backend, microseconds in serving.items():
        if statistics.median(serving_speed_ups(microseconds)) < SERVING_TARGET:
            misses.append(f"act_many on {backend}")
    return report_misses(misses)


if __name__ == "__main__":
    sys.exit(main())
