"""Run one model on one case, and record all that is compared."""

import contextlib
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinrl import backends
from twinrl.core.errors import UnsupportedError
from twinrl.core.execution.runtime import Runtime
from twinrl.core.ops import Array, Ops, Tensor

Arrays = dict[str, Array]


@dataclass
class Case:
    """A call, and the noise of a sample. The first model to run supplies the `actions` that all of them score."""

    call: dict[str, Any]
    action_noise: Array | None
    actions: Any = None


def error(a: Array, b: Array) -> float:
    """`max|a - b| / max(1, max|a|)`. Masked places must be the same, and stay out of the scale. A NaN is infinite."""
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


@contextlib.contextmanager
def untouched_statistics(runtime: Runtime) -> Iterator[Arrays]:
    """Put back the statistics that a training-mode call moves. What they moved to is left in the yielded dict."""
    names = [name for name, parameter in runtime.plan.parameters.items() if parameter.statistic]
    before, moved = runtime.get_weights() if names else {}, dict[str, Array]()
    try:
        with runtime.exact():
            yield moved
    finally:
        if names:
            after = runtime.get_weights()
            moved.update({name: after[name] for name in names})
            runtime.set_weights({name: before[name] for name in names})


def _tensors(model: Any, case: Case) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The outputs, and what the distribution gives."""
    runtime = backends.runtime(model)
    plan, outputs = runtime.plan, model(**case.call)
    flat = {key: x for key, x in outputs.items() if key != "state"}
    flat |= {f"state[{key}]": x for key, x in outputs.get("state", {}).items()}
    if plan.head is None:
        return flat, {}
    dist = plan.distribution(runtime.ops, runtime.layers, outputs)
    sample, sample_log_prob = dist.sample_and_log_prob(noise=case.action_noise)
    drawn = plan.actions.flatten(sample)
    if case.actions is None:
        case.actions = plan.actions.nest([runtime.ops.to_numpy(x).copy() for x in drawn])
    scores = {"log_prob": dist.log_prob(case.actions), "sample log_prob": sample_log_prob}
    scores |= {f"sample {field.name}": x for field, x in zip(plan.actions.fields, drawn, strict=True)}
    with contextlib.suppress(UnsupportedError):
        scores["entropy"] = dist.entropy()
    with contextlib.suppress(UnsupportedError):
        key, ops = plan.head.key, runtime.ops
        other = ops.where(outputs[key] <= ops.lowest, ops.lowest, 0.5 * outputs[key])
        scores["kl"] = dist.kl(plan.distribution(ops, runtime.layers, {key: other}))
    return flat, scores


def _loss(runtime: Runtime, outputs: Mapping[str, Tensor], scores: Mapping[str, Tensor]) -> Tensor:
    """A fixed random sum of everything that is differentiable."""
    head = runtime.plan.head
    samples = head is not None and head.factors.reparameterized
    terms = {**outputs, **{key: x for key, x in scores.items() if samples or not key.startswith("sample")}}
    return sum(_weighted(runtime.ops, key, x) for key, x in terms.items() if key != "action_mask")


def _weighted(ops: Ops, key: str, x: Tensor) -> Tensor:
    x = ops.cast(x)
    weights = np.random.default_rng(zlib.crc32(key.encode())).standard_normal(tuple(x.shape), np.float32)
    return ops.sum(ops.where(ops.abs(x) >= -ops.lowest, 0.0, x) * ops.asarray(weights))


def loss(model: Any, case: Case) -> float:
    runtime = backends.runtime(model)
    with untouched_statistics(runtime):
        return float(_loss(runtime, *_tensors(model, case)))


def measure(model: Any, case: Case) -> dict[str, Arrays]:
    """Arrays by quantity and name. A quantity that this model or mode lacks is left out."""
    runtime = backends.runtime(model)
    seen: list[dict[str, Tensor]] = []

    def run() -> Tensor:
        seen.extend(_tensors(model, case))
        return _loss(runtime, *seen)

    with untouched_statistics(runtime) as moved:
        gradients = runtime.gradients(run)
        if not seen:
            run()
        outputs, scores = (
            {key: _finite(runtime.ops.to_numpy(x)) for key, x in part.items()} for part in seen
        )
    found = {"outputs": outputs, "log-probabilities": scores, "gradients": gradients or {}}
    found["statistics"] = moved if case.call["training"] else {}
    return {quantity: arrays for quantity, arrays in found.items() if arrays}


def _finite(x: Array) -> Array:
    """A copy in which the highest float, a KL with no overlap, counts as masked."""
    return np.where(x >= np.finfo(x.dtype).max, -x, x) if x.dtype.kind == "f" else x.copy()


def trace(model: Any, case: Case) -> Arrays:
    """The output of each layer, in the order that they run."""
    runtime, arguments = backends.runtime(model), dict(case.call)
    training, obs = arguments.pop("training"), arguments.pop("obs")
    with untouched_statistics(runtime):
        inputs = runtime.plan.gather(runtime.ops, obs, **arguments)
        outputs = runtime.plan.trace(runtime.ops, runtime.layers, inputs, training)
        return {name: runtime.ops.to_numpy(x).copy() for name, x in outputs.items()}
