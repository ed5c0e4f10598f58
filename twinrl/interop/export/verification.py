"""Compare an exported file, in its own runtime, with the model that it came from."""

import math
from typing import Any, NamedTuple

import numpy as np

from twinrl import backends
from twinrl.core.execution.learner import Arrays
from twinrl.core.heads.routed import RoutedHead
from twinrl.core.model.serving import Runner, Serving
from twinrl.core.ops import Array
from twinrl.models import convert
from twinrl.parity.check import VALUE_TOLERANCE
from twinrl.parity.measure import error
from twinrl.parity.samples import sample_field, sample_mask, sample_observations

TOLERANCE = VALUE_TOLERANCE["float32"]


class Verdict(NamedTuple):
    ok: bool
    error: float
    where: str


def sample_inputs(serving: Serving, rng: np.random.Generator, batch: int) -> dict[str, Array]:
    """One step's inputs, at the start of an episode."""
    plan, batch_shape = serving.plan, (batch,)
    values = plan.observations.flatten(sample_observations(plan, rng, batch_shape))
    known = {field.name: x for field, x in zip(plan.observations.fields, values, strict=True)}
    known |= {field.name: sample_field(field, rng, batch_shape) for field in plan.actions.fields}
    known["prev_reward"] = rng.standard_normal(batch_shape)
    if any(port.key == "action_mask" for port in serving.inputs):
        # It meets a mask in the observation, so there it allows all.
        allowed = sample_mask(plan.acting_head().mask.counts, rng, batch_shape, keep_first=True)
        known["action_mask"] = allowed | bool(plan.network.mask_fields)
    return {
        p.name: np.asarray(known.get(p.key, np.zeros((batch, *p.shape))), p.dtype) for p in serving.inputs
    }


def _expected(serving: Serving, model: Any, inputs: Arrays, found: Arrays) -> dict[str, Array]:
    """The model's outputs. The action follows from the file's own scores, so that a near tie cannot fail it."""
    runtime, head = backends.runtime(model), serving.plan.head
    ops = runtime.ops
    with runtime.exact():
        outputs = serving(ops, runtime.layers, {name: ops.tensor(x) for name, x in inputs.items()})
        if head is not None and error(ops.to_numpy(outputs[head.key]), found[head.key]) < math.inf:
            scores = np.where(
                found[head.key] <= np.finfo(np.float32).min, ops.lowest, found[head.key].astype(ops.dtype)
            )
            outputs |= serving.decide(ops, runtime.layers, ops.asarray(scores))
    return {name: ops.to_numpy(x) for name, x in outputs.items()}


def _within_rounding(serving: Serving, model: Any, inputs: Arrays, found: Arrays, name: str) -> bool:
    """Float64 decides: whether the file is about as near to it as the model itself is in float32."""
    backend = backends.runtime(model).name
    single, double = (
        _expected(serving, convert(model, backend, dtype=dtype), inputs, found)[name]
        for dtype in ("float32", "float64")
    )
    return error(double, found[name]) <= 4 * error(double, single) < math.inf


def verify(serving: Serving, model: Any, run: Runner) -> Verdict:
    """At several batch sizes; with memory, over several steps, feeding the file its own state."""
    plan, rng, worst = serving.plan, np.random.default_rng(1), Verdict(True, 0.0, "")
    if backends.runtime(model).dtype not in VALUE_TOLERANCE:
        model = convert(model, backends.runtime(model).name, dtype="float32")
    routes = len(plan.spec.head.routes) if isinstance(plan.spec.head, RoutedHead) else 0
    for batch in (1, 2, max(11, routes)):
        found: Arrays = {}
        for _ in range(5 if plan.has_memory else 1):
            inputs = sample_inputs(serving, rng, batch)
            inputs |= {name: found[f"next_{name}"] for name in inputs if f"next_{name}" in found}
            try:
                found = run(inputs)
            except Exception as failure:  # Each runtime has its own exceptions.
                return Verdict(
                    False, math.inf, f"a batch of {batch}, which it cannot run ({failure!s:.200}),"
                )
            for name, expected in _expected(serving, model, inputs, found).items():
                size = error(expected, found[name])
                if size > TOLERANCE and not _within_rounding(serving, model, inputs, found, name):
                    return Verdict(False, size, name)
                worst = max(worst, Verdict(True, size, name))
    return worst
