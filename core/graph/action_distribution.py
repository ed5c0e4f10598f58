"""The distribution that a model's outputs stand for, over its whole action space."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np

from twinrl.core.errors import InputError, InputTypeError
from twinrl.core.graph.call import Call, count_rows
from twinrl.core.graph.distribution import Distribution, NoiseKind
from twinrl.core.graph.factors import Factors
from twinrl.core.graph.masks import MaskRule
from twinrl.core.graph.primitives import Layers
from twinrl.core.graph.reading import as_tensor, keep_or_fill, read_fields, refuse_rng_in_graph, shapes_match
from twinrl.core.ops import Array, Dim, Nest, Ops, Shape, Tensor, no_autograph
from twinrl.core.spaces import tree
from twinrl.core.spaces.field import constant

P = ParamSpec("P")
R = TypeVar("R")

# How far a uniform draw is kept from 0 and from 1, where its Gumbel transform is infinite.
_UNIFORM_MARGIN = {"bfloat16": 1e-2, "float16": 1e-3, "float32": 1e-7, "float64": 1e-7}


def _on_device(
    method: Callable[Concatenate["ActionDistribution", P], R],
) -> Callable[Concatenate["ActionDistribution", P], R]:
    """Decorate a method that users call, so that it runs on the model's device and AutoGraph leaves it alone."""

    @functools.wraps(method)
    def wrapper(self: "ActionDistribution", /, *args: P.args, **kwargs: P.kwargs) -> R:
        with self.ops.on_device():
            return method(self, *args, **kwargs)

    return no_autograph(wrapper)


class ActionDistribution(Distribution):
    """The product of one independent distribution for each part of the action space.

    Its results have the leading axes of the model's outputs, `[B]` or `[B, T]`. It takes arrays or tensors.

    A row in which the mask allows no action is an error. A compiled graph cannot raise one, so there such a row
    gets a discrete action one below the lowest, and `sample_and_log_prob` gives it NaN.

    Attributes:
        parts: The distribution of each part. These see the leading axes merged into rows.
        params: The parameters of the only part. It is empty if there are several.
    """

    def __init__(
        self, ops: Ops, layers: Layers, factors: Factors, scores: Tensor, mask: Tensor | None, rule: MaskRule
    ) -> None:
        """Split the scores among the factors.

        Args:
            ops: The backend's tensor operations.
            layers: The model's weights, for factors that have networks.
            factors: The plan of the distribution.
            scores: Every parameter of every factor, flat and already masked: `[..., sum(factors.sizes)]`.
            mask: The mask that was applied, `[..., rule.size]`, or None.
            rule: The form of that mask.
        """
        super().__init__(ops, factors.layout, options=None, params={}, nets={})
        self._factors = factors
        self._mask = mask
        self._rule = rule
        self._batch_shape = ops.shape(scores)[:-1]
        self._call = Call(ops, layers, batch_shape=self._batch_shape)
        if len(self._batch_shape) not in (1, 2) or scores.shape[-1] != sum(factors.sizes):
            raise InputError(
                f"expected distribution inputs [batch, {sum(factors.sizes)}], got {tuple(scores.shape)}."
            )

        columns = iter(ops.split(self._to_rows(scores), factors.sizes))
        self.parts: list[Distribution] = []
        for factor in factors.factors:
            params = {name: _unflatten(ops, next(columns), shape) for name, shape in factor.shapes.items()}
            nets = {name: functools.partial(net, self._call) for name, net in factor.nets.items()}
            own_components = None
            if factor.path in factors.padded:
                own_components = next(iter(params.values())) > ops.lowest
                params = {name: ops.where(own_components, x, 0.0) for name, x in params.items()}
            self.parts.append(factor.cls(ops, factor.layout, factor.options, params, nets))
            self.parts[-1].own_components = own_components
        if len(self.parts) == 1:
            self.params = self.parts[0].params

    @_on_device
    def sample(self, rng: object = None, noise: Tensor | None = None) -> Nest:
        """Return a sample, nested as the action space is. It is not clipped to the space.

        With neither argument, the framework's own generator draws the noise.

        Args:
            rng: Draws the noise. A NumPy generator draws the same on every backend. JAX also takes an `nnx.Rngs`
                or a key.
            noise: The noise itself, `[..., size]`: each part's random tensors, flattened, in order. A Gaussian
                takes one standard normal number for each component.
        """
        noise_by_part = self._noise_by_part(rng, noise)
        actions = [part.draw(part_noise) for part, part_noise in zip(self.parts, noise_by_part, strict=True)]
        return self._join_actions(actions)

    @_on_device
    def sample_and_log_prob(self, rng: object = None, noise: Tensor | None = None) -> tuple[Nest, Tensor]:
        """Return a sample and its log-probability. The arguments are those of `sample`."""
        actions = []
        log_probs = []
        for part, part_noise in zip(self.parts, self._noise_by_part(rng, noise), strict=True):
            action, log_prob = part.draw_and_log_prob(part_noise)
            actions.append(action)
            log_probs.append(log_prob)
        log_prob = keep_or_fill(self.ops, self._sum(log_probs), self._rows_with_a_choice(), math.nan)
        return self._join_actions(actions), log_prob

    @_on_device
    def mode(self) -> Nest:
        """Return the actions of the deterministic policy, nested as the action space is."""
        self._rule.refuse_empty_rows(self.ops, self._mask)
        return self._join_actions([part.mode() for part in self.parts])

    @_on_device
    def log_prob(self, actions: Nest) -> Tensor:
        """Return the log-probability of `actions`, which are nested as the space is and have the leading axes."""
        call = self._call
        layout = self.layout
        call.bad_rows.clear()
        rows = []
        for field, value in zip(layout.fields, layout.flatten(actions), strict=True):
            tensor = as_tensor(self.ops, value, field.name, (*self._batch_shape, *field.shape))
            rows.append(self._to_rows(tensor))
        checked = layout.nest(list(read_fields(call, layout, rows).values()))

        log_probs = []
        for part, factor in zip(self.parts, self._factors.factors, strict=True):
            log_probs.append(part.log_prob(tree.get(checked, factor.path, "action")))
        if call.bad_rows:
            log_probs.append(call.nan_in_bad_rows())
        return self._sum(log_probs)

    @_on_device
    def entropy(self) -> Tensor:
        """Return the entropy of each row, in nats."""
        return self._sum([part.entropy() for part in self.parts])

    @_on_device
    def kl(self, other: object) -> Tensor:
        """Return KL(self || other) for each row. `other` is of the same type, over the same action space."""
        if not isinstance(other, ActionDistribution) or type(other.ops) is not type(self.ops):
            raise InputTypeError("kl needs another result of twinrl.distribution, on the same backend.")
        if other.ops.dtype != self.ops.dtype:
            raise InputError(f"kl needs two models of one dtype, got {self.ops.dtype} and {other.ops.dtype}.")
        same_types = list(map(type, other.parts)) == list(map(type, self.parts))
        same_space = other._factors is self._factors or other.space == self.space
        if not (same_types and same_space):
            raise InputError("kl needs two distributions of the same type over the same action space.")
        if not shapes_match(other._batch_shape, self._batch_shape):
            raise InputError(
                f"kl needs two batches of one shape, got {self._batch_shape} and {other._batch_shape}."
            )
        return self._sum([own.kl(theirs) for own, theirs in zip(self.parts, other.parts, strict=True)])

    def total_of_constants(self, values: Array | float) -> Tensor | float:
        """For continuous actions: sum `values [A]`, one for each component, over those that each row's agent has."""
        if not self._factors.padded:
            return float(np.sum(values))
        sizes = [sum(field.size for field in part.layout.fields) for part in self.parts]
        by_part = np.split(np.asarray(values, np.float64), np.cumsum(sizes)[:-1])
        totals = [
            float(x.sum())
            if part.own_components is None
            else part.total_of_constants(x.reshape(part.space.shape))
            for part, x in zip(self.parts, by_part, strict=True)
        ]
        return self._from_rows(sum(totals[1:], totals[0]))

    def _to_rows(self, x: Tensor) -> Tensor:
        if len(self._batch_shape) == 1:
            return x
        return self.ops.reshape(x, (-1, *x.shape[2:]))

    def _from_rows(self, x: Tensor) -> Tensor:
        if len(self._batch_shape) == 1:
            return x
        return self.ops.reshape(x, (*self._batch_shape, *x.shape[1:]))

    def _sum(self, terms: Sequence[Tensor]) -> Tensor:
        """Add one `[N]` from each part, and restore the leading axes."""
        for term in terms:
            if len(term.shape) != 1:
                raise InputError(
                    f"a distribution must give one value for each row, but gave the shape {tuple(term.shape)}."
                )
        return self._from_rows(sum(terms[1:], terms[0]))

    def _join_actions(self, actions: Sequence[Nest]) -> Nest:
        """Nest the actions of the parts as the whole space is, and restore the leading axes."""
        values = []
        for part, action in zip(self.parts, actions, strict=True):
            for value in part.layout.flatten(action):
                values.append(self._from_rows(value))

        has_choice = self._rows_with_a_choice()
        if has_choice is not None:
            for index, field in enumerate(self.layout.fields):
                if field.discrete or field.binary:
                    no_action = constant(self.ops, field.compact_low - 1, "int")
                    values[index] = keep_or_fill(self.ops, values[index], has_choice, no_action)
        return self.layout.nest(values)

    def _rows_with_a_choice(self) -> Tensor | None:
        """Return booleans, false where the mask allows no action. None outside a graph, where that is an error."""
        if self._mask is None or self.ops.has_values():
            return None
        return self._rule.allows_an_action(self.ops, self._mask)

    def _noise_by_part(self, rng: object, noise: Tensor | None) -> list[dict[str, Tensor]]:
        """Return the argument of each part's `draw`."""
        ops = self.ops
        factors = self._factors
        self._rule.refuse_empty_rows(ops, self._mask)
        if rng is not None and noise is not None:
            raise InputError("pass rng or noise, not both.")
        if seeded := ops.drawing_from(rng):
            ops = seeded
        elif rng is not None:
            noise = factors.draw_noise(refuse_rng_in_graph(ops, rng), self._batch_shape)

        if noise is None or not factors.noise:
            rows = count_rows(self._batch_shape)
            tensors = [_framework_noise(ops, kind, (rows, *shape)) for kind, shape in factors.noise]
        else:
            columns = ops.split(self._noise_as_rows(noise), factors.noise_sizes)
            tensors = [
                _unflatten(ops, x, shape) for x, (_, shape) in zip(columns, factors.noise, strict=True)
            ]

        in_order = iter(tensors)
        return [{name: next(in_order) for name in factor.noise} for factor in factors.factors]

    def _noise_as_rows(self, noise: Tensor) -> Tensor:
        """Check the shape of a caller's noise, and return it as `[N, noise_size]`."""
        ops = self.ops
        size = self._factors.noise_size
        batch_rank = len(self._batch_shape)
        noise = ops.cast(as_tensor(ops, noise, "noise"))
        shape = ops.shape(noise)
        if math.prod(shape[batch_rank:]) != size or not shapes_match(shape[:batch_rank], self._batch_shape):
            raise InputError(f"noise: expected the shape {(*self._batch_shape, size)}, got {shape}.")
        if batch_rank == 1 and len(shape) == 2:
            return noise
        return ops.reshape(noise, (-1, size))


def _unflatten(ops: Ops, flat: Tensor, shape: Shape) -> Tensor:
    """Return `flat [N, prod(shape)]` as `[N, *shape]`."""
    return flat if len(shape) == 1 else ops.reshape(flat, (-1, *shape))


def _framework_noise(ops: Ops, kind: NoiseKind, shape: tuple[Dim, ...]) -> Tensor:
    if kind != "gumbel":
        return ops.random(kind, shape)
    margin = _UNIFORM_MARGIN[ops.dtype]
    uniform = ops.clip(ops.random("uniform", shape), margin, 1 - margin)
    return -ops.log(-ops.log(uniform))
