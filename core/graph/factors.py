"""The plan of an action distribution: one independent factor for each part of the action space."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from twinrl.core.errors import SpecError, suggest
from twinrl.core.graph.distribution import Distribution, Free
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Array, Shape
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Path, Space
from twinrl.core.specs.options import Options, as_shape

_SAMPLERS: dict[str, Callable[[np.random.Generator, Shape], Array]] = {
    "normal": lambda rng, shape: rng.standard_normal(shape, np.float32),
    "uniform": lambda rng, shape: rng.random(shape, np.float32),
    "gumbel": lambda rng, shape: rng.gumbel(0.0, 1.0, shape).astype(np.float32),
}


class Factor:
    """The plan of the distribution over one part of the action space.

    Attributes:
        path: Where that part is in the action space.
        layout: That part's fields.
        cls: The distribution's class.
        options: An instance of its `Options`.
        shapes: The shape of each parameter, in the order of their columns in `dist_inputs`.
        free: The initial value of each parameter that is a weight of the model.
        noise: The kind and shape of each random tensor that a draw takes.
        nets: The distribution's own networks.
    """

    def __init__(
        self, scope: Scope, path: Path, space: Space, cls: type[Distribution], options: Options
    ) -> None:
        self.path = path
        self.cls = cls
        self.options = options
        self.layout = Layout(space, "action")
        self.shapes: dict[str, Shape] = {}
        self.free: dict[str, float] = {}

        parameters = cls.parameters(space, options)
        noise = cls.noise(space, options)
        try:
            for name, parameter in parameters.items():
                if isinstance(parameter, Free):
                    self.free[name] = parameter.start
                    self.shapes[name] = as_shape(parameter.shape)
                else:
                    self.shapes[name] = as_shape(parameter)
            self.noise = {name: (kind, as_shape(shape)) for name, (kind, shape) in noise.items()}
        except (AttributeError, TypeError, ValueError):
            raise SpecError(
                f"{cls.__name__}: `parameters` must give a dict of shapes, and `noise` one of (kind, shape); "
                f"got {parameters!r:.100} and {noise!r:.100}."
            ) from None
        for kind, _ in self.noise.values():
            if kind not in _SAMPLERS:
                raise SpecError(f"{cls.__name__}.noise: unknown kind {kind!r}. {suggest(kind, _SAMPLERS)}")

        self.nets = dict(cls.networks(scope.child("distribution", *path), space, options))


class Factors:
    """The plan of the distribution over a whole action space: the product of its `factors`.

    Attributes:
        layout: The action space's fields.
        sizes: How many columns of `dist_inputs` each parameter of each factor takes, in order.
        computed_sizes: Those of `sizes` that a network computes, which is all but the free parameters.
        noise: The kind and shape of each random tensor of each factor, in order.
        noise_sizes: How many columns of the flat noise each of those takes.
        noise_size: The width of the flat noise.
        reparameterized: Whether a draw from every factor is differentiable.
        has_networks: Whether any factor has networks, and so needs the model's weights.
    """

    def __init__(self, layout: Layout, factors: Sequence[Factor]) -> None:
        self.layout = layout
        self.factors = tuple(factors)
        self.sizes = [math.prod(shape) for factor in factors for shape in factor.shapes.values()]
        self.computed_sizes = [
            math.prod(shape)
            for factor in factors
            for name, shape in factor.shapes.items()
            if name not in factor.free
        ]
        self.noise = [entry for factor in factors for entry in factor.noise.values()]
        self.noise_sizes = [math.prod(shape) for _, shape in self.noise]
        self.noise_size = sum(self.noise_sizes)
        self.reparameterized = all(factor.cls.reparameterized for factor in factors)
        self.has_networks = any(factor.nets for factor in factors)

    def normal_noise_columns(self) -> Array:
        """Return booleans `[noise_size]`: true for the columns of the flat noise that are standard normal."""
        is_normal = np.array([kind == "normal" for kind, _ in self.noise], bool)
        return np.repeat(is_normal, np.array(self.noise_sizes, int))

    def draw_noise(self, rng: np.random.Generator, batch_shape: Shape) -> Array:
        """Return the flat noise of one sample, `[*batch_shape, noise_size]`.

        It is float32, so that models of every dtype get the same draws.
        """
        draws = [
            _SAMPLERS[kind](rng, (*batch_shape, size))
            for (kind, _), size in zip(self.noise, self.noise_sizes, strict=True)
        ]
        if not draws:
            return np.zeros((*batch_shape, 0), np.float32)
        return draws[0] if len(draws) == 1 else np.concatenate(draws, axis=-1)
