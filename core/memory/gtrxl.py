"""The gated Transformer-XL (Parisotto et al., 2020), with relative positions (Dai et al., 2019).

In shapes, `W` is the `window`, and `chunk` and `span` are the numbers of queries and of keys in one chunk of time.
"""

import math
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from twinrl.core.graph.call import Call
from twinrl.core.graph.initializers import Init, Initializer
from twinrl.core.graph.memory import MEMORIES, LayerCount, Memory, MemoryForward
from twinrl.core.graph.scope import Scope
from twinrl.core.graph.timeline import Timeline
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.core.specs.options import Number, Positive, Size

_MIN_CHUNK = 16


@MEMORIES.register("gtrxl")
class Gtrxl(Memory):
    """A gated transformer, in which a step attends to itself and to the `window` steps before it in its episode."""

    size: Size = 64
    layers: LayerCount = 1
    heads: Size = 1
    head_size: Size | None = None
    """Left out, it is `size / heads`."""
    mlp_size: Size | None = None
    """Left out, it is `size`."""
    window: Annotated[Size, Field(le=10_000)] = 16
    gate_bias: Number = 2.0
    """A higher one keeps each gate nearer to the identity at first."""
    init: Init = Initializer(type="glorot_uniform")
    norm_epsilon: Positive = 1e-5
    zero_padding: bool = False
    """Whether a step also attends to the part of its window that lies before its episode, as inputs of zeros."""

    @model_validator(mode="after")
    def _heads_divide_size(self) -> Self:
        if self.head_size is None and self.size % self.heads:
            raise ValueError(
                f"{self.heads} heads do not divide a size of {self.size}. Change one, or set head_size."
            )
        return self

    def build_sequences(self, scope: Scope, inputs: int) -> MemoryForward:
        window = self.window
        # The state holds each layer's last inputs, and a 1 for each of those slots that is in use.
        steps_key = scope.state("steps", (self.layers, window, self.size))
        filled_key = scope.state("filled", (window,))
        embed = scope.dense("input", inputs, self.size, self.init)
        blocks = [_Block(scope.child("layers", index), self) for index in range(self.layers)]

        def forward(call: Call, x: Tensor, timeline: Timeline) -> Tensor:
            ops = call.ops
            x = embed(call, x)
            new_slots = ops.zeros((timeline.batch, timeline.steps)) + 1
            filled = ops.concat([call.state[filled_key], new_slots], axis=1)
            chunks = _Chunks(ops, timeline, window, filled > 0)

            remembered = []
            for index, block in enumerate(blocks):
                with_past = ops.concat([call.state[steps_key][:, index], x], axis=1)
                remembered.append(timeline.last_steps(with_past, window))
                x = block(call, x, with_past, chunks)

            call.state[steps_key] = ops.stack(remembered, axis=1)
            call.state[filled_key] = timeline.last_steps(filled[..., None], window)[..., 0]
            return x

        return forward


class _Block:
    """One layer: attention and then an MLP. Each has a layer norm before it, and a gate in place of a residual sum."""

    def __init__(self, scope: Scope, spec: Gtrxl) -> None:
        mlp_size = spec.mlp_size or spec.size
        self.padding_shape = (1, 1, spec.size) if spec.zero_padding else None
        self.attention_norm = scope.layer_norm("attention_norm", spec.size, spec.norm_epsilon)
        self.attention = _RelativeAttention(scope.child("attention"), spec)
        self.attention_gate = _GruGate(scope.child("attention_gate"), spec)
        self.mlp_norm = scope.layer_norm("mlp_norm", spec.size, spec.norm_epsilon)
        self.mlp_in = scope.dense("mlp_in", spec.size, mlp_size, spec.init)
        self.mlp_out = scope.dense("mlp_out", mlp_size, spec.size, spec.init)
        self.mlp_gate = _GruGate(scope.child("mlp_gate"), spec)

    def __call__(self, call: Call, x: Tensor, with_past: Tensor, chunks: "_Chunks") -> Tensor:
        """Return `[B, T, size]` for `x [B, T, size]`. `with_past [B, W + T, size]` has the remembered steps too."""
        relu = call.ops.relu
        padding = None
        if self.padding_shape:
            padding = self.attention_norm(call, call.ops.zeros(self.padding_shape))
        attended = self.attention(call, self.attention_norm(call, with_past), chunks, padding)
        x = self.attention_gate(call, x, relu(attended))
        hidden = relu(self.mlp_in(call, self.mlp_norm(call, x)))
        return self.mlp_gate(call, x, relu(self.mlp_out(call, hidden)))


class _GruGate:
    """Merges a sublayer's output `y` into the residual stream `x`, as a GRU merges an input into its state."""

    def __init__(self, scope: Scope, spec: Gtrxl) -> None:
        self.size = size = spec.size
        self.from_y = scope.dense("y", size, 3 * size, spec.init, bias=False)
        self.from_x = scope.dense("x", size, 2 * size, spec.init, bias=False)
        self.from_reset_x = scope.dense("reset_x", size, size, spec.init, bias=False)
        self.bias = scope.weight("bias", (size,), spec.gate_bias)

    def __call__(self, call: Call, x: Tensor, y: Tensor) -> Tensor:
        ops = call.ops
        y_reset, y_update, y_new = ops.split(self.from_y(call, y), [self.size] * 3)
        x_reset, x_update = ops.split(self.from_x(call, x), [self.size] * 2)
        reset = ops.sigmoid(y_reset + x_reset)
        candidate = ops.tanh(y_new + self.from_reset_x(call, reset * x))
        update = ops.sigmoid(y_update + x_update - self.bias(call))
        return x + update * (candidate - x)


class _RelativeAttention:
    """Multi-head attention that scores a key by its content and by its distance from the query."""

    def __init__(self, scope: Scope, spec: Gtrxl) -> None:
        self.window = spec.window
        self.heads = spec.heads
        self.head_size = spec.head_size or spec.size // spec.heads
        width = self.heads * self.head_size
        self.query = scope.dense("query", spec.size, width, spec.init, bias=False)
        self.key = scope.dense("key", spec.size, width, spec.init, bias=False)
        self.value = scope.dense("value", spec.size, width, spec.init, bias=False)
        self.position = scope.dense("position", spec.size, width, spec.init, bias=False)
        self.content_bias = scope.weight("content_bias", (self.heads, self.head_size))
        self.position_bias = scope.weight("position_bias", (self.heads, self.head_size))
        self.output = scope.dense("output", width, spec.size, spec.init)
        scope.declarations.check_size()  # The table below is allocated now, and grows with the size.
        self.distance_codes = _sinusoids(spec.window + 1, spec.size)

    def __call__(self, call: Call, with_past: Tensor, chunks: "_Chunks", padding: Tensor | None) -> Tensor:
        """Return `[B, T, size]` for `with_past [B, W + T, size]`.

        `padding [1, 1, size]` stands for each step before the episode's start. With None, those are masked.
        """
        ops = call.ops
        current = with_past[:, self.window :]
        queries = self._split_heads(ops, chunks.queries(self.query(call, current)), chunks.size)
        keys = self._split_heads(ops, chunks.keys(self.key(call, with_past)), chunks.span)
        values = self._split_heads(ops, chunks.keys(self.value(call, with_past)), chunks.span)
        positions = self.position(call, ops.asarray(self.distance_codes))
        positions = self._split_heads(ops, positions, self.window + 1)

        content_queries = queries + self.content_bias(call)[:, None]
        by_content = content_queries @ ops.transpose(keys, (0, 1, 3, 2))
        if padding is not None:
            padding_key = self._split_heads(ops, self.key(call, padding), 1)
            by_padding = ops.sum(content_queries * padding_key, axis=-1)[..., None]
            by_content = ops.where(chunks.visible, by_content, by_padding)
        by_distance = (queries + self.position_bias(call)[:, None]) @ ops.transpose(positions, (0, 1, 3, 2))
        scores = by_content + chunks.distances_to_keys(by_distance, self.heads)
        scores = scores * (1 / math.sqrt(self.head_size))
        is_attended = chunks.visible if padding is None else chunks.in_window
        weights = ops.softmax(ops.where(is_attended, ops.cast(scores), ops.lowest))

        if padding is None:
            attended = weights @ values
        else:
            padding_value = self._split_heads(ops, self.value(call, padding), 1)
            padding_weight = ops.sum(ops.where(chunks.visible, 0.0, weights), axis=-1)[..., None]
            attended = ops.where(chunks.visible, weights, 0.0) @ values + padding_weight * padding_value
        attended = ops.transpose(attended, (0, 2, 1, 3))
        return self.output(call, chunks.join(attended, self.heads * self.head_size))

    def _split_heads(self, ops: Ops, x: Tensor, length: int) -> Tensor:
        """Return `x [..., length, heads * head_size]` as `[rows, heads, length, head_size]`."""
        x = ops.reshape(x, (-1, length, self.heads, self.head_size))
        return ops.transpose(x, (0, 2, 1, 3))


def _sinusoids(count: int, size: int) -> Array:
    """Return `[count, size]`, in which row `d` encodes the distance `d`: sines, then cosines."""
    frequencies = 10_000.0 ** (-np.arange(0, size, 2) / size)
    angles = np.arange(count)[:, None] * frequencies
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1)[:, :size]


class _Chunks:
    """Cuts time into chunks of queries, each with only the keys that it can reach, so that cost is linear in time.

    Attributes:
        size: The number of queries in a chunk.
        span: The number of keys in a chunk: the `W` steps before its queries, then those steps themselves.
        in_window: Booleans `[size, span]`: whether each key is within each query's window.
        visible: Booleans `[B * chunks, 1, size, span]`: whether it is also a step of the query's episode.
    """

    def __init__(self, ops: Ops, timeline: Timeline, window: int, filled: Tensor) -> None:
        """`filled [B, W + T]` is false for the slots of the state that hold no step."""
        self._ops = ops
        self._timeline = timeline
        self._window = window
        steps = timeline.steps
        chunk_size = max(window, _MIN_CHUNK)
        self._is_one_chunk = isinstance(steps, int) and steps <= 2 * chunk_size
        self.size: int = steps if self._is_one_chunk else chunk_size
        self.span = window + self.size

        if not self._is_one_chunk:
            chunk_count = (steps + self.size - 1) // self.size
            chunk_starts = ops.arange(chunk_count)[:, None] * self.size
            last_step = ops.asarray(steps - 1, "int")
            # Positions past the end repeat the last one, and `join` drops what they give.
            self._query_steps = ops.minimum(chunk_starts + ops.arange(self.size), last_step)
            self._key_steps = ops.minimum(chunk_starts + ops.arange(self.span), last_step + window)

        query_index = ops.arange(self.size)[:, None]
        distance = query_index + window - ops.arange(self.span)
        self.in_window = in_window = (distance >= 0) & (distance <= window)
        self._distance_index = query_index * (window + 1) + ops.where(in_window, distance, 0)

        episodes = timeline.episode_numbers(window)
        same_episode = self.queries(episodes[:, window:])[:, :, None] == self.keys(episodes)[:, None, :]
        visible = in_window & same_episode & self.keys(filled)[:, None, :]
        self.visible = visible[:, None]

    def queries(self, x: Tensor) -> Tensor:
        """Return `x [B, T, ...]` as `[B * chunks, size, ...]`."""
        return x if self._is_one_chunk else self._cut(x, self._query_steps, self.size)

    def keys(self, x: Tensor) -> Tensor:
        """Return `x [B, W + T, ...]` as `[B * chunks, span, ...]`."""
        return x if self._is_one_chunk else self._cut(x, self._key_steps, self.span)

    def _cut(self, x: Tensor, steps: Tensor, length: int) -> Tensor:
        chunks = self._ops.take(x, steps, axis=1)
        return self._ops.reshape(chunks, (-1, length, *x.shape[2:]))

    def distances_to_keys(self, scores: Tensor, heads: int) -> Tensor:
        """Return scores by distance, `[rows, heads, size, W + 1]`, as scores by key, `[rows, heads, size, span]`."""
        flat = self._ops.reshape(scores, (-1, heads, self.size * (self._window + 1)))
        return self._ops.take(flat, self._distance_index, axis=2)

    def join(self, x: Tensor, width: int) -> Tensor:
        """Return `x [B * chunks, size, ...]` as `[B, T, width]`: the inverse of `queries`."""
        if self._is_one_chunk:
            return self._ops.reshape(x, (-1, self.size, width))
        padded = self._ops.reshape(x, (self._timeline.batch, -1, width))
        return padded[:, : self._timeline.steps]
