"""Reach the plain environments inside Gymnasium's `SyncVectorEnv` and `AsyncVectorEnv`."""

import contextlib
import re
import signal
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.vector.async_vector_env import AsyncState

from twinrl.envs import batches
from twinrl.envs.masks import MASK_KEY, MASK_METHOD

_NOTABLE_WRAPPERS = re.compile("Clip|Reward|Normalize")


@contextlib.contextmanager
def copies_to_inspect(env: Any) -> Iterator[Sequence[gym.Env[Any, Any]]]:
    """Yield the copies in `env` whose wrappers may clip or normalise. One that lives in a worker is made again."""
    if not isinstance(env, AsyncVectorEnv):
        yield env.envs if isinstance(env, SyncVectorEnv) else []
        return
    makers = dict(zip(env.call("__str__"), env.env_fns, strict=True))
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(make()) for name, make in makers.items() if _NOTABLE_WRAPPERS.search(name)]


def resets_in_place(env: AsyncVectorEnv, row: int) -> bool:
    """Return whether a copy's `reset` gives an array that its last `step` gave. One is made here, to see."""
    with env.env_fns[row]() as copy:
        _, info = copy.reset(seed=0)
        mask = (
            copy.get_wrapper_attr(MASK_METHOD)() if copy.has_wrapper_attr(MASK_METHOD) else info.get(MASK_KEY)
        )
        is_masked = mask is not None and isinstance(copy.action_space, gym.spaces.Discrete)
        stepped = copy.step(copy.action_space.sample(np.asarray(mask, np.int8) if is_masked else None))[0]
        after = copy.reset()[0]
    arrays = zip(batches.leaves(stepped), batches.leaves(after), strict=False)
    return (isinstance(after, dict) and after is stepped) or any(np.shares_memory(*pair) for pair in arrays)


def ask_workers(env: AsyncVectorEnv, rows: Sequence[int], command: str, data: Sequence[Any]) -> list[Any]:
    """Send one of Gymnasium's commands to some workers, each with its entry of `data`. Its methods address all."""
    for row, entry in zip(rows, data, strict=True):
        env.parent_pipes[row].send((command, entry))
    replies = {row: env.parent_pipes[row].recv() for row in rows}
    env._raise_if_errors([replies[row][1] if row in replies else True for row in range(env.num_envs)])
    return [result for result, _ in replies.values()]


@contextlib.contextmanager
def workers_ignoring_signals(env: AsyncVectorEnv) -> Iterator[None]:
    """For the block, let the workers outlive a Ctrl-C or a SIGTERM to their group, since a checkpoint needs them."""
    env.call("has_wrapper_attr", _OnArrival(True))
    try:
        yield
    finally:
        if is_idle(env):
            env.call("has_wrapper_attr", _OnArrival(False))
        else:  # Its `close` would wait for ever for a lost reply, and the other workers no longer heed SIGTERM.
            for process in env.processes:
                process.kill()
                process.join()
            env.closed = True


def is_idle(env: AsyncVectorEnv) -> bool:
    """Return whether every worker lives, and waits for a command."""
    is_waiting = env._state is AsyncState.DEFAULT and all(env.parent_pipes)
    return is_waiting and all(process.is_alive() for process in env.processes)


class _OnArrival:
    """An argument that sets the signal handlers of the worker that unpickles it, and then is a harmless name."""

    def __init__(self, ignore: bool) -> None:
        self._ignore = ignore

    def __reduce__(self) -> Any:
        return _set_handlers, (self._ignore,)


def _set_handlers(ignore: bool) -> str:
    signal.signal(signal.SIGINT, signal.SIG_IGN if ignore else signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_IGN if ignore else signal.SIG_DFL)
    return "reset"
