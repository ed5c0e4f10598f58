"""Self-attention among the items of a set: transformer blocks with no positions (Lee et al., 2019)."""

import math
from collections.abc import Callable
from typing import Annotated

from pydantic import Field

from twinrl.core.errors import SpecError
from twinrl.core.graph.call import Call
from twinrl.core.graph.initializers import Initializer
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Ops, Tensor
from twinrl.core.spaces.field import MAX_WIDTH
from twinrl.core.specs.options import Options, Size

_INIT = Initializer(type="glorot_uniform")


class Attention(Options):
    """Self-attention among a set's items, before they are pooled. `heads` must divide an item's features."""

    heads: Size = 2
    layers: Annotated[Size, Field(le=1000)] = 1

    def build(
        self, scope: Scope, length: int, size: int, activation: str
    ) -> Callable[[Call, Tensor, Tensor], Tensor]:
        """Declare the blocks, and return `forward(call, x [N, length, size], exists [N, length])`, shaped as `x`.

        Args:
            scope: Their place.
            length: The number of items, padding included.
            size: The width of an item's features.
            activation: That of each block's MLP.
        """
        if size % self.heads:
            raise SpecError(
                f"{self.heads} heads do not divide the {size} features of an item. Change heads, or element."
            )
        score_count = self.heads * length * length
        if score_count > MAX_WIDTH:
            raise SpecError(
                f"attention would need {score_count:,} scores for each row, "
                f"over the limit of {MAX_WIDTH:,}. Lower max_length."
            )
        blocks = [
            _Block(scope.child(index), self.heads, length, size, activation) for index in range(self.layers)
        ]

        def forward(call: Call, x: Tensor, exists: Tensor) -> Tensor:
            # A weight of 0 would not stop a NaN or an infinity in the padding.
            x = call.ops.where(exists[..., None], x, 0.0)
            for block in blocks:
                x = block(call, x, exists)
            return x

        return forward


class _Block:
    """Attention and then an MLP. Each has a layer norm before it, and is added to its input."""

    def __init__(self, scope: Scope, heads: int, length: int, size: int, activation: str) -> None:
        self.heads = heads
        self.length = length
        self.size = size
        self.attention_norm = scope.layer_norm("attention_norm", size)
        self.query = scope.dense("query", size, size, _INIT, bias=False)
        self.key = scope.dense("key", size, size, _INIT, bias=False)
        self.value = scope.dense("value", size, size, _INIT, bias=False)
        self.output = scope.dense("output", size, size, _INIT)
        self.mlp_norm = scope.layer_norm("mlp_norm", size)
        self.mlp_in = scope.dense("mlp_in", size, size, _INIT)
        self.activate = scope.activation(activation)
        self.mlp_out = scope.dense("mlp_out", size, size, _INIT)

    def __call__(self, call: Call, x: Tensor, exists: Tensor) -> Tensor:
        x = x + self._attend(call, self.attention_norm(call, x), exists)
        hidden = self.activate(call.ops, self.mlp_in(call, self.mlp_norm(call, x)))
        return x + self.mlp_out(call, hidden)

    def _attend(self, call: Call, x: Tensor, exists: Tensor) -> Tensor:
        ops = call.ops
        queries = self._split_heads(ops, self.query(call, x))
        keys = self._split_heads(ops, self.key(call, x))
        values = self._split_heads(ops, self.value(call, x))

        scores = queries @ ops.transpose(keys, (0, 1, 3, 2)) / math.sqrt(self.size // self.heads)
        visible = ops.reshape(exists, (-1, 1, 1, self.length))
        weights = ops.softmax(ops.where(visible, ops.cast(scores), ops.lowest))
        attended = ops.transpose(weights @ values, (0, 2, 1, 3))
        return self.output(call, ops.reshape(attended, (-1, self.length, self.size)))

    def _split_heads(self, ops: Ops, x: Tensor) -> Tensor:
        """Return `x [N, length, size]` as `[N, heads, length, size / heads]`."""
        x = ops.reshape(x, (-1, self.length, self.heads, self.size // self.heads))
        return ops.transpose(x, (0, 2, 1, 3))
