"""Normalisation layers."""

import math

from twinrl.core.graph import primitives
from twinrl.core.graph.call import Call
from twinrl.core.graph.layer import LAYERS, Built, Layer
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Shape, Tensor
from twinrl.core.specs.options import Fraction, Positive


@LAYERS.register("layer_norm")
class LayerNorm(Layer):
    """Over the last axis: the features, or each pixel's channels."""

    epsilon: Positive = 1e-5

    def build(self, scope: Scope, shape: Shape) -> Built:
        return scope.add(primitives.LayerNorm(shape[-1], self.epsilon), shape), shape


@LAYERS.register("batch_norm")
class BatchNorm(Layer):
    """`momentum` is the new batch's weight. The running variance is the biased one; padding is left out."""

    epsilon: Positive = 1e-5
    momentum: Fraction = 0.1

    def build(self, scope: Scope, shape: Shape) -> Built:
        norm = scope.add(primitives.BatchNorm(shape[-1], self.epsilon, self.momentum), shape)
        places = math.prod(shape[:-1])

        def forward(call: Call, x: Tensor) -> Tensor:
            ops, moments = call.ops, None
            if call.trains(norm.path) and not norm.frozen:
                moments, seen = _moments(call, ops.reshape(x, (-1, places, norm.size)))
                for key, value in (("mean", moments[0]), ("variance", moments[1])):
                    old = call.layers.read(norm, key)
                    call.layers.assign(norm, key, old + norm.momentum * seen * (value - old))
            return ops.reshape(norm(call, ops.reshape(x, (-1, norm.size)), moments), (-1, *shape))

        return forward, shape


def _moments(call: Call, x: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The mean and variance of `x [N, places, size]` over valid rows, and 1 if there are any, else 0."""
    ops = call.ops
    if call.valid is None:
        mean = ops.mean(x, (0, 1))
        return (mean, ops.mean((x - mean) * (x - mean), (0, 1))), 1.0
    valid = ops.cast(call.valid)
    count = ops.sum(valid)
    share = (valid / ops.maximum(count, 1.0))[:, None]
    mean = ops.sum(ops.mean(x, 1) * share, 0)
    return (mean, ops.sum(ops.mean((x - mean) * (x - mean), 1) * share, 0)), ops.minimum(count, 1.0)
