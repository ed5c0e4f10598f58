"""RLlib's dense and convolutional layers, as a `stack` encoder."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from twinrl.core.encoders.rllib import DEFAULT_FILTERS
from twinrl.core.errors import FormatError, UnsupportedError
from twinrl.core.ops import Array, Shape
from twinrl.interop.parts import Encoder, Linear, Weights, reorder, under
from twinrl.interop.rllib.config import Config, contradiction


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
