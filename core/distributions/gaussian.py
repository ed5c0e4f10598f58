"""The diagonal Gaussian, plain and squashed into a `Box`."""

import functools
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from gymnasium import spaces
from pydantic import model_validator

from twinrl.core.distributions.bounded import EDGE, bounded_components, can_squash, require_bounds
from twinrl.core.distributions.discrete import require_space
from twinrl.core.graph.distribution import DISTRIBUTIONS, Distribution, Free, NoiseKind
from twinrl.core.ops import Array, Shape, Tensor
from twinrl.core.spaces.field import Field, compact, constant
from twinrl.core.specs.options import AnyCase, Number, Options, Positive

_HALF_LOG_TAU = 0.5 * math.log(math.tau)
Source = Annotated[Literal["network", "free"], AnyCase]


class GaussianOptions(Options):
    log_std: Source = "free"
    """`free` is a weight of the model, the same for every observation."""
    log_std_init: Number = 0.0
    min_log_std: Number = -20.0
    max_log_std: Number = 20.0
    max_mean: Positive | None = None
    """Clips the mean to plus or minus this."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not self.min_log_std < self.max_log_std:
            raise ValueError("min_log_std must be below max_log_std.")
        if self.log_std == "free" and not self.min_log_std <= self.log_std_init <= self.max_log_std:
            raise ValueError(
                "log_std_init is outside min_log_std and max_log_std, where it could never learn."
            )
        if self.log_std == "network" and self.log_std_init != 0:
            raise ValueError("log_std_init applies only with log_std: free.")
        return self


class SquashedOptions(GaussianOptions):
    log_std: Source = "network"
    max_log_std: Number = 2.0


class _Normal(Distribution):
    reparameterized = True
    per_leaf = True

    @classmethod
    def parameters(cls, space: Any, options: Any) -> Mapping[str, Shape | Free]:
        require_space("a Gaussian", space, spaces.Box)
        free = options.log_std == "free"
        return {
            "mean": space.shape,
            "log_std": Free(space.shape, options.log_std_init) if free else space.shape,
        }

    @classmethod
    def noise(cls, space: Any, options: Any) -> Mapping[str, tuple[NoiseKind, Shape]]:
        return {"normal": ("normal", space.shape)}

    def mean(self) -> Tensor:
        limit = self.options.max_mean
        return self.params["mean"] if limit is None else self.ops.clip(self.params["mean"], -limit, limit)

    def log_std(self) -> Tensor:
        return self.ops.clip(self.params["log_std"], self.options.min_log_std, self.options.max_log_std)

    def _draw_normal(self, noise: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """A draw, and the log-density of each of its components."""
        z, log_std = noise["normal"], self.log_std()
        return self.mean() + self.ops.exp(log_std) * z, -0.5 * z * z - _HALF_LOG_TAU - log_std

    def _log_density(self, x: Tensor) -> Tensor:
        log_std = self.log_std()
        z = (x - self.mean()) * self.ops.exp(-log_std)
        return -0.5 * z * z - _HALF_LOG_TAU - log_std

    def _component_kl(self, other: "_Normal") -> Tensor:
        """Return the divergence of each component. Squashing both sides alike does not change it."""
        ops, log_ratio = self.ops, self.log_std() - other.log_std()
        gap = (self.mean() - other.mean()) * ops.exp(-other.log_std())
        return 0.5 * (ops.exp(2 * log_ratio) + gap * gap - 1) - log_ratio


@DISTRIBUTIONS.register("gaussian", "diag_gaussian", "diagonal_gaussian", "normal")
class Gaussian(_Normal):
    Options = GaussianOptions

    def draw(self, noise: Mapping[str, Tensor]) -> Tensor:
        return self.mean() + self.ops.exp(self.log_std()) * noise["normal"]

    def draw_and_log_prob(self, noise: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        x, log_density = self._draw_normal(noise)
        return x, self.total(log_density)

    def mode(self) -> Tensor:
        return self.mean()

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.total(self._log_density(actions))

    def entropy(self) -> Tensor:
        return self.total(self.log_std() + (0.5 + _HALF_LOG_TAU))

    def kl(self, other: "Gaussian") -> Tensor:
        return self.total(self._component_kl(other))


class _Squashing(NamedTuple):
    """How each component of a `Box` is squashed: `centre + radius * tanh(x)`.

    Attributes:
        centre: One number, or one for each component. So is `radius`, which is 1 where there is no range.
        log_radius: The sum of the logs of the radii.
        unbounded: Marks the components that are not squashed. None if there are none.
        fixed: Marks the components whose bounds are equal. None if there are none.
    """

    centre: Any
    radius: Any
    log_radius: float
    unbounded: Array | None
    fixed: Array | None


@functools.lru_cache(maxsize=64)
def _squashing(field: Field) -> _Squashing:
    assert isinstance(field.space, spaces.Box)
    bounded = bounded_components(field.space)
    if bounded.all():
        return _Squashing(field.centre, field.radius, field.log_radius, None, None)
    fixed = np.asarray(field.low == field.high)
    unbounded = ~(bounded | fixed)
    radius = np.where(bounded, field.radius, 1.0)
    return _Squashing(
        centre=compact(np.where(unbounded, 0.0, field.centre)),
        radius=compact(radius),
        log_radius=float(np.log(radius).sum()),
        unbounded=unbounded if unbounded.any() else None,
        fixed=fixed if fixed.any() else None,
    )


@DISTRIBUTIONS.register("squashed_gaussian")
class SquashedGaussian(_Normal):
    """`tanh` of a Gaussian, stretched over the `Box` (Haarnoja et al., 2018). `mode` is the squashed mean.

    An unbounded component stays a plain Gaussian. One whose bounds are equal always takes that value, and adds
    nothing to a log-probability or a divergence.
    """

    Options = SquashedOptions

    @classmethod
    def parameters(cls, space: Any, options: Any) -> Mapping[str, Shape | Free]:
        if not (isinstance(space, spaces.Box) and can_squash(space)):
            require_bounds("a squashed_gaussian", space)
        return super().parameters(space, options)

    @property
    def _box(self) -> _Squashing:
        return _squashing(self.layout.fields[0])

    def _replace(self, components: Array | None, replacement: Any, x: Tensor) -> Tensor:
        """Return `x [N, ...]` with `replacement` in the marked components."""
        if components is None:
            return x
        return self.ops.where(self.ops.asarray(components, "bool"), replacement, x)

    def _squash(self, x: Tensor) -> Tensor:
        ops, box = self.ops, self._box
        unit = self._replace(box.unbounded, x, ops.tanh(x))
        unit = self._replace(box.fixed, 0.0, unit)
        return constant(ops, box.centre) + constant(ops, box.radius) * unit

    def _log_prob(self, x: Tensor, log_density: Tensor) -> Tensor:
        box = self._box
        # log(1 - tanh(x)^2), in a form that stays exact where tanh rounds to 1.
        log_slope = 2 * (math.log(2) - x - self.ops.softplus(-2 * x))
        log_slope = self._replace(box.unbounded, 0.0, log_slope)
        return self.total(self._replace(box.fixed, 0.0, log_density - log_slope)) - box.log_radius

    def draw(self, noise: Mapping[str, Tensor]) -> Tensor:
        return self._squash(self.mean() + self.ops.exp(self.log_std()) * noise["normal"])

    def draw_and_log_prob(self, noise: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        x, log_density = self._draw_normal(noise)
        return self._squash(x), self._log_prob(x, log_density)

    def mode(self) -> Tensor:
        return self._squash(self.mean())

    def log_prob(self, actions: Tensor) -> Tensor:
        ops, box = self.ops, self._box
        edge = EDGE[ops.dtype]
        unit = ops.clip((actions - constant(ops, box.centre)) / constant(ops, box.radius), -edge, edge)
        x = 0.5 * (ops.log(1 + unit) - ops.log(1 - unit))
        x = self._replace(box.unbounded, actions, x)
        return self._log_prob(x, self._log_density(x))

    def kl(self, other: "SquashedGaussian") -> Tensor:
        return self.total(self._replace(self._box.fixed, 0.0, self._component_kl(other)))
