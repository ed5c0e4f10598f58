"""Compare an exported file, in its own runtime, with the model that it came from."""

import math

import numpy as np

from twinrl.core.errors import RunError
from twinrl.core.model.serving import Runner, Serving
from twinrl.interop.export.reference import TOLERANCE, Reference, join_rows, next_state, sample_inputs
from twinrl.parity.measure import ROUNDING_FACTOR, Arrays, error
from twinrl.parity.samples import rows_needed

STEPS_WITH_MEMORY = 5
_ROWS = 11
_ROWS_FOR_DECISIONS = 100
"""An action alone, or a draw, says less about a file than its scores do. So more of them are compared."""


class ExportCheckError(RunError):
    """The exported file does not give what the model gives."""


def verify(reference: Reference, run: Runner, format: str) -> float:
    """Compare a file with its model at several batch sizes; and, with memory, over several steps.

    Args:
        reference: What the file should compute.
        run: The file, loaded in its runtime. It is fed its own state.
        format: Its format's name, for the error.

    Returns:
        The largest error in any output.

    Raises:
        ExportCheckError: If that is more than rounding explains.
    """
    inputs, found = _try_out(reference.serving, run, format)
    largest = 0.0
    for name, expected in reference.outputs_to_expect(inputs, found).items():
        difference = error(expected, found[name])
        if difference > TOLERANCE and not _within_rounding(reference, inputs, found, name):
            raise ExportCheckError(
                f"the {format} file differs from the model in {name} by {difference:.1e}, "
                f"over the tolerance of {TOLERANCE:.0e}. Nothing was written."
            )
        largest = max(largest, difference)
    return largest


def verify_quantized(reference: Reference, run: Runner, format: str) -> float:
    """As `verify`, for a quantised file. Its numbers may differ by any amount, but not its shapes or masked places.

    Returns:
        The largest error in any output that holds floats.
    """
    inputs, found = _try_out(reference.serving, run, format)
    largest = 0.0
    for name, expected in reference.outputs(inputs).items():
        difference = error(expected, found[name])
        if difference == math.inf:
            raise ExportCheckError(
                f"once quantised, the {format} file's {name} has a NaN, or other masked places or another "
                "shape than the model's. Nothing was written."
            )
        if expected.dtype.kind == "f":
            largest = max(largest, difference)
    return largest


def _try_out(serving: Serving, run: Runner, format: str) -> tuple[Arrays, Arrays]:
    """Run a file on made-up inputs. Return those and its outputs, with all batches and steps joined as rows."""
    rng = np.random.default_rng(1)
    steps = STEPS_WITH_MEMORY if serving.plan.has_memory else 1
    rows = _ROWS_FOR_DECISIONS // steps if serving.action_only or serving.sample else _ROWS
    all_inputs = []
    all_outputs = []
    for batch in (1, 2, max(rows, rows_needed(serving.plan))):
        outputs: Arrays = {}
        for _ in range(steps):
            inputs = sample_inputs(serving, rng, batch) | next_state(outputs)
            try:
                outputs = run(inputs)
            except Exception as failure:  # Each runtime has its own exceptions.
                raise ExportCheckError(
                    f"the {format} file cannot run a batch of {batch}: {failure!s:.200} Nothing was written."
                ) from failure
            all_inputs.append(inputs)
            all_outputs.append(outputs)
    return join_rows(all_inputs), join_rows(all_outputs)


def _within_rounding(reference: Reference, inputs: Arrays, found: Arrays, name: str) -> bool:
    """Return whether the file's output `name` is about as near to float64 as the model's own float32 is."""
    in_float32 = reference.in_dtype("float32").outputs_to_expect(inputs, found)[name]
    in_float64 = reference.in_dtype("float64").outputs_to_expect(inputs, found)[name]
    return error(in_float64, found[name]) <= ROUNDING_FACTOR * error(in_float64, in_float32) < math.inf
