"""Which spaces are images, and where their channels are."""

import math
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from twinrl.core.ops import Shape
from twinrl.core.spaces.tree import Space

ChannelsAt: TypeAlias = Literal["first", "last"]
_MIN_GREY_SIDE = 8


class ChannelsLast(NamedTuple):
    """How a batch of images becomes `[N, height, width, channels]`: transpose by `axes`, then reshape to `shape`."""

    axes: tuple[int, ...]
    shape: Shape


def is_image(space: Space) -> bool:
    """Return whether `space` is a `Box` of rank 3, or a `uint8` one of a grey frame or of stacked colour frames."""
    if not isinstance(space, spaces.Box):
        return False
    rank = len(space.shape)
    is_grey_frame = rank == 2 and min(space.shape) >= _MIN_GREY_SIDE
    return rank == 3 or (space.dtype == np.uint8 and (rank == 4 or is_grey_frame))


def guess_channels(shape: Shape) -> ChannelsAt:
    """Return where an image of `shape` has its channels.

    Two equal neighbouring sides are the picture. Failing that, the smaller end is the channels.
    """
    if len(shape) < 3:
        return "last"
    first, middle, last = shape[-3:]
    if first == middle:
        return "last"
    return "first" if middle == last or first < last else "last"


def to_channels_last(shape: Shape, channels: ChannelsAt) -> ChannelsLast:
    """Return how to put the channels of images of `shape` last. The frames of a rank-4 stack become channels."""
    rank = len(shape)
    if rank == 2:
        return ChannelsLast((0, 1, 2), (*shape, 1))
    height_axis = rank - 2 if channels == "first" else rank - 3
    width_axis = height_axis + 1
    channel_axes = [axis for axis in range(rank) if axis not in (height_axis, width_axis)]
    depth = math.prod(shape[axis] for axis in channel_axes)
    after_batch_axis = [axis + 1 for axis in (height_axis, width_axis, *channel_axes)]
    return ChannelsLast((0, *after_batch_axis), (shape[height_axis], shape[width_axis], depth))
