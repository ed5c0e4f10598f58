"""Which spaces are images, and where their channels are."""

from typing import Literal

import numpy as np
from gymnasium import spaces

from twinrl.core.ops import Shape
from twinrl.core.spaces.tree import Space


def is_image(space: Space) -> bool:
    """A `Box` of rank 3, or a `uint8` one that is a grey frame or a stack of colour frames."""
    if not isinstance(space, spaces.Box):
        return False
    rank, pixels = len(space.shape), space.dtype == np.uint8
    return rank == 3 or (pixels and rank == 4) or (pixels and rank == 2 and min(space.shape) >= 8)


def guess_channels(shape: Shape) -> Literal["first", "last"]:
    """Two equal neighbouring sides are the picture; failing that, the smaller end is the channels."""
    if len(shape) < 3:
        return "last"
    first, middle, last = shape[-3:]
    if first == middle:
        return "last"
    return "first" if middle == last or first < last else "last"


def to_channels_last(shape: Shape, channels: str) -> tuple[tuple[int, ...], Shape]:
    """The order of a batch's axes, and the `(height, width, channels)` to reshape it to after that.

    A rank-4 image is a stack of frames, which become channels.
    """
    if len(shape) == 2:
        return (0, 1, 2), (*shape, 1)
    rank = len(shape)
    height, width = (rank - 1, rank) if channels == "first" else (rank - 2, rank - 1)
    rest = [axis for axis in range(1, rank + 1) if axis not in (height, width)]
    depth = int(np.prod([shape[axis - 1] for axis in rest]))
    return (0, height, width, *rest), (shape[height - 1], shape[width - 1], depth)
