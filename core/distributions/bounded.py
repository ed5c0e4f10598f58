"""The Beta distribution, and what distributions over a bounded `Box` share."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.distributions.discrete import require_space
from twinrl.core.errors import SpecError
from twinrl.core.graph.distribution import DISTRIBUTIONS, Distribution, NoiseKind
from twinrl.core.ops import Array, Ops, Shape, Tensor
from twinrl.core.spaces.field import constant

EDGE = {"bfloat16": 1 - 2.0**-7, "float16": 1 - 2.0**-10, "float32": 1 - 2.0**-20, "float64": 1 - 2.0**-20}
"""An action on a bound is scored this far along the way from the centre, so that its log-probability is finite."""

_ROUNDS = 8
_WIDEST_SPAN = 1e30


def bounded_components(space: spaces.Box) -> Array:
    """Return booleans in the shape of `space`: true where a component has a finite range to choose from.

    Bounds such as `finfo.max` stand for infinity, and do not count.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        span = space.high.astype(np.float64) - space.low
    return np.asarray((span > 0) & (span < _WIDEST_SPAN))


def can_squash(space: spaces.Box) -> bool:
    """Return whether any component of `space` is bounded or fixed at one value."""
    return bool(np.any(bounded_components(space) | (space.low == space.high)))


def require_bounds(name: str, space: Any) -> None:
    require_space(name, space, spaces.Box)
    if not np.all(bounded_components(space)):
        raise SpecError(
            f"{name} needs finite bounds with low < high, but the action is {space!s:.200}. "
            f"Use {'squashed_gaussian' if can_squash(space) else 'gaussian'}."
        )


def centre_and_radius(distribution: Distribution) -> tuple[Tensor, Tensor, float]:
    """Of the `Box`; and the sum of the logs of the radii."""
    ops, field = distribution.ops, distribution.layout.fields[0]
    return constant(ops, field.centre), constant(ops, field.radius), field.log_radius


@DISTRIBUTIONS.register("beta")
class Beta(Distribution):
    """Stretched over the `Box`. A concentration is 1 + softplus, so there is one mode (Chou et al., 2017)."""

    per_leaf = True

    @classmethod
    def parameters(cls, space: Any, options: Any) -> Mapping[str, Shape]:
        require_bounds("a beta", space)
        return {"alpha": space.shape, "beta": space.shape}

    @classmethod
    def noise(cls, space: Any, options: Any) -> Mapping[str, tuple[NoiseKind, Shape]]:
        shape = (2, *space.shape, _ROUNDS)
        return {"normal": ("normal", shape), "uniform": ("uniform", shape)}

    def concentrations(self) -> tuple[Tensor, Tensor]:
        return 1 + self.ops.softplus(self.params["alpha"]), 1 + self.ops.softplus(self.params["beta"])

    def _stretch(self, above: Tensor, below: Tensor) -> Tensor:
        centre, radius, _ = centre_and_radius(self)
        return centre + radius * (above - below) / (above + below)

    def draw(self, noise: Mapping[str, Tensor]) -> Tensor:
        ops = self.ops
        shapes = ops.stop_gradient(ops.stack(self.concentrations(), 1))
        gammas = _gamma(ops, shapes, noise["normal"], noise["uniform"])
        return self._stretch(gammas[:, 0], gammas[:, 1])

    def mode(self) -> Tensor:
        # Where both underflow the distribution is uniform, and this gives the centre.
        tiny = 1e-7 if self.ops.dtype == "float16" else 1e-30
        return self._stretch(*(self.ops.softplus(self.params[key]) + tiny for key in ("alpha", "beta")))

    def _log_normalizer(self) -> Tensor:
        ops, (a, b) = self.ops, self.concentrations()
        return ops.lgamma(a) + ops.lgamma(b) - ops.lgamma(a + b)

    def _score(self, log_x: Tensor, log_rest: Tensor) -> Tensor:
        """The log-probability, given the logs of `x` and `1 - x` on the unit interval, or their expectations."""
        a, b = self.concentrations()
        log_width = centre_and_radius(self)[2] + self.layout.fields[0].size * math.log(2)
        return self.total((a - 1) * log_x + (b - 1) * log_rest - self._log_normalizer()) - log_width

    def _expected_logs(self) -> tuple[Tensor, Tensor]:
        ops, (a, b) = self.ops, self.concentrations()
        both = ops.digamma(a + b)
        return ops.digamma(a) - both, ops.digamma(b) - both

    def log_prob(self, actions: Tensor) -> Tensor:
        ops, (centre, radius, _), edge = self.ops, centre_and_radius(self), EDGE[self.ops.dtype]
        unit = ops.clip((actions - centre) / radius, -edge, edge)
        return self._score(ops.log(0.5 + 0.5 * unit), ops.log(0.5 - 0.5 * unit))

    def entropy(self) -> Tensor:
        return -self._score(*self._expected_logs())

    def kl(self, other: "Beta") -> Tensor:
        logs = self._expected_logs()
        return self._score(*logs) - other._score(*logs)


def _gamma(ops: Ops, shape: Tensor, normal: Tensor, uniform: Tensor) -> Tensor:
    """Marsaglia and Tsang (2000), for `shape >= 1`. A round accepts 95% or more, so all fail once in 2e10 draws."""
    d = shape[..., None] - 1 / 3
    root = 1 + normal / ops.sqrt(9 * d)
    v = ops.where(root > 0, root * root * root, 1.0)
    bound = 0.5 * normal * normal + d - d * v + 3 * d * ops.log(ops.where(root > 0, root, 1.0))
    accepted = (root > 0) & (uniform < ops.exp(bound))
    return ops.pick(d * v, ops.argmax(ops.cast(accepted)))
