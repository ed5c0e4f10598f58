"""Contenders run in processes of their own and take turns, lap by lap.

A machine's speed drifts, so each ratio comes from laps that ran next to each other. While one contender runs,
the others wait on a pipe.
"""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

FRAMEWORKS = ("torch", "tf", "jax")
_SECONDS_TO_SETTLE = 0.1  # Thread pools spin for a moment after their last job.


class Settings(NamedTuple):
    laps: int
    threads: int
    device: str
    peers: Path
    """The folder of the other libraries' virtual environments."""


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


def take_turns(
    contenders: Mapping[Any, Callable[[Clock], None]], laps: int, pythons: Mapping[Any, str] | None = None
) -> dict[Any, list[Lap]]:
    """Return each contender's first `laps` laps. The first includes its imports.

    Args:
        contenders: Each one's work, by its name.
        laps: How many turns each takes.
        pythons: The interpreter of any contender that does not run in this one's environment.
    """
    pythons = pythons or {}
    results: dict[Any, list[Lap]] = {name: [] for name in contenders}
    with contextlib.ExitStack() as stack:
        pipes = {
            name: _start(work, pythons.get(name, sys.executable), stack) for name, work in contenders.items()
        }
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


def _start(work: Callable[[Clock], None], python: str, stack: contextlib.ExitStack) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    command = [python, "-c", f"from timing.turns import serve; serve({theirs.fileno()})"]
    process = subprocess.Popen(command, cwd=Path(__file__).parents[1], pass_fds=[theirs.fileno()])
    theirs.close()
    stack.callback(process.wait)
    stack.callback(process.kill)
    ours.send((work, folder))
    return ours


def serve(descriptor: int) -> None:
    """In a contender's process: receive its work through the pipe with this file descriptor, and do it."""
    pipe = Connection(descriptor)
    work, folder = pipe.recv()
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
