"""The diagonal Gaussian, plain and squashed into a `Box`."""

import math
from collections.abc import Mapping
from typing import Annotated, Literal, Self

import numpy as np
from gymnasium import spaces
from pydantic import model_validator

from twinrl.core.distributions.bounded import EDGE, require_bounds
from twinrl.core.distributions.discrete import require_space
from twinrl.core.distributions.squashing import Bounds, Squashed, require_squashable
from twinrl.core.graph.distribution import DISTRIBUTIONS, Distribution, Free, NoiseShapes
from twinrl.core.ops import Shape, Tensor
from twinrl.core.spaces.field import constant
from twinrl.core.specs.options import AnyCase, Number, Options, Positive

_HALF_LOG_2PI = 0.5 * math.log(math.tau)
LogStdSource = Annotated[Literal["network", "free"], AnyCase]


class NormalOptions(Options):
    """The options of both Gaussians. The log of the standard deviation is clipped to its two bounds."""

    log_std: LogStdSource = "free"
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


class GaussianOptions(NormalOptions):
    """The options of `gaussian`."""

    rescale: bool = False
    """Whether the parameters are in units in which the action's bounds are -1 and 1."""


class SquashedOptions(NormalOptions):
    """The options of `squashed_gaussian`, with the defaults that SAC uses."""

    log_std: LogStdSource = "network"
    max_log_std: Number = 2.0
    bounds: Bounds | None = None
    """Squashes into these, in place of the action space's bounds."""
    squash_mode: bool = True
    """If false, the deterministic action is the mean clipped to [-1, 1] and stretched, with no `tanh`."""


class _Normal(Distribution):
    """A diagonal Gaussian over the components of a `Box`, before any squashing."""

    options: NormalOptions
    reparameterized = True
    per_leaf = True

    @classmethod
    def parameters(cls, space: spaces.Box, options: NormalOptions) -> Mapping[str, Shape | Free]:
        require_space("a Gaussian", space, spaces.Box)
        if options.log_std == "free":
            return {"mean": space.shape, "log_std": Free(space.shape, options.log_std_init)}
        return {"mean": space.shape, "log_std": space.shape}

    @classmethod
    def noise(cls, space: spaces.Box, options: NormalOptions) -> NoiseShapes:
        return {"normal": ("normal", space.shape)}

    def mean(self) -> Tensor:
        """Return the mean `[N, *shape]`, clipped to `max_mean` if that is set."""
        limit = self.options.max_mean
        return self.params["mean"] if limit is None else self.ops.clip(self.params["mean"], -limit, limit)

    def log_std(self) -> Tensor:
        """Return the log of the standard deviation `[N, *shape]`, clipped to its bounds."""
        return self.ops.clip(self.params["log_std"], self.options.min_log_std, self.options.max_log_std)

    def _draw_normal(self, noise: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return a draw, and the log-density of each of its components."""
        z = noise["normal"]
        log_std = self.log_std()
        x = self.mean() + self.ops.exp(log_std) * z
        log_density = -0.5 * z * z - _HALF_LOG_2PI - log_std
        return x, log_density

    def _log_density(self, x: Tensor) -> Tensor:
        log_std = self.log_std()
        z = (x - self.mean()) * self.ops.exp(-log_std)
        return -0.5 * z * z - _HALF_LOG_2PI - log_std

    def _component_kl(self, other: "_Normal") -> Tensor:
        """Return the divergence of each component. Squashing both sides alike does not change it."""
        ops = self.ops
        log_ratio = self.log_std() - other.log_std()
        gap = (self.mean() - other.mean()) * ops.exp(-other.log_std())
        return 0.5 * (ops.exp(2 * log_ratio) + gap * gap - 1) - log_ratio


@DISTRIBUTIONS.register("gaussian", "diag_gaussian", "diagonal_gaussian", "normal")
class Gaussian(_Normal):
    """An independent Gaussian for each component of a `Box`. Its draws may leave the bounds."""

    Options = GaussianOptions
    options: GaussianOptions

    @classmethod
    def parameters(cls, space: spaces.Box, options: NormalOptions) -> Mapping[str, Shape | Free]:
        assert isinstance(options, GaussianOptions)
        if options.rescale:
            require_bounds("rescale", space)
        return super().parameters(space, options)

    def mean(self) -> Tensor:
        if not self.options.rescale:
            return super().mean()
        (action,) = self.layout.fields
        return constant(self.ops, action.centre) + constant(self.ops, action.radius) * super().mean()

    def log_std(self) -> Tensor:
        if not self.options.rescale:
            return super().log_std()
        (action,) = self.layout.fields
        return super().log_std() + constant(self.ops, action.log_radii)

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
        return self.total(self.log_std() + (0.5 + _HALF_LOG_2PI))

    def kl(self, other: "Gaussian") -> Tensor:
        return self.total(self._component_kl(other))


@DISTRIBUTIONS.register("squashed_gaussian")
class SquashedGaussian(_Normal, Squashed):
    """`tanh` of a Gaussian, stretched over the `Box` (Haarnoja et al., 2018). `mode` is the squashed mean.

    An unbounded component stays a plain Gaussian. One whose bounds are equal always takes that value, and adds
    nothing to a log-probability or a divergence.
    """

    Options = SquashedOptions
    options: SquashedOptions

    @classmethod
    def parameters(cls, space: spaces.Box, options: NormalOptions) -> Mapping[str, Shape | Free]:
        assert isinstance(options, SquashedOptions)
        require_squashable("a squashed_gaussian", space, options.bounds)
        return super().parameters(space, options)

    def _log_prob(self, x: Tensor, log_density: Tensor) -> Tensor:
        """Return the log-probability `[N]` of `_squash(x)`, from the Gaussian's `log_density` at `x`."""
        box = self._box
        # log(1 - tanh(x)^2), in a form that stays exact where tanh rounds to 1.
        log_slope = 2 * (math.log(2) - x - self.ops.softplus(-2 * x))
        log_slope = self._fill_components(box.unbounded, 0.0, log_slope)
        log_radius = self.total_of_constants(np.log(box.radius))
        return self.total(self._fill_components(box.fixed, 0.0, log_density - log_slope)) - log_radius

    def draw(self, noise: Mapping[str, Tensor]) -> Tensor:
        return self._squash(self.mean() + self.ops.exp(self.log_std()) * noise["normal"])

    def draw_and_log_prob(self, noise: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        x, log_density = self._draw_normal(noise)
        return self._squash(x), self._log_prob(x, log_density)

    def mode(self) -> Tensor:
        if self.options.squash_mode:
            return self._squash(self.mean())
        return self._stretch(self.mean(), self.ops.clip(self.mean(), -1.0, 1.0))

    def log_prob(self, actions: Tensor) -> Tensor:
        ops = self.ops
        box = self._box
        edge = EDGE[ops.dtype]
        unit = ops.clip((actions - constant(ops, box.centre)) / constant(ops, box.radius), -edge, edge)
        x = 0.5 * (ops.log(1 + unit) - ops.log(1 - unit))  # The inverse of tanh.
        x = self._fill_components(box.unbounded, actions, x)
        return self._log_prob(x, self._log_density(x))

    def kl(self, other: "SquashedGaussian") -> Tensor:
        return self.total(self._fill_components(self._box.fixed, 0.0, self._component_kl(other)))
