"""`check_parity`: which models are compared, on which cases."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from twinrl import backends
from twinrl.core.errors import InputError, MissingExtraError, UnsupportedError
from twinrl.core.execution.runtime import BuiltModel
from twinrl.core.graph.primitives import has_no_twin
from twinrl.core.model.plan import Plan
from twinrl.core.specs.arguments import checked
from twinrl.core.specs.options import Count
from twinrl.models import get_weights, rebuild, set_weights
from twinrl.parity.comparing import check_float_type
from twinrl.parity.foreign import check_foreign
from twinrl.parity.measure import Case
from twinrl.parity.observations import Observations
from twinrl.parity.report import ParityReport
from twinrl.parity.samples import call_batch_shape, random_weights, sample_call
from twinrl.parity.twins import TwinCheck, copy_of


@checked
def check_parity(
    model: Any,
    twin: Any = None,
    *,
    observations: Sequence[Any] | None = None,
    seed: Count = 0,
) -> ParityReport:
    """Check that models compute the same, and so do the forms of them that training, export and acting run.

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
    source = Observations(runtime.plan, observations)
    refusals: list[str] = []
    if twin is not None:
        checks = _check([model, twin], "their own", source, rng, many_rows=True, other_forms=True)
    else:
        twins, refusals = _twins_of(model)
        checks = _check([model, *twins], "its own", source, rng, many_rows=True, other_forms=False)
        # One check of the other forms is enough, and random weights hide the fewest faults.
        copies = [copy_of(model, runtime.dtype), *twins]
        weights = random_weights(runtime.plan, get_weights(model), rng)
        for copy in copies:
            set_weights(copy, weights)
        checks += _check(copies, "random", source, rng, many_rows=False, other_forms=True)
    comparisons = [comparison for check in checks for comparison in check.comparisons]
    notes = [note for check in checks for note in check.notes]
    return ParityReport(tuple(comparisons), (*source.notes, *refusals, *notes))


def _twins_of(model: BuiltModel) -> tuple[list[BuiltModel], list[str]]:
    """Return a twin on each other installed backend that can build the model, and why any other cannot."""
    twins, refusals = [], []
    for name in backends.installed():
        if name != backends.runtime(model).name:
            try:
                twins.append(rebuild(model, name))
            except UnsupportedError as error:
                refusals.append(f"{name} is left out: {error}")
    if not twins:
        raise UnsupportedError(f"no twin can be built to compare with. {refusals[0]}")
    return twins, refusals


def _check(
    models: Sequence[BuiltModel],
    weights: str,
    source: Observations,
    rng: np.random.Generator,
    many_rows: bool,
    other_forms: bool,
) -> list[TwinCheck]:
    """Compare `models` in evaluation mode and in training mode.

    Args:
        weights: What a report calls their weights.
        many_rows: Whether evaluation mode gets as many rows as the model's size allows, in place of a few.
        other_forms: Whether each model is also compared with its functional and its recorded form.
    """
    plan = backends.runtime(models[0]).plan
    own_weights = get_weights(models[0])
    checks = []
    for training in (False, True):
        batch_shape = call_batch_shape(plan, source.rows if many_rows and not training else 0)
        call = sample_call(plan, rng, training, source.batch(rng, batch_shape, own_weights), batch_shape)
        noise = None if plan.head is None else plan.draw_action_noise(rng, (math.prod(batch_shape),))
        check = TwinCheck(models, Case(call, noise), weights)
        check.across_backends()
        if other_forms:
            check.with_functional_forms()
        if other_forms and not training:
            check.with_recorded_forms()
        checks.append(check)
    return checks


def _check_comparable(model: BuiltModel, twin: BuiltModel | None) -> None:
    runtimes = [backends.runtime(each) for each in (model, twin) if each is not None]
    for runtime in runtimes:
        check_float_type(runtime.dtype)
        if runtime.plan.native:
            raise has_no_twin(runtime.plan.native[0])
    if twin is None and len(backends.installed()) == 1:
        raise MissingExtraError(
            "parity needs torch, TensorFlow or JAX. In a clone of twinrl, run: pip install '.[torch,tf]'"
        )
    first, last = runtimes[0], runtimes[-1]
    if _field_shapes(first.plan) != _field_shapes(last.plan) or first.shapes() != last.shapes():
        raise InputError(
            "the two models differ in their spaces or in the shapes of their weights, so they are not twins."
        )


def _field_shapes(plan: Plan) -> list[tuple[str, tuple[int, ...]]]:
    return [(field.name, field.shape) for field in (*plan.observations.fields, *plan.actions.fields)]
