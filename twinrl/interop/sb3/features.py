"""Stable-Baselines3's own feature extractors, as encoders."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import FormatError, UnsupportedError
from twinrl.core.ops import Array
from twinrl.core.spaces import tree
from twinrl.interop.sb3.spaces import is_pixels

_NATURE = ((8, 4), (4, 2), (3, 1))


class Transfer:
    """Moves torch's weights to canonical ones, and knows which are left."""

    def __init__(self, source: dict[str, Array]) -> None:
        self.source, self.left = source, set(source)
        self.weights: dict[str, Array] = {}

    def take(self, name: str) -> Array:
        if name not in self.source:
            raise FormatError(
                f"the weight {name} is missing, so this is not a network that Stable-Baselines3 builds."
            )
        self.left.discard(name)
        return self.source[name]

    def drop(self, *prefixes: str) -> None:
        self.left = {name for name in self.left if not name.startswith(prefixes)}

    def finished(self) -> dict[str, Array]:
        """The canonical weights, once each of torch's has been moved or dropped."""
        if self.left:
            raise UnsupportedError(f"the weight {min(self.left)} belongs to no layer that twinrl knows.")
        return self.weights

    def dense(self, theirs: str, own: str, rows: Array | None = None) -> int:
        """Move a linear layer, with its inputs in the order `rows`; return its number of outputs."""
        self.weights[f"{own}.kernel"] = reorder(self.take(f"{theirs}.weight").T, rows)
        self.weights[f"{own}.bias"] = self.take(f"{theirs}.bias")
        return len(self.weights[f"{own}.bias"])

    def linears(self, sequential: str) -> list[str]:
        """The linear layers of a `Sequential`, which alternate with activations."""
        names: list[str] = []
        while f"{sequential}.{2 * len(names)}.weight" in self.source:
            names.append(f"{sequential}.{2 * len(names)}")
        return names


def reorder(kernel: Array, rows: Array | None) -> Array:
    if rows is not None and len(rows) != len(kernel):
        raise FormatError(
            f"a layer takes {len(kernel)} features, but the observation space gives {len(rows)}."
        )
    return kernel if rows is None else kernel[rows]


class Features(NamedTuple):
    """An encoder's spec; and for each of its features, the index of that one in Stable-Baselines3."""

    spec: dict[str, Any]
    order: Array


def extractor(transfer: Transfer, theirs: str, own: str, saved: Any, space: Any, scale: bool) -> Features:
    """`saved` is the space in the file; `space` is the same, perhaps with its images' channels last."""
    if not isinstance(saved, spaces.Dict):
        return _leaf(transfer, theirs, own, saved, space, scale)
    parts, orders, start = {}, {}, 0
    for key, part in saved.spaces.items():
        inner = tree.dotted(f"{own}.inputs", (key,))
        parts[key], order = _leaf(transfer, f"{theirs}.extractors.{key}", inner, part, space[key], scale)
        orders[key], start = start + order, start + len(order)
    order = np.concatenate([orders[key] for key in tree.sorted_keys(orders)])
    return Features({"type": "multi_input", "inputs": parts}, order)


def _channels_last(shape: tuple[int, ...]) -> Array:
    return np.arange(math.prod(shape)).reshape(shape).transpose(1, 2, 0).ravel()


def _leaf(transfer: Transfer, theirs: str, own: str, saved: Any, space: Any, scale: bool) -> Features:
    transposed, scaled = saved.shape != space.shape, {"scale_images": scale and is_pixels(saved)}
    if f"{theirs}.cnn.0.weight" not in transfer.source:
        order = _channels_last(saved.shape) if transposed else np.arange(spaces.flatdim(space))
        return Features({"type": "mlp", "hidden": [], **scaled}, order)
    filters, (channels, height, width) = [], saved.shape
    for index, (size, stride) in enumerate(_NATURE):
        kernel = transfer.take(f"{theirs}.cnn.{2 * index}.weight").transpose(2, 3, 1, 0)
        transfer.weights[f"{own}.layers.{index}.kernel"] = kernel
        transfer.weights[f"{own}.layers.{index}.bias"] = transfer.take(f"{theirs}.cnn.{2 * index}.bias")
        channels, height, width = (
            kernel.shape[-1],
            (height - size) // stride + 1,
            (width - size) // stride + 1,
        )
        filters.append([channels, size, stride])
    units = transfer.dense(f"{theirs}.linear.0", f"{own}.layers.3", _channels_last((channels, height, width)))
    spec = {
        "type": "cnn",
        "filters": filters,
        "hidden": [units],
        "channels": "last" if transposed else "first",
    }
    return Features(spec | scaled, np.arange(units))
