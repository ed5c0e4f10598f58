"""Attention between sequences of tokens `[N, length, features]` (Vaswani et al., 2017)."""

from collections.abc import Sequence

from twinrl.core.errors import SpecError
from twinrl.core.graph.call import Call
from twinrl.core.graph.initializers import Init, Initializer
from twinrl.core.graph.layer import LAYERS, BuiltLayer, Join, check_input_count, check_row_size
from twinrl.core.graph.scope import Scope
from twinrl.core.layers.joins import broadcast_leading, joint_shape, with_rank
from twinrl.core.ops import Ops, Shape, Tensor
from twinrl.core.specs.options import Number, Size


def masked_attention(
    ops: Ops, queries: Tensor, keys: Tensor, values: Tensor, scale: float, visible: Tensor, bias: Tensor = 0.0
) -> Tensor:
    """As `Ops.attention`, over the keys that are `visible`. A query that sees none gives zeros.

    Args:
        visible: Booleans that broadcast to the scores, `[..., L, S]`.
        bias: Is added to the scores.
    """
    *leading, rows, columns = range(len(keys.shape))
    scores = ops.cast((queries * scale) @ ops.transpose(keys, (*leading, columns, rows)))
    weights = ops.softmax(ops.where(visible, scores + bias, ops.lowest))
    return (weights * ops.cast(visible)) @ values


@LAYERS.register("dot_product_attention")
class DotProductAttention(Join):
    """Attention with no weights, on queries `(..., L, size)`, keys `(..., S, size)` and values `(..., S, out)`.

    A fourth input is added to the scores `(..., L, S)`. Where it is `-inf`, the query does not see the key.
    """

    scale: Number | None = None
    """The factor of the scores. Left out, it is `1 / sqrt(size)`."""

    def join(self, scope: Scope, shapes: Sequence[Shape]) -> BuiltLayer:
        check_input_count(shapes, 3, 4)
        query, key, value = shapes[:3]
        if min(map(len, shapes[:3])) < 2 or query[-1] != key[-1] or key[-2] != value[-2]:
            raise SpecError(
                f"the shapes {query}, {key} and {value} do not join: it takes queries (..., L, size), "
                "keys (..., S, size) and values (..., S, out)."
            )
        leading = joint_shape([shape[:-2] for shape in shapes[:3]])
        scores = check_row_size((*leading, query[-2], key[-2]))
        if joint_shape([scores, *shapes[3:]]) != scores:
            raise SpecError(f"its fourth input has the shape {shapes[3]}, and the scores only {scores}.")
        scale = query[-1] ** -0.5 if self.scale is None else self.scale

        def forward(call: Call, xs: Sequence[Tensor]) -> Tensor:
            ops = call.ops
            queries, keys, values = (broadcast_leading(ops, xs[i], shapes[i], leading) for i in range(3))
            if len(xs) == 3:
                return ops.attention(queries, keys, values, scale)
            bias = with_rank(ops, xs[3], shapes[3], len(scores))
            visible = bias > ops.lowest / 2
            return masked_attention(ops, queries, keys, values, scale, visible, ops.where(visible, bias, 0.0))

        return forward, (*leading, query[-2], value[-1])


@LAYERS.register("multi_head_attention")
class MultiHeadAttention(Join):
    """Lets each token of its first input attend to the others, or to the tokens of a second input.

    A last input of the shape `(length,)` is a padding mask: 1 for each token that can be attended to, and else 0.
    """

    heads: Size
    head_size: Size | None = None
    """Left out, the heads divide the features between them."""
    causal: bool = False
    """Whether a token sees only itself and those before it."""
    bias: bool = True
    init: Init = Initializer(type="glorot_uniform")

    def join(self, scope: Scope, shapes: Sequence[Shape]) -> BuiltLayer:
        has_mask = len(shapes) > 1 and len(shapes[-1]) == 1
        sequences = shapes[:-1] if has_mask else shapes
        if len(sequences) > 2 or any(len(shape) != 2 for shape in sequences):
            raise SpecError(
                f"takes one or two sequences (length, features), and then perhaps a mask (length,), but "
                f"{' and '.join(map(str, shapes))} reach it."
            )
        (length, size), (key_length, key_size) = sequences[0], sequences[-1]
        if has_mask and shapes[-1] != (key_length,):
            raise SpecError(f"the mask has {shapes[-1][0]} flags, for {key_length} tokens.")
        if self.head_size is None and size % self.heads:
            raise SpecError(
                f"{self.heads} heads do not divide the {size} features. Change heads, or give head_size."
            )
        check_row_size((self.heads, length, key_length))
        head_size = self.head_size or size // self.heads
        width = self.heads * head_size
        scope.add_to_summary(self.type, (length, size))
        query = scope.dense("query", size, width, self.init, self.bias)
        # A bias would move all of a query's scores alike, which changes nothing.
        key = scope.dense("key", key_size, width, self.init, bias=False)
        value = scope.dense("value", key_size, width, self.init, self.bias)
        output = scope.dense("output", width, size, self.init, self.bias)

        def by_head(ops: Ops, x: Tensor, count: int) -> Tensor:
            """Return `x [N, count, width]` as `[N, heads, count, head_size]`."""
            return ops.transpose(ops.reshape(x, (-1, count, self.heads, head_size)), (0, 2, 1, 3))

        def forward(call: Call, xs: Sequence[Tensor]) -> Tensor:
            ops = call.ops
            attended_to = xs[len(sequences) - 1]
            visible = None
            if has_mask:
                visible = ops.reshape(xs[-1], (-1, 1, 1, key_length)) != 0
                # A weight of 0 would not stop a NaN or an infinity in the padding.
                attended_to = ops.where(ops.reshape(xs[-1], (-1, key_length, 1)) != 0, attended_to, 0.0)
            if self.causal:
                is_earlier = ops.arange(key_length) <= ops.arange(length)[:, None]
                visible = is_earlier if visible is None else visible & is_earlier
            queries = by_head(ops, query(call, xs[0]), length)
            keys = by_head(ops, key(call, attended_to), key_length)
            values = by_head(ops, value(call, attended_to), key_length)
            if visible is None:
                heads = ops.attention(queries, keys, values, head_size**-0.5)
            else:
                heads = masked_attention(ops, queries, keys, values, head_size**-0.5, visible)
            return output(call, ops.reshape(ops.transpose(heads, (0, 2, 1, 3)), (-1, length, width)))

        return forward, (length, size)
