"""Activations. Those on which the frameworks differ are written out."""

import math
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator

from twinrl.core.errors import suggest
from twinrl.core.ops import Ops, Tensor
from twinrl.core.specs.registry import loose


def _elu(ops: Ops, x: Tensor, alpha: float = 1.0) -> Tensor:
    positive = x > 0
    # The inner choice keeps exp from overflowing, which would put a NaN in the gradient.
    return ops.where(positive, x, alpha * (ops.exp(ops.where(positive, 0.0, x)) - 1))


ACTIVATIONS: dict[str, Callable[[Ops, Tensor], Tensor]] = {
    "linear": lambda ops, x: x,
    "relu": lambda ops, x: ops.relu(x),
    "tanh": lambda ops, x: ops.tanh(x),
    "sigmoid": lambda ops, x: ops.sigmoid(x),
    "softplus": lambda ops, x: ops.softplus(x),
    "leaky_relu": lambda ops, x: ops.where(x > 0, x, 0.01 * x),
    "elu": _elu,
    "selu": lambda ops, x: 1.0507009873554805 * _elu(ops, x, 1.6732632423543772),
    "gelu": lambda ops, x: 0.5 * x * (1 + ops.erf(x * math.sqrt(0.5))),
    "silu": lambda ops, x: x * ops.sigmoid(x),
    "mish": lambda ops, x: x * ops.tanh(ops.softplus(x)),
}
SPELLINGS = {loose(name): name for name in ACTIVATIONS} | {
    "swish": "silu",
    "none": "linear",
    "identity": "linear",
}


def _activation_name(name: Any) -> str:
    if loose(str(name)) not in SPELLINGS:
        raise ValueError(f"unknown activation {name!r:.80}. {suggest(name, ACTIVATIONS)}")
    return SPELLINGS[loose(str(name))]


Activation = Annotated[str, BeforeValidator(_activation_name)]
