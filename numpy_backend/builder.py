"""Plan to NumPy model: the referee in float64, and the fastest way to act on a few observations."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from twinrl.core.errors import RunError
from twinrl.core.execution.compiling import compile
from twinrl.core.execution.pickling import pickled_as
from twinrl.core.execution.runtime import BuiltModel, ModelFunction, Runtime, float_type, parse_device
from twinrl.core.graph.call import BoundLayers
from twinrl.core.graph.primitives import Native
from twinrl.core.model.inputs import Inputs
from twinrl.core.model.plan import Plan
from twinrl.core.model.spec import SpecSource
from twinrl.core.ops import Array
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.arguments import flag
from twinrl.numpy_backend.compiling import numpy_compiler
from twinrl.numpy_backend.layers import ArrayLayers
from twinrl.numpy_backend.ops import NumpyOps


@pickled_as("numpy.Runtime")
class NumpyRuntime(Runtime):
    name = "numpy"

    def __init__(self, plan: Plan, dtype: str) -> None:
        for primitive in plan.primitives.values():
            if isinstance(primitive, Native):
                primitive.make(self.name)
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
        return {"plan": self.plan, "dtype": self.dtype, "weights": self.weights, "metadata": self.metadata}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        dtype = state["ops"].dtype if "ops" in state else state["dtype"]  # Release 1.0 stored the `ops`.
        self._hold(state["plan"], dtype, state["weights"], state["metadata"])

    def get_weights(self) -> dict[str, Array]:
        return {name: array.copy() for name, array in self.weights.items()}

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        for name, array in weights.items():
            self.weights[name][...] = array

    def predict(self, inputs: Inputs, with_value: bool = True) -> dict[str, Any]:
        return self.plan.forward(self.ops, self.layers, inputs, with_value=with_value)

    def compile(self, function: ModelFunction) -> Callable[[Inputs], dict[str, Any]]:
        return compile(
            lambda ops, weights, inputs: function(ops, BoundLayers(ops, weights), dict(inputs)),
            numpy_compiler(self.dtype, self.weights),
        )


@pickled_as("numpy.Model")
class NumpyModel(BuiltModel):
    """A model that needs no framework. It has no gradients."""

    def __init__(self, plan: Plan, dtype: str) -> None:
        self.plan, self.twinrl_runtime = plan, NumpyRuntime(plan, dtype)

    def __call__(
        self,
        obs: Any,
        training: bool | None = None,
        action_mask: Any = None,
        noise: Any = None,
        **memory: Any,
    ) -> dict[str, Any]:
        runtime = self.twinrl_runtime
        inputs = self.plan.gather(runtime.ops, obs, action_mask=action_mask, noise=noise, **memory)
        return self.plan.forward(runtime.ops, runtime.layers, inputs, flag("training", training))


def start(device: Any = "auto") -> None:
    """Prepare a process of twinrl's own for work on `device`. NumPy needs nothing."""


def from_plan(
    plan: Plan, weights: Mapping[str, Array], dtype: Any = "float32", device: Any = None
) -> NumpyModel:
    if parse_device(device)[0] == "gpu":
        raise RunError(f"device {device}: the numpy backend runs on the CPU only. Use torch or tf.")
    model = NumpyModel(plan, float_type(dtype))
    model.twinrl_runtime.set_weights(weights)
    return model


def build(
    spec: SpecSource,
    observation_space: Space,
    action_space: Space,
    *,
    seed: int | None = 0,
    dtype: Any = "float32",
    device: Any = None,
) -> NumpyModel:
    """The model that `spec` describes, in evaluation mode."""
    plan = Plan(spec, observation_space, action_space)
    return from_plan(plan, plan.initial_weights(seed, float_type(dtype)), dtype, device)
