"""The gated Transformer-XL (Parisotto et al., 2020), with relative positions (Dai et al., 2019)."""

import math
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from twinrl.core.graph import primitives
from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.initializers import Init, Initializer
from twinrl.core.graph.memory import MEMORIES, Depth, Memory, Remember
from twinrl.core.graph.scope import Scope
from twinrl.core.graph.timeline import Timeline
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.core.specs.options import Number, Size


@MEMORIES.register("gtrxl")
class Gtrxl(Memory):
    """In each layer a step attends to itself and to the `window` steps before it in its episode."""

    size: Size = 64
    layers: Depth = 1
    heads: Size = 1
    head_size: Size | None = None
    """Left out, it is `size / heads`."""
    mlp_size: Size | None = None
    """Left out, it is `size`."""
    window: Annotated[Size, Field(le=10_000)] = 16
    gate_bias: Number = 2.0
    """Higher keeps each gate nearer to the identity at first."""
    init: Init = Initializer(type="glorot_uniform")

    @model_validator(mode="after")
    def _heads_divide_size(self) -> Self:
        if self.head_size is None and self.size % self.heads:
            raise ValueError(
                f"{self.heads} heads do not divide a size of {self.size}. Change one, or set head_size."
            )
        return self

    def build(self, scope: Scope, inputs: int) -> Remember:
        size, window = self.size, self.window
        steps_key = scope.state("steps", (self.layers, window, size))
        filled_key = scope.state("filled", (window,))
        embed = scope.dense("input", inputs, size, self.init)
        blocks = [self._block(scope.child("layers", index)) for index in range(self.layers)]

        def forward(call: Call, x: Tensor, time: Timeline) -> Tensor:
            ops, x = call.ops, embed(call, x)
            filled = ops.concat([call.state[filled_key], ops.zeros((time.batch, time.steps)) + 1], 1)
            chunks, kept = _Chunks(ops, time, window, filled > 0), []
            for index, block in enumerate(blocks):
                both = ops.concat([call.state[steps_key][:, index], x], 1)
                kept.append(time.remember(both, window))
                x = block(call, (x, both, chunks))
            call.state[steps_key] = ops.stack(kept, 1)
            call.state[filled_key] = time.remember(filled[..., None], window)[..., 0]
            return x

        return forward

    def _block(self, scope: Scope) -> Forward:
        size, wide = self.size, self.mlp_size or self.size
        attention_norm = scope.child("attention_norm").add(primitives.LayerNorm(size), (size,))
        attend = self._attention(scope.child("attention"))
        attention_gate = self._gate(scope.child("attention_gate"))
        mlp_norm = scope.child("mlp_norm").add(primitives.LayerNorm(size), (size,))
        expand, shrink = (
            scope.dense("mlp_in", size, wide, self.init),
            scope.dense("mlp_out", wide, size, self.init),
        )
        mlp_gate = self._gate(scope.child("mlp_gate"))

        def forward(call: Call, given: tuple[Tensor, Tensor, _Chunks]) -> Tensor:
            relu, (x, both, chunks) = call.ops.relu, given
            x = attention_gate(call, (x, relu(attend(call, (attention_norm(call, both), chunks)))))
            return mlp_gate(call, (x, relu(shrink(call, relu(expand(call, mlp_norm(call, x)))))))

        return forward

    def _gate(self, scope: Scope) -> Forward:
        """The GRU-type gate: columns are reset, update, new for `y`; reset, update for the stream `x`."""
        size = self.size
        from_y = scope.dense("y", size, 3 * size, self.init, bias=False)
        from_x = scope.dense("x", size, 2 * size, self.init, bias=False)
        from_reset = scope.dense("reset_x", size, size, self.init, bias=False)
        bias = scope.weight("bias", (size,), self.gate_bias)

        def forward(call: Call, given: tuple[Tensor, Tensor]) -> Tensor:
            ops, (x, y) = call.ops, given
            yr, yz, yn = ops.split(from_y(call, y), [size] * 3)
            xr, xz = ops.split(from_x(call, x), [size] * 2)
            new = ops.tanh(yn + from_reset(call, ops.sigmoid(yr + xr) * x))
            return x + ops.sigmoid(yz + xz - bias(call)) * (new - x)

        return forward

    def _attention(self, scope: Scope) -> Forward:
        size, heads, window = self.size, self.heads, self.window
        depth = self.head_size or size // heads
        query, key, value, position = (
            scope.dense(name, size, heads * depth, self.init, bias=False)
            for name in ("query", "key", "value", "position")
        )
        content_bias = scope.weight("content_bias", (heads, depth))
        position_bias = scope.weight("position_bias", (heads, depth))
        output = scope.dense("output", heads * depth, size, self.init)
        scope.check_size()
        table = _sinusoids(window + 1, size)

        def by_head(ops: Ops, x: Tensor, places: int) -> Tensor:
            return ops.transpose(ops.reshape(x, (-1, places, heads, depth)), (0, 2, 1, 3))

        def forward(call: Call, given: tuple[Tensor, _Chunks]) -> Tensor:
            ops, (both, chunks) = call.ops, given
            q = by_head(ops, chunks.queries(query(call, both[:, window:])), chunks.size)
            k, v = (by_head(ops, chunks.keys(layer(call, both)), chunks.span) for layer in (key, value))
            r = by_head(ops, position(call, ops.asarray(table)), window + 1)
            content = (q + content_bias(call)[:, None]) @ ops.transpose(k, (0, 1, 3, 2))
            by_distance = (q + position_bias(call)[:, None]) @ ops.transpose(r, (0, 1, 3, 2))
            scores = (content + chunks.by_key(by_distance, heads)) * (1 / math.sqrt(depth))
            mixed = ops.softmax(ops.where(chunks.visible, ops.cast(scores), ops.lowest)) @ v
            return output(call, chunks.join(ops.transpose(mixed, (0, 2, 1, 3)), heads * depth))

        return forward


def _sinusoids(count: int, size: int) -> Array:
    """Row `d` encodes the distance `d`: sines, then cosines."""
    angles = np.arange(count)[:, None] * 10_000.0 ** (-np.arange(0, size, 2) / size)
    return np.concatenate([np.sin(angles), np.cos(angles)], 1)[:, :size]


class _Chunks:
    """Cuts time into chunks of queries, each with only the keys that it can reach, so that cost is linear in time."""

    def __init__(self, ops: Ops, time: Timeline, window: int, filled: Tensor) -> None:
        self.ops, self.time, self.window = ops, time, window
        longest = max(window, 16)
        self.whole = isinstance(time.steps, int) and time.steps <= 2 * longest
        self.size: int = time.steps if self.whole else longest
        self.span = window + self.size
        if not self.whole:
            starts = ops.arange((time.steps + self.size - 1) // self.size)[:, None] * self.size
            last = ops.asarray(time.steps - 1, "int")
            # Places past the end repeat the last one; `join` drops what they give.
            self._queries = ops.minimum(starts + ops.arange(self.size), last)
            self._keys = ops.minimum(starts + ops.arange(self.span), last + window)
        distance = ops.arange(self.size)[:, None] + window - ops.arange(self.span)
        near = (distance >= 0) & (distance <= window)
        self._lookup = ops.arange(self.size)[:, None] * (window + 1) + ops.where(near, distance, 0)
        episodes = time.episodes(window)
        same = self.queries(episodes[:, window:])[:, :, None] == self.keys(episodes)[:, None, :]
        self.visible = (near & same & self.keys(filled)[:, None, :])[:, None]

    def queries(self, x: Tensor) -> Tensor:
        """`[B, T, ...]` as `[B * chunks, size, ...]`."""
        return x if self.whole else self._cut(x, self._queries, self.size)

    def keys(self, x: Tensor) -> Tensor:
        """A window `[B, W + T, ...]` as `[B * chunks, span, ...]`."""
        return x if self.whole else self._cut(x, self._keys, self.span)

    def _cut(self, x: Tensor, places: Tensor, count: int) -> Tensor:
        return self.ops.reshape(self.ops.take(x, places, axis=1), (-1, count, *x.shape[2:]))

    def by_key(self, scores: Tensor, heads: int) -> Tensor:
        """Scores `[.., heads, size, distance]` as `[.., heads, size, span]`."""
        flat = self.ops.reshape(scores, (-1, heads, self.size * (self.window + 1)))
        return self.ops.take(flat, self._lookup, axis=2)

    def join(self, x: Tensor, width: int) -> Tensor:
        """The inverse of `queries`, with the trailing axes merged."""
        if self.whole:
            return self.ops.reshape(x, (-1, self.size, width))
        return self.ops.reshape(x, (self.time.batch, -1, width))[:, : self.time.steps]
