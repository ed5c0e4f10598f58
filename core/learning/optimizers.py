"""Adam, RMSprop and SGD over one flat vector, with the meanings that `torch.optim` gives them.

The rules keep decayed sums where the papers keep decayed averages: `decay * m + g` in place of
`decay * m + (1 - decay) * g`. That saves a pass over the weights for each slot. The missing factors and
Adam's bias corrections are scalars, so `step_sizes` folds them into the step size and epsilon, in float64.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from twinrl.core.ops import Ops, Tensor
from twinrl.core.specs.options import AnyCase, NonNegative, Number, Options, Positive

Slots = dict[str, Tensor]
"""The vectors that a rule carries from step to step, by name. Each starts at zero."""


class StepSizes(NamedTuple):
    """The scalars of one step."""

    step_size: Tensor
    epsilon: Tensor
    weight_decay_factor: Tensor


class Rule(ABC):
    """An update rule: the weights move by `-step_size * direction`.

    A saved run holds null for a setting that was left out, so the rules' defaults can never change.
    """

    @property
    @abstractmethod
    def slots(self) -> tuple[str, ...]:
        """The names of the rule's `Slots`."""

    @abstractmethod
    def step_size_and_epsilon(self, learning_rate: float, step: int) -> tuple[float, float]:
        """Return the scalars of the step with this number. The first step is 1."""

    @abstractmethod
    def direction(self, ops: Ops, gradient: Tensor, slots: Slots, epsilon: Tensor) -> tuple[Tensor, Slots]:
        """Return the direction of descent `[N]` for `gradient [N]`, and the new slots."""


@dataclass(frozen=True)
class Adam(Rule):
    """Kingma and Ba (2015)."""

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-5
    """At torch's 1e-8, Adam turns rounding in near-zero gradients into whole steps."""

    @property
    def slots(self) -> tuple[str, ...]:
        return ("first", "second")

    def step_size_and_epsilon(self, learning_rate: float, step: int) -> tuple[float, float]:
        # The paper's corrected moments are `first / first_scale` and `second / second_scale`.
        first_scale = (1 - self.beta1**step) / (1 - self.beta1)
        second_scale = (1 - self.beta2**step) / (1 - self.beta2)
        root = math.sqrt(second_scale)
        return learning_rate * root / first_scale, self.epsilon * root

    def direction(self, ops: Ops, gradient: Tensor, slots: Slots, epsilon: Tensor) -> tuple[Tensor, Slots]:
        first = slots["first"] * self.beta1 + gradient
        second = slots["second"] * self.beta2 + gradient * gradient
        return first / (ops.sqrt(second) + epsilon), {"first": first, "second": second}


@dataclass(frozen=True)
class RMSprop(Rule):
    """Tieleman and Hinton (2012), with optional momentum."""

    decay: float = 0.99
    epsilon: float = 1e-5
    momentum: float = 0.0

    @property
    def slots(self) -> tuple[str, ...]:
        return ("first", "second") if self.momentum else ("second",)

    def step_size_and_epsilon(self, learning_rate: float, step: int) -> tuple[float, float]:
        root = 1 / math.sqrt(1 - self.decay)
        return learning_rate * root, self.epsilon * root

    def direction(self, ops: Ops, gradient: Tensor, slots: Slots, epsilon: Tensor) -> tuple[Tensor, Slots]:
        second = slots["second"] * self.decay + gradient * gradient
        scaled = gradient / (ops.sqrt(second) + epsilon)
        if not self.momentum:
            return scaled, {"second": second}
        velocity = slots["first"] * self.momentum + scaled
        return velocity, {"first": velocity, "second": second}


@dataclass(frozen=True)
class SGD(Rule):
    """Gradient descent, with optional momentum."""

    momentum: float = 0.0

    @property
    def slots(self) -> tuple[str, ...]:
        return ("first",) if self.momentum else ()

    def step_size_and_epsilon(self, learning_rate: float, step: int) -> tuple[float, float]:
        return learning_rate, 0.0

    def direction(self, ops: Ops, gradient: Tensor, slots: Slots, epsilon: Tensor) -> tuple[Tensor, Slots]:
        if not self.momentum:
            return gradient, {}
        velocity = slots["first"] * self.momentum + gradient
        return velocity, {"first": velocity}


_RULES: dict[str, type[Adam | RMSprop | SGD]] = {"adam": Adam, "rmsprop": RMSprop, "sgd": SGD}
_Decay = Annotated[Number, Field(ge=0, lt=1)]


class Optimizer(Options):
    """The `optimizer` of a config: a rule's name, its settings, and a weight decay as in AdamW."""

    type: Annotated[Literal["adam", "rmsprop", "sgd"], AnyCase] = "adam"
    beta1: _Decay | None = None
    beta2: _Decay | None = None
    decay: _Decay | None = None
    momentum: _Decay | None = None
    epsilon: Positive | None = None
    weight_decay: NonNegative = 0.0

    @model_validator(mode="wrap")
    @classmethod
    def _name_alone(cls, data: Any, handler: Any) -> Any:
        return handler({"type": data} if isinstance(data, str) else data)

    @model_validator(mode="after")
    def _only_the_rules_own_settings(self) -> Self:
        own = [field.name for field in fields(_RULES[self.type])]
        for key in self._given_settings():
            if key not in own:
                raise ValueError(f"{self.type} has no {key}. It takes: {', '.join(own)}.")
        return self

    def _given_settings(self) -> dict[str, float]:
        return self.model_dump(exclude={"type", "weight_decay"}, exclude_none=True)

    def build(self) -> "GradientDescent":
        return GradientDescent(_RULES[self.type](**self._given_settings()), self.weight_decay)


@dataclass(frozen=True)
class GradientDescent:
    """A rule, with weight decay that is decoupled from the gradient (Loshchilov and Hutter, 2019)."""

    rule: Rule
    weight_decay: float = 0.0

    def step_sizes(self, learning_rate: float, step: int) -> StepSizes:
        """Return the scalars of the step with this number, as floats. The first step is 1."""
        step_size, epsilon = self.rule.step_size_and_epsilon(learning_rate, step)
        return StepSizes(step_size, epsilon, weight_decay_factor=1 - learning_rate * self.weight_decay)

    def step(
        self, ops: Ops, weights: Tensor, gradient: Tensor, slots: Slots, sizes: StepSizes
    ) -> tuple[Tensor, Slots]:
        """Return the new weights `[N]` and the new slots."""
        direction, slots = self.rule.direction(ops, gradient, slots, sizes.epsilon)
        if self.weight_decay:
            weights = weights * sizes.weight_decay_factor
        return weights - direction * sizes.step_size, slots


def clip_by_norm(ops: Ops, gradient: Tensor, max_norm: float | None) -> tuple[Tensor, Tensor]:
    """Return `gradient [N]`, scaled down if it is longer than `max_norm`; and its length before that."""
    norm = ops.sqrt(ops.sum(gradient * gradient))
    if max_norm is None:
        return gradient, norm
    return gradient * (max_norm / ops.maximum(norm, max_norm)), norm


def polyak_update(target: Tensor, online: Tensor, rate: Tensor) -> Tensor:
    """Return `target` moved towards `online`. A rate of 1 gives an exact copy, and 0 no change."""
    return target * (1 - rate) + online * rate
