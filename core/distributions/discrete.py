"""Categorical, multi-categorical and Bernoulli. A masked logit is `ops.lowest`."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import SpecError
from twinrl.core.graph.distribution import DISTRIBUTIONS, Distribution, NoiseKind
from twinrl.core.ops import Ops, Shape, Tensor
from twinrl.core.spaces.field import Field


def require_space(name: str, space: Any, *kinds: type) -> None:
    if not isinstance(space, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise SpecError(f"{name} needs a {wanted} space, but the action is {space!s:.200}.")


@DISTRIBUTIONS.register("categorical")
class Categorical(Distribution):
    """Logits come flat, component after component; zero noise gives the mode."""

    masked_parameter: ClassVar[str | None] = "logits"
    per_leaf = True

    @classmethod
    def parameters(cls, space: Any, options: Any) -> Mapping[str, Shape]:
        require_space("a categorical", space, spaces.Discrete, spaces.MultiDiscrete)
        return {"logits": (Field("action", (), space).width,)}

    @classmethod
    def noise(cls, space: Any, options: Any) -> Mapping[str, tuple[NoiseKind, Shape]]:
        return {"gumbel": ("gumbel", cls.parameters(space, options)["logits"])}

    def _grid(self, flat: Tensor) -> Tensor:
        """`[N, width]` as `[N, *shape, most choices]`, with masked places where a component has fewer."""
        ops, field = self.ops, self.layout.fields[0]
        if not field.shape:
            return flat
        most = max(field.counts)
        if min(field.counts) < most:
            counts, place = np.array(field.counts)[:, None], np.arange(most)
            columns = np.where(place < counts, counts.cumsum(0) - counts + place, field.width)
            filler = ops.zeros((ops.shape(flat)[0], 1)) + ops.lowest
            flat = ops.take(ops.concat([flat, filler]), ops.asarray(columns.ravel(), "int"), axis=1)
        return ops.reshape(flat, (-1, *field.shape, most))

    def _choose(self, scores: Tensor) -> Tensor:
        return self.layout.fields[0].value(self.ops, self.ops.argmax(self._grid(scores)))

    def _index(self, actions: Tensor) -> Tensor:
        return self.layout.fields[0].index(self.ops, actions)

    def logits(self) -> Tensor:
        """Of every choice: `[N, n]` for a `Discrete`, else `[N, *shape, most choices]`."""
        return self._grid(self.params["logits"])

    def log_probabilities(self) -> Tensor:
        return self.ops.log_softmax(self.logits())

    def has_no_choice(self) -> Tensor:
        """Bools `[N]`: whether all choices of some component are masked."""
        return self.total(self.ops.cast(self.ops.max(self.logits(), -1) <= self.ops.lowest)) > 0

    def draw(self, noise: Mapping[str, Tensor]) -> Tensor:
        ops, logits = self.ops, self.params["logits"]
        return self._choose(logits + ops.where(logits <= ops.lowest, 0.0, noise["gumbel"]))

    def mode(self) -> Tensor:
        return self._choose(self.params["logits"])

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.total(self.ops.pick(self.log_probabilities(), self._index(actions)))

    def entropy(self) -> Tensor:
        log_p = self.log_probabilities()
        return -self.total(self.ops.exp(log_p) * _unless_impossible(self.ops, log_p, log_p))

    def kl(self, other: "Categorical") -> Tensor:
        ops, log_p = self.ops, self.log_probabilities()
        own, others = (_unless_impossible(ops, log_p, x) for x in (log_p, other.log_probabilities()))
        return self.total(ops.exp(log_p) * (own - others))


def _unless_impossible(ops: Ops, log_p: Tensor, x: Tensor) -> Tensor:
    """0 where a choice is masked: there `0 * x` could overflow to NaN, in the value or in its gradient."""
    return ops.where(log_p <= ops.lowest / 2, 0.0, x)


@DISTRIBUTIONS.register("multi_categorical")
class MultiCategorical(Categorical):
    """Independent categoricals, one for each component of a `MultiDiscrete`."""


class JointCategorical(Categorical):
    """One categorical over every combination of a leaf's components, the last varying fastest: a Q head's policy."""

    masked_parameter = None

    @classmethod
    def parameters(cls, space: Any, options: Any) -> Mapping[str, Shape]:
        return {"logits": (math.prod(Field("action", (), space).counts),)}

    def _grid(self, flat: Tensor) -> Tensor:
        return flat

    def _choose(self, scores: Tensor) -> Tensor:
        return joint_action(self.ops, self.layout.fields[0], self.ops.argmax(scores))

    def _index(self, actions: Tensor) -> Tensor:
        return joint_index(self.ops, self.layout.fields[0], actions)


def _strides(ops: Ops, field: Field) -> Tensor:
    return ops.asarray(np.array([math.prod(field.counts[i + 1 :]) for i in range(field.size)]), "int")


def joint_index(ops: Ops, field: Field, actions: Tensor) -> Tensor:
    """The column of `q_values` for each of `actions [N, *shape]`."""
    index = field.index(ops, actions)
    return ops.sum(ops.reshape(index, (-1, field.size)) * _strides(ops, field), 1) if field.shape else index


def joint_action(ops: Ops, field: Field, index: Tensor) -> Tensor:
    """The action for each column `index [N]` of `q_values`."""
    if field.shape:
        digits = index[:, None] // _strides(ops, field) % ops.asarray(np.array(field.counts), "int")
        index = ops.reshape(digits, (-1, *field.shape))
    return field.value(ops, index)


@DISTRIBUTIONS.register("bernoulli")
class Bernoulli(Distribution):
    per_leaf = True

    @classmethod
    def parameters(cls, space: Any, options: Any) -> Mapping[str, Shape]:
        require_space("a bernoulli", space, spaces.MultiBinary)
        return {"logits": space.shape}

    @classmethod
    def noise(cls, space: Any, options: Any) -> Mapping[str, tuple[NoiseKind, Shape]]:
        return {"uniform": ("uniform", space.shape)}

    def draw(self, noise: Mapping[str, Tensor]) -> Tensor:
        return self.ops.cast(noise["uniform"] < self.ops.sigmoid(self.params["logits"]), "int")

    def mode(self) -> Tensor:
        return self.ops.cast(self.params["logits"] > 0, "int")

    def _cross_entropy(self, p: Tensor) -> Tensor:
        logits = self.params["logits"]
        return self.total(p * self.ops.softplus(-logits) + (1 - p) * self.ops.softplus(logits))

    def log_prob(self, actions: Tensor) -> Tensor:
        return -self._cross_entropy(self.ops.cast(actions))

    def entropy(self) -> Tensor:
        return self._cross_entropy(self.ops.sigmoid(self.params["logits"]))

    def kl(self, other: "Bernoulli") -> Tensor:
        return other._cross_entropy(self.ops.sigmoid(self.params["logits"])) - self.entropy()
