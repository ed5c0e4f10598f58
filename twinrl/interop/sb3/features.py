"""Stable-Baselines3's own feature extractors, as encoders."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from twinrl.core.ops import Array
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Space
from twinrl.interop.sb3.spaces import is_pixels
from twinrl.interop.source_weights import SourceWeights, channels_last_order, reorder

_NATURE_CNN = ((8, 4), (4, 2), (3, 1))
"""The kernel size and the stride of each convolution."""


class WeightTransfer(SourceWeights):
    """Moves an agent's weights from their torch names and layouts to the canonical `weights`."""

    def __init__(self, source: dict[str, Array]) -> None:
        super().__init__(source, "Stable-Baselines3")
        self.weights: dict[str, Array] = {}

    def finished(self) -> dict[str, Array]:
        """Return the canonical weights. Each of the agent's must have been taken or dropped."""
        self.check_all_used()
        return self.weights

    def dense(self, torch_name: str, name: str, input_order: Array | None = None) -> int:
        """Move the linear layer `torch_name` to `name`, as in `reorder`. Return its number of outputs."""
        self.weights[f"{name}.kernel"] = reorder(self.take(f"{torch_name}.weight").T, input_order)
        self.weights[f"{name}.bias"] = self.take(f"{torch_name}.bias")
        return len(self.weights[f"{name}.bias"])

    def linears(self, sequential: str) -> list[str]:
        """Return the torch names of the linear layers in a `Sequential`, where they alternate with activations."""
        names: list[str] = []
        while f"{sequential}.{2 * len(names)}.weight" in self.source:
            names.append(f"{sequential}.{2 * len(names)}")
        return names


class ImportedEncoder(NamedTuple):
    """An encoder that gives the features of an extractor, though perhaps in another order."""

    spec: dict[str, Any]
    order: Array
    """`[features]`: the index that each of the encoder's features has in Stable-Baselines3."""


def import_extractor(
    transfer: WeightTransfer, torch_name: str, name: str, saved: Space, space: Space, scale_images: bool
) -> ImportedEncoder:
    """Return the encoder for a feature extractor, and move its weights.

    Args:
        transfer: The agent's weights.
        torch_name: The extractor's name among them.
        name: The encoder's canonical name.
        saved: The observation space in the agent's file.
        space: The model's: the same, but perhaps with its images' channels last.
        scale_images: Whether the agent divides pixels by 255.
    """
    if not isinstance(saved, spaces.Dict):
        return _import_part(transfer, torch_name, name, saved, space, scale_images)
    assert isinstance(space, spaces.Dict)
    specs = {}
    orders = {}
    start = 0
    for key, saved_part in saved.spaces.items():
        part_name = tree.dotted(f"{name}.inputs", (key,))
        part = _import_part(
            transfer, f"{torch_name}.extractors.{key}", part_name, saved_part, space[key], scale_images
        )
        specs[key] = part.spec
        orders[key] = start + part.order
        start += len(part.order)
    # Stable-Baselines3 joins the parts in the space's order, and twinrl in that of their keys.
    order = np.concatenate([orders[key] for key in tree.sorted_keys(orders)])
    return ImportedEncoder({"type": "multi_input", "inputs": specs}, order)


def _import_part(
    transfer: WeightTransfer, torch_name: str, name: str, saved: Space, space: Space, scale_images: bool
) -> ImportedEncoder:
    """As `import_extractor`, for a space that is no `Dict`. It is flattened, or goes through a `NatureCNN`."""
    assert saved.shape is not None
    is_transposed = saved.shape != space.shape
    scale_images = scale_images and is_pixels(saved)
    if f"{torch_name}.cnn.0.weight" not in transfer.source:
        order = channels_last_order(saved.shape) if is_transposed else np.arange(spaces.flatdim(space))
        return ImportedEncoder({"type": "mlp", "hidden": [], "scale_images": scale_images}, order)

    channels, height, width = saved.shape
    filters = []
    for index, (size, stride) in enumerate(_NATURE_CNN):
        layer = f"{torch_name}.cnn.{2 * index}"
        kernel = transfer.take(f"{layer}.weight").transpose(2, 3, 1, 0)  # To [height, width, in, out].
        transfer.weights[f"{name}.layers.{index}.kernel"] = kernel
        transfer.weights[f"{name}.layers.{index}.bias"] = transfer.take(f"{layer}.bias")
        channels = kernel.shape[-1]
        height = (height - size) // stride + 1
        width = (width - size) // stride + 1
        filters.append([channels, size, stride])
    flattened_order = channels_last_order((channels, height, width))
    units = transfer.dense(f"{torch_name}.linear.0", f"{name}.layers.3", flattened_order)
    spec = {
        "type": "cnn",
        "filters": filters,
        "hidden": [units],
        "channels": "last" if is_transposed else "first",
        "scale_images": scale_images,
    }
    return ImportedEncoder(spec, np.arange(units))
