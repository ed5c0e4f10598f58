"""The normalising layers."""

import math
from typing import NamedTuple

from twinrl.core.errors import SpecError
from twinrl.core.graph import primitives
from twinrl.core.graph.call import Call
from twinrl.core.graph.layer import LAYERS, BuiltLayer, Layer
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Ops, Shape, Tensor
from twinrl.core.specs.options import Fraction, Positive, Size


@LAYERS.register("layer_norm")
class LayerNorm(Layer):
    """Normalises over the last axis: the features, or each pixel's channels."""

    epsilon: Positive = 1e-5

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        return scope.add(primitives.LayerNorm(shape[-1], self.epsilon), shape), shape


@LAYERS.register("rms_norm")
class RmsNorm(Layer):
    """Divides by the root mean square of the last axis. It has a scale, and no offset."""

    epsilon: Positive = 1e-5

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        return scope.add(primitives.RmsNorm(shape, self.epsilon), shape), shape


@LAYERS.register("group_norm")
class GroupNorm(Layer):
    """Splits the features or channels into `groups`, and normalises each group over all of a row's positions."""

    groups: Size = 1
    epsilon: Positive = 1e-5

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        if shape[-1] % self.groups:
            raise SpecError(f"{self.groups} groups do not divide the {shape[-1]} channels that reach it.")
        if math.prod(shape) == self.groups:
            raise SpecError("each group would hold one value, which normalises to 0. Use fewer groups.")
        return scope.add(primitives.GroupNorm(shape, self.groups, self.epsilon), shape), shape


@LAYERS.register("batch_norm")
class BatchNorm(Layer):
    """Normalises each feature or channel over the batch, leaving padding out.

    `momentum` is the new batch's weight in the running statistics. The running variance is the biased one.
    """

    epsilon: Positive = 1e-5
    momentum: Fraction = 0.1

    def build(self, scope: Scope, shape: Shape) -> BuiltLayer:
        channels = shape[-1]
        pixels = math.prod(shape[:-1])
        norm = scope.add(primitives.BatchNorm(channels, self.epsilon, self.momentum), shape)

        def forward(call: Call, x: Tensor) -> Tensor:
            ops = call.ops
            moments = None
            if call.trains(norm.path) and not norm.frozen:
                batch = _batch_statistics(ops, ops.reshape(x, (-1, pixels, channels)), call.valid)
                rate = call.layers.next_momentum(norm) * batch.has_rows
                for key, value in (("mean", batch.mean), ("variance", batch.variance)):
                    running = call.layers.read(norm, key)
                    call.layers.assign(norm, key, running + rate * (value - running))
                moments = (batch.mean, batch.variance)
            normalised = norm(call, ops.reshape(x, (-1, channels)), moments)
            return ops.reshape(normalised, (-1, *shape))

        return forward, shape


class _BatchStatistics(NamedTuple):
    """`mean` and `variance` are `[channels]`. `has_rows` is 0 if the whole batch is padding, and else 1."""

    mean: Tensor
    variance: Tensor
    has_rows: Tensor | float


def _batch_statistics(ops: Ops, x: Tensor, valid: Tensor | None) -> _BatchStatistics:
    """Return the statistics of `x [N, pixels, channels]` over the rows that are `valid [N]`."""
    if valid is None:
        mean = ops.mean(x, axis=(0, 1))
        variance = ops.mean((x - mean) * (x - mean), axis=(0, 1))
        return _BatchStatistics(mean, variance, 1.0)
    is_valid = ops.cast(valid)
    count = ops.sum(is_valid)
    row_weights = (is_valid / ops.maximum(count, 1.0))[:, None]
    mean = ops.sum(ops.mean(x, axis=1) * row_weights, axis=0)
    variance = ops.sum(ops.mean((x - mean) * (x - mean), axis=1) * row_weights, axis=0)
    return _BatchStatistics(mean, variance, ops.minimum(count, 1.0))
