"""Compare a file's outputs with a model's."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from twinrl import backends
from twinrl.core.errors import InputError, RunError
from twinrl.core.execution.runtime import BuiltModel
from twinrl.core.model.plan import Plan
from twinrl.core.model.serving import Serving
from twinrl.core.ops import Array
from twinrl.interop.export.reference import TOLERANCE, Reference, join_rows, next_state, sample_inputs
from twinrl.interop.export.verification import STEPS_WITH_MEMORY
from twinrl.interop.files.feeding import Feed, describe, match_inputs, run_file
from twinrl.interop.files.opening import OpenFile, open_file
from twinrl.models import convert
from twinrl.parity.built_network import ACTION, derived_outputs
from twinrl.parity.foreign import UNRELATED, row_count
from twinrl.parity.measure import ROUNDING_FACTOR, Arrays, error
from twinrl.parity.report import Comparison, ParityReport
from twinrl.parity.samples import arrange, rows_needed

_UNCLIPPED = "action before clipping"


def check_file(
    model: BuiltModel, path: str, observations: Sequence[Any] | None = None, seed: int = 0
) -> ParityReport:
    """Check that an ONNX or LiteRT file, in its own runtime, gives what `model` gives.

    Args:
        model: A built model.
        path: The file. It need not come from twinrl.
        observations: Single observations, to use in place of random ones.
        seed: Decides the random inputs.
    """
    file = open_file(path)
    try:
        return _check(
            convert(model, backends.REFERENCE_BACKEND, dtype="float32"), file, path, observations, seed
        )
    except (InputError, RunError) as problem:
        raise type(problem)(f"{path}: {problem}") from problem.__cause__


def _check(
    model: BuiltModel, file: OpenFile, path: str, observations: Sequence[Any] | None, seed: int
) -> ParityReport:
    serving, feeds = _serving_for(model.plan, file)
    reference = Reference(serving, model)
    inputs = _inputs(reference, np.random.default_rng(seed), observations)
    found = run_file(file, feeds, inputs)
    expected = _expected(serving, model, inputs)
    pairs = _pair_outputs(serving, expected, found)
    renamed = {own: found[name].reshape(expected[own].shape) for name, own in pairs.items()}
    if serving.plan.head is not None and renamed.keys() >= set(serving.action_names.values()):
        expected |= reference.outputs_to_expect(inputs, renamed)  # It settles near ties as the file has.

    comparisons = []
    for name, own in pairs.items():
        size = error(expected[own], renamed[own])
        ok, float64_error = size <= TOLERANCE, None
        if not ok and math.isfinite(size) and expected[own].dtype.kind == "f":
            exact = _expected(serving, convert(model, backends.REFERENCE_BACKEND, dtype="float64"), inputs)[
                own
            ]
            float64_error = error(exact, renamed[own])
            ok = float64_error <= ROUNDING_FACTOR * error(exact, expected[own])
        where = "" if ok else f"the output {name}"
        cause = "" if ok else _cause(serving, file, feeds, inputs, name, expected[own])
        quantity = own if own == name else f"{own} (its {name})"
        pair = f"twinrl vs {os.path.basename(path)}"
        comparisons.append(
            Comparison(
                pair, "its own", "evaluation", quantity, size, TOLERANCE, ok, float64_error, where, cause
            )
        )
    unpaired = [f"The file's output {name} has no counterpart." for name in found if name not in pairs]
    return ParityReport(tuple(comparisons), (*describe(feeds), *unpaired))


def _serving_for(plan: Plan, file: OpenFile) -> tuple[Serving, list[Feed]]:
    """Return the form of the policy that takes the inputs which the file takes."""
    names = [declared.name for declared in file.inputs]
    takes_mask = "action_mask" in names
    sample = any(name == "noise" or name.startswith("noise_") for name in names)
    if sample and plan.head is not None and plan.head.are_q_values:
        raise InputError("it draws from Q-values, at a temperature that it does not state.")
    serving = Serving(plan, takes_mask, sample=sample)
    if plan.head is not None:  # A file that gives only actions lacks the state of a value's own memory.
        acting = Serving(plan, takes_mask, sample=sample, action_only=True)
        if len(names) == len(acting.inputs) < len(serving.inputs):
            serving = acting
    return serving, match_inputs(serving.inputs, file.inputs)


def _inputs(reference: Reference, rng: np.random.Generator, observations: Sequence[Any] | None) -> Arrays:
    """Return rows of inputs by name. With memory they are several steps, each with the model's own state."""
    serving = reference.serving
    plan = serving.plan
    rows = max(row_count(sum(math.prod(port.shape) for port in serving.inputs)), rows_needed(plan))
    real: Arrays = {}
    if observations is not None:
        arrays = plan.observations.flatten(arrange(plan, observations, (rows,)))
        by_key = {field.name: x for field, x in zip(plan.observations.fields, arrays, strict=True)}
        real = {
            port.name: by_key[port.key].astype(port.dtype) for port in serving.inputs if port.key in by_key
        }
    steps = [sample_inputs(serving, rng, rows) | real]
    while plan.has_memory and len(steps) < STEPS_WITH_MEMORY:
        steps.append(sample_inputs(serving, rng, rows) | real | next_state(reference.outputs(steps[-1])))
    return join_rows(steps)


def _expected(serving: Serving, model: BuiltModel, inputs: Arrays) -> Arrays:
    """Return everything that an output of the file may be, by name."""
    outputs = Reference(serving, model).outputs(inputs)
    head = serving.plan.head
    if head is None or head.scores_key not in outputs:
        return outputs
    if head.are_q_values:  # Their probabilities depend on a temperature.
        return {name: x for name, x in outputs.items() if not name.startswith("probabilities")}
    runtime = backends.runtime(model)
    derived = derived_outputs(serving.plan, runtime.ops, runtime.layers, outputs[head.scores_key])
    if ACTION in derived:
        derived[_UNCLIPPED] = derived.pop(ACTION)
    return outputs | {name: x for name, x in derived.items() if name not in outputs}


def _pair_outputs(serving: Serving, expected: Arrays, found: Arrays) -> dict[str, str]:
    """Return, for each output of the file that has one, the model's: of that name, or else the nearest of its size."""
    errors = {}
    for name, x in found.items():
        # Other writers say `action` for logits or means too.
        is_named = name in expected and name not in serving.action_names.values()
        if name.startswith("probabilities") and not is_named:
            continue
        for own in [name] if is_named else expected:
            is_same_kind = (x.dtype.kind == "f") == (expected[own].dtype.kind == "f")
            if x.size == expected[own].size and is_same_kind:
                errors[name, own] = error(expected[own], x.reshape(expected[own].shape))

    head = serving.plan.head
    likeliest = () if head is None else (head.scores_key, "mean")

    def rank(pair: tuple[str, str]) -> tuple[bool, bool, float, bool]:
        name, own = pair
        size = float(np.clip(errors[pair], TOLERANCE, UNRELATED))
        return size > TOLERANCE, name != own, size, own not in likeliest

    pairs: dict[str, str] = {}
    for name, own in sorted(errors, key=rank):
        if name not in pairs and own not in pairs.values():
            pairs[name] = own

    def says_little(own: str) -> bool:
        return own.startswith("next_state_") or (own == "value" and head is not None)

    if all(map(says_little, pairs.values())):
        given, wanted = (
            ", ".join(f"{name} [?, {x.size // len(x)}]" for name, x in outputs.items()) or "no numbers"
            for outputs in (found, expected)
        )
        raise InputError(
            f"none of its outputs matches one of the model's. The file gives {given}. The model gives {wanted}."
        )
    return {name: pairs[name] for name in found if name in pairs}


def _cause(
    serving: Serving, file: OpenFile, feeds: Sequence[Feed], inputs: Arrays, name: str, expected: Array
) -> str:
    """Return why the file's output `name` differs, if that is because it expects its pixels scaled."""
    images = {field.name for field in serving.plan.observations.fields if field.scaled}
    scalable = [
        feed.port.name for feed in feeds if feed.port.key in images and "float" in feed.declared.dtype
    ]
    if not scalable:
        return ""
    found = run_file(file, feeds, inputs | {key: inputs[key] / 255 for key in scalable})[name]
    if error(expected, found.reshape(expected.shape)) > TOLERANCE:
        return ""
    return "The file agrees if its pixels are divided by 255 first. The model takes them unscaled."
