"""An `EnvGroup` spread over child processes, which talk to their parent through private pipes.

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
from itertools import chain
from typing import IO, Any

import cloudpickle  # type: ignore[import-untyped]
import numpy as np

from twinrl.core.errors import InputError, TwinRLError
from twinrl.core.spaces.tree import Space
from twinrl.envs import batches
from twinrl.envs.calls import MethodCall
from twinrl.envs.config import MaskSource
from twinrl.envs.copies import EnvFailure, Outcome, Restored
from twinrl.envs.frames import Stacking
from twinrl.envs.group import EnvGroup
from twinrl.envs.making import Env

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_SECONDS_TO_CLOSE = 5


class _EnvProcess:
    """A child process that runs the environments with the given `numbers`."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self.numbers = numbers
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError, ValueError):  # `receive` reports a child that has gone.
            _write(self._process.stdin, message)

    def receive(self) -> Any:
        try:
            reply = pickle.load(self._process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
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


class ProcessEnvGroup:
    """The `Copies` of an `EnvGroup` with these arguments, shared among that many `processes`."""

    why_fresh = EnvGroup.why_fresh

    def __init__(
        self,
        make: Callable[[], Env],
        masks: MaskSource,
        info_keys: Sequence[str],
        seed: int,
        numbers: Sequence[int],
        processes: int,
    ) -> None:
        self.count = len(numbers)
        try:
            recipe = cloudpickle.dumps(make)
        except Exception as error:
            raise InputError(
                f"the environment's factory cannot be sent to another process: {error}. Use processes: 0."
            ) from error
        self._children = [_EnvProcess(share.tolist()) for share in np.array_split(numbers, processes)]
        for child in self._children:
            child.send((recipe, masks, info_keys, seed, child.numbers))

    def describe(self) -> tuple[Space, Space, Stacking | None]:
        observation_space, self._action_space, stacking = self._call("describe")[0]
        return observation_space, self._action_space, stacking

    def start(self, mask_size: int | None) -> Outcome:
        return _join(self._call("start", shared=(mask_size,)))

    def step(self, actions: Any) -> Outcome:
        return _join(self._call("step_each", batches.unstack(self._action_space, actions, self.count)))

    def keep_infos(self) -> None:
        self._call("keep_infos")

    def snapshot(self, longest: int | None = None) -> list[dict[str, Any]]:
        return list(chain.from_iterable(self._call("snapshot", shared=(longest,))))

    def restore(self, saved: Sequence[dict[str, Any]], calls: Sequence[MethodCall], time: int) -> Restored:
        outcomes, replayed, starts = zip(*self._call("restore", saved, shared=(calls, time)), strict=True)
        return Restored(_join(outcomes), list(chain(*replayed)), list(chain(*starts)))

    def call(self, call: MethodCall) -> list[Any]:
        return list(chain.from_iterable(self._call("call", shared=(call,))))

    def close(self) -> None:
        for child in self._children:
            child.hang_up()
        for child in self._children:
            child.close()

    def _call(self, method: str, *columns: Sequence[Any], shared: Sequence[Any] = ()) -> list[Any]:
        """Call a method in every child, and return their replies.

        Args:
            columns: The first arguments, each with one entry for each environment.
            shared: The further arguments, which all children get.
        """
        start = 0
        for child in self._children:
            stop = start + len(child.numbers)
            child.send((method, [*(column[start:stop] for column in columns), *shared]))
            start = stop
        return [child.receive() for child in self._children]


def _join(shares: Sequence[Outcome]) -> Outcome:
    """Concatenate the children's results, field by field."""
    observations, masks, rewards, endings, _, infos = zip(*shares, strict=True)
    return Outcome(
        list(chain(*observations)),
        list(chain(*masks)),
        list(chain(*rewards)),
        list(chain(*endings)),
        infos=list(chain(*infos)),
    )


def _write(pipe: IO[bytes], message: Any, dumps: Callable[[Any], bytes] = pickle.dumps) -> None:
    pipe.write(dumps(message))
    pipe.flush()


def serve() -> None:
    """Answer the parent's calls, in a child process, until the parent closes the pipe or dies."""
    # The parent checkpoints on these signals, and needs its children for that.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What an environment prints must stay out of the pipe.
    with contextlib.suppress(EOFError, BrokenPipeError), replies:
        recipe, *settings = pickle.load(requests)
        try:
            with contextlib.closing(EnvGroup(cloudpickle.loads(recipe), *settings)) as group:
                while True:
                    method, arguments = pickle.load(requests)
                    # Spaces, and what a method returns, may hold functions, which only cloudpickle can send.
                    dumps = cloudpickle.dumps if method in ("describe", "call") else pickle.dumps
                    _write(replies, getattr(group, method)(*arguments), dumps)
        except (TwinRLError, EnvFailure) as error:
            _write(replies, error)
