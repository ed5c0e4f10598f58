"""Compare an exported file, in its own runtime, with the model that it came from."""

import math
from typing import NamedTuple

import numpy as np

from twinrl import backends
from twinrl.core.execution.runtime import BuiltModel
from twinrl.core.model.inputs import extra_key
from twinrl.core.model.serving import Runner, Serving
from twinrl.core.ops import Array
from twinrl.models import convert
from twinrl.parity.check import VALUE_TOLERANCE
from twinrl.parity.measure import Arrays, error
from twinrl.parity.samples import rows_needed, sample_field, sample_mask, sample_observations

TOLERANCE = VALUE_TOLERANCE["float32"]
_ROUNDING_FACTOR = 4
"""How many times further from float64 than the model's own float32 a file may be."""
_STEPS_WITH_MEMORY = 5


class Verdict(NamedTuple):
    """The worst error of a file, and the output or the batch in which it arose."""

    ok: bool
    error: float
    where: str


def sample_inputs(serving: Serving, rng: np.random.Generator, batch: int) -> dict[str, Array]:
    """Return `batch` rows of a file's inputs by name, for the first step of an episode."""
    plan = serving.plan
    batch_shape = (batch,)
    values = plan.observations.flatten(sample_observations(plan, rng, batch_shape))
    known = {field.name: x for field, x in zip(plan.observations.fields, values, strict=True)}
    known |= {field.name: sample_field(field, rng, batch_shape) for field in plan.actions.fields}
    for layout in plan.extra_inputs.values():
        known |= {extra_key(field): sample_field(field, rng, batch_shape) for field in layout.fields}
    known["prev_reward"] = rng.standard_normal(batch_shape)
    if any(port.key == "action_mask" for port in serving.inputs):
        # If the observation holds a mask too, this one allows all, so that a choice is left.
        allowed = sample_mask(plan.acting_head().mask.counts, rng, batch_shape, keep_first=True)
        known["action_mask"] = allowed | bool(plan.forward_pass.mask_fields)
    return {
        port.name: np.asarray(known.get(port.key, np.zeros((batch, *port.shape))), port.dtype)
        for port in serving.inputs
    }


def _expected(serving: Serving, model: BuiltModel, inputs: Arrays, found: Arrays) -> Arrays:
    """Return the model's outputs. The action follows from the scores in `found`, so that a near tie cannot fail."""
    runtime = backends.runtime(model)
    ops = runtime.ops
    head = serving.plan.head
    with runtime.exact():
        outputs = serving(ops, runtime.layers, {name: ops.tensor(x) for name, x in inputs.items()})
        if (
            head is not None
            and error(ops.to_numpy(outputs[head.scores_key]), found[head.scores_key]) < math.inf
        ):
            is_masked = found[head.scores_key] <= np.finfo(np.float32).min
            scores = np.where(is_masked, ops.lowest, found[head.scores_key].astype(ops.dtype))
            outputs |= serving.decide(ops, runtime.layers, ops.asarray(scores))
    return {name: ops.to_numpy(x) for name, x in outputs.items()}


def _within_rounding(serving: Serving, model: BuiltModel, inputs: Arrays, found: Arrays, name: str) -> bool:
    """Return whether the file's output `name` is about as near to float64 as the model's own float32 is."""
    backend = backends.runtime(model).name
    in_float32 = _expected(serving, convert(model, backend, dtype="float32"), inputs, found)[name]
    in_float64 = _expected(serving, convert(model, backend, dtype="float64"), inputs, found)[name]
    return error(in_float64, found[name]) <= _ROUNDING_FACTOR * error(in_float64, in_float32) < math.inf


def verify(serving: Serving, model: BuiltModel, run: Runner) -> Verdict:
    """Compare a file with its model at several batch sizes; and, with memory, over several steps.

    Args:
        serving: The function that the file should compute.
        model: The model that it came from.
        run: The file, loaded in its runtime. It is fed its own state.
    """
    runtime = backends.runtime(model)
    if runtime.dtype not in VALUE_TOLERANCE:
        model = convert(model, runtime.name, dtype="float32")
    rng = np.random.default_rng(1)
    steps = _STEPS_WITH_MEMORY if serving.plan.has_memory else 1
    worst = Verdict(True, 0.0, "")
    for batch in (1, 2, max(11, rows_needed(serving.plan))):
        found: Arrays = {}
        for _ in range(steps):
            inputs = sample_inputs(serving, rng, batch)
            inputs |= {name: found[f"next_{name}"] for name in inputs if f"next_{name}" in found}
            try:
                found = run(inputs)
            except Exception as failure:  # Each runtime has its own exceptions.
                return Verdict(
                    False, math.inf, f"a batch of {batch}, which it cannot run ({failure!s:.200}),"
                )
            for name, expected in _expected(serving, model, inputs, found).items():
                difference = error(expected, found[name])
                if difference > TOLERANCE and not _within_rounding(serving, model, inputs, found, name):
                    return Verdict(False, difference, name)
                worst = max(worst, Verdict(True, difference, name))
    return worst
