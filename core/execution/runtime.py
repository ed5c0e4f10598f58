"""What twinrl needs from a native model, whichever backend built it."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from twinrl.core.errors import InputError
from twinrl.core.graph.call import BoundLayers, Layers
from twinrl.core.model.inputs import Inputs
from twinrl.core.model.plan import Plan
from twinrl.core.model.spec import ModelSpec
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.core.spaces.tree import Space

TAKES_MASK = "takes_action_mask"
"""The key of a model's metadata which says that it was trained with masks from outside the observation."""


ModelFunction: TypeAlias = Callable[[Ops, Layers, Inputs], dict[str, Any]]
"""`function(ops, layers, inputs)`: a pure function of a model's layers, such as its forward pass."""


class Runtime(ABC):
    """A view of one native model."""

    name: ClassVar[str]
    plan: Plan
    ops: Ops
    layers: Layers
    device: str
    metadata: dict[str, Any]
    """JSON values that travel with the model, such as how its environment was wrapped."""

    @property
    def dtype(self) -> str:
        return self.ops.dtype

    @property
    def device_for_copies(self) -> str:
        """The model's device; or the CPU, if the user has moved it to one that twinrl does not build on."""
        return self.device

    @abstractmethod
    def get_weights(self) -> dict[str, Array]:
        """Copies, by canonical name."""

    @abstractmethod
    def set_weights(self, weights: Mapping[str, Array]) -> None:
        """Assign any of the weights. Names and shapes are already checked."""

    @abstractmethod
    def predict(self, inputs: Inputs, with_value: bool = True) -> dict[str, Any]:
        """The outputs in evaluation mode, as fast as this backend can: NumPy in, NumPy out."""

    @abstractmethod
    def compile(self, function: ModelFunction) -> Callable[[Inputs], dict[str, Any]]:
        """Return `function` over this model's present weights, for many small calls: NumPy in, NumPy out.

        It may answer a wrong value with NaN, in place of an error.
        """

    def explain(self, inputs: Inputs) -> None:
        """Run eagerly, which raises for the wrong value that a graph answered with NaN."""
        with self.exact():
            self.plan.forward(self.ops, self.layers, {name: self.ops.tensor(x) for name, x in inputs.items()})

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every weight, those of native pieces included."""
        if self.plan.native:
            return {name: array.shape for name, array in self.get_weights().items()}
        return {name: parameter.shape for name, parameter in self.plan.parameters.items()}

    def trainable(self) -> list[str]:
        """The names of the weights that learn, those of native pieces included."""
        return [name for name, parameter in self.plan.parameters.items() if parameter.trainable]

    def bind(self, ops: Ops, weights: Mapping[str, Tensor]) -> BoundLayers:
        """This model's layers as pure functions of other weights, which compute with `ops`."""
        return BoundLayers(ops, weights)

    def gradients(self, loss: Callable[[], Tensor]) -> dict[str, Array] | None:
        """Of `loss()` for each trainable weight, in canonical form. None on a backend that has no gradients."""
        return None

    def exact(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which work runs on the model's device in its float type, whatever the framework's defaults."""
        return contextlib.nullcontext()


class BuiltModel:
    """What a built model has on every backend, beside its framework's own members."""

    plan: Plan

    if TYPE_CHECKING:  # The rest is the framework's own.

        def __call__(self, obs: Any, *arguments: Any, **keywords: Any) -> dict[str, Any]: ...

        def __getattr__(self, name: str) -> Any: ...

    @property
    def spec(self) -> ModelSpec:
        """Fully resolved: every default is written out."""
        return self.plan.spec

    @property
    def observation_space(self) -> Space:
        return self.plan.observation_space

    @property
    def action_space(self) -> Space:
        return self.plan.action_space


def float_type(dtype: Any) -> str:
    """The name of a NumPy, torch or TensorFlow float type that a model can be built in."""
    name = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or str(dtype).rpartition(".")[2]
    name = {"half": "float16", "double": "float64", "float": "float64"}.get(name.lower(), name.lower())
    if name not in ("float16", "float32", "float64"):
        raise InputError(f"dtype: expected float32, float64 or float16, got {dtype!r}.")
    return name


def parse_device(device: Any) -> tuple[str, int]:
    """`("cpu" | "gpu" | "auto", index)`, from a name as either framework spells it."""
    text = "cpu" if device is None else str(device).strip().lower().lstrip("/").removeprefix("device:")
    kind, _, index = text.replace("cuda", "gpu").partition(":")
    if kind not in ("cpu", "gpu", "auto") or not (index or "0").isdecimal():
        raise InputError(f"device: expected cpu, gpu, gpu:N, cuda:N or auto, got {device!r}.")
    return kind, int(index or 0)


def map_outputs(function: Callable[[Tensor], Any], outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `function` to every tensor of a model's outputs, the state's included."""
    return {key: map_outputs(function, x) if key == "state" else function(x) for key, x in outputs.items()}
