"""The Beta distribution, and what distributions over a bounded `Box` share."""

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces

from twinrl.core.distributions.discrete import require_space
from twinrl.core.errors import SpecError
from twinrl.core.graph.distribution import DISTRIBUTIONS, Distribution, NoiseShapes
from twinrl.core.ops import Array, Ops, Shape, Tensor
from twinrl.core.spaces.field import constant
from twinrl.core.spaces.tree import Space
from twinrl.core.specs import options as specs

EDGE = {"bfloat16": 1 - 2.0**-7, "float16": 1 - 2.0**-10, "float32": 1 - 2.0**-20, "float64": 1 - 2.0**-20}
"""An action on a bound is scored this far along the way from the centre, so that its log-probability is finite."""

_ROUNDS = 8
"""How many candidates the gamma sampler draws at once. Each is accepted 95% of the time or more."""
_ENDLESS_BOUND = 1e9
_WIDEST_SPAN = 1e30


def bounded_components(space: spaces.Box) -> Array:
    """Return booleans in the shape of `space`: true where a component has a finite range to choose from.

    Bounds such as `finfo.max` stand for infinity, and do not count.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        span = space.high.astype(np.float64) - space.low
    return np.asarray((span > 0) & (span < _WIDEST_SPAN))


def has_range(space: spaces.Box) -> Array:
    """As `bounded_components`, for choosing a default: a very wide range around 0 stands for no bounds."""
    is_endless = (space.low <= 0) & (space.high >= 0) & (np.maximum(-space.low, space.high) >= _ENDLESS_BOUND)
    return np.asarray(bounded_components(space) & ~is_endless)


def calls_for_squashing(space: spaces.Box) -> bool:
    """Return whether any component of `space` has a range, or is fixed at one value."""
    return bool(np.any(has_range(space) | (space.low == space.high)))


def can_squash(space: spaces.Box) -> bool:
    """Return whether any component of `space` is bounded or fixed at one value."""
    return bool(np.any(bounded_components(space) | (space.low == space.high)))


def require_bounds(name: str, space: Space) -> None:
    """Refuse any space but a `Box` with a finite range in every component. `name` is what needs one."""
    require_space(name, space, spaces.Box)
    assert isinstance(space, spaces.Box)
    if not np.all(bounded_components(space)):
        raise SpecError(
            f"{name} needs finite bounds with low < high, but the action is {space!s:.200}. "
            f"Use {'squashed_gaussian' if can_squash(space) else 'gaussian'}."
        )


@DISTRIBUTIONS.register("beta")
class Beta(Distribution):
    """A Beta for each component, stretched over the `Box` (Chou et al., 2017).

    Each concentration is 1 + softplus of its parameter, so that there is one mode.
    """

    per_leaf = True

    @classmethod
    def parameters(cls, space: spaces.Box, options: specs.Options) -> Mapping[str, Shape]:
        require_bounds("a beta", space)
        return {"alpha": space.shape, "beta": space.shape}

    @classmethod
    def noise(cls, space: spaces.Box, options: specs.Options) -> NoiseShapes:
        shape = (2, *space.shape, _ROUNDS)
        return {"normal": ("normal", shape), "uniform": ("uniform", shape)}

    def concentrations(self) -> tuple[Tensor, Tensor]:
        """Return alpha and beta, each `[N, *shape]`."""
        alpha = 1 + self.ops.softplus(self.params["alpha"])
        beta = 1 + self.ops.softplus(self.params["beta"])
        return alpha, beta

    def draw(self, noise: Mapping[str, Tensor]) -> Tensor:
        ops = self.ops
        concentrations = ops.stop_gradient(ops.stack(self.concentrations(), axis=1))
        gammas = _sample_gamma(ops, concentrations, noise["normal"], noise["uniform"])
        return self._to_box(gammas[:, 0], gammas[:, 1])

    def mode(self) -> Tensor:
        # Where both underflow the distribution is uniform, and this gives the centre.
        tiny = 1e-7 if self.ops.dtype == "float16" else 1e-30
        alpha_minus_one = self.ops.softplus(self.params["alpha"]) + tiny
        beta_minus_one = self.ops.softplus(self.params["beta"]) + tiny
        return self._to_box(alpha_minus_one, beta_minus_one)

    def log_prob(self, actions: Tensor) -> Tensor:
        ops = self.ops
        field = self.layout.fields[0]
        edge = EDGE[ops.dtype]
        signed = (actions - constant(ops, field.centre)) / constant(ops, field.radius)
        signed = ops.clip(signed, -edge, edge)
        return self._log_density(ops.log(0.5 + 0.5 * signed), ops.log(0.5 - 0.5 * signed))

    def entropy(self) -> Tensor:
        return -self._log_density(*self._expected_logs())

    def kl(self, other: "Beta") -> Tensor:
        expected_logs = self._expected_logs()
        return self._log_density(*expected_logs) - other._log_density(*expected_logs)

    def _to_box(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the action that lies `a / (a + b)` of the way from the low bound to the high one."""
        field = self.layout.fields[0]
        centre = constant(self.ops, field.centre)
        radius = constant(self.ops, field.radius)
        return centre + radius * (a - b) / (a + b)

    def _log_density(self, log_x: Tensor, log_one_minus_x: Tensor) -> Tensor:
        """Return the log-density `[N]` of an action, from its place `x` on the unit interval.

        It is linear in both logs, so their expectations give the expected log-density.
        """
        ops = self.ops
        field = self.layout.fields[0]
        alpha, beta = self.concentrations()
        log_beta_function = ops.lgamma(alpha) + ops.lgamma(beta) - ops.lgamma(alpha + beta)
        log_volume = self.total_of_constants(np.log(2 * field.radius))
        return self.total((alpha - 1) * log_x + (beta - 1) * log_one_minus_x - log_beta_function) - log_volume

    def _expected_logs(self) -> tuple[Tensor, Tensor]:
        """Return E[log x] and E[log(1 - x)], for `x` on the unit interval."""
        ops = self.ops
        alpha, beta = self.concentrations()
        digamma_of_sum = ops.digamma(alpha + beta)
        return ops.digamma(alpha) - digamma_of_sum, ops.digamma(beta) - digamma_of_sum


def _sample_gamma(ops: Ops, concentration: Tensor, normal: Tensor, uniform: Tensor) -> Tensor:
    """Return Gamma samples `[...]` by rejection, in the notation of Marsaglia and Tsang (2000).

    The first accepted candidate is taken. All are rejected about once in 2e10 draws.

    Args:
        ops: The backend's tensor operations.
        concentration: The shape parameter, at least 1, `[...]`.
        normal: Standard normal noise, `[..., _ROUNDS]`.
        uniform: Uniform noise, `[..., _ROUNDS]`.
    """
    d = concentration[..., None] - 1 / 3
    cube_root = 1 + normal / ops.sqrt(9 * d)
    is_positive = cube_root > 0
    cube_root = ops.where(is_positive, cube_root, 1.0)
    v = cube_root * cube_root * cube_root
    log_acceptance = 0.5 * normal * normal + d - d * v + 3 * d * ops.log(cube_root)
    accepted = is_positive & (uniform < ops.exp(log_acceptance))
    return ops.pick(d * v, ops.argmax(ops.cast(accepted)))
