"""Report a mistake in a user's update at the user's own line."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from twinrl.core.errors import StepError, TwinRLError
from twinrl.core.execution.recorder import ValueReadError

_INSIDE_A_MODEL = ("twinrl.core.model", "twinrl.core.distributions")
_MUST_COMPILE = (
    "An update is compiled, so it cannot read a tensor's value. Compute with learner.ops, choose between tensors "
    "with ops.where, and report them with learner.log."
)


class UpdateError(StepError):
    """A mistake in an algorithm's `update`. Its message has the line, in place of a step."""


@contextlib.contextmanager
def blaming(update: Callable[..., Any], while_compiling: bool) -> Iterator[None]:
    """Turn an error inside a user's `update` into one that names the line.

    Args:
        update: The function that the block calls.
        while_compiling: Whether the update has already run eagerly, so that only compiling it can fail.
    """
    try:
        yield
    except Exception as error:
        module = getattr(update, "__module__", "twinrl")
        frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
        # A piece of the model that reads values is allowed: it makes the update run step by step.
        is_a_pieces = isinstance(error, ValueReadError) and any(
            name.startswith(_INSIDE_A_MODEL) for name in modules
        )
        if module.partition(".")[0] == "twinrl" or module not in modules or is_a_pieces:
            raise
        frame, line = [each for each, name in zip(frames, modules, strict=True) if name == module][-1]
        if while_compiling:
            cause = _MUST_COMPILE
        else:
            cause = str(error) if isinstance(error, TwinRLError) else f"{type(error).__name__}: {error}"
        raise UpdateError(f"{frame.f_code.co_filename}, line {line}: {cause}") from error
