"""A plan as a `torch.nn.Module`."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from twinrl.core.errors import UnsupportedError
from twinrl.core.execution.pickling import MODEL_FORMAT, pickled_as
from twinrl.core.execution.runtime import (
    BuiltModel,
    ModelFunction,
    ModelLoss,
    Outputs,
    Runtime,
    map_outputs,
)
from twinrl.core.graph import primitives
from twinrl.core.graph.call import BoundLayers
from twinrl.core.model.inputs import Inputs
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.core.specs.arguments import flag
from twinrl.core.text import printable
from twinrl.migrations.models import upgrade_state
from twinrl.torch_backend import compat
from twinrl.torch_backend.layers import (
    FunctionalLayers,
    NativeLayers,
    NativeWeight,
    Slot,
    has_part_in_training_mode,
    make_module,
    module_at,
    module_path,
    native_weights,
    refuse_edits,
)
from twinrl.torch_backend.ops import FLOATS, TorchOps
from twinrl.torch_backend.precision import full_precision

_DTYPE_NAMES = {dtype: name for name, dtype in FLOATS.items()}


class TorchRuntime(Runtime):
    """A model as it is now. One is made for each use, since `.to()` may change the dtype or the device."""

    name = "torch"
    ops: TorchOps

    def __init__(self, model: "TorchModel") -> None:
        self.model = model
        self.plan = model.plan
        self.metadata = model.metadata
        self.ops = _ops_of(model)
        self.layers = NativeLayers(self.ops, model)

    @functools.cached_property
    def device(self) -> str:  # type: ignore[override]
        return str(self.ops.device)

    @property
    def device_for_copies(self) -> str:
        return self.device if self.ops.device.type == "cuda" else "cpu"

    def _weights(self) -> Iterator[NativeWeight]:
        for primitive in self.plan.primitives.values():
            yield from native_weights(primitive, module_at(self.model, primitive))

    def refuse_edits(self) -> None:
        for primitive in self.plan.primitives.values():
            refuse_edits(primitive, module_at(self.model, primitive))

    def _canonical_array(self, tensor: Tensor, slot: Slot) -> Array:
        if tensor.is_meta:
            raise UnsupportedError("this model is on the meta device, so its weights have no values.")
        return np.array(self.ops.to_numpy(slot.canonical(tensor)), order="C")

    def get_weights(self) -> dict[str, Array]:
        with self.exact():
            return {
                weight.name: self._canonical_array(weight.tensor, weight.slot) for weight in self._weights()
            }

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        targets = [weight for weight in self._weights() if weight.name in weights]
        _refuse_computed(targets, "set its value")
        with torch.no_grad():
            for target in targets:
                target.slot.canonical(target.tensor).copy_(self.ops.tensor(weights[target.name]))

    def weight_tensors(self) -> dict[str, Tensor]:
        return {weight.name: weight.slot.canonical(weight.tensor) for weight in self._weights()}

    def trainable(self) -> list[str]:
        return [weight.name for weight in self._weights() if weight.tensor.requires_grad]

    def predict(self, inputs: Inputs, with_value: bool = True) -> Outputs:
        return self._run(functools.partial(self.plan.forward, with_value=with_value), inputs)

    def compile(self, function: ModelFunction) -> Callable[[Inputs], Outputs]:
        """Run the modules eagerly, so that their hooks run too."""
        return lambda inputs: TorchRuntime(self.model)._run(function, inputs)

    def _run(self, function: ModelFunction, inputs: Inputs) -> Outputs:
        ops = self.ops
        with torch.inference_mode(), self.exact():
            tensors = {key: ops.tensor(x) for key, x in inputs.items()}
            return map_outputs(ops.to_numpy, function(ops, self.layers, tensors))

    def bind(self, ops: Ops, weights: Mapping[str, Tensor]) -> BoundLayers:
        return FunctionalLayers(ops, weights, self.model)

    def gradients(self, loss: ModelLoss) -> tuple[dict[str, Array], dict[str, Array]]:
        _refuse_computed(self._weights(), "compare its gradient")
        trainable = [weight for weight in self._weights() if weight.tensor.requires_grad]
        tensors = [weight.tensor for weight in trainable]
        with torch.enable_grad():
            value, results = loss(self.model)
        if tensors and value.requires_grad:
            gradients = torch.autograd.grad(value, tensors, materialize_grads=True)
        else:
            gradients = [torch.zeros_like(tensor) for tensor in tensors]
        by_name = {
            weight.name: self._canonical_array(gradient, weight.slot)
            for weight, gradient in zip(trainable, gradients, strict=True)
        }
        return by_name, {name: np.array(self.ops.to_numpy(x)) for name, x in results.items()}

    def exact(self) -> contextlib.AbstractContextManager[None]:
        return full_precision(self.ops.device.type)


def _refuse_computed(weights: Iterable[NativeWeight], action: str) -> None:
    for weight in weights:
        if weight.computed:
            raise primitives.reparametrised(weight.name, action)


_shared_ops = functools.cache(TorchOps)


def _ops_of(model: "TorchModel") -> TorchOps:
    """Return the operations in the float type, and on the device, that the model has now."""
    anchor = compat.buffers(model)["anchor"]
    if anchor.is_meta:  # `load_state_dict(assign=True)` and `functional_call` replace only the weights.
        anchor = next(model.parameters(), anchor)
    make = TorchOps if torch.compiler.is_compiling() else _shared_ops  # The compiler cannot trace a cache.
    return make(_DTYPE_NAMES[anchor.dtype], anchor.device)


@pickled_as("torch.Model")
class TorchModel(BuiltModel, nn.Module):
    """A model whose modules are nested as the spec is: `model.encoder`, `model.memory`, `model.head`.

    Users' pickles hold its attributes and those of its modules, so their names must stay.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan
        self.metadata: dict[str, Any] = {}
        self.module_paths = {name: module_path(primitive.path) for name, primitive in plan.primitives.items()}
        self.recurrent_parameters: dict[str, dict[str, Tensor]] = {}
        # Follows `.to()`, so that a model with no weights still knows its dtype and device.
        self.register_buffer("anchor", torch.zeros(0), persistent=False)
        for primitive in plan.primitives.values():
            self._attach(primitive)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return state | {"format_version": MODEL_FORMAT}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        state = upgrade_state(state)
        super().__setstate__(state)

    def _attach(self, primitive: primitives.Primitive) -> None:
        """Make the module of `primitive`, and put it at its path."""
        module = make_module(primitive)
        if isinstance(primitive, primitives.Recurrent):
            self.recurrent_parameters[primitive.name] = compat.parameters(module)
        *outer_names, name = self.module_paths[primitive.name]
        parent: nn.Module = self
        for outer_name in outer_names:
            parent = compat.submodules(parent).setdefault(outer_name, nn.Module())
        # A primitive inside this one may have come first, and left an empty module here to hold it.
        placeholder = compat.submodules(parent).get(name)
        if placeholder is not None:
            compat.submodules(module).update(compat.submodules(placeholder))
        compat.submodules(parent)[name] = module

    @property
    def twinrl_runtime(self) -> TorchRuntime:
        return TorchRuntime(self)

    def extra_repr(self) -> str:
        """List the activations, which are not modules, above the modules."""
        lines = [f"{row.activation} after {row.name}" for row in self.plan.summary if row.activation]
        return printable("\n".join(lines))

    def forward(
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
            training: Whether to run in training mode. None follows each module's `.train()` and `.eval()`.
            action_mask: True for each allowed action, `[B, A]` or `[B, T, A]`.
            noise: The random draws of training mode: a NumPy generator, or what `twinrl.draw_noise` gives.
            memory: Any of `state`, `episode_start`, `lengths`, `prev_action` and `prev_reward`; and the
                head's further inputs, such as a critic's `action`.
        """
        ops = _ops_of(self)
        inputs = self.plan.gather(ops, obs, action_mask=action_mask, noise=noise, **memory)
        if training is not None:
            return self.plan.forward(ops, NativeLayers(ops, self), inputs, flag("training", training))
        any_trains = self.training or has_part_in_training_mode(self)
        return self.plan.forward(ops, NativeLayers(ops, self, modules_decide=True), inputs, any_trains)
