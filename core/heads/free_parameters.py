"""The parameters of a distribution that a head does not compute, such as a Gaussian's free `log_std`."""

from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.factors import Factors
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Tensor


def build_free_parameters(scope: Scope, factors: Factors) -> Forward:
    """Declare a weight for each free parameter, and return `insert(call, computed)`.

    That gives `dist_inputs`: the network's columns `computed [N, ...]`, with each free parameter in its place, and
    zeros in that of each table.
    """
    weights = {
        index: scope.child(*block.path).weight(block.name, (block.size,), block.start)
        for index, block in enumerate(factors.blocks)
        if block.kind == "weight"
    }
    computed_sizes = factors.computed_sizes
    if len(computed_sizes) == len(factors.blocks):
        return lambda call, computed: computed

    def insert(call: Call, computed: Tensor) -> Tensor:
        ops = call.ops
        computed_columns = iter(ops.split(computed, computed_sizes) if computed_sizes else ())
        rows = ops.shape(computed)[0]
        columns: list[Tensor] = []
        for index, block in enumerate(factors.blocks):
            if block.is_computed:
                columns.append(next(computed_columns))
            elif index in weights:
                columns.append(ops.broadcast_to(weights[index](call), (rows, block.size)))
            else:
                columns.append(ops.zeros((rows, block.size)))
        return ops.concat(columns)

    return insert
