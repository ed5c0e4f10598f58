"""Compile pure functions for NumPy."""

from twinrl.core.execution.compiling import Compiler, Nest
from twinrl.core.execution.recorder import RecordingCompiler
from twinrl.numpy_backend.ops import NumpyOps


def numpy_compiler(dtype: str, weights: Nest = ()) -> Compiler:
    """Return the compiler for functions that compute in `dtype`. `weights` are arrays that change in place."""
    return RecordingCompiler(NumpyOps(dtype), weights)
