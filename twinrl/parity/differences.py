"""Check gradients against finite differences, where no second framework is at hand."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from twinrl import backends
from twinrl.core.ops import Array
from twinrl.models import convert
from twinrl.parity.measure import Case, loss

ACCURACY = 1e-6
"""What central differences in float64 can vouch for, and so the tightest tolerance that they can apply."""


def difference_errors(model: Any, case: Case, gradients: Mapping[str, Array]) -> dict[str, float]:
    """For each weight, the error of its gradient along one direction. A weight that sits on a kink is left out."""
    referee = convert(model, backends.REFEREE, dtype="float64")
    runtime = backends.runtime(referee)
    weights, centre, errors = runtime.get_weights(), loss(referee, case), {}

    def slopes(name: str, direction: Array, step: float) -> tuple[float, float]:
        ends = []
        for sign in (1, -1):
            runtime.set_weights({name: weights[name] + sign * step * direction})
            ends.append(sign * (loss(referee, case) - centre) / step)
        runtime.set_weights({name: weights[name]})
        return ends[0], ends[1]

    for name, gradient in gradients.items():
        if not np.isfinite(gradient).all():
            errors[name] = np.inf
            continue
        # The gradient's own direction shows a wrong scale; the random one shows a missing part.
        random = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(gradient.shape)
        direction = _unit(gradient.astype(np.float64)) + 0.5 * _unit(random)
        claimed = float(np.sum(gradient * direction))
        scale, best = max(1.0, abs(claimed), float(np.abs(gradient).max())), np.inf
        for step in (1e-6, 1e-5, 1e-7):
            ahead, behind = slopes(name, direction, step)
            best = min(best, abs((ahead + behind) / 2 - claimed) / scale)
            if best <= ACCURACY:
                break
        if best <= ACCURACY or abs(ahead - behind) / scale < 100 * ACCURACY:
            errors[name] = best
    return errors


def _unit(x: Array) -> Array:
    return np.asarray(x / (np.linalg.norm(x.ravel()) or 1.0))
