"""A `Group` spread over child processes, which talk to their parent through private pipes.

The children are fresh interpreters: a fork is unsafe once a framework has started its threads, and
`multiprocessing` would run the user's script again in each.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import IO, Any

import cloudpickle  # type: ignore[import-untyped]
import numpy as np

from twinrl.core.errors import InputError, TwinRLError
from twinrl.envs.config import MaskSource
from twinrl.envs.group import EnvFailure, Group, Outcome
from twinrl.envs.making import Env

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_SECONDS_TO_CLOSE = 5


class _Worker:
    def __init__(self, numbers: Sequence[int]) -> None:
        self.numbers = numbers
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a worker that has gone.
            _write(self._process.stdin, message)

    def receive(self) -> Any:
        try:
            reply = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self.close()
            raise EnvFailure(self.numbers[0], f"was in a process that died with status {status}") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def hang_up(self) -> None:
        for pipe in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):
                pipe.close()

    def close(self) -> int:
        self.hang_up()
        try:
            return int(self._process.wait(_SECONDS_TO_CLOSE))
        except subprocess.TimeoutExpired:
            self._process.kill()
            return int(self._process.wait())


class Workers:
    """The methods of `Group`, with the same results."""

    def __init__(
        self, make: Callable[[], Env], masks: MaskSource, seed: int, numbers: Sequence[int], processes: int
    ) -> None:
        try:
            recipe = cloudpickle.dumps(make)
        except Exception as error:
            raise InputError(
                f"the environment's factory cannot be sent to another process: {error}. Use processes: 0."
            ) from error
        self._workers = [_Worker(share.tolist()) for share in np.array_split(numbers, processes)]
        for worker in self._workers:
            worker.send((recipe, masks, seed, worker.numbers))

    def describe(self) -> Any:
        return self._call("describe")[0]

    def start(self, mask_size: int | None) -> Outcome:
        for worker in self._workers:
            worker.send(("start", [mask_size]))
        return _join([worker.receive() for worker in self._workers])

    def uses_mask_method(self) -> bool:
        return bool(self._call("uses_mask_method")[0])

    def current(self) -> Outcome:
        return _join(self._call("current"))

    def step(self, actions: Sequence[Any]) -> Outcome:
        return _join(self._call("step", actions))

    def snapshot(self) -> list[dict[str, Any]]:
        return [lane for share in self._call("snapshot") for lane in share]

    def restore(self, saved: Sequence[dict[str, Any]]) -> list[bool]:
        return [lane for share in self._call("restore", saved) for lane in share]

    def close(self) -> None:
        for worker in self._workers:
            worker.hang_up()
        for worker in self._workers:
            worker.close()

    def _call(self, method: str, *columns: Sequence[Any]) -> list[Any]:
        start = 0
        for worker in self._workers:
            stop = start + len(worker.numbers)
            worker.send((method, [column[start:stop] for column in columns]))
            start = stop
        return [worker.receive() for worker in self._workers]


def _join(outcomes: list[Outcome]) -> Outcome:
    return Outcome(*([item for share in column for item in share] for column in zip(*outcomes, strict=True)))


def _write(pipe: IO[bytes], message: Any, dumps: Callable[[Any], bytes] = pickle.dumps) -> None:
    pipe.write(dumps(message))
    pipe.flush()


def serve() -> None:
    """A worker's life. It ends when the parent closes the pipe, or dies."""
    # The parent checkpoints on these signals, and needs its workers for that.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What an environment prints must stay out of the pipe.
    with contextlib.suppress(EOFError, BrokenPipeError), replies:
        recipe, masks, seed, numbers = pickle.load(requests)
        try:
            with contextlib.closing(Group(cloudpickle.loads(recipe), masks, seed, numbers)) as group:
                while True:
                    method, arguments = pickle.load(requests)
                    # Spaces may hold functions, which only cloudpickle can send.
                    dumps = cloudpickle.dumps if method == "describe" else pickle.dumps
                    _write(replies, getattr(group, method)(*arguments), dumps)
        except (TwinRLError, EnvFailure) as error:
            _write(replies, error)
