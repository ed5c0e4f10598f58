"""What twinrl needs from a native model, whichever backend built it."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias

import numpy as np

from twinrl.core.errors import InputError
from twinrl.core.graph.call import BoundLayers
from twinrl.core.graph.primitives import Layers
from twinrl.core.model.inputs import Inputs
from twinrl.core.model.plan import Plan
from twinrl.core.model.spec import ModelSpec
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.core.spaces.tree import Space

TAKES_MASK = "takes_action_mask"
"""The key of a model's metadata which says that it was trained with masks from outside the observation."""

BackendName: TypeAlias = Literal[
    "torch", "tf", "jax", "numpy", "pytorch", "pt", "tensorflow", "tf2", "keras", "flax", "np"
]
"""What a type checker accepts as a backend. When the program runs, letter case does not matter either."""
DTypeLike: TypeAlias = object
"""A float type: its name, or NumPy's or a framework's own object for it."""
DeviceLike: TypeAlias = object
"""A device: `cpu`, `gpu`, `gpu:N`, `auto`, a framework's own name or object for it, or None for the CPU."""
Outputs: TypeAlias = dict[str, Any]
"""A model's tensors by name. With memory, the entry `state` is a further dict of tensors."""
ModelFunction: TypeAlias = Callable[[Ops, Layers, Inputs], Outputs]
"""`function(ops, layers, inputs)`: a pure function of a model's layers, such as its forward pass."""
ModelLoss: TypeAlias = Callable[["BuiltModel"], tuple[Tensor, Mapping[str, Tensor]]]
"""`loss(model)`: a scalar, and any other results by name. It may be traced, so it reads no values."""


class Runtime(ABC):
    """twinrl's handle on one native model: its weights in canonical form, and the ways to run it."""

    name: ClassVar[BackendName]
    plan: Plan
    ops: Ops
    layers: Layers
    """The native layers."""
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
        """Return a copy of each weight, by canonical name."""

    @abstractmethod
    def set_weights(self, weights: Mapping[str, Array]) -> None:
        """Assign any of the weights. Names and shapes are already checked."""

    @abstractmethod
    def weight_tensors(self) -> dict[str, Tensor]:
        """Return each weight as a tensor in canonical form, through which `gradients` reaches the native one."""

    @abstractmethod
    def predict(self, inputs: Inputs, with_value: bool = True) -> Outputs:
        """Return the outputs in evaluation mode, as fast as this backend can: NumPy in, NumPy out.

        Args:
            inputs: A batch, as `Plan.gather` gives it.
            with_value: False lets the model skip its value, which acting does not need.
        """

    @abstractmethod
    def compile(self, function: ModelFunction) -> Callable[[Inputs], Outputs]:
        """Return `function` over this model's present weights, for many small calls: NumPy in, NumPy out.

        It may answer a wrong value with NaN, in place of an error.
        """

    def refuse_edits(self) -> None:  # noqa: B027  NumPy's layers have no settings.
        """Refuse a model whose native layers have other settings than its spec, before the spec stands in for them."""

    def explain(self, inputs: Inputs) -> None:
        """Run eagerly, which raises for the wrong value that a graph answered with NaN."""
        with self.exact():
            tensors = {name: self.ops.tensor(x) for name, x in inputs.items()}
            self.plan.forward(self.ops, self.layers, tensors)

    def explain_nans(self, inputs: Inputs, outputs: Outputs) -> None:
        """Call `explain` if a graph's `outputs`, which are arrays, hold a NaN."""
        if any(name != "state" and np.isnan(x).any() for name, x in outputs.items()):
            self.explain(inputs)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of every weight, those of native pieces included."""
        if self.plan.native:
            return {name: array.shape for name, array in self.get_weights().items()}
        return {name: parameter.shape for name, parameter in self.plan.parameters.items()}

    def trainable(self) -> list[str]:
        """Return the names of the weights that learn, those of native pieces included."""
        return [name for name, parameter in self.plan.parameters.items() if parameter.trainable]

    def bind(self, ops: Ops, weights: Mapping[str, Tensor]) -> BoundLayers:
        """Return the functional form of this model's layers, which training and export run.

        Args:
            ops: What the layers compute with.
            weights: The tensors that take the place of the model's own, by canonical name.
        """
        return BoundLayers(ops, weights)

    def gradients(self, loss: ModelLoss) -> tuple[dict[str, Array], dict[str, Array]] | None:
        """Return the gradient of a loss for each trainable weight, in canonical form, and the loss's other results.

        The loss gets the model, or a copy whose weights are watched. On NumPy, the result is None.
        """
        return None

    def exact(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that computes on the model's device and in its float type, whatever the defaults are."""
        return contextlib.nullcontext()


class BuiltModel:
    """The type of every built model. Each is also a module of torch, Keras or Flax, or a plain callable."""

    plan: Plan

    if TYPE_CHECKING:  # The rest is the framework's own.

        def __call__(self, obs: Any, *arguments: Any, **keywords: Any) -> Outputs: ...

        def __getattr__(self, name: str) -> Any: ...

    @property
    def spec(self) -> ModelSpec:
        """The spec, with every default written out."""
        return self.plan.spec

    @property
    def observation_space(self) -> Space:
        return self.plan.observation_space

    @property
    def action_space(self) -> Space:
        return self.plan.action_space


def float_type(dtype: DTypeLike) -> str:
    """Return `float16`, `float32` or `float64` for any framework's spelling of one, and refuse all else."""
    spelling = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or str(dtype)
    name = spelling.rpartition(".")[2].lower()
    name = {"half": "float16", "double": "float64", "float": "float64"}.get(name, name)
    if name not in ("float16", "float32", "float64"):
        raise InputError(f"dtype: expected float32, float64 or float16, got {dtype!r}.")
    return name


def parse_device(device: DeviceLike) -> tuple[str, int]:
    """Return the kind of a device (`cpu`, `gpu` or `auto`) and its index, from any framework's spelling."""
    text = "cpu" if device is None else str(device).strip().lower()
    text = text.lstrip("/").removeprefix("device:").replace("cuda", "gpu")
    kind, _, index = text.partition(":")
    if kind not in ("cpu", "gpu", "auto") or not (index or "0").isdecimal():
        raise InputError(f"device: expected cpu, gpu, gpu:N, cuda:N or auto, got {device!r}.")
    return kind, int(index or 0)


def map_outputs(function: Callable[[Tensor], Any], outputs: Mapping[str, Any]) -> Outputs:
    """Return `outputs` with `function` applied to every tensor, those of the state included."""
    return {key: map_outputs(function, x) if key == "state" else function(x) for key, x in outputs.items()}
