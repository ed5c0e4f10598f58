"""Report a mistake in a user's update or head at the user's own line."""

import contextlib
import traceback
from collections.abc import Iterable, Iterator

from twinrl.core.errors import StepError, TwinRLError
from twinrl.core.execution.recorder import ValueReadError

_INSIDE_A_MODEL = ("twinrl.core.model", "twinrl.core.distributions")
_MUST_COMPILE = (
    "An update is compiled, so it cannot read a tensor's value. Compute with ops, choose between tensors "
    "with ops.where, and report them with learner.log."
)


class UpdateError(StepError):
    """A mistake in an algorithm's `update`. Its message has the line, in place of a step."""


@contextlib.contextmanager
def blaming(suspects: Iterable[object], while_compiling: bool) -> Iterator[None]:
    """Turn an error inside a user's code into one that names the line.

    Args:
        suspects: The functions and classes that the block runs, such as an update and a head with its own loss.
        while_compiling: Whether the update has already run eagerly, so that only compiling it can fail.
    """
    try:
        yield
    except Exception as error:
        modules = {getattr(each, "__module__", "twinrl") for each in suspects}
        users_modules = {name for name in modules if name.partition(".")[0] != "twinrl"}
        steps = [
            (frame.f_globals.get("__name__", ""), f"{frame.f_code.co_filename}, line {line}")
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        users_lines = [place for module, place in steps if module in users_modules]
        # A piece of the model that reads values is allowed: it makes the update run step by step.
        is_inside_a_model = any(module.startswith(_INSIDE_A_MODEL) for module, _ in steps)
        if not users_lines or (is_inside_a_model and isinstance(error, ValueReadError)):
            raise
        raise UpdateError(f"{users_lines[-1]}: {_cause(error, while_compiling)}") from error


def _cause(error: Exception, while_compiling: bool) -> str:
    if isinstance(error, TwinRLError) and not isinstance(error, ValueReadError):
        return str(error)
    return _MUST_COMPILE if while_compiling else f"{type(error).__name__}: {error}"
