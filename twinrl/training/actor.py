"""Run a network's models for a few rows at a time, with the learner's present weights."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from twinrl.core.errors import RunError, SpecError
from twinrl.core.learning.learner import Arrays, Learner, Query, Tensors
from twinrl.core.learning.network import Bound, Models, Network
from twinrl.core.networks import leaves
from twinrl.core.networks.call import BoundLayers
from twinrl.core.networks.plan import Plan
from twinrl.core.ops import Array
from twinrl.numpy_backend.ops import NumpyOps

Decide: TypeAlias = Callable[[Models, Tensors], Tensors]
"""A pure function `(models, inputs) -> outputs`."""

# Up to about here a framework's cost for each call outweighs its faster kernels.
_NUMPY_PRODUCTS = 4_000_000


class Actor:
    """Uses NumPy where that is faster, on a copy of the weights; elsewhere it asks the learner."""

    def __init__(self, network: Network, learner: Learner, rows: int, act_on: str = "auto") -> None:
        self._network, self._learner = network, learner
        self._queries: dict[Decide, Query] = {}
        plans = [model.plan for model in network.models.values()]
        native = [name for plan in plans for name in plan.native]
        if native and act_on == "numpy":
            raise SpecError(f"act_on: {native[0]} is a native piece, which NumPy cannot run.")
        small = not native and rows * sum(map(_products, plans)) <= _NUMPY_PRODUCTS
        self.in_numpy = act_on == "numpy" or (act_on == "auto" and small)
        self.vectors = network.vectors if self.in_numpy else ()
        """What a run of updates must fetch for `refresh`."""
        if self.in_numpy:
            ops, self._copies = NumpyOps(learner.ops.dtype), learner.read(self.vectors)
            self._models = {
                part: Bound(ops, network.models[part].plan, BoundLayers(ops, weights))
                for part, weights in network.weights(ops, self._copies).items()
            }

    def refresh(self, vectors: Arrays) -> None:
        """Take whichever of the network's vectors are among `vectors`."""
        for name in self.vectors:
            if name in vectors:
                self._copies[name][:] = vectors[name]

    def __call__(self, decide: Decide, inputs: Arrays) -> dict[str, Array]:
        if self.in_numpy:
            return dict(decide(self._models, inputs))
        if decide not in self._queries:
            network, ops = self._network, self._learner.ops
            self._queries[decide] = lambda state, tensors: decide(network.bind(ops, state), tensors)
        outputs = self._learner.query(self._queries[decide], inputs)
        if any(x.dtype.kind == "f" and np.isnan(x).any() for x in outputs.values()):
            raise RunError(
                "the model gave a NaN. An observation is outside its space or names no route, "
                "or the weights have diverged."
            )
        return outputs


def _products(plan: Plan) -> int:
    """About how many multiplications one row takes."""
    total = 0
    for leaf in plan.leaves.values():
        size = sum(parameter.size for parameter in leaf.parameters.values())
        if isinstance(leaf, leaves.Conv):
            size *= leaf.image[0] * leaf.image[1] // (leaf.stride[0] * leaf.stride[1])
        total += 0 if isinstance(leaf, leaves.Embedding) else size
    return total


def flat_outputs(outputs: dict[str, Any]) -> dict[str, Any]:
    """A model's outputs, with its memory under the names that the next call takes it by."""
    for key, part in outputs.pop("state", {}).items():
        outputs[f"state.{key}"] = part
    return outputs
