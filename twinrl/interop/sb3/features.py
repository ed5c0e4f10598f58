"""Stable-Baselines3's own feature extractors, as encoders."""

import numpy as np
from gymnasium import spaces

from twinrl.core.spaces.tree import Space
from twinrl.interop.parts import Encoder, Weights, channels_last_order, join, under
from twinrl.interop.sb3.spaces import is_pixels
from twinrl.interop.source_weights import SourceWeights

_NATURE_CNN = ((8, 4), (4, 2), (3, 1))
"""The kernel size and the stride of each convolution."""


def import_extractor(
    weights: SourceWeights, name: str, saved: Space, space: Space, scale_images: bool
) -> Encoder:
    """Take a feature extractor. Each part of an observation is flattened, or goes through a `NatureCNN`.

    Args:
        weights: The agent's.
        name: The extractor's name among them.
        saved: The observation space in the agent's file.
        space: The model's: the same, but perhaps with its images' channels last.
        scale_images: Whether the agent divides pixels by 255.
    """
    if isinstance(saved, spaces.Dict):
        assert isinstance(space, spaces.Dict)
        parts = {
            key: import_extractor(weights, f"{name}.extractors.{key}", part, space[key], scale_images)
            for key, part in saved.spaces.items()
        }
        return join(parts)

    assert saved.shape is not None
    is_transposed = saved.shape != space.shape
    scale_images = scale_images and is_pixels(saved)
    if f"{name}.cnn.0.weight" not in weights.source:
        order = channels_last_order(saved.shape) if is_transposed else np.arange(spaces.flatdim(space))
        return Encoder({"type": "mlp", "hidden": [], "scale_images": scale_images}, {}, order)

    _, height, width = saved.shape
    filters = []
    taken: Weights = {}
    for index, (size, stride) in enumerate(_NATURE_CNN):
        convolution = weights.layer(f"{name}.cnn.{2 * index}")
        taken |= under(f"layers.{index}", convolution.weights())
        height = (height - size) // stride + 1
        width = (width - size) // stride + 1
        filters.append([convolution.size, size, stride])
    flattened_order = channels_last_order((convolution.size, height, width))
    dense = weights.layer(f"{name}.linear.0").reading(flattened_order)
    spec = {
        "type": "cnn",
        "filters": filters,
        "hidden": [dense.size],
        "channels": "last" if is_transposed else "first",
        "scale_images": scale_images,
    }
    return Encoder(spec, taken | under("layers.3", dense.weights()), np.arange(dense.size))
