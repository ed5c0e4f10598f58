"""A model's distribution: the product of one distribution for each part of the action space."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from twinrl.core.distributions.choice import Choice
from twinrl.core.errors import InputError, InputTypeError, SpecError, suggest
from twinrl.core.graph.call import Call
from twinrl.core.graph.distribution import Distribution, Free
from twinrl.core.graph.masks import MaskRule
from twinrl.core.graph.reading import as_tensor, fits, masked_fill, read_fields, refuse_rng_in_graph
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Array, Ops, Shape, Tensor, no_autograph
from twinrl.core.spaces import tree
from twinrl.core.spaces.field import constant
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Path, Space
from twinrl.core.specs.options import as_shape

P = ParamSpec("P")
R = TypeVar("R")

_LAWS: dict[str, Callable[[np.random.Generator, Shape], Array]] = {
    "normal": lambda rng, shape: rng.standard_normal(shape, np.float32),
    "uniform": lambda rng, shape: rng.random(shape, np.float32),
    "gumbel": lambda rng, shape: rng.gumbel(0.0, 1.0, shape).astype(np.float32),
}


class Factor:
    """The plan of one distribution: its part of the space, and its columns of `dist_inputs` and of the noise."""

    def __init__(self, scope: Scope, path: Path, space: Space, choice: Choice) -> None:
        self.path, self.cls, self.options = path, choice.cls, choice.options
        self.layout = Layout(space, "action")
        declared, noise = self.cls.parameters(space, self.options), self.cls.noise(space, self.options)
        try:
            self.free = {name: shape.start for name, shape in declared.items() if isinstance(shape, Free)}
            self.shapes = {
                name: as_shape(s.shape if isinstance(s, Free) else s) for name, s in declared.items()
            }
            self.noise = {name: (kind, as_shape(shape)) for name, (kind, shape) in noise.items()}
        except (AttributeError, TypeError, ValueError):
            raise SpecError(
                f"{self.cls.__name__}: `parameters` must give a dict of shapes, and `noise` one of (kind, shape); "
                f"got {declared!r:.100} and {noise!r:.100}."
            ) from None
        for kind, _ in self.noise.values():
            if kind not in _LAWS:
                raise SpecError(f"{self.cls.__name__}.noise: unknown kind {kind!r}. {suggest(kind, _LAWS)}")
        self.nets = dict(self.cls.networks(scope.child("distribution", *path), space, self.options))


class Factors:
    """The plan of the product."""

    def __init__(self, layout: Layout, factors: Sequence[Factor]) -> None:
        self.layout, self.factors = layout, tuple(factors)
        self.sizes = [math.prod(shape) for factor in factors for shape in factor.shapes.values()]
        self.noise = [entry for factor in factors for entry in factor.noise.values()]
        self.noise_sizes = [math.prod(shape) for _, shape in self.noise]
        self.noise_size = sum(self.noise_sizes)
        self.reparameterized = all(factor.cls.reparameterized for factor in factors)
        self.has_networks = any(factor.nets for factor in factors)

    def draw_noise(self, rng: np.random.Generator, batch_shape: Shape) -> Array:
        """float32 `[*lead, noise_size]`, so that every dtype gets the same draws."""
        parts = [
            _LAWS[kind](rng, (*batch_shape, size))
            for (kind, _), size in zip(self.noise, self.noise_sizes, strict=True)
        ]
        return (
            parts[0]
            if len(parts) == 1
            else np.concatenate([np.zeros((*batch_shape, 0), np.float32), *parts], -1)
        )


def _shaped(ops: Ops, flat: Tensor, shape: Shape) -> Tensor:
    return flat if len(shape) == 1 else ops.reshape(flat, (-1, *shape))


def _native_noise(ops: Ops, kind: Any, shape: tuple[Any, ...]) -> Tensor:
    if kind != "gumbel":
        return ops.random(kind, shape)
    edge = 1e-2 if ops.dtype == "bfloat16" else 1e-3 if ops.dtype == "float16" else 1e-7
    return -ops.log(-ops.log(ops.clip(ops.random("uniform", shape), edge, 1 - edge)))


def _public(method: Callable[Concatenate["Product", P], R]) -> Callable[Concatenate["Product", P], R]:
    """For a method that users call: it runs on the model's device, and AutoGraph leaves it alone."""

    @functools.wraps(method)
    def on_device(self: "Product", /, *args: P.args, **kwargs: P.kwargs) -> R:
        with self.ops.on_device():
            return method(self, *args, **kwargs)

    return no_autograph(on_device)


class Product(Distribution):
    """Has the leading axes of the model's outputs, and takes arrays or tensors. `parts` are its factors.

    `noise` is `[..., size]`: each factor's random tensors, flattened, in order. A Gaussian's is standard normal,
    one for each component.
    """

    def __init__(
        self, call: Call, plan: Factors, inputs: Tensor, mask: Tensor | None, rule: MaskRule
    ) -> None:
        ops = call.ops
        super().__init__(ops, plan.layout, None, {}, {})
        self._call, self._plan, self._mask, self._rule = call, plan, mask, rule
        self._batch_shape = call.batch_shape = ops.shape(inputs)[:-1]
        if len(self._batch_shape) not in (1, 2) or inputs.shape[-1] != sum(plan.sizes):
            raise InputError(
                f"expected distribution inputs [batch, {sum(plan.sizes)}], got {tuple(inputs.shape)}."
            )
        columns = iter(ops.split(self._merge(inputs), plan.sizes))
        self.parts: list[Distribution] = []
        for factor in plan.factors:
            params = {name: _shaped(ops, next(columns), shape) for name, shape in factor.shapes.items()}
            nets = {name: functools.partial(net, call) for name, net in factor.nets.items()}
            self.parts.append(factor.cls(ops, factor.layout, factor.options, params, nets))
        self.params = self.parts[0].params if len(self.parts) == 1 else {}

    def _merge(self, x: Tensor) -> Tensor:
        return x if len(self._batch_shape) == 1 else self.ops.reshape(x, (-1, *x.shape[2:]))

    def _restore(self, x: Tensor) -> Tensor:
        return x if len(self._batch_shape) == 1 else self.ops.reshape(x, (*self._batch_shape, *x.shape[1:]))

    def _join(self, actions: Sequence[Any]) -> Any:
        pairs = zip(self.parts, actions, strict=True)
        values = [self._restore(x) for part, action in pairs for x in part.layout.flatten(action)]
        if (sound := self._sound_rows) is not None:
            for index, field in enumerate(self.layout.fields):
                if field.discrete:
                    below = constant(self.ops, field.lowest - 1, "int")
                    values[index] = masked_fill(self.ops, values[index], sound, below)
        return self.layout.nest(values)

    @property
    def _sound_rows(self) -> Tensor | None:
        """In a graph, which cannot raise for them, false for the rows in which a mask leaves no choice."""
        if self._mask is None or self.ops.has_values():
            return None
        return self._rule.leaves_a_choice(self.ops, self._mask)

    def _sum(self, terms: Sequence[Tensor]) -> Tensor:
        for term in terms:
            if len(term.shape) != 1:
                raise InputError(
                    f"a distribution must give one value a row, but gave the shape {tuple(term.shape)}."
                )
        return self._restore(sum(terms[1:], terms[0]))

    def _noise(self, rng: np.random.Generator | None, noise: Any) -> list[dict[str, Tensor]]:
        self._rule.refuse_empty_rows(self.ops, self._mask)
        ops, plan = self.ops, self._plan
        rows = (
            self._batch_shape[0]
            if len(self._batch_shape) == 1
            else self._batch_shape[0] * self._batch_shape[1]
        )
        if rng is not None:
            if noise is not None:
                raise InputError("pass rng or noise, not both.")
            noise = plan.draw_noise(refuse_rng_in_graph(ops, rng), self._batch_shape)
        if noise is None or not plan.noise:
            tensors = iter([_native_noise(ops, kind, (rows, *shape)) for kind, shape in plan.noise])
        else:
            columns = ops.split(self._given_noise(noise), plan.noise_sizes)
            tensors = iter(
                [_shaped(ops, x, shape) for x, (_, shape) in zip(columns, plan.noise, strict=True)]
            )
        return [{name: next(tensors) for name in factor.noise} for factor in plan.factors]

    def _given_noise(self, noise: Any) -> Tensor:
        ops, size = self.ops, self._plan.noise_size
        x = ops.cast(as_tensor(ops, noise, "noise"))
        shape, depth = ops.shape(x), len(self._batch_shape)
        if math.prod(shape[depth:]) != size or not fits(shape[:depth], self._batch_shape):
            raise InputError(f"noise: expected the shape {(*self._batch_shape, size)}, got {shape}.")
        return x if len(shape) == 2 and depth == 1 else ops.reshape(x, (-1, size))

    @_public
    def sample(self, rng: np.random.Generator | None = None, noise: Any = None) -> Any:
        """Not clipped to the space. With neither argument, the framework's generator draws the noise."""
        return self._join([part.draw(x) for part, x in zip(self.parts, self._noise(rng, noise), strict=True)])

    @_public
    def sample_and_log_prob(
        self, rng: np.random.Generator | None = None, noise: Any = None
    ) -> tuple[Any, Tensor]:
        drawn = [
            part.draw_and_log_prob(x) for part, x in zip(self.parts, self._noise(rng, noise), strict=True)
        ]
        log_prob = masked_fill(self.ops, self._sum([each for _, each in drawn]), self._sound_rows, math.nan)
        return self._join([action for action, _ in drawn]), log_prob

    @_public
    def mode(self) -> Any:
        self._rule.refuse_empty_rows(self.ops, self._mask)
        return self._join([part.mode() for part in self.parts])

    @_public
    def log_prob(self, actions: Any) -> Tensor:
        call, layout = self._call, self.layout
        call.faults = []
        given = zip(layout.fields, layout.flatten(actions), strict=True)
        values = [
            as_tensor(self.ops, value, field.name, (*self._batch_shape, *field.shape))
            for field, value in given
        ]
        nested = layout.nest(read_fields(call, layout, [self._merge(value) for value in values]))
        pairs = zip(self.parts, self._plan.factors, strict=True)
        terms = [part.log_prob(tree.get(nested, factor.path, "action")) for part, factor in pairs]
        return self._sum([*terms, call.poison()] if call.faults else terms)

    @_public
    def entropy(self) -> Tensor:
        return self._sum([part.entropy() for part in self.parts])

    @_public
    def kl(self, other: Any) -> Tensor:
        if not isinstance(other, Product) or type(other.ops) is not type(self.ops):
            raise InputTypeError("kl needs another result of twinrl.distribution, on the same backend.")
        if other.ops.dtype != self.ops.dtype:
            raise InputError(f"kl needs two models of one dtype, got {self.ops.dtype} and {other.ops.dtype}.")
        if list(map(type, other.parts)) != list(map(type, self.parts)) or (
            other._plan is not self._plan and other.space != self.space
        ):
            raise InputError("kl needs two distributions of the same type over the same action space.")
        if not fits(other._batch_shape, self._batch_shape):
            raise InputError(
                f"kl needs two batches of one shape, got {self._batch_shape} and {other._batch_shape}."
            )
        return self._sum([own.kl(theirs) for own, theirs in zip(self.parts, other.parts, strict=True)])
