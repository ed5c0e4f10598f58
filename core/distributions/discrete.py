"""Categorical, multi-categorical and Bernoulli. A masked logit is `ops.lowest`."""

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import SpecError
from twinrl.core.graph.distribution import DISTRIBUTIONS, Distribution, NoiseShapes
from twinrl.core.ops import Ops, Shape, Tensor
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.tree import Space
from twinrl.core.specs import options as specs


def require_space(name: str, space: Space, *kinds: type) -> None:
    """Refuse `space` unless it is of one of `kinds`. `name` is the distribution that needs that."""
    if not isinstance(space, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise SpecError(f"{name} needs a {wanted} space, but the action is {space!s:.200}.")


@DISTRIBUTIONS.register("categorical")
class Categorical(Distribution):
    """One choice for a `Discrete`, or an independent one for each component of a `MultiDiscrete`.

    The logits come flat, component after component. A draw is the argmax of the logits plus Gumbel noise.
    """

    masked_parameter: ClassVar[str | None] = "logits"
    per_leaf = True

    @classmethod
    def parameters(cls, space: Space, options: specs.Options) -> Mapping[str, Shape]:
        require_space("a categorical", space, spaces.Discrete, spaces.MultiDiscrete)
        return {"logits": (Field("action", (), space).width,)}

    @classmethod
    def noise(cls, space: Space, options: specs.Options) -> NoiseShapes:
        return {"gumbel": ("gumbel", cls.parameters(space, options)["logits"])}

    def _by_component(self, flat: Tensor) -> Tensor:
        """Return `flat [N, width]` as `[N, *shape, most choices]`, masked where a component has fewer."""
        ops = self.ops
        field = self.layout.fields[0]
        if not field.shape:
            return flat
        most_choices = max(field.counts)
        if min(field.counts) < most_choices:
            counts = np.array(field.counts)[:, None]
            first_columns = counts.cumsum(axis=0) - counts
            choice = np.arange(most_choices)
            # A choice that a component lacks reads a further column, which holds a masked logit.
            columns = np.where(choice < counts, first_columns + choice, field.width)
            masked_column = ops.zeros((ops.shape(flat)[0], 1)) + ops.lowest
            flat = ops.take(ops.concat([flat, masked_column]), ops.asarray(columns.ravel(), "int"), axis=1)
        return ops.reshape(flat, (-1, *field.shape, most_choices))

    def _best_action(self, scores: Tensor) -> Tensor:
        index = self.ops.argmax(self._by_component(scores))
        return self.layout.fields[0].value(self.ops, index)

    def _choice_index(self, actions: Tensor) -> Tensor:
        return self.layout.fields[0].index(self.ops, actions)

    def logits(self) -> Tensor:
        """Return the logit of every choice: `[N, n]` for a `Discrete`, else `[N, *shape, most choices]`."""
        return self._by_component(self.params["logits"])

    def probabilities(self) -> Tensor:
        """Return the probability of every choice, in the shape of `logits()`."""
        return self.ops.softmax(self.logits())

    def log_probabilities(self) -> Tensor:
        """Return the log-probability of every choice, in the shape of `logits()`."""
        return self.ops.log_softmax(self.logits())

    def has_no_choice(self) -> Tensor:
        """Return booleans `[N]`: true where every choice of some component is masked."""
        ops = self.ops
        all_masked = ops.max(self.logits(), axis=-1) <= ops.lowest
        return self.total(ops.cast(all_masked)) > 0

    def draw(self, noise: Mapping[str, Tensor]) -> Tensor:
        logits = self.params["logits"]
        gumbel = self.ops.where(logits <= self.ops.lowest, 0.0, noise["gumbel"])
        return self._best_action(logits + gumbel)

    def mode(self) -> Tensor:
        return self._best_action(self.params["logits"])

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.total(self.ops.pick(self.log_probabilities(), self._choice_index(actions)))

    def entropy(self) -> Tensor:
        log_p = self.log_probabilities()
        return -self.total(self.ops.exp(log_p) * _zero_where_masked(self.ops, log_p, log_p))

    def kl(self, other: "Categorical") -> Tensor:
        ops = self.ops
        log_p = self.log_probabilities()
        log_q = other.log_probabilities()
        log_ratio = _zero_where_masked(ops, log_p, log_p) - _zero_where_masked(ops, log_p, log_q)
        return self.total(ops.exp(log_p) * log_ratio)


def _zero_where_masked(ops: Ops, log_p: Tensor, x: Tensor) -> Tensor:
    """Return `x` with 0 where `log_p` is masked. There `0 * x` could give a NaN, or a NaN gradient."""
    return ops.where(log_p <= ops.lowest / 2, 0.0, x)


@DISTRIBUTIONS.register("multi_categorical")
class MultiCategorical(Categorical):
    """Independent categoricals, one for each component of a `MultiDiscrete`."""


class JointCategorical(Categorical):
    """One categorical over every combination of a leaf's components, the last varying fastest: a Q head's policy."""

    masked_parameter = None

    @classmethod
    def parameters(cls, space: Space, options: specs.Options) -> Mapping[str, Shape]:
        return {"logits": (math.prod(Field("action", (), space).counts),)}

    def _by_component(self, flat: Tensor) -> Tensor:
        return flat

    def _best_action(self, scores: Tensor) -> Tensor:
        return joint_action(self.ops, self.layout.fields[0], self.ops.argmax(scores))

    def _choice_index(self, actions: Tensor) -> Tensor:
        return joint_index(self.ops, self.layout.fields[0], actions)


def _strides(ops: Ops, field: Field) -> Tensor:
    """Return ints `[components]`: how far the joint index moves for one step in each component."""
    strides = [math.prod(field.counts[component + 1 :]) for component in range(field.size)]
    return ops.asarray(np.array(strides), "int")


def joint_index(ops: Ops, field: Field, actions: Tensor) -> Tensor:
    """Return ints `[N]`: the column of `q_values` for each of `actions [N, *field.shape]`."""
    index = field.index(ops, actions)
    if not field.shape:
        return index
    digits = ops.reshape(index, (-1, field.size))
    return ops.sum(digits * _strides(ops, field), axis=1)


def joint_action(ops: Ops, field: Field, index: Tensor) -> Tensor:
    """Return the actions `[N, *field.shape]` that the columns `index [N]` of `q_values` stand for."""
    if field.shape:
        digits = (index[:, None] // _strides(ops, field)) % ops.asarray(np.array(field.counts), "int")
        index = ops.reshape(digits, (-1, *field.shape))
    return field.value(ops, index)


@DISTRIBUTIONS.register("bernoulli")
class Bernoulli(Distribution):
    """An independent bit for each component of a `MultiBinary`."""

    masked_parameter: ClassVar[str | None] = "logits"
    per_leaf = True

    @classmethod
    def parameters(cls, space: spaces.MultiBinary, options: specs.Options) -> Mapping[str, Shape]:
        require_space("a bernoulli", space, spaces.MultiBinary)
        return {"logits": space.shape}

    @classmethod
    def noise(cls, space: spaces.MultiBinary, options: specs.Options) -> NoiseShapes:
        return {"uniform": ("uniform", space.shape)}

    def _is_fixed(self) -> Tensor:
        """A mask fixes a bit at 0 with the logit `ops.lowest`, and at 1 with its opposite."""
        return self.ops.abs(self.params["logits"]) >= -self.ops.lowest

    def _free_logits(self) -> Tensor:
        """Return the logits, with 0 for a fixed bit. Not every runtime's sigmoid and softplus reach their limits."""
        return self.ops.where(self._is_fixed(), 0.0, self.params["logits"])

    def probabilities(self) -> Tensor:
        """Return the probability of a 1 for each bit, `[N, *shape]`."""
        ops = self.ops
        return ops.where(
            self._is_fixed(), ops.cast(self.params["logits"] > 0), ops.sigmoid(self._free_logits())
        )

    def draw(self, noise: Mapping[str, Tensor]) -> Tensor:
        drawn = self.ops.cast(noise["uniform"] < self.ops.sigmoid(self.params["logits"]), "int")
        return self.ops.where(self._is_fixed(), self.mode(), drawn)

    def mode(self) -> Tensor:
        return self.ops.cast(self.params["logits"] > 0, "int")

    def _cross_entropy(self, p: Tensor) -> Tensor:
        """Return `-E[log_prob]`, `[N]`, for bits that are 1 with the probabilities `p [N, *shape]`."""
        ops = self.ops
        logits = self._free_logits()
        is_fixed = self._is_fixed()
        terms = p * ops.softplus(-logits) + (1 - p) * ops.softplus(logits)
        on_masked_value = ops.where(is_fixed, ops.where(self.params["logits"] > 0, 1 - p, p), 0.0)
        return ops.where(
            self.total(on_masked_value) > 0, -ops.lowest, self.total(ops.where(is_fixed, 0.0, terms))
        )

    def log_prob(self, actions: Tensor) -> Tensor:
        return -self._cross_entropy(self.ops.cast(actions))

    def entropy(self) -> Tensor:
        return self._cross_entropy(self.probabilities())

    def kl(self, other: "Bernoulli") -> Tensor:
        return other._cross_entropy(self.probabilities()) - self.entropy()
