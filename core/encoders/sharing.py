"""One encoder, weights included, for several parts of an observation."""

from collections.abc import Callable, Sequence

from twinrl.core.graph.call import Call
from twinrl.core.graph.encoder import Encoder, build_encoder
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Nest, Tensor
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Space


def build_shared_encoder(
    scope: Scope, encoder: Encoder, space: Space, count: int
) -> tuple[Callable[[Call, Sequence[Nest]], list[Tensor]], int]:
    """Build `encoder` for `count` parts that each have `space`, and return it with its number of features.

    The parts go through it as one batch of `N * count` rows. So each gets noise of its own, and a batch norm
    takes its statistics from all of them, once.

    Returns:
        `forward(call, parts)`, which gives `[N, features]` for each part, and that number of features.
    """
    encode, size = build_encoder(scope.child(repeat=count), encoder, space)
    if count == 1:
        return lambda call, parts: [encode(call, parts[0])], size
    layout = Layout(space)

    def forward(call: Call, parts: Sequence[Nest]) -> list[Tensor]:
        ops = call.ops
        columns = zip(*map(layout.flatten, parts), strict=True)
        rows = [
            ops.reshape(ops.stack(column, axis=1), (-1, *field.shape))
            for field, column in zip(layout.fields, columns, strict=True)
        ]
        valid = None
        if call.valid is not None:
            valid = ops.reshape(ops.stack([ops.cast(call.valid)] * count, axis=1), (-1,)) > 0
        features = encode(call.with_rows(call.batch_shape, valid), layout.nest(rows))
        return ops.split(ops.reshape(features, (-1, count * size)), [size] * count)

    return forward, size
