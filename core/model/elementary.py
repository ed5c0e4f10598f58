"""Operations that ONNX and LiteRT have no operator for, written in simpler ones."""

import math

from twinrl.core.ops import Ops, Tensor

_STIRLING_COEFFICIENTS = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680)
_STIRLING_FROM = 3
"""From here on, the terms of Stirling's series that are left out are below float32's rounding."""


def lgamma(ops: Ops, x: Tensor) -> Tensor:
    """Return the logarithm of the gamma function for `x > 0`, by Stirling's series."""
    is_small = x < _STIRLING_FROM
    z = ops.where(is_small, x + _STIRLING_FROM, x)
    series = (z - 0.5) * ops.log(z) - z + 0.5 * math.log(math.tau)
    power = 1 / z
    for coefficient in _STIRLING_COEFFICIENTS:
        series = series + coefficient * power
        power = power / (z * z)
    # gamma(x + 3) = gamma(x) * x * (x + 1) * (x + 2)
    return series - ops.log(ops.where(is_small, x * (x + 1) * (x + 2), 1.0))


def solve_triangular(ops: Ops, lower: Tensor, b: Tensor) -> Tensor:
    """Return the `x [..., N]` for which `lower [..., N, N] @ x` is `b [..., N]`, by forward substitution."""
    solved = []
    for index in range(b.shape[-1]):
        column = lower[..., index]
        entry = b[..., index : index + 1] / column[..., index : index + 1]
        b = b - entry * column
        solved.append(entry)
    return ops.concat(solved)
