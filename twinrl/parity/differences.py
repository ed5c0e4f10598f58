"""Check gradients against finite differences, where no second framework is at hand."""

import dataclasses
import functools
import itertools
import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from twinrl import backends
from twinrl.core.execution.runtime import BuiltModel, Runtime
from twinrl.core.graph.call import BoundLayers
from twinrl.core.ops import Array, Tensor
from twinrl.models import rebuild
from twinrl.numpy_backend.ops import NumpyOps
from twinrl.parity.comparing import VALUE_TOLERANCE, Verdict, error, scale_of, weight_scales
from twinrl.parity.measure import Case, loss_terms, measure, quantity_of, steadied, values
from twinrl.parity.report import GRADIENTS
from twinrl.parity.rounding import Rounding, jittered_runs

Slope = Callable[[Array, float], float]
"""`slope(direction, step)`: the change of the loss over one signed step of a weight, divided by the step."""

ACCURACY = 1e-6
"""What central differences in float64 can vouch for, and so the tightest tolerance that they can apply."""
_STEPS = (1e-5, 1e-6, 1e-7)
_DIRECTIONS = 3
_TRIALS = 4
_STEADY = 10 * VALUE_TOLERANCE["float64"]
"""The most rounding that a term of the loss may have."""
_MARGIN = 10
"""A gradient counts as wrong only if it is off by this many times the differences' own uncertainty."""


class _Estimate(NamedTuple):
    """What the differences along one direction say, relative to the size of the gradient."""

    error: float
    uncertainty: float


class _HoldingOps(NumpyOps):
    """What `stop_gradient` gives in the first pass, it gives again in each later one: it is a constant."""

    def __init__(self) -> None:
        super().__init__("float64")
        self._held: list[Array] = []
        self._calls = 0

    def start_a_pass(self) -> None:
        self._calls = 0

    def stop_gradient(self, x: Tensor) -> Tensor:
        if self._calls == len(self._held):
            self._held.append(np.array(x))
        self._calls += 1
        return self._held[self._calls - 1].copy()


def compare_with_differences(
    model: BuiltModel, reference: BuiltModel, case: Case, tolerance: float
) -> Verdict:
    """Judge the gradient of each of a model's weights against central differences, in float64.

    A weight is left out where differences cannot judge it: on a kink, such as a ReLU at 0 or a tie in a maximum,
    and where the loss bends too sharply for them to converge.

    Args:
        model: Gives the gradients.
        reference: The model whose weights are moved, in a copy on NumPy.
        case: What the loss is computed on. A model has run on it.
        tolerance: That of the gradients' own float type.
    """
    runtime = backends.runtime(rebuild(reference, backends.REFERENCE_BACKEND, dtype="float64"))
    case = _with_steady_loss(runtime, case)
    gradients = {name: x for name, x in measure(model, case).items() if quantity_of(name) == GRADIENTS}
    weights = runtime.get_weights()
    tolerance = max(tolerance, ACCURACY)
    ops = _HoldingOps()

    def terms_at(moved: Mapping[str, Array]) -> Array:
        ops.start_a_pass()
        return loss_terms(case, runtime.plan, ops, BoundLayers(ops, {**weights, **moved}))

    terms = terms_at({})
    # A slope below this is lost in the rounding of the loss.
    least_scale = float(_MARGIN * np.finfo(np.float64).eps * np.linalg.norm(terms) / _STEPS[0] / ACCURACY)

    def slope(name: str, direction: Array, step: float) -> float:
        return float(np.sum(terms_at({name: weights[name] + step * direction}) - terms)) / step

    errors = {}
    for key, gradient in gradients.items():
        name = key.partition(": ")[2]
        along = _Directions(weights[name], gradient, functools.partial(slope, name), least_scale, tolerance)
        size = along.error(np.random.default_rng(zlib.crc32(name.encode())))
        if size is not None:
            errors[key] = np.array([size])
    return Verdict(errors, tolerance)


def _with_steady_loss(runtime: Runtime, case: Case) -> Case:
    """Return `case` with a loss in which no term rounds much more than a number near 1 does.

    A small step is lost in such a term: in a softmax over logits near -1e9, say. So it counts for that much less.
    """
    assert case.coefficients is not None
    runs = jittered_runs(runtime, functools.partial(values, case))
    rounding = Rounding(itertools.islice(runs, 1 + _TRIALS)).widest()
    coefficients = {
        name: steadied(x, rounding.get(name, 0.0), _STEADY) for name, x in case.coefficients.items()
    }
    return dataclasses.replace(case, coefficients=coefficients)


class _Directions:
    """Compares one weight's gradient with the slopes of the loss along some directions.

    Each entry of the weight moves in its own unit: its scale, or for a zero at most what moves the loss by 1.
    """

    def __init__(
        self, weight: Array, gradient: Array, slope: Slope, least_scale: float, tolerance: float
    ) -> None:
        scale = scale_of(weight, weight_scales)
        self._units = np.where(scale > 0, scale, 1 / np.maximum(scale_of(gradient, weight_scales), 1))
        self._gradient = gradient * self._units
        self._slope = slope
        self._scale = max(float(np.linalg.norm(self._gradient.ravel())), least_scale, np.finfo(float).tiny)
        self._tolerance = tolerance

    def error(self, rng: np.random.Generator) -> float | None:
        """Return the error of the gradient, or None if differences cannot judge it."""
        if not np.isfinite(self._gradient).all():
            return np.inf
        errors: list[float] = []
        # Several kinks can cancel along one direction, so a miss is confirmed along others.
        for _ in range(_DIRECTIONS):
            # The gradient's own direction shows a wrong scale; the random one shows a missing part.
            estimate = self._estimate(
                _unit(self._gradient) + 0.5 * _unit(rng.standard_normal(self._units.shape))
            )
            if estimate.error <= self._tolerance and not errors:
                return estimate.error
            if estimate.error < _MARGIN * estimate.uncertainty:
                return None
            errors.append(estimate.error)
        return max(errors)

    def _estimate(self, direction: Array) -> _Estimate:
        claimed = np.array([np.sum(self._gradient * direction)])
        central = []
        gaps = []  # Between the slopes on the two sides.
        for step in _STEPS:
            ahead = self._slope(direction * self._units, step)
            behind = self._slope(direction * self._units, -step)
            central.append((ahead + behind) / 2)
            gaps.append(ahead - behind)
            size = error(claimed, np.array(central[-1:]), lambda _: np.array(self._scale))
            if size <= self._tolerance:
                return _Estimate(size, 0.0)
        # Curvature's part of the gap shrinks with the step. What would be left at a step of 0 is a kink.
        shrink = _STEPS[-1] / _STEPS[-2]
        kink = abs(gaps[-1] - shrink * gaps[-2]) / (1 - shrink)
        return _Estimate(size, (kink + abs(central[-1] - central[-2])) / max(self._scale, abs(central[-1])))


def _unit(x: Array) -> Array:
    return np.asarray(x / (np.linalg.norm(x.ravel()) or 1.0))
