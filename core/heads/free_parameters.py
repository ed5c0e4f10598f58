"""The parameters of a distribution that are weights of the model, such as a Gaussian's `log_std`."""

import math
from typing import NamedTuple

from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.factors import Factors
from twinrl.core.graph.primitives import Weight
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Tensor


class _Parameter(NamedTuple):
    """A parameter of the distribution: its number of columns, and its weight unless the network computes it."""

    size: int
    weight: Weight | None


def build_free_parameters(scope: Scope, factors: Factors) -> Forward:
    """Declare a weight for each free parameter, and return `insert(call, computed)`.

    That gives `dist_inputs`: the network's columns `computed [N, ...]`, with each free parameter in its place.
    """
    parameters = []
    for factor in factors.factors:
        for name, shape in factor.shapes.items():
            size = math.prod(shape)
            weight = None
            if name in factor.free:
                weight = scope.child(*factor.path).weight(name, (size,), factor.free[name])
            parameters.append(_Parameter(size, weight))
    computed_sizes = factors.computed_sizes
    if len(computed_sizes) == len(parameters):
        return lambda call, computed: computed

    def insert(call: Call, computed: Tensor) -> Tensor:
        ops = call.ops
        computed_columns = iter(ops.split(computed, computed_sizes) if computed_sizes else ())
        rows = ops.shape(computed)[0]
        columns: list[Tensor] = []
        for size, weight in parameters:
            if weight is None:
                columns.append(next(computed_columns))
            else:
                columns.append(ops.broadcast_to(weight(call), (rows, size)))
        return ops.concat(columns)

    return insert
