"""Check gradients against finite differences, where no second framework is at hand."""

import functools
import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from twinrl import backends
from twinrl.core.execution.runtime import BuiltModel
from twinrl.core.ops import Array
from twinrl.models import convert
from twinrl.parity.measure import Case, loss

Slope = Callable[[Array, float], float]
"""`slope(direction, step)`: the change of the loss over one signed step of a weight, divided by the step."""

ACCURACY = 1e-6
"""What central differences in float64 can vouch for, and so the tightest tolerance that they can apply."""
_STEPS = (1e-5, 1e-6, 1e-7)
_DIRECTIONS = 3
_MARGIN = 10
"""A gradient counts as wrong only if it is off by this many times the differences' own uncertainty."""


class _Estimate(NamedTuple):
    """What the differences along one direction say, relative to the size of the gradient."""

    error: float
    uncertainty: float


def difference_errors(model: BuiltModel, case: Case, gradients: Mapping[str, Array]) -> dict[str, float]:
    """Return, for each weight, the error of its gradient against central differences of the NumPy backend.

    A weight is left out where differences cannot judge it: on a kink, such as a ReLU at 0 or a tie in a maximum,
    and where the loss bends too sharply for them to converge.

    Args:
        model: The model whose weights are moved, in a float64 copy.
        case: What the loss is computed on.
        gradients: Those of `measure.loss`, by canonical name.
    """
    reference = convert(model, backends.REFERENCE_BACKEND, dtype="float64")
    runtime = backends.runtime(reference)
    weights = runtime.get_weights()
    loss_here = loss(reference, case)

    def slope(name: str, direction: Array, step: float) -> float:
        runtime.set_weights({name: weights[name] + step * direction})
        loss_there = loss(reference, case)
        runtime.set_weights({name: weights[name]})
        return (loss_there - loss_here) / step

    errors = {}
    for name, gradient in gradients.items():
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        error = _gradient_error(gradient.astype(np.float64), functools.partial(slope, name), rng)
        if error is not None:
            errors[name] = error
    return errors


def _gradient_error(gradient: Array, slope: Slope, rng: np.random.Generator) -> float | None:
    """Return the error of one weight's gradient, or None if differences cannot judge it."""
    if not np.isfinite(gradient).all():
        return np.inf
    errors: list[float] = []
    # Several kinks can cancel along one direction, so a miss is confirmed along others.
    for _ in range(_DIRECTIONS):
        # The gradient's own direction shows a wrong scale; the random one shows a missing part.
        direction = _unit(gradient) + 0.5 * _unit(rng.standard_normal(gradient.shape))
        estimate = _estimate_along(direction, gradient, slope)
        if estimate.error <= ACCURACY and not errors:
            return estimate.error
        if estimate.error < _MARGIN * estimate.uncertainty:
            return None
        errors.append(estimate.error)
    return max(errors)


def _estimate_along(direction: Array, gradient: Array, slope: Slope) -> _Estimate:
    claimed = float(np.sum(gradient * direction))
    scale = max(1.0, abs(claimed), float(np.abs(gradient).max()))
    central = []
    gaps = []  # Between the slopes on the two sides.
    for step in _STEPS:
        ahead = slope(direction, step) / scale
        behind = slope(direction, -step) / scale
        central.append((ahead + behind) / 2)
        gaps.append(ahead - behind)
        error = abs(central[-1] - claimed / scale)
        if error <= ACCURACY:
            return _Estimate(error, 0.0)
    # Curvature's part of the gap shrinks with the step. What would be left at a step of 0 is a kink.
    shrink = _STEPS[-1] / _STEPS[-2]
    kink = abs(gaps[-1] - shrink * gaps[-2]) / (1 - shrink)
    return _Estimate(error, kink + abs(central[-1] - central[-2]))


def _unit(x: Array) -> Array:
    return np.asarray(x / (np.linalg.norm(x.ravel()) or 1.0))
