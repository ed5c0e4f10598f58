"""Forward and backward through built models: against hand-written ones, and as they grow."""

import functools
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import spaces

import twinrl
from timing.results import GROWTH, NATIVE, Result
from timing.turns import FRAMEWORKS, Clock, Settings, seconds_per_call, take_turns
from timing.workloads import IMAGES, NATURE

ACTIONS = 4
VECTORS = spaces.Box(-np.inf, np.inf, (8,))
_SECONDS_A_TURN = 0.08
_TURNS_A_LAP = 3

Pair = tuple[str, Callable[[], Any], Callable[[], Any]]
"""A name, the pass that is measured, and the pass that it is compared with."""


def against_hand_written(settings: Settings) -> list[Result]:
    return _compare(_built_and_by_hand, NATIVE, 1.1, settings)


def ensemble_against_hand_written(settings: Settings) -> list[Result]:
    return _compare(_ensemble_and_by_hand, NATIVE, 1.0, settings)


def longer_sequences(settings: Settings) -> list[Result]:
    return _compare(_long_and_short, GROWTH, 11, settings)


def more_routes(settings: Settings) -> list[Result]:
    return _compare(_many_and_few_routes, GROWTH, None, settings)


def _mlp(*hidden: int) -> dict[str, Any]:
    return {"encoder": {"type": "mlp", "hidden": hidden, "activation": "tanh"}}


def _build(spec: dict[str, Any], space: spaces.Box, backend: str) -> Any:
    spec = {"head": {"type": "actor_critic", "hidden": []}, "value_tower": "shared"} | spec
    return twinrl.build(spec, space, spaces.Discrete(ACTIONS), backend=backend)


def _vectors(*leading: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((*leading, *VECTORS.shape), dtype=np.float32)


def _built_and_by_hand(backend: str, native: ModuleType) -> Iterator[Pair]:
    images = np.random.default_rng(0).integers(256, size=(32, *IMAGES.shape), dtype=np.uint8)
    recurrent = _mlp(64) | {"memory": {"type": "lstm", "size": 128}}
    for name, spec, space, by_hand, batch in (
        ("MLP 64-64, batch 256", _mlp(64, 64), VECTORS, native.mlp(8, 64, ACTIONS), _vectors(256)),
        ("MLP 256-256, batch 256", _mlp(256, 256), VECTORS, native.mlp(8, 256, ACTIONS), _vectors(256)),
        ("Nature CNN, batch 32", {"encoder": NATURE}, IMAGES, native.nature(ACTIONS), images),
        ("LSTM 128, 32 by 32 steps", recurrent, VECTORS, native.lstm(8, 64, 128, ACTIONS), _vectors(32, 32)),
    ):
        built = _build(spec, space, backend)
        if native.kernel_size(built) != native.kernel_size(by_hand):
            raise SystemExit(f"{name}: the built and the hand-written network differ in size.")
        yield name, native.training_pass(built, batch), native.training_pass(by_hand, batch)


def _ensemble_and_by_hand(backend: str, native: ModuleType) -> Iterator[Pair]:
    members = 10
    torques = spaces.Box(-1, 1, (ACTIONS,))
    built = twinrl.build({"head": {"type": "critic", "ensemble": members}}, VECTORS, torques, backend=backend)
    by_hand = native.critics(members, 8, ACTIONS, 256)
    name = "critic ensemble of 10 against ten critics, 256-256, batch 256"
    if native.weight_count(built) != native.weight_count(by_hand):
        raise SystemExit(f"{name}: the built and the hand-written network differ in size.")
    actions = np.random.default_rng(1).uniform(-1, 1, (256, ACTIONS)).astype(np.float32)
    batch = _vectors(256)
    yield name, native.critic_pass(built, batch, actions), native.critic_pass(by_hand, batch, actions)


def _long_and_short(backend: str, native: ModuleType) -> Iterator[Pair]:
    for memory in ("lstm", "gtrxl"):
        model = _build(_mlp(64) | {"memory": {"type": memory, "size": 64}}, VECTORS, backend)
        long, short = (native.training_pass(model, _vectors(8, length)) for length in (640, 64))
        yield f"{memory}: sequences of 64 and 640 steps", long, short


def _many_and_few_routes(backend: str, native: ModuleType) -> Iterator[Pair]:
    passes = []
    for count in (20, 2):
        routes = {tag: {"type": "actor_critic", "hidden": [64]} for tag in range(count)}
        spec = _mlp(64, 64) | {"head": {"type": "routed", "tag": {"index": -1}, "routes": routes}}
        batch = _vectors(256)
        batch[:, -1] = np.arange(256) % count
        passes.append(native.training_pass(_build(spec, VECTORS, backend), batch))
    yield "2 and 20 routes, batch 256", *passes


def _compare(pairs: Callable[..., Iterator[Pair]], table: str, at_most: float | None, settings: Settings):
    turns = settings.laps * _TURNS_A_LAP
    laps = take_turns({name: functools.partial(_time, pairs, name, turns) for name in FRAMEWORKS}, 1)
    return [
        Result(table, work, backend, "ms", *times, at_most=at_most)
        for backend in FRAMEWORKS
        for work, times in laps[backend][0].note.items()
    ]


def _time(pairs: Callable[..., Iterator[Pair]], backend: str, turns: int, clock: Clock) -> None:
    times = {}
    for name, *calls in pairs(backend, importlib.import_module(f"timing.by_hand_{backend}")):
        for call in calls * 3:
            call()
        rounds = [[1e3 * seconds_per_call(call, _SECONDS_A_TURN) for call in calls] for _ in range(turns)]
        times[name] = list(zip(*rounds, strict=True))
    clock.lap(times)
