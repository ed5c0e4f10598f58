"""The plan of an action distribution: one independent factor for each part of the action space."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from twinrl.core.errors import SpecError, suggest
from twinrl.core.graph.distribution import Distribution, Free
from twinrl.core.graph.masks import MaskRule
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Array, Ops, Shape, Tensor
from twinrl.core.spaces.field import Field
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

    def masked_fields(self) -> list[Field]:
        """Return the fields whose logits make up the `masked_parameter`: one for each choice, or for each bit."""
        name = self.cls.masked_parameter
        if name is None:
            return []
        logits = math.prod(self.shapes.get(name, (0,)))
        discrete = [field for field in self.layout.fields if field.discrete]
        with_bits = [field for field in self.layout.fields if field.discrete or field.binary]
        if logits == sum(field.width for field in with_bits):
            return with_bits
        choices = sum(field.width for field in discrete)
        if choices and logits != choices:
            raise SpecError(
                f"{self.cls.__name__}.masked_parameter must name a parameter of {choices} logits."
            )
        return discrete


class LogitMask:
    """Applies action masks to the parameters of a product of `factors`.

    A masked choice gets the logit `ops.lowest`. So does a bit that must be 0. One that must be 1 gets its opposite.

    Attributes:
        rule: The form of a mask.
    """

    def __init__(self, factors: Sequence[Factor]) -> None:
        refusal = ""
        self._sizes: list[int] = []
        self._fields: list[Field | None] = []
        """For each of `_sizes`, the field whose logits those columns are. None where no mask applies."""
        for factor in factors:
            masked = factor.masked_fields()
            if not masked and any(field.discrete for field in factor.layout.fields):
                refusal = f"{factor.cls.__name__} names no `masked_parameter`"
            for name, shape in factor.shapes.items():
                if masked and name == factor.cls.masked_parameter:
                    self._sizes += [field.width for field in masked]
                    self._fields += masked
                else:
                    self._sizes.append(math.prod(shape))
                    self._fields.append(None)

        # A factor's fields have their paths within its own part of the space.
        placed = [
            Field("action", (*factor.path, *field.path), field.space)
            for factor in factors
            for field in factor.masked_fields()
        ]
        if not placed and any(field.binary for factor in factors for field in factor.layout.fields):
            refusal = refusal or "its distribution names no `masked_parameter` with one logit for each bit"
        self.rule = MaskRule.over(placed, refusal)
        self._flag_counts = [sum(counts) for counts in self.rule.leaves.values()]
        self._has_only_choices = all(field is not None and field.discrete for field in self._fields)

    def apply(self, ops: Ops, scores: Tensor, mask: Tensor) -> Tensor:
        """Return `scores [..., size]` under the booleans `mask [..., rule.size]`."""
        if self._has_only_choices:
            return ops.where(mask, scores, ops.lowest)
        flags = iter(ops.split(mask, self._flag_counts))
        columns = []
        for values, field in zip(ops.split(scores, self._sizes), self._fields, strict=True):
            if field is None:
                columns.append(values)
            elif field.binary:
                columns.append(_masked_bits(ops, values, next(flags)))
            else:
                columns.append(ops.where(next(flags), values, ops.lowest))
        return ops.concat(columns)


def _masked_bits(ops: Ops, logits: Tensor, flags: Tensor) -> Tensor:
    """Return `logits [..., bits]` under `flags [..., 2 * bits]`: for each bit, whether it may be 0, and 1."""
    may_be_zero, may_be_one = (
        ops.take(flags, ops.asarray(np.arange(value, flags.shape[-1], 2), "int"), axis=len(flags.shape) - 1)
        for value in (0, 1)
    )
    return ops.where(may_be_one, ops.where(may_be_zero, logits, -ops.lowest), ops.lowest)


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

    def noise_kinds(self) -> Array:
        """Return the kind of each column of the flat noise, as text `[noise_size]`."""
        return np.repeat(np.array([kind for kind, _ in self.noise], str), np.array(self.noise_sizes, int))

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
