"""Pieces of an imported model: each a part of a spec with its weights, whichever library saved them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.errors import FormatError
from twinrl.core.ops import Array, Shape
from twinrl.core.spaces import tree

Weights = dict[str, Array]


def under(prefix: str, weights: Mapping[str, Array]) -> Weights:
    return {f"{prefix}.{name}": value for name, value in weights.items()}


def reorder(kernel: Array, input_order: Array | None) -> Array:
    """Return `kernel`, `[inputs, outputs]`, with its rows in `input_order`, `[inputs]`. None keeps the order."""
    if input_order is None:
        return kernel
    if len(input_order) != len(kernel):
        raise FormatError(
            f"a layer takes {len(kernel)} features, but the observation space gives {len(input_order)}."
        )
    return np.asarray(kernel[input_order])


def channels_last_order(shape: Shape) -> Array:
    """Return the flat indices of a `(channels, height, width)` image, in the order of its channels-last form."""
    return np.arange(math.prod(shape)).reshape(shape).transpose(1, 2, 0).ravel()


class Part(NamedTuple):
    """A part of a spec, and its weights by their names within it."""

    spec: dict[str, Any]
    weights: Weights


class Linear(NamedTuple):
    """A dense layer, whose kernel is `[inputs, outputs]`; or a convolution, `[height, width, inputs, outputs]`.

    Attributes:
        norm: The `scale` and the `offset` of a layer norm that belongs to it.
        sigmas: The `kernel_sigma` and the `bias_sigma` of a noisy layer.
    """

    kernel: Array
    bias: Array
    norm: Weights | None = None
    sigmas: Weights | None = None

    @classmethod
    def from_torch(cls, weight: Array, bias: Array) -> "Linear":
        return cls(weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T, bias)

    @classmethod
    def identity(cls, size: int) -> "Linear":
        return cls(np.eye(size), np.zeros(size))

    @classmethod
    def side_by_side(cls, blocks: Sequence["Linear"]) -> "Linear":
        """Return the layer that applies each block to its own inputs, and joins their outputs."""
        kernel = np.zeros(np.sum([block.kernel.shape for block in blocks], axis=0))
        row = column = 0
        for block in blocks:
            rows, columns = block.kernel.shape
            kernel[row : row + rows, column : column + columns] = block.kernel
            row += rows
            column += columns
        return cls(kernel, np.concatenate([block.bias for block in blocks]))

    @property
    def size(self) -> int:
        return int(self.kernel.shape[-1])

    def as_dense(self) -> "Linear":
        """Return a 1x1 convolution over a 1x1 image as the dense layer that it is."""
        return self._replace(kernel=self.kernel.reshape(-1, self.size))

    def reading(self, order: Array | None) -> "Linear":
        """Return this layer for inputs that come in another order, as in `reorder`."""
        sigmas = self.sigmas and self.sigmas | {"kernel_sigma": reorder(self.sigmas["kernel_sigma"], order)}
        return self._replace(kernel=reorder(self.kernel, order), sigmas=sigmas)

    def weights(self) -> Weights:
        """Return its canonical weights as a layer of a head."""
        return {
            "kernel": self.kernel,
            "bias": self.bias,
            **under("norm", self.norm or {}),
            **(self.sigmas or {}),
        }


class Encoder(NamedTuple):
    """An encoder that gives the source's features, though perhaps in another order.

    Attributes:
        order: `[features]`: the index that each of the encoder's features has in the source.
    """

    spec: dict[str, Any]
    weights: Weights
    order: Array


def join(parts: Mapping[Any, Encoder]) -> Encoder:
    """Return the `multi_input` encoder over `parts`, by their keys in the order in which the source joins them."""
    weights: Weights = {}
    orders = {}
    start = 0
    for key, part in parts.items():
        weights |= under(tree.dotted("inputs", (key,)), part.weights)
        orders[key] = start + part.order
        start += len(part.order)
    spec = {"type": "multi_input", "inputs": {str(key): part.spec for key, part in parts.items()}}
    # twinrl joins the parts in the order of their keys.
    return Encoder(spec, weights, np.concatenate([orders[key] for key in tree.sorted_keys(orders)]))


class Tower(NamedTuple):
    """An encoder, and the memory after it."""

    encoder: Encoder
    memory: Part | None = None

    @property
    def order(self) -> Array | None:
        """The order of the features that the head reads. A memory's come in the source's own."""
        return None if self.memory else self.encoder.order

    def as_part(self) -> Part:
        spec = {"encoder": self.encoder.spec, "memory": self.memory.spec if self.memory else None}
        memory_weights = self.memory.weights if self.memory else {}
        return Part(spec, under("encoder", self.encoder.weights) | under("memory", memory_weights))


def with_lstm(encoder: Encoder, layers: Sequence[Weights]) -> Tower:
    """Return `encoder` followed by an LSTM, from the canonical weights of its `layers`. There may be none."""
    if not layers:
        return Tower(encoder)
    weights: Weights = {}
    for index, layer in enumerate(layers):
        weights |= under(f"layers.{index}", layer)
    weights["layers.0.kernel"] = reorder(layers[0]["kernel"], encoder.order)
    spec = {"type": "lstm", "size": len(layers[0]["recurrent_kernel"]), "layers": len(layers)}
    return Tower(encoder, Part(spec, weights))


def stream(name: str, layers: Sequence[Linear], tower: Tower) -> Weights:
    """Return the weights of a head's hidden layers and of its output layer, which is the last of `layers`."""
    first, *rest = layers
    *hidden, output = [first.reading(tower.order), *rest]
    weights = under(f"{name}.output", output.weights())
    for index, layer in enumerate(hidden):
        weights |= under(f"{name}.hidden.{index}", layer.weights())
    return weights


def hidden_sizes(layers: Sequence[Linear]) -> list[int]:
    return [layer.size for layer in layers[:-1]]


def assemble(tower: Tower, head: Part, value_tower: Tower | None = None) -> Part:
    """Return the whole model. The value has a tower of its own if `value_tower` is given."""
    spec, weights = tower.as_part()
    spec = spec | {"head": head.spec}
    weights = weights | under("head", head.weights)
    if value_tower is not None:
        own = value_tower.as_part()
        spec["value_tower"] = "separate" if own.spec == tower.as_part().spec else own.spec
        weights |= under("value_tower", own.weights)
    return Part(spec, weights)
