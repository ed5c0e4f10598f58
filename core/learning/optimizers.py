"""Adam, RMSprop and SGD over one flat vector, with the meanings that `torch.optim` gives them."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from twinrl.core.ops import Array, Ops, Tensor
from twinrl.core.specs.options import AnyCase, NonNegative, Number, Options, Positive

_Decay = Annotated[Number, Field(ge=0, lt=1)]
# A saved run holds null for a setting that was left out, so these can never change.
_DEFAULTS: dict[str, dict[str, float]] = {
    # At torch's epsilon of 1e-8, Adam turns rounding in near-zero gradients into whole steps.
    "adam": {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-5},
    "rmsprop": {"decay": 0.99, "epsilon": 1e-5, "momentum": 0.0},
    "sgd": {"momentum": 0.0},
}


class Optimizer(Options):
    """An update rule. `weight_decay` is decoupled from the gradient, as in AdamW."""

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
    def _own_settings(self) -> Self:
        for key in ("beta1", "beta2", "decay", "momentum", "epsilon"):
            if getattr(self, key) is not None and key not in _DEFAULTS[self.type]:
                raise ValueError(f"{self.type} has no {key}. It takes: {', '.join(_DEFAULTS[self.type])}.")
        return self

    def _setting(self, key: str) -> float:
        value: float | None = getattr(self, key)
        return _DEFAULTS[self.type].get(key, 0.0) if value is None else value

    @property
    def slots(self) -> tuple[str, ...]:
        """The vectors that the rule carries from step to step. Each starts at zero."""
        first = ("first",) if self.type == "adam" or self.momentum else ()
        return first + (() if self.type == "sgd" else ("second",))

    def coefficients(self, learning_rate: float, done: int, count: int) -> Array:
        """What `apply` needs for each of the `count` steps that follow `done` steps: `[count, 3]`.

        The bias corrections are worked out here, in float64, where they cost a step nothing.
        """
        rate, epsilon, shrink = learning_rate, self._setting("epsilon"), 1 - learning_rate * self.weight_decay
        if self.type != "adam":
            root = 1 / math.sqrt(1 - self._setting("decay"))
            return np.tile([rate * root, epsilon * root, shrink], (count, 1))
        beta1, beta2, rows = self._setting("beta1"), self._setting("beta2"), []
        for step in range(done + 1, done + count + 1):
            root = math.sqrt((1 - beta2**step) / (1 - beta2))
            rows.append((rate * root * (1 - beta1) / (1 - beta1**step), epsilon * root, shrink))
        return np.array(rows)

    def apply(
        self, ops: Ops, weights: Tensor, gradient: Tensor, slots: Mapping[str, Tensor], coefficients: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """One step, given one row of `coefficients`: the new weights and slots.

        The slots are decayed sums, not averages: the factor between the two is in the coefficients.
        """
        new, direction = {}, gradient
        if self.type != "sgd":
            decay = self._setting("beta2" if self.type == "adam" else "decay")
            new["second"] = slots["second"] * decay + gradient * gradient
            if self.type == "adam":
                new["first"] = direction = slots["first"] * self._setting("beta1") + gradient
            direction = direction / (ops.sqrt(new["second"]) + coefficients[1])
        if self.momentum:
            new["first"] = direction = slots["first"] * self.momentum + direction
        if self.weight_decay:
            weights = weights * coefficients[2]
        return weights - direction * coefficients[0], new


def clip_by_norm(ops: Ops, gradient: Tensor, limit: float | None) -> tuple[Tensor, Tensor]:
    """The gradient, scaled down if it is longer than `limit`, and its length before."""
    norm = ops.sqrt(ops.sum(gradient * gradient))
    return (gradient if limit is None else gradient * (limit / ops.maximum(norm, limit))), norm


def polyak_update(target: Tensor, online: Tensor, rate: Tensor) -> Tensor:
    """A target network's Polyak step. A rate of 1 gives an exact copy, and 0 no change."""
    return target * (1 - rate) + online * rate
