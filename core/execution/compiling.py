"""The one way in which a pure function of tensors is made fast: `compile`.

`Policy`, the actor and the updates all go through it. They never learn how a backend compiles.
"""

import sysconfig
import traceback
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

from twinrl.core.ops import Ops, Tensor

Nest: TypeAlias = Any
"""Tensors in dicts, lists and tuples."""
Inputs: TypeAlias = Mapping[str, Tensor]
PureFunction: TypeAlias = Callable[[Ops, Nest, Inputs], Nest]
"""`function(ops, weights, inputs)`. It computes with `ops` alone, and never reads a tensor's values."""
Program: TypeAlias = Callable[[Inputs], Any]
"""A pure function, compiled for inputs of certain names, shapes and types."""
Compiler: TypeAlias = Callable[[PureFunction, Inputs], Program]
"""`compiler(function, example)`: a program for inputs like `example`. It supplies the `ops` and the `weights`."""


class CompileWarning(UserWarning):
    """A function could not be compiled. It runs step by step, with the same results but more slowly."""


def describe_failure(error: Exception) -> str:
    """Return the error's message, after the last line of the user's own code that it passed through."""
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = frame.f_code.co_filename
        is_twinrl = frame.f_globals.get("__name__", "").partition(".")[0] == "twinrl"
        if not is_twinrl and not file.startswith(libraries):
            place = f"{file}, line {line}: "
    return f"{place}{error}"


def warn_of_plain_updates(cause: str) -> None:
    """Say that a run with `compile: true` goes on without it, and why."""
    warnings.warn(
        f"compile: the update cannot be made native code, so it runs as without this option: {cause.rstrip('.')}.",
        CompileWarning,
        stacklevel=1,
    )


def signature(inputs: Inputs) -> Hashable:
    """Return the names, shapes and types of `inputs`: all that a program is compiled for."""
    return tuple([(name, x.shape, x.dtype) for name, x in inputs.items()])


def compile(function: PureFunction, compiler: Compiler) -> Program:
    """Return `function` as a function of its inputs alone, which is compiled when it first meets each shape.

    Args:
        function: What to compile.
        compiler: The backend's compiler, which also holds the weights.
    """
    programs: dict[Hashable, Program] = {}

    def compiled(inputs: Inputs) -> Any:
        key = signature(inputs)
        program = programs.get(key)
        if program is None:
            program = programs[key] = compiler(function, inputs)
        return program(inputs)

    return compiled
