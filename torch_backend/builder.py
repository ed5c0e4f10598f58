"""Plan to `torch.nn.Module`."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from twinrl.core.errors import RunError, UnsupportedError
from twinrl.core.execution.pickling import pickled_as
from twinrl.core.execution.runtime import (
    BuiltModel,
    ModelFunction,
    Runtime,
    float_type,
    map_outputs,
    parse_device,
)
from twinrl.core.graph import primitives
from twinrl.core.graph.call import BoundLayers
from twinrl.core.model.inputs import Inputs
from twinrl.core.model.plan import Plan
from twinrl.core.model.spec import SpecSource
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.arguments import flag
from twinrl.torch_backend import compat
from twinrl.torch_backend.layers import (
    MODULES,
    ModuleLayers,
    NativeTensor,
    Slot,
    TensorLayers,
    module_at,
    module_path,
    native_tensors,
)
from twinrl.torch_backend.ops import FLOATS, TorchOps
from twinrl.torch_backend.precision import full_precision

_NAMES = {dtype: name for name, dtype in FLOATS.items()}


class TorchRuntime(Runtime):
    name = "torch"
    ops: TorchOps

    def __init__(self, model: "TorchModel") -> None:
        self.model, self.plan, self.metadata = model, model.plan, model.metadata
        self.ops = _ops_of(model)
        self.layers = ModuleLayers(self.ops, model)

    @functools.cached_property
    def device(self) -> str:  # type: ignore[override]
        return str(self.ops.device)

    @property
    def device_for_copies(self) -> str:
        return self.device if self.ops.device.type == "cuda" else "cpu"

    def _tensors(self) -> Iterator[NativeTensor]:
        for primitive in self.plan.primitives.values():
            yield from native_tensors(primitive, module_at(self.model, primitive))

    def _array(self, tensor: Tensor, slot: Slot) -> Array:
        if tensor.is_meta:
            raise UnsupportedError("this model is on the meta device, so its weights have no values.")
        return np.array(self.ops.to_numpy(slot.canonical(tensor)), order="C")

    def get_weights(self) -> dict[str, Array]:
        with self.exact():
            return {each.name: self._array(each.tensor, each.slot) for each in self._tensors()}

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        targets = [each for each in self._tensors() if each.name in weights]
        _refuse_computed(targets, "set its value")
        with torch.no_grad():
            for target in targets:
                target.slot.canonical(target.tensor).copy_(self.ops.tensor(weights[target.name]))

    def trainable(self) -> list[str]:
        return [each.name for each in self._tensors() if each.tensor.requires_grad]

    def predict(self, inputs: Inputs, with_value: bool = True) -> dict[str, Any]:
        return self._run(functools.partial(self.plan.forward, with_value=with_value), inputs)

    def compile(self, function: ModelFunction) -> Callable[[Inputs], dict[str, Any]]:
        """The modules run as they are, so that their hooks do. Each call looks again, since `.to()` may move them."""
        return lambda inputs: TorchRuntime(self.model)._run(function, inputs)

    def _run(self, function: ModelFunction, inputs: Inputs) -> dict[str, Any]:
        ops = self.ops
        with torch.inference_mode(), self.exact():
            tensors = {key: ops.tensor(x) for key, x in inputs.items()}
            return map_outputs(ops.to_numpy, function(ops, self.layers, tensors))

    def bind(self, ops: Ops, weights: Mapping[str, Tensor]) -> BoundLayers:
        return TensorLayers(ops, weights, self.model)

    def gradients(self, loss: Callable[[], Tensor]) -> dict[str, Array]:
        _refuse_computed(self._tensors(), "compare its gradient")
        learning = [each for each in self._tensors() if each.tensor.requires_grad]
        tensors = [each.tensor for each in learning]
        with torch.enable_grad():
            value = loss()
        if tensors and value.requires_grad:
            gradients = torch.autograd.grad(value, tensors, materialize_grads=True)
        else:
            gradients = [torch.zeros_like(tensor) for tensor in tensors]
        return {each.name: self._array(x, each.slot) for each, x in zip(learning, gradients, strict=True)}

    def exact(self) -> contextlib.AbstractContextManager[None]:
        return full_precision(self.ops.device.type)


def _refuse_computed(weights: Iterable[NativeTensor], action: str) -> None:
    for weight in weights:
        if weight.computed:
            raise primitives.reparametrised(weight.name, action)


def _ops_of(model: "TorchModel") -> TorchOps:
    """The operations in the float type, and on the device, that the model has now."""
    anchor = compat.buffers(model)["anchor"]
    if anchor.is_meta:  # `load_state_dict(assign=True)` and `functional_call` replace only the weights.
        anchor = next(model.parameters(), anchor)
    return TorchOps(_NAMES[anchor.dtype], anchor.device)


@pickled_as("torch.Model")
class TorchModel(BuiltModel, nn.Module):
    """Its modules are nested as the spec is: `model.encoder`, `model.memory`, `model.head`."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan
        self.metadata: dict[str, Any] = {}
        self.module_paths = {name: module_path(primitive.path) for name, primitive in plan.primitives.items()}
        self.recurrent_parameters: dict[str, Any] = {}
        # Follows `.to()`, so that a model with no weights still knows its dtype and device.
        self.register_buffer("anchor", torch.zeros(0), persistent=False)
        for primitive in plan.primitives.values():
            self._attach(primitive)

    def _attach(self, primitive: primitives.Primitive) -> None:
        # A module's own initial draw is thrown away, and must not advance the user's generator.
        with (
            contextlib.nullcontext()
            if isinstance(primitive, primitives.Native)
            else torch.random.fork_rng(devices=[])
        ):
            module = MODULES[primitive.kind](primitive)
        if primitive.frozen:
            module.requires_grad_(False)
        if isinstance(primitive, primitives.Recurrent):
            self.recurrent_parameters[primitive.name] = compat.parameters(module)
        parent: Any = self
        *outer, last = self.module_paths[primitive.name]
        for part in outer:
            parent = compat.submodules(parent).setdefault(part, nn.Module())
        if (placeholder := compat.submodules(parent).get(last)) is not None:
            compat.submodules(module).update(compat.submodules(placeholder))
        compat.submodules(parent)[last] = module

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
        ops = _ops_of(self)
        inputs = self.plan.gather(ops, obs, action_mask=action_mask, noise=noise, **memory)
        mode = self.training if training is None else flag("training", training)
        return self.plan.forward(ops, ModuleLayers(ops, self), inputs, mode)


def start(device: Any = "auto") -> None:
    """Prepare a process of twinrl's own for work on `device`. torch needs nothing beyond its import."""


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
    with torch.device("cpu"):  # Whatever the default device is.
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
