"""The first step of a `stack` or a `graph`, which turns an observation into the floats that its layers take.

Each function returns `forward(call, obs)`, and the shape of one row of what that gives.
"""

import math

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import SpecError, UnsupportedError
from twinrl.core.graph import primitives
from twinrl.core.graph.call import Call
from twinrl.core.graph.layer import BuiltLayer, Layer
from twinrl.core.graph.scope import Scope
from twinrl.core.layers.basic import AsNumber, Embedding
from twinrl.core.ops import EXACT_UP_TO, Nest, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.field import Field, compact, constant
from twinrl.core.spaces.images import ChannelsAt, to_channels_last
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Space


def only_field(space: Space) -> Field | None:
    """Return the one array in `space`, however it is wrapped. None if there are several."""
    fields = Layout(space).fields
    return fields[0] if len(fields) == 1 else None


def float_input(space: Space, scale_images: bool) -> BuiltLayer:
    """Keep the shape of a single array. Flatten and concatenate anything else, with discrete leaves one-hot."""
    for path, leaf in tree.leaves(space):
        if isinstance(leaf, spaces.Sequence):
            raise SpecError(f"{tree.dotted('obs', path)} is a Sequence, which needs the set encoder.")
    field = only_field(space)
    if field is None or field.discrete or not field.shape:
        layout = Layout(space)
        return lambda call, obs: layout.encode(call.ops, obs, scale_images), (layout.width,)
    if scale_images and field.scaled:
        return lambda call, obs: field.scale(call.ops, tree.get(obs, field.path)), field.shape
    return lambda call, obs: tree.get(obs, field.path), field.shape


def image_input(space: Space, scale_images: bool, channels: ChannelsAt) -> BuiltLayer:
    """As `float_input`, with an image that has its channels at `channels` as `(height, width, channels)`."""
    read, shape = float_input(space, scale_images)
    is_image = 2 <= len(shape) <= 4
    is_channels_last = len(shape) == 3 and channels == "last"
    if not is_image or is_channels_last:
        return read, shape
    axes, image_shape = to_channels_last(shape, channels)

    def forward(call: Call, obs: Nest) -> Tensor:
        transposed = call.ops.transpose(read(call, obs), axes)
        return call.ops.reshape(transposed, (-1, *image_shape))

    return forward, image_shape


def reads_indices(layer: Layer) -> bool:
    """Return whether `layer` takes the observation's own whole numbers, so that `indexed_input` must build it."""
    return isinstance(layer, AsNumber) or (isinstance(layer, Embedding) and layer.count is None)


def indexed_input(scope: Scope, layer: Layer, space: Space, channels: ChannelsAt | None) -> BuiltLayer:
    """Build a layer that `reads_indices`, as a function of the observation."""
    if isinstance(layer, Embedding):
        return _embedded_input(scope, layer, space, channels)
    field = only_field(space)
    if field is None or not field.discrete:
        raise SpecError(f"as_number needs one Discrete or MultiDiscrete, but the space is {space!s:.200}.")
    shape = field.shape or (1,)
    scope.add_to_summary(layer.type, shape)
    return lambda call, obs: call.ops.reshape(call.ops.cast(tree.get(obs, field.path)), (-1, *shape)), shape


def _embedded_input(scope: Scope, layer: Embedding, space: Space, channels: ChannelsAt | None) -> BuiltLayer:
    """Look each whole number up in a table.

    Each component of a `MultiDiscrete` has its own rows of the table, while the entries of a `Box` share theirs.
    """
    field = _field_to_embed(space)
    if field.discrete:
        row_count = field.width
        first_rows = np.cumsum([0, *field.counts[:-1]]).reshape(field.shape)
        offset = compact(np.asarray(field.low - first_rows))
        largest_float = 0
    else:
        low = int(field.low.min())
        high = int(field.high.max())
        row_count = high - low + 1
        offset = low
        largest_float = max(abs(low), abs(high))  # The entries of a Box reach an encoder as floats.

    shape = (*field.shape, layer.size)
    is_grid = len(field.shape) == 3
    move_channels = is_grid and channels == "first"
    if is_grid:  # Each cell of a grid gets the embeddings of its channels side by side.
        grid = field.shape[1:] if move_channels else field.shape[:2]
        shape = (*grid, math.prod(shape) // math.prod(grid))
    table = scope.add(primitives.Embedding(row_count, layer.size, layer.init), shape)

    def forward(call: Call, obs: Nest) -> Tensor:
        ops = call.ops
        if largest_float >= EXACT_UP_TO[ops.dtype]:
            raise UnsupportedError(f"{table.name}: {ops.dtype} cannot hold this Box's indices. Use Discrete.")
        x = tree.get(obs, field.path)
        index = ops.cast(x, "int") - constant(ops, offset, "int")
        if not field.discrete:
            bad = (index < 0) | (index >= row_count) | (ops.floor(x) != x)
            call.refuse(bad, x, table.name, "a whole number within the bounds of the Box")
            index = ops.where(bad, 0, index)
        embeddings = table(call, index)
        if move_channels:
            embeddings = ops.transpose(embeddings, (0, 2, 3, 1, 4))
        return ops.reshape(embeddings, (-1, *shape))

    return forward, shape


def _field_to_embed(space: Space) -> Field:
    field = only_field(space)
    if field is None:
        raise SpecError(
            "an embedding needs one discrete leaf, or one Box of whole numbers. "
            "For several leaves, use multi_input, with an embedding for each."
        )
    if field.dtype.kind == "f":
        raise SpecError(
            "an embedding needs whole numbers, but floats reach it. A preprocessor such as normalize or "
            "scale_features turns whole numbers into floats: remove it, or limit it to the observation's other "
            "parts (normalize takes `keys`). For an observation that is floats itself, use a dense layer."
        )
    return field
