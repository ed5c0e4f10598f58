"""A plan as a NumPy model: the reference for the other backends, and the fastest way to act on a few rows."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from twinrl.core.execution.compiling import compile
from twinrl.core.execution.pickling import MODEL_FORMAT, pickled_as
from twinrl.core.execution.runtime import (
    BuiltModel,
    ModelFunction,
    Outputs,
    Runtime,
)
from twinrl.core.graph.call import BoundLayers
from twinrl.core.graph.primitives import Native
from twinrl.core.model.inputs import Inputs
from twinrl.core.model.plan import Plan
from twinrl.core.model.summary import Summary
from twinrl.core.ops import Array, Tensor
from twinrl.core.specs.arguments import flag
from twinrl.migrations.models import upgrade_state
from twinrl.numpy_backend.compiling import numpy_compiler
from twinrl.numpy_backend.layers import ArrayLayers
from twinrl.numpy_backend.ops import NumpyOps


@pickled_as("numpy.Runtime")
class NumpyRuntime(Runtime):
    name = "numpy"

    def __init__(self, plan: Plan, dtype: str) -> None:
        for primitive in plan.primitives.values():
            if isinstance(primitive, Native):
                primitive.make(self.name)  # Raises, since no native piece is written in NumPy.
        weights = {name: np.zeros(parameter.shape, dtype) for name, parameter in plan.parameters.items()}
        self._hold(plan, dtype, weights, metadata={})

    def _hold(self, plan: Plan, dtype: str, weights: dict[str, Array], metadata: dict[str, Any]) -> None:
        self.plan = plan
        self.ops = NumpyOps(dtype)
        self.device = "cpu"
        self.metadata = metadata
        self.weights = weights
        self.layers = ArrayLayers(self.ops, weights)

    def __getstate__(self) -> dict[str, Any]:
        state = {"plan": self.plan, "dtype": self.dtype, "weights": self.weights, "metadata": self.metadata}
        return state | {"format_version": MODEL_FORMAT}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        state = upgrade_state(state)
        self._hold(state["plan"], state["dtype"], state["weights"], state["metadata"])

    def get_weights(self) -> dict[str, Array]:
        return {name: array.copy() for name, array in self.weights.items()}

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        for name, array in weights.items():
            self.weights[name][...] = array

    def weight_tensors(self) -> dict[str, Tensor]:
        return dict(self.weights)

    def predict(self, inputs: Inputs, with_value: bool = True) -> Outputs:
        return self.plan.forward(self.ops, self.layers, inputs, with_value=with_value)

    def compile(self, function: ModelFunction) -> Callable[[Inputs], Outputs]:
        return compile(
            lambda ops, weights, inputs: function(ops, BoundLayers(ops, weights), dict(inputs)),
            numpy_compiler(self.dtype, self.weights),
        )


@pickled_as("numpy.Model")
class NumpyModel(BuiltModel):
    """A model that needs no framework. It has no gradients."""

    def __init__(self, plan: Plan, dtype: str) -> None:
        self.plan = plan
        self.twinrl_runtime = NumpyRuntime(plan, dtype)

    def __repr__(self) -> str:
        return repr(Summary(self.plan))

    def __call__(
        self,
        obs: Any,
        training: bool | None = None,
        action_mask: Any = None,
        noise: Any = None,
        **memory: Any,
    ) -> Outputs:
        """Run the model on a batch, and return its outputs by name.

        Args:
            obs: Nested as the space is, with the leading axes `[B]`, or `[B, T]` if the model has memory.
            training: Whether to run in training mode. The default is evaluation mode.
            action_mask: True for each allowed action, `[B, A]` or `[B, T, A]`.
            noise: The random draws of training mode: a NumPy generator, or what `twinrl.draw_noise` gives.
            memory: Any of `state`, `episode_start`, `lengths`, `prev_action` and `prev_reward`; and the
                head's further inputs, such as a critic's `action`.
        """
        runtime = self.twinrl_runtime
        inputs = self.plan.gather(runtime.ops, obs, action_mask=action_mask, noise=noise, **memory)
        return self.plan.forward(runtime.ops, runtime.layers, inputs, flag("training", training))
