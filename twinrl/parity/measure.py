"""Run one model on one case, and record all that is compared."""

import contextlib
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from twinrl import backends
from twinrl.core.errors import UnsupportedError
from twinrl.core.execution.runtime import BuiltModel, Outputs, Runtime
from twinrl.core.graph.call import BoundLayers
from twinrl.core.graph.primitives import Layers
from twinrl.core.model.inputs import Inputs
from twinrl.core.ops import Array, Ops, Tensor

Arrays = dict[str, Array]

VALUE_TOLERANCE = {"float32": 1e-5, "float64": 1e-10}
GRADIENT_TOLERANCE = {"float32": 1e-4, "float64": 1e-9}
ROUNDING_FACTOR = 4
"""A file or a foreign network that misses the tolerance may still be off by this many times its rounding."""

# The quantities that are compared, as a report names them.
OUTPUTS = "outputs"
LOG_PROBS = "log-probabilities"
GRADIENTS = "gradients"
STATISTICS = "statistics"


@dataclass
class Case:
    """What every model in a comparison is given."""

    call: dict[str, Any]
    """The keyword arguments of the model's call."""
    action_noise: Array | None
    """The noise of one sample from the distribution."""
    actions: Any = None
    """The actions whose log-probability is compared: the sample of the first model that runs."""


class _Run(NamedTuple):
    outputs: dict[str, Tensor]
    """The model's outputs, with the entries of its state among them."""
    log_probs: dict[str, Tensor]
    """What the distribution gives: samples, log-probabilities, entropy and KL."""
    assigned: Mapping[str, Tensor]
    """The new statistics of a functional form. Native layers change their own."""


def error(a: Array, b: Array) -> float:
    """Return `max|a - b| / max(1, max|a|)`; or infinity for a NaN, or where the shapes or masked places differ.

    Masked places stay out of the scale.
    """
    if a.shape != b.shape:
        return np.inf
    if a.dtype.kind == "f" and b.dtype.kind == "f":
        masked = a <= np.finfo(a.dtype).min
        if not np.array_equal(masked, b <= np.finfo(b.dtype).min):
            return np.inf
        a, b = a[~masked], b[~masked]
    a, b = a.astype(np.float64), b.astype(np.float64)
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        return np.inf
    return float(np.abs(a - b).max(initial=0) / np.abs(a).max(initial=1))


def measure(model: BuiltModel, case: Case, functional: bool = False) -> dict[str, Arrays]:
    """Return arrays by quantity and name. A quantity that this model or mode lacks is left out.

    Args:
        model: It is as it was afterwards.
        case: What to run it on.
        functional: Whether to run the functional form of its layers, in place of the native ones.
    """
    runtime = backends.runtime(model)
    to_numpy = runtime.ops.to_numpy
    runs: list[_Run] = []

    def run_and_sum() -> Tensor:
        runs.append(_run(model, case, functional))
        return _loss(runtime, runs[0])

    with _restoring_statistics(runtime) as statistics:
        gradients = runtime.gradients(run_and_sum)
        run = runs[0] if runs else _run(model, case, functional)
        outputs = {key: _comparable(to_numpy(x)) for key, x in run.outputs.items()}
        log_probs = {key: _comparable(to_numpy(x)) for key, x in run.log_probs.items()}
        assigned = {name: to_numpy(x) for name, x in run.assigned.items()}
    results = {
        OUTPUTS: outputs,
        LOG_PROBS: log_probs,
        GRADIENTS: gradients,
        STATISTICS: statistics | assigned if case.call["training"] else None,
    }
    return {quantity: arrays for quantity, arrays in results.items() if arrays}


def loss(model: BuiltModel, case: Case) -> float:
    """Return the number whose gradients `measure` gives."""
    runtime = backends.runtime(model)
    with _restoring_statistics(runtime):
        return float(_loss(runtime, _run(model, case, functional=False)))


def trace(model: BuiltModel, case: Case, functional: bool = False) -> Arrays:
    """Return the output of each layer, in the order that they run. The arguments are those of `measure`."""
    runtime = backends.runtime(model)
    with _restoring_statistics(runtime):
        layers = _functional_layers(runtime) if functional else runtime.layers
        outputs = runtime.plan.trace(runtime.ops, layers, _gather(runtime, case), case.call["training"])
        return {name: runtime.ops.to_numpy(x).copy() for name, x in outputs.items()}


@contextlib.contextmanager
def _restoring_statistics(runtime: Runtime) -> Iterator[Arrays]:
    """Compute in full precision, and then put back the statistics that a call in training mode has moved.

    Yields:
        A dict that, once the context has ended, holds the statistics as the calls left them.
    """
    names = [name for name, parameter in runtime.plan.parameters.items() if parameter.statistic]
    before = runtime.get_weights() if names else {}
    moved: Arrays = {}
    try:
        with runtime.exact():
            yield moved
    finally:
        if names:
            after = runtime.get_weights()
            moved.update({name: after[name] for name in names})
            runtime.set_weights({name: before[name] for name in names})


def _functional_layers(runtime: Runtime) -> BoundLayers:
    """Return the layers as training and export run them, on the model's own weights."""
    layers = runtime.bind(runtime.ops, runtime.weight_tensors())
    # A part that the user has taken out of training mode stays out of it.
    layers.is_in_eval_mode = runtime.layers.is_in_eval_mode  # type: ignore[method-assign]
    return layers


def _gather(runtime: Runtime, case: Case) -> Inputs:
    arguments = {name: value for name, value in case.call.items() if name != "training"}
    return runtime.plan.gather(runtime.ops, **arguments)


def _run(model: BuiltModel, case: Case, functional: bool) -> _Run:
    runtime = backends.runtime(model)
    layers: Layers = runtime.layers
    assigned: Mapping[str, Tensor] = {}
    if functional:
        layers = bound = _functional_layers(runtime)
        assigned = bound.assigned
        outputs = runtime.plan.forward(runtime.ops, layers, _gather(runtime, case), case.call["training"])
    else:
        outputs = model(**case.call)
    flat = {key: x for key, x in outputs.items() if key != "state"}
    flat |= {f"state[{key}]": x for key, x in outputs.get("state", {}).items()}
    return _Run(flat, _distribution_results(runtime, layers, outputs, case), assigned)


def _distribution_results(
    runtime: Runtime, layers: Layers, outputs: Outputs, case: Case
) -> dict[str, Tensor]:
    plan, ops = runtime.plan, runtime.ops
    if plan.head is None:
        return {}
    dist = plan.distribution(ops, layers, outputs)
    sample, sample_log_prob = dist.sample_and_log_prob(noise=case.action_noise)
    sample_fields = plan.actions.flatten(sample)
    if case.actions is None:
        case.actions = plan.actions.nest([ops.to_numpy(x).copy() for x in sample_fields])
    results = {"log_prob": dist.log_prob(case.actions), "sample log_prob": sample_log_prob}
    for field, x in zip(plan.actions.fields, sample_fields, strict=True):
        results[f"sample {field.name}"] = x
    with contextlib.suppress(UnsupportedError):
        results["entropy"] = dist.entropy()
    with contextlib.suppress(UnsupportedError):
        scores = outputs[plan.head.scores_key]
        halved = ops.where(scores <= ops.lowest, ops.lowest, 0.5 * scores)
        results["kl"] = dist.kl(plan.distribution(ops, layers, {plan.head.scores_key: halved}))
    return results


def _loss(runtime: Runtime, run: _Run) -> Tensor:
    """Return a sum, with fixed random coefficients, of everything that is differentiable."""
    head = runtime.plan.head
    samples_have_gradients = head is not None and head.factors.reparameterized
    terms = {key: x for key, x in run.outputs.items() if key != "action_mask"}
    for key, x in run.log_probs.items():
        if samples_have_gradients or not key.startswith("sample"):
            terms[key] = x
    return sum(_random_sum(runtime.ops, key, x) for key, x in terms.items())


def _random_sum(ops: Ops, key: str, x: Tensor) -> Tensor:
    """Return a sum of the unmasked values of `x`, whose coefficients depend on `key` alone."""
    x = ops.cast(x)
    rng = np.random.default_rng(zlib.crc32(key.encode()))
    coefficients = ops.asarray(rng.standard_normal(tuple(x.shape), np.float32))
    is_masked = ops.abs(x) >= -ops.lowest
    return ops.sum(ops.where(is_masked, 0.0, x) * coefficients)


def _comparable(x: Array) -> Array:
    """Return a copy in which the highest float, which is a KL with no overlap, counts as masked."""
    return np.where(x >= np.finfo(x.dtype).max, -x, x) if x.dtype.kind == "f" else x.copy()
