"""Compare models that twinrl built: with each other, and each with the other forms in which it runs."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from twinrl import backends
from twinrl.core.execution.compiling import describe_failure
from twinrl.core.execution.runtime import BuiltModel, Runtime
from twinrl.core.graph.primitives import Layers
from twinrl.core.ops import Ops
from twinrl.core.specs.places import within
from twinrl.models import get_weights, rebuild, set_weights
from twinrl.parity import measure
from twinrl.parity.acting import act, act_as_recorded
from twinrl.parity.comparing import (
    GRADIENT_TOLERANCE,
    VALUE_TOLERANCE,
    Arrays,
    Verdict,
    compare,
    component_scales,
    scales_in_nats,
    weight_scales,
)
from twinrl.parity.differences import compare_with_differences
from twinrl.parity.measure import Case, quantity_of
from twinrl.parity.report import GRADIENTS, LOG_PROBS, OUTPUTS, STATISTICS, Comparison
from twinrl.parity.rounding import Rounding, jittered_runs, rounding_of_values
from twinrl.parity.ties import settle_ties

_OnCase: TypeAlias = Callable[[Case, Runtime, Ops, Layers], Arrays]
_SCALES = {LOG_PROBS: scales_in_nats, STATISTICS: weight_scales, GRADIENTS: weight_scales}


def copy_of(model: BuiltModel, dtype: str) -> BuiltModel:
    """Return a new model with the same weights, and with nothing else that has been done to `model`."""
    runtime = backends.runtime(model)
    return rebuild(model, runtime.name, dtype=dtype, device=runtime.device_for_copies)


class _Subject:
    """One form of a model, and what it gives on one case. Each thing is computed when it is first needed."""

    def __init__(self, model: BuiltModel, case: Case, functional: bool = False) -> None:
        self.model = model
        self.case = case
        self.functional = functional
        self.runtime: Runtime = backends.runtime(model)
        self.name = "its functional form" if functional else self.runtime.name
        self._roundings: dict[tuple[_OnCase, str], Rounding] = {}

    def rounding(self, compute: _OnCase, dtype: str) -> Rounding:
        """Return the rounding in `dtype` of the results that `compute` gives."""
        if (compute, dtype) not in self._roundings:
            computation = functools.partial(compute, self.case)
            self._roundings[compute, dtype] = rounding_of_values(self.model, computation, dtype)
        return self._roundings[compute, dtype]

    @functools.cached_property
    def results(self) -> Arrays:
        return measure.measure(self.model, self.case, self.functional)

    @functools.cached_property
    def gradients(self) -> Arrays:
        return _only(GRADIENTS, self.results)

    @functools.cached_property
    def layer_outputs(self) -> Arrays:
        runtime = self.runtime
        with runtime.exact():
            layers = measure.functional_layers(runtime) if self.functional else runtime.layers
            return measure.trace(self.case, runtime, runtime.ops, layers)

    @functools.cached_property
    def gradient_rounding(self) -> Rounding:
        return Rounding(jittered_runs(self.runtime, functools.partial(measure.gradients, self.case)))

    @functools.cached_property
    def weights_in_float32(self) -> Arrays:
        return {name: x.astype(np.float32) for name, x in get_weights(self.model).items()}

    @functools.cached_property
    def in_float64(self) -> "_Subject":
        copy = copy_of(self.model, "float64")
        set_weights(copy, self.weights_in_float32)
        return _Subject(copy, self.case, self.functional)

    @functools.cached_property
    def is_as_built(self) -> bool:
        """Whether a new model with the same weights has the same gradients. It has not after a hook, say."""
        rebuilt = _Subject(copy_of(self.model, self.runtime.dtype), self.case, self.functional)
        return not self.gradients or _compare_gradients(rebuilt, self, allow_rounding=True).ok


class TwinCheck:
    """Compares some models on one case.

    Args:
        models: They should agree. The first is the one that the others are held against.
        case: What they are given.
        weights: What a report calls their weights.

    Attributes:
        comparisons: What its methods have found so far.
        notes: A sentence on each thing that they could not compare.
    """

    def __init__(self, models: Sequence[BuiltModel], case: Case, weights: str) -> None:
        self._subjects = [_Subject(model, case) for model in models]
        self._case = case
        self._weights = weights
        self._mode = "training" if case.call["training"] else "evaluation"
        self._first_layers: dict[tuple[_Subject, _Subject], str | None] = {}
        self.comparisons: list[Comparison] = []
        self.notes: list[str] = []

    def across_backends(self) -> None:
        """Compare the models with each other."""
        for subject in self._subjects:
            if subject.runtime.name == backends.REFERENCE_BACKEND:
                subject.results  # noqa: B018  The first to run fills the case in, which costs least in NumPy.
        first, *others = self._subjects
        for other in others:
            self._add_values(first, other)
        with_gradients = [subject for subject in self._subjects if subject.gradients]
        without_gradients = [subject for subject in self._subjects if not subject.gradients]
        if with_gradients:
            # With one framework, the model that has no gradients supplies finite differences.
            for other in with_gradients[1:] or without_gradients:
                self._add_gradients(with_gradients[0], other)

    def with_functional_forms(self) -> None:
        """Compare each model with the form of it that training and export run."""
        for native in self._subjects:
            if native.runtime.name != backends.REFERENCE_BACKEND:  # Its layers are the functional forms.
                functional = _Subject(native.model, self._case, functional=True)
                self._add_values(native, functional)
                if native.gradients:
                    self._add_gradients(native, functional)

    def with_recorded_forms(self) -> None:
        """Compare each model with the form of it that `Policy.act` runs."""
        for subject in self._subjects:
            runtime = subject.runtime
            pair = f"{subject.name} vs its recorded form"
            eager = act(self._case, runtime, runtime.ops, runtime.layers)
            try:
                recorded = act_as_recorded(self._case, runtime)
            except Exception as failure:  # The model runs eagerly, and each compiler has its own exceptions.
                verdict = Verdict({"": np.array([np.inf])}, VALUE_TOLERANCE[runtime.dtype])
                cause = f"It cannot be recorded: {describe_failure(failure):.400}"
                self._add(pair, OUTPUTS, verdict, where="the output of its recorded form", cause=cause)
                continue
            for quantity, verdict in self._judge(subject, eager, recorded, act, runtime.dtype):
                self._add(pair, quantity, verdict, where="" if verdict.ok else _place_of(verdict.wrong[0]))

    def _add_values(self, a: _Subject, b: _Subject) -> None:
        for quantity, verdict in self._judge(a, a.results, b.results, measure.values, _coarser_dtype(a, b)):
            where = "" if verdict.ok else self._first_layer(a, b) or _place_of(verdict.wrong[0])
            self._add(f"{a.name} vs {b.name}", quantity, verdict, where)

    def _judge(
        self, subject: _Subject, expected: Arrays, found: Arrays, compute: _OnCase, dtype: str
    ) -> Iterator[tuple[str, Verdict]]:
        """Yield the verdict on each quantity but the gradients. `expected` is what `compute` gives for `subject`."""
        rounding = subject.rounding(compute, dtype)
        if subject.runtime.plan.head is not None:
            decider = measure.decider(subject.runtime, self._case.action_noise)
            expected = settle_ties(expected, found, decider, rounding)
        for quantity in dict.fromkeys(map(quantity_of, expected)):
            if quantity != GRADIENTS:
                ours, theirs = _only(quantity, expected), _only(quantity, found)
                scales = _SCALES.get(quantity, component_scales)
                yield quantity, compare(ours, theirs, VALUE_TOLERANCE[dtype], rounding, scales)

    def _add_gradients(self, a: _Subject, b: _Subject) -> None:
        """In float32 the input of a ReLU can round to the other side of 0, and that moves a gradient far.

        So a miss is tried again in float64. That speaks only for models with the same weights, which nothing has
        altered since they were built.
        """
        if any(not each.ok and each.quantity != GRADIENTS for each in self.comparisons):
            return  # A wrong value spoils the gradients around it, so they would say nothing more.
        pair = f"{a.name} vs {b.name if b.gradients else 'finite differences'}"
        is_float32 = _coarser_dtype(a, b) == "float32"
        verdict = decisive = _compare_gradients(a, b, allow_rounding=not is_float32)
        float64_error = None
        is_settled = not verdict.wrong and verdict.errors.keys() >= a.gradients.keys()
        if not is_settled and is_float32 and math.isfinite(verdict.error):
            if _have_the_same_weights(a, b) and a.is_as_built and b.is_as_built:
                decisive = _compare_gradients(a.in_float64, b.in_float64, allow_rounding=True)
                float64_error = decisive.error
            else:
                verdict = decisive = _compare_gradients(a, b, allow_rounding=True)
        if passed_over := [_place_of(name) for name in a.gradients if name not in decisive.errors]:
            self.notes.append(
                f"Finite differences cannot judge the gradient of {', '.join(passed_over)} in "
                f"{self._mode} mode, with {self._weights} weights."
            )
        if decisive.errors:
            where = "" if decisive.ok else self._first_layer(a, b) or _last_weight(a, decisive)
            self._add(pair, GRADIENTS, verdict, where, float64_error=float64_error)

    def _first_layer(self, a: _Subject, b: _Subject) -> str | None:
        """Return the first layer whose outputs differ, if any does."""
        if (a, b) not in self._first_layers:
            dtype = _coarser_dtype(a, b)
            shared = {name: x for name, x in a.layer_outputs.items() if name in b.layer_outputs}
            others = {name: b.layer_outputs[name] for name in shared}
            wrong = compare(shared, others, VALUE_TOLERANCE[dtype], a.rounding(measure.trace, dtype)).wrong
            self._first_layers[a, b] = wrong[0].removesuffix(" (output)") if wrong else None
        return self._first_layers[a, b]

    def _add(
        self,
        pair: str,
        quantity: str,
        verdict: Verdict,
        where: str,
        cause: str = "",
        float64_error: float | None = None,
    ) -> None:
        """Add a row. `where` says where the models differ, and is empty if they agree."""
        sizes = verdict.error, verdict.tolerance
        self.comparisons.append(
            Comparison(
                pair, self._weights, self._mode, quantity, *sizes, not where, float64_error, where, cause
            )
        )


def _coarser_dtype(a: _Subject, b: _Subject) -> str:
    return "float32" if "float32" in (a.runtime.dtype, b.runtime.dtype) else "float64"


def _only(quantity: str, results: Arrays) -> Arrays:
    return {name: x for name, x in results.items() if quantity_of(name) == quantity}


def _have_the_same_weights(a: _Subject, b: _Subject) -> bool:
    return all(np.array_equal(x, b.weights_in_float32[name]) for name, x in a.weights_in_float32.items())


def _compare_gradients(a: _Subject, b: _Subject, allow_rounding: bool) -> Verdict:
    tolerance = GRADIENT_TOLERANCE[_coarser_dtype(a, b)]
    if not b.gradients:
        return compare_with_differences(a.model, b.model, a.case, tolerance)
    coarser = a if a.runtime.dtype == _coarser_dtype(a, b) else b
    rounding = coarser.gradient_rounding if allow_rounding else ()
    return compare(a.gradients, b.gradients, tolerance, rounding, weight_scales)


def _place_of(result: str) -> str:
    """Return what a report calls the place of a result: a weight by its name, and anything else as an output."""
    quantity, _, name = result.rpartition(": ")
    return name if quantity in (GRADIENTS, STATISTICS) else f"the output {name}"


def _last_weight(subject: _Subject, verdict: Verdict) -> str:
    """Return the weight with a wrong gradient that runs last, since a gradient goes backward from the fault."""
    wrong = [_place_of(name) for name in verdict.wrong]
    backward = (name for layer in reversed(subject.layer_outputs) for name in wrong if within(name, layer))
    return next(backward, wrong[0])
