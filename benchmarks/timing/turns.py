"""Contenders run in processes of their own and take turns, lap by lap.

A machine's speed drifts, so each ratio comes from laps that ran next to each other. While one contender runs,
the others wait on a pipe.
"""

import contextlib
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil

FRAMEWORKS = ("torch", "tf")
_SECONDS_TO_SETTLE = 0.1  # Thread pools spin for a moment after their last job.


class Settings(NamedTuple):
    laps: int
    threads: int
    device: str


class Lap(NamedTuple):
    seconds: float
    memory: int
    note: Any


class Clock:
    """A contender calls `lap` at the end of each piece of work. It returns when the next turn begins."""

    def __init__(self, pipe: Connection, folder: str) -> None:
        self.folder = folder
        """An empty folder that is removed afterwards."""
        self._pipe, self._start = pipe, time.perf_counter()

    def lap(self, note: Any = None) -> None:
        seconds = time.perf_counter() - self._start
        try:
            self._pipe.send(Lap(seconds, psutil.Process().memory_info().rss, note))
            self._pipe.recv()
        except (EOFError, OSError):  # The benchmark itself has been stopped.
            raise SystemExit from None
        self._start = time.perf_counter()


def take_turns(contenders: Mapping[Any, Callable[[Clock], None]], laps: int) -> dict[Any, list[Lap]]:
    """Each contender's first `laps` laps. The first includes its imports."""
    results: dict[Any, list[Lap]] = {name: [] for name in contenders}
    with contextlib.ExitStack() as stack:
        pipes = {name: _start(work, stack) for name, work in contenders.items()}
        for pipe in pipes.values():
            pipe.recv()
        for _ in range(laps):
            for name, pipe in pipes.items():
                time.sleep(_SECONDS_TO_SETTLE)
                pipe.send(None)
                try:
                    results[name].append(pipe.recv())
                except EOFError:
                    raise SystemExit(f"{name} stopped before its last lap; its error is above.") from None
    return results


def _start(work: Callable[[Clock], None], stack: contextlib.ExitStack) -> Connection:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(
        target=_run, args=(work, theirs, stack.enter_context(tempfile.TemporaryDirectory()))
    )
    process.start()
    theirs.close()
    stack.callback(process.join)
    stack.callback(process.kill)
    return ours


def _run(work: Callable[[Clock], None], pipe: Connection, folder: str) -> None:
    clock = Clock(pipe, folder)
    clock.lap()
    work(clock)


def seconds_per_call(call: Callable[[], object], duration: float) -> float:
    """The mean over as many calls as fit in `duration`, and at least one."""
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < duration or not calls:
        call()
        calls += 1
    return elapsed / calls


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
