"""Pieces of an imported model: each a part of a spec with its weights, whichever framework saved them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.encoders.rllib import DEFAULT_FILTERS
from twinrl.core.errors import FormatError, UnsupportedError
from twinrl.core.ops import Array, Shape
from twinrl.interop.rllib.config import Config, contradiction
from twinrl.interop.source_weights import reorder

Weights = dict[str, Array]


def under(prefix: str, weights: Mapping[str, Array]) -> Weights:
    return {f"{prefix}.{name}": value for name, value in weights.items()}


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
    """An encoder that gives RLlib's features, though perhaps in another order.

    Attributes:
        order: `[features]`: the index that each of the encoder's features has in RLlib.
    """

    spec: dict[str, Any]
    weights: Weights
    order: Array


class Stack:
    """A `stack` encoder, built up layer by layer.

    Args:
        shape: That of an image, channels last; or else None.
        order: The index that each value of the flat input has in RLlib.
    """

    def __init__(self, shape: Shape | None, order: Array) -> None:
        self._is_image = shape is not None
        self.shape = shape
        """That of the last convolution's output, until a dense layer follows."""
        self.order = order
        self._layers: list[dict[str, Any]] = []
        self._weights: Weights = {}

    def _add(self, spec: dict[str, Any], weights: Mapping[str, Array]) -> None:
        self._weights |= under(f"layers.{len(self._layers)}", weights)
        self._layers.append(spec)

    def add_dense(self, layer: Linear, activation: str, norm_epsilon: float = 1e-5) -> None:
        """Add a dense layer, its layer norm if it has one, and then the activation."""
        spec = {"type": "dense", "units": layer.size, "activation": "linear" if layer.norm else activation}
        self._add(spec, {"kernel": reorder(layer.as_dense().kernel, self.order), "bias": layer.bias})
        if layer.norm:
            self._add({"type": "layer_norm", "epsilon": norm_epsilon}, layer.norm)
            self._add({"type": "activation", "activation": activation}, {})
        self.shape = None
        self.order = np.arange(layer.size)

    def add_convolutions(
        self, layers: Sequence[Linear], config: Config, last_padding: str, is_tensorflow: bool = False
    ) -> None:
        """Add the convolutions of `conv_filters`. All but the last are padded, unless the config says otherwise."""
        assert self.shape is not None
        activation = config.activation("conv_activation", is_tensorflow)
        for index, (layer, entry) in enumerate(
            zip(layers, conv_filters(config, self.shape, layers), strict=True)
        ):
            kernel = layer.kernel.shape[:2]
            stride = np.broadcast_to(entry[2], 2).tolist()
            padding = entry[3] if len(entry) > 3 else last_padding if index == len(layers) - 1 else "same"
            sides = []
            for side, extent, step in zip(self.shape[:2], kernel, stride, strict=True):
                sides.append(math.ceil((side if padding == "same" else side - extent + 1) / step))
                if padding == "same" and (sides[-1] - 1) * step + extent < side - 1 and not is_tensorflow:
                    raise UnsupportedError(
                        f"conv_filters[{index}]: RLlib crops the image here, and twinrl cannot."
                    )
            spec = {"channels": layer.size, "kernel": kernel, "stride": stride, "padding": padding}
            self._add({"type": "conv2d", **spec, "activation": activation}, layer.weights())
            self.shape = (*sides, layer.size)
        self.order = np.arange(math.prod(self.shape))

    def finished(self) -> Encoder:
        spec = {"type": "stack", "layers": list(self._layers), "scale_images": False}
        return Encoder(
            spec | {"channels": "last"} if self._is_image else spec, dict(self._weights), self.order
        )


def conv_filters(config: Config, shape: Shape, layers: Sequence[Linear] | None = None) -> list[Any]:
    """Return `[channels, kernel, stride]` for each convolution, whose kernels must be those of `layers`."""
    written = config.model("conv_filters")
    default = DEFAULT_FILTERS.get(shape[1], []) if shape[1] in (shape[0], shape[2]) else []
    filters: list[Any] = written or default
    found = [list(layer.kernel.shape[:2]) for layer in layers or ()]
    fits = layers is None or found == [np.broadcast_to(entry[1], 2).tolist() for entry in filters]
    if written and not fits:
        raise contradiction("conv_filters", written, f"kernels of {found}")
    if not filters or not fits:
        raise FormatError(
            "the checkpoint does not hold the convolutions' strides, and its kernels are not RLlib's default ones. "
            "Put a params.json with the model's conv_filters beside it."
        )
    if not written:
        config.model_or_assumed("conv_filters", filters)
    return filters


class Tower(NamedTuple):
    """An encoder, and the memory after it."""

    encoder: Encoder
    memory: Part | None = None

    @property
    def order(self) -> Array | None:
        """The order of the features that the head reads. A memory's come in RLlib's own."""
        return None if self.memory else self.encoder.order

    def as_part(self) -> Part:
        spec = {"encoder": self.encoder.spec, "memory": self.memory.spec if self.memory else None}
        memory_weights = self.memory.weights if self.memory else {}
        return Part(spec, under("encoder", self.encoder.weights) | under("memory", memory_weights))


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


def q_options(config: Config, outputs: int, actions: int, is_in_model_config: bool = False) -> dict[str, Any]:
    """Return a Q head's `num_atoms`, which its number of `outputs` shows, and the range of its atoms."""
    atoms = max(outputs // actions, 1)
    setting = config.model_or_assumed if is_in_model_config else config.run_or_assumed
    written = config.model("num_atoms") if is_in_model_config else config.run("num_atoms")
    if written not in (None, atoms):
        raise contradiction("num_atoms", written, f"{outputs} outputs for {actions} actions")
    if atoms == 1:
        return {}
    return {"num_atoms": atoms, "v_min": setting("v_min", -10.0), "v_max": setting("v_max", 10.0)}
