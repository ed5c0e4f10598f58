"""Run a network's models for a few rows at a time, with the learner's present weights."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeAlias

import numpy as np

from twinrl.core.errors import RunError, SpecError
from twinrl.core.execution.compiling import compile
from twinrl.core.execution.learner import Arrays, Learner, Tensors
from twinrl.core.graph import primitives
from twinrl.core.graph.call import BoundLayers
from twinrl.core.learning.network import Bound, Models, Network
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array, Ops
from twinrl.numpy_backend.compiling import numpy_compiler
from twinrl.numpy_backend.ops import NumpyOps

Decide: TypeAlias = Callable[[Models, Tensors], Tensors]
"""A pure function `(models, inputs) -> outputs`."""

# Up to about here a framework's cost for each call outweighs its faster kernels.
_NUMPY_PRODUCTS = 4_000_000


class Actor:
    """Uses NumPy where that is faster, on a copy of the weights; elsewhere it asks the learner."""

    def __init__(self, network: Network, learner: Learner, rows: int, act_on: str = "auto") -> None:
        self._network, self._learner = network, learner
        self._programs: dict[Decide, Callable[[Arrays], dict[str, Array]]] = {}
        plans = [model.plan for model in network.models.values()]
        native = [name for plan in plans for name in plan.native]
        if native and act_on == "numpy":
            raise SpecError(f"act_on: {native[0]} is a native piece, which NumPy cannot run.")
        small = not native and rows * sum(map(_products, plans)) <= _NUMPY_PRODUCTS
        self.in_numpy = act_on == "numpy" or (act_on == "auto" and small)
        self.vectors = network.vectors if self.in_numpy else ()
        """What a run of updates must fetch for `refresh`."""
        if self.in_numpy:
            self._ops, self._copies = NumpyOps(learner.ops.dtype), learner.read(self.vectors)
            self._weights = network.weights(self._ops, self._copies)

    def refresh(self, vectors: Arrays) -> None:
        """Take whichever of the network's vectors are among `vectors`."""
        for name in self.vectors:
            if name in vectors:
                self._copies[name][:] = vectors[name]

    def __call__(self, decide: Decide, inputs: Arrays) -> dict[str, Array]:
        """The outputs as arrays. For each `decide`, the inputs must always have the same names and shapes."""
        if decide not in self._programs:
            self._programs[decide] = self._compile(decide, inputs)
        outputs = self._programs[decide](inputs)
        # A compiled model answers a wrong value with a NaN in all of its float outputs.
        for output in outputs.values():
            if output.dtype.kind == "f":
                if math.isnan(output.item(output.argmax())):  # A NaN counts as the largest.
                    self._explain(decide, inputs)
                break
        return outputs

    def _compile(self, decide: Decide, inputs: Arrays) -> Callable[[Arrays], dict[str, Array]]:
        if not self.in_numpy:
            network, ops = self._network, self._learner.ops
            return functools.partial(
                self._learner.query, lambda state, x: decide(network.bind(ops, state), x)
            )

        return compile(
            lambda ops, weights, x: decide(self._bind(ops, weights), x),
            numpy_compiler(self._ops.dtype, self._weights),
        )

    def _bind(self, ops: Ops, weights: Mapping[str, Tensors]) -> Models:
        models = self._network.models
        return {part: Bound(ops, models[part].plan, BoundLayers(ops, own)) for part, own in weights.items()}

    def _explain(self, decide: Decide, inputs: Arrays) -> NoReturn:
        """Run the models step by step, which names a wrong value."""
        network, ops = self._network, NumpyOps(self._learner.ops.dtype)
        if not any(model.plan.native for model in network.models.values()):
            with np.errstate(all="ignore"):
                decide(self._bind(ops, network.weights(ops, self._learner.read(network.vectors))), inputs)
        raise RunError("the model gave a NaN: an observation is far too large, or training has diverged.")


def _products(plan: Plan) -> int:
    """About how many multiplications one row takes."""
    total = 0
    for primitive in plan.primitives.values():
        size = sum(parameter.size for parameter in primitive.parameters.values())
        if isinstance(primitive, primitives.Conv):
            size *= primitive.image[0] * primitive.image[1] // (primitive.stride[0] * primitive.stride[1])
        total += 0 if isinstance(primitive, primitives.Embedding) else size
    return total


def flat_outputs(outputs: dict[str, Any]) -> dict[str, Any]:
    """A model's outputs, with its memory under the names that the next call takes it by."""
    for key, part in outputs.pop("state", {}).items():
        outputs[f"state.{key}"] = part
    return outputs
