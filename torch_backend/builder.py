"""Plan to `torch.nn.Module`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from twinrl.core.arguments import flag
from twinrl.core.errors import RunError
from twinrl.core.networks import leaves
from twinrl.core.networks.call import BoundLayers
from twinrl.core.networks.inputs import Inputs
from twinrl.core.networks.plan import Plan
from twinrl.core.ops import Array, Tensor
from twinrl.core.runtime import NativeModel, Runtime, float_type, map_outputs, parse_device
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.model import SpecSource
from twinrl.torch_backend.layers import (
    MODULES,
    ModuleLayers,
    Slot,
    TensorLayers,
    module_at,
    module_path,
    native_tensors,
)
from twinrl.torch_backend.ops import FLOATS, TorchOps

_NAMES = {dtype: name for name, dtype in FLOATS.items()}


class TorchRuntime(Runtime):
    name = "torch"
    ops: TorchOps

    def __init__(self, model: "TorchModel") -> None:
        anchor = model._buffers["anchor"]
        self.model, self.plan, self.metadata = model, model.plan, model.metadata
        self.ops = TorchOps(_NAMES[anchor.dtype], anchor.device)
        self.layers = ModuleLayers(self.ops, model)

    @functools.cached_property
    def device(self) -> str:  # type: ignore[override]
        return str(self.ops.device)

    def _tensors(self) -> Iterator[tuple[str, Tensor, Slot]]:
        for leaf in self.plan.leaves.values():
            yield from native_tensors(leaf, module_at(self.model, leaf))

    def _array(self, tensor: Tensor, slot: Slot) -> Array:
        return np.array(self.ops.to_numpy(slot.canonical(tensor)), order="C")

    def get_weights(self) -> dict[str, Array]:
        return {name: self._array(tensor, slot) for name, tensor, slot in self._tensors()}

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        with torch.no_grad():
            for name, tensor, slot in self._tensors():
                if name in weights:
                    slot.canonical(tensor).copy_(self.ops.tensor(weights[name]))

    def trainable(self) -> list[str]:
        return [name for name, tensor, _ in self._tensors() if tensor.requires_grad]

    def predict(self, inputs: Inputs, with_value: bool = True) -> dict[str, Any]:
        ops = self.ops
        with torch.inference_mode():
            tensors = {key: ops.tensor(x) for key, x in inputs.items()}
            return map_outputs(
                ops.to_numpy, self.plan.forward(ops, self.layers, tensors, with_value=with_value)
            )

    def stepper(self, inputs: Inputs) -> Callable[[Inputs], dict[str, Any]]:
        """A new view for each call, since `.to()` may have moved the model."""
        return lambda given: TorchRuntime(self.model).predict(given, with_value=False)

    def bind(self, weights: Mapping[str, Tensor]) -> BoundLayers:
        return TensorLayers(self.ops, weights, self.model)

    def gradients(self, loss: Callable[[], Tensor]) -> dict[str, Array]:
        learning = [entry for entry in self._tensors() if entry[1].requires_grad]
        with torch.enable_grad():
            value = loss()
        found = [torch.zeros_like(tensor) for _, tensor, _ in learning]
        if learning and value.requires_grad:
            found = torch.autograd.grad(value, [tensor for _, tensor, _ in learning], materialize_grads=True)
        return {name: self._array(x, slot) for (name, _, slot), x in zip(learning, found, strict=True)}

    @contextlib.contextmanager
    def exact(self) -> Iterator[None]:
        kernels = () if self.device == "cpu" else (torch.backends.cuda.matmul, torch.backends.cudnn)
        before = [kernel.allow_tf32 for kernel in kernels]
        try:
            for kernel in kernels:
                kernel.allow_tf32 = False
            yield
        finally:
            for kernel, allowed in zip(kernels, before, strict=True):
                kernel.allow_tf32 = allowed


class TorchModel(NativeModel, nn.Module):
    """Its modules are nested as the spec is: `model.encoder`, `model.memory`, `model.head`."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan
        self.metadata: dict[str, Any] = {}
        self.module_paths = {name: module_path(leaf.path) for name, leaf in plan.leaves.items()}
        self.recurrent_parameters: dict[str, Any] = {}
        # Follows `.to()`, so that a model with no weights still knows its dtype and device.
        self.register_buffer("anchor", torch.zeros(0), persistent=False)
        for leaf in plan.leaves.values():
            self._attach(leaf)

    def _attach(self, leaf: leaves.Leaf) -> None:
        # A module's own initial draw is thrown away, and must not advance the user's generator.
        with (
            contextlib.nullcontext() if isinstance(leaf, leaves.Native) else torch.random.fork_rng(devices=[])
        ):
            module = MODULES[leaf.kind](leaf)
        if leaf.frozen:
            module.requires_grad_(False)
        if isinstance(leaf, leaves.Recurrent):
            self.recurrent_parameters[leaf.name] = module._parameters
        parent: Any = self
        *outer, last = self.module_paths[leaf.name]
        for part in outer:
            parent = parent._modules.setdefault(part, nn.Module())
        if (placeholder := parent._modules.get(last)) is not None:
            module._modules.update(placeholder._modules)
        parent._modules[last] = module

    @property
    def twinrl_runtime(self) -> TorchRuntime:
        return TorchRuntime(self)

    def forward(
        self,
        obs: Any,
        training: bool | None = None,
        action_mask: Any = None,
        noise: Any = None,
        **memory: Any,
    ) -> dict[str, Any]:
        """`training=None` follows `.train()` and `.eval()`."""
        anchor = self._buffers["anchor"]
        ops = TorchOps(_NAMES[anchor.dtype], anchor.device)
        inputs = self.plan.gather(ops, obs, action_mask=action_mask, noise=noise, **memory)
        mode = self.training if training is None else flag("training", training)
        return self.plan.forward(ops, ModuleLayers(ops, self), inputs, mode)


def start() -> None:
    """Do the framework's noisy start-up now. torch has none beyond its import."""


def find_device(device: Any) -> str:
    kind, index = parse_device(device)
    count = 0 if kind == "cpu" else torch.cuda.device_count()
    if kind == "gpu" and index >= count:
        raise RunError(f"device {device}: torch sees {count} GPUs. Use cpu, or auto to fall back to it.")
    return f"cuda:{index}" if count else "cpu"


def from_plan(
    plan: Plan, weights: Mapping[str, Array], dtype: Any = "float32", device: Any = None
) -> TorchModel:
    where, kind = find_device(device), FLOATS[float_type(dtype)]
    model = TorchModel(plan)
    model.to(where, kind).eval()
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
) -> TorchModel:
    """The model that `spec` describes, in evaluation mode."""
    plan = Plan(spec, observation_space, action_space)
    return from_plan(plan, plan.initial_weights(seed, float_type(dtype)), dtype, device)
