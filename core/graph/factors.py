"""The plan of an action distribution: one independent factor for each part of the action space."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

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


@dataclass(frozen=True)  # torch 2.9 cannot compile a property of a NamedTuple.
class Block:
    """The columns of `dist_inputs` that hold one parameter.

    Attributes:
        path: The part of the action that it belongs to.
        name: The parameter's.
        size: How many columns it takes.
        kind: The head computes a `score`, and an autoregressive distribution's `context` and `candidates`. A
            `weight` is free, and a `table` holds zeros under a mask's table.
        masked: The fields of the action space whose logits it holds, if masks apply to it.
        start: A weight's initial value.
    """

    path: Path
    name: str
    size: int
    kind: Literal["score", "context", "candidates", "weight", "table"]
    masked: Sequence[Field] = ()
    start: float = 0.0

    @property
    def is_computed(self) -> bool:
        return self.kind not in ("weight", "table")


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
        blocks: One for each of `shapes`.
        refusal: Why it takes no mask, if it has a discrete field to which none applies.
    """

    def __init__(
        self, scope: Scope, path: Path, space: Space, cls: type[Distribution], options: Options
    ) -> None:
        self.path = path
        self.cls = cls
        self.options: Any = options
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

        # Its own fields have their paths within its part of the space.
        masked = [Field("action", (*path, *field.path), field.space) for field in self._masked_fields()]
        self.blocks = [
            Block(
                path,
                name,
                math.prod(shape),
                "weight" if name in self.free else "score",
                masked if name == cls.masked_parameter else (),
                self.free.get(name, 0.0),
            )
            for name, shape in self.shapes.items()
        ]
        self.refusal = ""
        if not masked and any(field.discrete for field in self.layout.fields):
            self.refusal = f"{cls.__name__} names no `masked_parameter`"

    def _masked_fields(self) -> list[Field]:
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
        self._blocks = [block for factor in factors for block in factor.blocks]
        fields = [field for block in self._blocks if block.kind != "table" for field in block.masked]
        refusal = next((factor.refusal for factor in factors if factor.refusal), "")
        if not fields and any(field.binary for factor in factors for field in factor.layout.fields):
            refusal = refusal or "its distribution names no `masked_parameter` with one logit for each bit"
        self.rule = MaskRule.over(fields, refusal)
        self._has_only_choices = all(block.masked for block in self._blocks) and not self.rule.binary

    def apply(self, ops: Ops, scores: Tensor, mask: Tensor, tables: Mapping[Path, Tensor]) -> Tensor:
        """Return `scores [..., size]` under the booleans `mask [..., rule.size]`, and under an `Allowed`'s tables."""
        if self._has_only_choices:
            return ops.where(mask, scores, ops.lowest)
        flags = self.rule.by_leaf(ops, mask)
        columns = []
        by_block = ops.split(scores, [block.size for block in self._blocks])
        for values, block in zip(by_block, self._blocks, strict=True):
            if block.kind == "table" and tables:
                (field,) = block.masked
                table = tables[field.path]
                flat_table = ops.reshape(table, (-1, table.shape[1] * table.shape[2]))
                columns.append(_masked(ops, field, values, flat_table))
            elif block.kind == "table" or not block.masked:
                columns.append(values)
            else:
                by_field = ops.split(values, [field.width for field in block.masked])
                for field, logits in zip(block.masked, by_field, strict=True):
                    columns.append(_masked(ops, field, logits, flags[field.path]))
        return ops.concat(columns)


def _masked(ops: Ops, field: Field, logits: Tensor, flags: Tensor) -> Tensor:
    """Return the `logits` of a field under its `flags`. A bit has two: whether it may be 0, and 1."""
    if not field.binary:
        return ops.where(flags, logits, ops.lowest)
    may_be_zero, may_be_one = (
        ops.take(flags, ops.asarray(np.arange(value, flags.shape[-1], 2), "int"), axis=len(flags.shape) - 1)
        for value in (0, 1)
    )
    return ops.where(may_be_one, ops.where(may_be_zero, logits, -ops.lowest), ops.lowest)


class Factors:
    """The plan of the distribution over a whole action space: the product of its `factors`.

    Attributes:
        layout: The action space's fields.
        blocks: Each parameter of each factor, in the order of their columns in `dist_inputs`.
        sizes: How many columns each of those takes.
        computed_sizes: Those of `sizes` that the head computes.
        noise: The kind and shape of each random tensor of each factor, in order.
        noise_sizes: How many columns of the flat noise each of those takes.
        noise_size: The width of the flat noise.
        reparameterized: Whether a draw from every factor is differentiable.
        has_networks: Whether any factor has networks, and so needs the model's weights.
        padded: The paths of the `Box`es of which some agent lacks a component. See `ActionPadding`.
    """

    def __init__(self, layout: Layout, factors: Sequence[Factor]) -> None:
        self.layout = layout
        self.factors = tuple(factors)
        self.blocks = [block for factor in factors for block in factor.blocks]
        self.sizes = [block.size for block in self.blocks]
        self.computed_sizes = [block.size for block in self.blocks if block.is_computed]
        self.noise = [entry for factor in factors for entry in factor.noise.values()]
        self.noise_sizes = [math.prod(shape) for _, shape in self.noise]
        self.noise_size = sum(self.noise_sizes)
        self.reparameterized = all(factor.cls.reparameterized for factor in factors)
        self.has_networks = any(factor.nets for factor in factors)
        self.padded: set[Path] = set()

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
