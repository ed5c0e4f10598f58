"""Compare models: outputs, log-probabilities, statistics and gradients, in evaluation and in training mode."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from twinrl import backends
from twinrl.core.errors import InputError, MissingExtraError, UnsupportedError
from twinrl.core.execution.runtime import BuiltModel, Runtime
from twinrl.core.graph.primitives import has_no_twin
from twinrl.core.model.plan import Plan
from twinrl.core.specs.arguments import checked
from twinrl.core.specs.options import Count
from twinrl.core.specs.places import within
from twinrl.models import convert, get_weights, set_weights
from twinrl.parity.differences import ACCURACY, difference_errors
from twinrl.parity.foreign import check_foreign
from twinrl.parity.measure import GRADIENT_TOLERANCE, GRADIENTS, Arrays, Case, error, measure, trace
from twinrl.parity.measure import VALUE_TOLERANCE as VALUE_TOLERANCE
from twinrl.parity.report import Comparison, ParityReport
from twinrl.parity.samples import call_batch_shape, random_weights, sample_call


@checked
def check_parity(
    model: Any,
    twin: Any = None,
    *,
    observations: Sequence[Any] | None = None,
    seed: Count = 0,
) -> ParityReport:
    """Check that models compute the same, and so do the functional forms that training and export run.

    Either model may be any torch module or Keras model. Then the outputs are compared in evaluation mode, and so
    are their gradients with respect to the observations.

    Args:
        model: A model in float32 or float64. It is not changed.
        twin: The model to compare it with, as both stand. With none, `model` is compared with its twin on each
            other installed backend: once with its own weights, and once with random ones.
        observations: A list of single observations, to use in place of random ones. It is needed if twinrl built
            neither model.
        seed: Decides the random inputs and weights.

    Returns:
        A report that is true if all agree. Printed, it is a table of the errors.
    """
    rng = np.random.default_rng(seed)
    if twin is not None and not (backends.is_built(model) and backends.is_built(twin)):
        return check_foreign(model, twin, observations, rng)
    runtime = backends.runtime(model)
    _check_comparable(model, twin)
    groups = (
        _twins_of(model, rng) if twin is None else [_Twins("their own", [model, twin], check_functional=True)]
    )
    comparisons = []
    for mode in ("evaluation", "training"):
        call = sample_call(runtime.plan, rng, mode == "training", observations)
        noise = None
        if runtime.plan.head is not None:
            noise = runtime.plan.draw_action_noise(rng, call_batch_shape(runtime.plan))
        for group in groups:
            case = Case(call, noise)
            subjects = [_Subject(each, case) for each in group.models]
            pairings = list(_across_backends(subjects))
            if group.check_functional:
                pairings += _with_functional_forms(subjects)
            comparisons += [_compare(a, b, quantity, group.weights, mode) for a, b, quantity in pairings]
    return ParityReport(tuple(comparisons))


class _Twins(NamedTuple):
    """Models that should agree."""

    weights: str
    """What a report calls their weights."""
    models: list[BuiltModel]
    check_functional: bool


def _twins_of(model: BuiltModel, rng: np.random.Generator) -> list[_Twins]:
    """Return `model` with its twins on the other backends; and copies of them all, with random weights."""
    runtime = backends.runtime(model)
    models = [model, *(convert(model, name) for name in backends.installed() if name != runtime.name)]
    copies = [_copy(each, runtime.dtype) for each in models]
    weights = random_weights(runtime.plan, get_weights(model), rng)
    for copy in copies:
        set_weights(copy, weights)
    # One check of the functional forms is enough, and random weights hide the fewest faults.
    return [
        _Twins("its own", models, check_functional=False),
        _Twins("random", copies, check_functional=True),
    ]


def _copy(model: BuiltModel, dtype: str) -> BuiltModel:
    runtime = backends.runtime(model)
    return convert(model, runtime.name, dtype=dtype, device=runtime.device_for_copies)


def _check_comparable(model: BuiltModel, twin: BuiltModel | None) -> None:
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
    first, last = runtimes[0], runtimes[-1]
    if _field_shapes(first.plan) != _field_shapes(last.plan) or first.shapes() != last.shapes():
        raise InputError(
            "the two models differ in their spaces or in the shapes of their weights, so they are not twins."
        )


def _field_shapes(plan: Plan) -> list[tuple[str, tuple[int, ...]]]:
    return [(field.name, field.shape) for field in (*plan.observations.fields, *plan.actions.fields)]


class _Subject:
    """One form of a model, and what it gives on one case. Each thing is computed when it is first needed."""

    def __init__(self, model: BuiltModel, case: Case, functional: bool = False) -> None:
        self.model = model
        self.case = case
        self.functional = functional
        self.runtime: Runtime = backends.runtime(model)
        self.name = "its functional form" if functional else self.runtime.name

    @functools.cached_property
    def results(self) -> dict[str, Arrays]:
        return measure(self.model, self.case, self.functional)

    @functools.cached_property
    def layer_outputs(self) -> Arrays:
        return trace(self.model, self.case, self.functional)

    @functools.cached_property
    def in_float64(self) -> "_Subject":
        return _Subject(_copy(self.model, "float64"), self.case, self.functional)

    @functools.cached_property
    def rebuilt(self) -> "_Subject":
        """A new model with the same weights, and with nothing else that has been done to this one."""
        return _Subject(_copy(self.model, self.runtime.dtype), self.case, self.functional)


_Pairing = tuple[_Subject, _Subject, str]
"""Two subjects, and the quantity in which they are compared."""


def _across_backends(subjects: Sequence[_Subject]) -> Iterator[_Pairing]:
    first, *others = subjects
    for other in others:
        for quantity in first.results:
            if quantity != GRADIENTS:
                yield first, other, quantity
    with_gradients = [subject for subject in subjects if GRADIENTS in subject.results]
    without_gradients = [subject for subject in subjects if GRADIENTS not in subject.results]
    if with_gradients:
        # With one framework, the model that has no gradients supplies finite differences.
        for other in with_gradients[1:] or without_gradients:
            yield with_gradients[0], other, GRADIENTS


def _with_functional_forms(subjects: Sequence[_Subject]) -> Iterator[_Pairing]:
    for native in subjects:
        if native.runtime.name != backends.REFERENCE_BACKEND:  # Its layers are the functional forms.
            functional = _Subject(native.model, native.case, functional=True)
            for quantity in native.results:
                yield native, functional, quantity


class _Errors(NamedTuple):
    by_name: dict[str, float]
    tolerance: float

    @property
    def worst(self) -> float:
        return max(self.by_name.values(), default=0.0)

    @property
    def ok(self) -> bool:
        return self.worst <= self.tolerance


def _coarser_dtype(a: _Subject, b: _Subject) -> str:
    return "float32" if "float32" in (a.runtime.dtype, b.runtime.dtype) else "float64"


def _errors(a: _Subject, b: _Subject, quantity: str) -> _Errors:
    tolerances = GRADIENT_TOLERANCE if quantity == GRADIENTS else VALUE_TOLERANCE
    tolerance = tolerances[_coarser_dtype(a, b)]
    ours = a.results[quantity]
    theirs = b.results.get(quantity, {})
    if quantity == GRADIENTS and not theirs:
        return _Errors(difference_errors(b.model, a.case, ours), max(tolerance, ACCURACY))
    errors = dict.fromkeys(ours | theirs, math.inf)
    errors |= {name: error(ours[name], theirs[name]) for name in ours if name in theirs}
    return _Errors(errors, tolerance)


def _compare(a: _Subject, b: _Subject, quantity: str, weights: str, mode: str) -> Comparison:
    """If the comparison fails in float32, it is repeated in float64, and that result counts."""
    pair = f"{a.name} vs {b.name if quantity in b.results else 'finite differences'}"
    errors = _errors(a, b, quantity)
    ok = errors.ok
    float64_error = None
    if not ok and math.isfinite(errors.worst) and _coarser_dtype(a, b) == "float32":
        in_float64 = _errors(a.in_float64, b.in_float64, quantity)
        float64_error = in_float64.worst
        if in_float64.ok:
            # The float64 models are built anew, so they speak only for models that nothing has altered.
            ok = _is_as_built(a, quantity) and _is_as_built(b, quantity)
        else:
            a, b = a.in_float64, b.in_float64
    where = "" if ok else _first_difference(a, b, quantity)
    return Comparison(pair, weights, mode, quantity, errors.worst, errors.tolerance, ok, float64_error, where)


def _is_as_built(subject: _Subject, quantity: str) -> bool:
    return quantity not in subject.results or _errors(subject, subject.rebuilt, quantity).ok


def _first_difference(a: _Subject, b: _Subject, quantity: str) -> str:
    """Return the first layer whose outputs differ; else the last weight whose gradients do; else the array."""
    tolerance = VALUE_TOLERANCE[_coarser_dtype(a, b)]
    for layer, output in a.layer_outputs.items():
        if layer in b.layer_outputs and error(output, b.layer_outputs[layer]) > tolerance:
            return layer.removesuffix(" (output)")
    errors = _errors(a, b, quantity)
    wrong = [name for name, size in errors.by_name.items() if size > errors.tolerance]
    if quantity == GRADIENTS:
        for layer in reversed(a.layer_outputs):
            for name in wrong:
                if within(name, layer):
                    return name
    return wrong[0]
