"""Activations. Those on which the frameworks differ are written out."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated

from pydantic import BeforeValidator

from twinrl.core.errors import suggest
from twinrl.core.ops import Ops, Tensor
from twinrl.core.specs.registry import loose

_LEAKY_RELU_SLOPE = 0.01
# What the frameworks' own activations take as an option.
_FIXED_SETTINGS = {
    "leaky_relu": f"Its slope below zero is {_LEAKY_RELU_SLOPE}. The layer `leaky` takes another.",
    "elu": "Its alpha is 1.",
    "gelu": "It is the exact form, not the tanh approximation. That is `gelu_tanh`.",
    "softplus": "Its beta is 1.",
}


_SELU_SCALE = 1.0507009873554805
_SELU_ALPHA = 1.6732632423543772


def _elu(ops: Ops, x: Tensor, alpha: float = 1.0) -> Tensor:
    positive = x > 0
    # The inner choice keeps exp from overflowing, which would put a NaN in the gradient.
    negative_part = ops.where(positive, 0.0, x)
    return ops.where(positive, x, alpha * (ops.exp(negative_part) - 1))


def _hard_sigmoid(ops: Ops, x: Tensor) -> Tensor:
    return ops.clip(x + 3, 0.0, 6.0) / 6


def _gelu_tanh(ops: Ops, x: Tensor) -> Tensor:
    return 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


_REGISTERED_AS_LAYERS: dict[str, Callable[[Ops, Tensor], Tensor]] = {
    "gelu_tanh": _gelu_tanh,
    "relu6": lambda ops, x: ops.clip(ops.relu(x), 0.0, 6.0),
    "hardsigmoid": _hard_sigmoid,
    "hardswish": lambda ops, x: x * _hard_sigmoid(ops, x),
    "softsign": lambda ops, x: x / (1 + ops.abs(x)),
}
"""In a list of layers these go by the registry, so a user's own layer of such a name wins."""
ACTIVATIONS: dict[str, Callable[[Ops, Tensor], Tensor]] = {
    "linear": lambda ops, x: x,
    "relu": lambda ops, x: ops.relu(x),
    "tanh": lambda ops, x: ops.tanh(x),
    "sigmoid": lambda ops, x: ops.sigmoid(x),
    "softplus": lambda ops, x: ops.softplus(x),
    "leaky_relu": lambda ops, x: ops.where(x > 0, x, _LEAKY_RELU_SLOPE * x),
    "elu": _elu,
    "selu": lambda ops, x: _SELU_SCALE * _elu(ops, x, _SELU_ALPHA),
    "gelu": lambda ops, x: ops.gelu(x),
    "silu": lambda ops, x: x * ops.sigmoid(x),
    "mish": lambda ops, x: x * ops.tanh(ops.softplus(x)),
    **_REGISTERED_AS_LAYERS,
}
SPELLINGS = {loose(name): name for name in ACTIVATIONS} | {
    "swish": "silu",
    "none": "linear",
    "identity": "linear",
}
"""The name of an activation in `ACTIVATIONS`, by each `loose` spelling that a spec may use."""
RESERVED_SPELLINGS = SPELLINGS.keys() - set(map(loose, _REGISTERED_AS_LAYERS))
"""Those that always mean an activation in a list of layers."""


def activation_in(entry: object) -> str | None:
    """Return the activation that a spec's entry names, as `relu` or `{type: relu}`, or else None.

    Raises:
        ValueError: If the entry gives the activation options, since none takes any.
    """
    name = entry
    options = []
    if isinstance(entry, Mapping):
        type_key = next((key for key in entry if loose(str(key)) == "type"), None)
        name = entry.get(type_key)
        options = [key for key in entry if key != type_key]
    if not isinstance(name, str) or loose(name) not in RESERVED_SPELLINGS:
        return None
    activation = SPELLINGS[loose(name)]
    if options:
        fixed = f" {_FIXED_SETTINGS[activation]}" if activation in _FIXED_SETTINGS else ""
        raise ValueError(
            f"the activation {activation} takes no options, but got {options[0]!r:.80}.{fixed} "
            "For a variant, write a layer and register it with twinrl.register_layer."
        )
    return activation


def _activation_name(name: object) -> str:
    if isinstance(name, Mapping) and (activation := activation_in(name)):
        raise ValueError(f"expected an activation's name alone, as in `activation: {activation}`.")
    if loose(str(name)) not in SPELLINGS:
        raise ValueError(f"unknown activation {name!r:.80}. {suggest(name, ACTIVATIONS)}")
    return SPELLINGS[loose(str(name))]


Activation = Annotated[str, BeforeValidator(_activation_name)]
