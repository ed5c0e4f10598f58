"""Compare models: outputs, log-probabilities, statistics and gradients, in evaluation and in training mode."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from twinrl import backends
from twinrl.core.errors import InputError, MissingExtraError, UnsupportedError
from twinrl.core.graph.primitives import has_no_twin
from twinrl.core.specs.arguments import checked
from twinrl.core.specs.options import Count
from twinrl.core.specs.places import within
from twinrl.models import convert, get_weights, set_weights
from twinrl.parity.differences import ACCURACY, difference_errors
from twinrl.parity.measure import Arrays, Case, error, measure, trace
from twinrl.parity.report import Comparison, ParityReport
from twinrl.parity.samples import random_weights, sample_call

VALUE_TOLERANCE = {"float32": 1e-5, "float64": 1e-10}
GRADIENT_TOLERANCE = {"float32": 1e-4, "float64": 1e-9}


@checked
def check_parity(
    model: Any, twin: Any = None, *, observations: Sequence[Any] | None = None, seed: Count = 0
) -> ParityReport:
    """Compare `model` with `twin`, as they stand. Neither is changed.

    With no `twin`, compare it with its twin on each other installed backend: once with its own weights, and once
    with random ones. `observations` is a list of single observations, to use in place of random ones.
    """
    runtime, rng = backends.runtime(model), np.random.default_rng(seed)
    _check_comparable(model, twin)
    if twin is None:
        others = [convert(model, name, device=None) for name in backends.installed() if name != runtime.name]
        copies = [_Subject(each, None).copy(runtime.dtype) for each in (model, *others)]
        weights = random_weights(runtime.plan, get_weights(model), rng)
        for copy in copies:
            set_weights(copy, weights)
        groups = {"its own": [model, *others], "random": copies}
    else:
        groups = {"their own": [model, twin]}
    comparisons: list[Comparison] = []
    for mode in ("evaluation", "training"):
        call = sample_call(runtime.plan, rng, mode == "training", observations)
        batch_shape = np.shape(runtime.plan.observations.flatten(call["obs"])[0])[
            : 1 + runtime.plan.has_memory
        ]
        noise = None if runtime.plan.head is None else runtime.plan.draw_action_noise(rng, batch_shape)
        for label, models in groups.items():
            case = Case(call, noise)
            for a, b, quantity in _pairings([_Subject(each, case) for each in models]):
                comparisons.append(_judge(a, b, quantity, label, mode))
    return ParityReport(tuple(comparisons))


def _check_comparable(model: Any, twin: Any) -> None:
    runtimes = [backends.runtime(each) for each in (model, twin) if each is not None]
    for runtime in runtimes:
        if runtime.dtype not in VALUE_TOLERANCE:
            raise UnsupportedError(
                f"parity is defined in float32 and float64, not {runtime.dtype}. Convert the model."
            )
        if runtime.plan.native:
            raise has_no_twin(runtime.plan.native[0])
    if twin is None and len(backends.installed()) == 1:
        raise MissingExtraError(
            "parity needs torch or TensorFlow. In a clone of twinrl, run: pip install '.[torch,tf]'"
        )
    plans = [runtime.plan for runtime in runtimes]
    fields = [
        [(f.name, f.shape) for f in (*plan.observations.fields, *plan.actions.fields)] for plan in plans
    ]
    if fields[0] != fields[-1] or runtimes[0].shapes() != runtimes[-1].shapes():
        raise InputError(
            "the two models differ in their spaces or in the shapes of their weights, so they are not twins."
        )


class _Subject:
    """A model, and what it gives on one case. Each thing is computed when it is first needed."""

    def __init__(self, model: Any, case: Any) -> None:
        self.model, self.case, self.runtime = model, case, backends.runtime(model)

    def copy(self, dtype: str) -> Any:
        return convert(self.model, self.runtime.name, dtype=dtype, device=self.runtime.device_for_copies)

    @functools.cached_property
    def results(self) -> dict[str, Arrays]:
        return measure(self.model, self.case)

    @functools.cached_property
    def layers(self) -> Arrays:
        return trace(self.model, self.case)

    @functools.cached_property
    def in_float64(self) -> "_Subject":
        return _Subject(self.copy("float64"), self.case)

    @functools.cached_property
    def rebuilt(self) -> "_Subject":
        return _Subject(self.copy(self.runtime.dtype), self.case)


def _pairings(subjects: Sequence[_Subject]) -> Iterator[tuple[_Subject, _Subject, str]]:
    first, *rest = subjects
    for other in rest:
        yield from ((first, other, quantity) for quantity in first.results if quantity != "gradients")
    differentiable = [subject for subject in subjects if "gradients" in subject.results]
    # With one framework, the model that has no gradients supplies finite differences.
    for other in differentiable[1:] or [subject for subject in subjects if subject not in differentiable]:
        if differentiable:
            yield differentiable[0], other, "gradients"


def _errors(a: _Subject, b: _Subject, quantity: str) -> tuple[dict[str, float], float]:
    """The error of each array, and the tolerance."""
    dtype = min(a.runtime.dtype, b.runtime.dtype)
    tolerance = (GRADIENT_TOLERANCE if quantity == "gradients" else VALUE_TOLERANCE)[dtype]
    own, others = a.results[quantity], b.results.get(quantity, {})
    if quantity == "gradients" and not others:
        return difference_errors(b.model, a.case, own), max(tolerance, ACCURACY)
    return {
        key: error(own[key], others[key]) if key in own and key in others else math.inf
        for key in own | others
    }, tolerance


def _worst(a: _Subject, b: _Subject, quantity: str) -> tuple[float, bool]:
    errors, tolerance = _errors(a, b, quantity)
    worst = max(errors.values(), default=0.0)
    return worst, worst <= tolerance


def _judge(a: _Subject, b: _Subject, quantity: str, weights: str, mode: str) -> Comparison:
    errors, tolerance = _errors(a, b, quantity)
    worst, again, where = max(errors.values(), default=0.0), None, ""
    ok = worst <= tolerance
    pair = f"{a.runtime.name} vs {b.runtime.name if quantity in b.results else 'finite differences'}"
    if not ok and math.isfinite(worst) and "float32" in (a.runtime.dtype, b.runtime.dtype):
        again, agrees = _worst(a.in_float64, b.in_float64, quantity)
        # The float64 models are built anew, so they speak only for models that nothing has altered since their build.
        ok = agrees and all(_worst(s, s.rebuilt, quantity)[1] for s in (a, b) if quantity in s.results)
        if not agrees:
            a, b = a.in_float64, b.in_float64
    if not ok:
        where = _locate(a, b, quantity)
    return Comparison(pair, weights, mode, quantity, worst, tolerance, ok, again, where)


def _locate(a: _Subject, b: _Subject, quantity: str) -> str:
    tolerance = VALUE_TOLERANCE[min(a.runtime.dtype, b.runtime.dtype)]
    for name, value in a.layers.items():
        if name in b.layers and error(value, b.layers[name]) > tolerance:
            return name.removesuffix(" (output)")
    errors, tolerance = _errors(a, b, quantity)
    wrong = [name for name, value in errors.items() if value > tolerance]
    if quantity == "gradients":
        for layer in reversed(a.layers):
            if found := [name for name in wrong if name in a.runtime.plan.parameters and within(name, layer)]:
                return found[0]
    return wrong[0]
