"""Run a user's own torch module, and leave it as it was."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from twinrl.core.errors import InputError, UnsupportedError
from twinrl.core.foreign.graph import Node
from twinrl.core.foreign.network import Batch, ForeignNetwork, RoundingErrors, low_precision, not_built
from twinrl.core.ops import Array, Tensor
from twinrl.torch_backend import compat
from twinrl.torch_backend.foreign_graph import Recorder, to_array
from twinrl.torch_backend.precision import full_precision


def wrap(network: object) -> ForeignNetwork | None:
    """Return `network` as twinrl runs it, if it is a torch module or a method of one."""
    module = network.__self__ if inspect.ismethod(network) else network
    if not (isinstance(module, nn.Module) and callable(network)):
        return None
    return TorchNetwork(module, network)


def input_gradients(loss: Callable[[Sequence[Tensor]], Tensor], inputs: Sequence[Tensor]) -> list[Array]:
    """Return the gradient of `loss(inputs)` for each input. No weight's `grad` changes."""
    if torch.is_inference_mode_enabled():
        raise UnsupportedError("torch is in inference mode.")
    with torch.enable_grad():
        leaves = [x.detach().clone().requires_grad_() for x in inputs]
        value = loss([x.clone() for x in leaves])  # A network may change its input in place.
        if not value.requires_grad:
            return [to_array(torch.zeros_like(x)) for x in leaves]
        return [to_array(x) for x in torch.autograd.grad(value, leaves, materialize_grads=True)]


class _JitteredFunctions(torch.overrides.TorchFunctionMode):
    """Adds to the results of torch's functions the errors that some framework's own form of them has."""

    _RELATIVE = ("add", "radd", "sub", "rsub", "exp", "tanh")
    _WORKED_OUT_BESIDE_1 = ("sigmoid", "softplus", "erf", "log", "log_softmax", "log_sigmoid")
    _BESIDE_1_IF_NEGATIVE = ("elu", "selu", "celu")
    _INPUT_TIMES_SUCH_A_RESULT = ("gelu", "silu", "mish")

    def __init__(self, errors: RoundingErrors) -> None:
        super().__init__()
        self._errors = errors

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        y = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "").strip("_")
        if not (torch.is_tensor(y) and y.is_floating_point()):
            return y
        if name in self._RELATIVE:
            values = to_array(y)
            with np.errstate(invalid="ignore"):  # A masked value may be infinite.
                return y + y.new_tensor(np.nan_to_num(self._errors.jitter(values) - values))
        if name in self._WORKED_OUT_BESIDE_1:
            size = 0.25
        elif name == "logsumexp":
            size = 0.25 + y.detach().abs()
        elif name in self._BESIDE_1_IF_NEGATIVE:
            size = 0.25 * (y < 0)
        elif name in self._INPUT_TIMES_SUCH_A_RESULT and args:
            size = 0.25 * args[0].detach()
        else:
            return y
        return y + size * y.new_tensor(self._errors.noise(to_array(y)))


class TorchNetwork(ForeignNetwork):
    backend = "torch"

    def __init__(self, module: nn.Module, function: Callable[..., object]) -> None:
        """`function` is `module` itself, or one of its methods."""
        self.module = module
        self.function = function
        self.name = type(module).__name__
        if function is module and inspect.getattr_static(module, "forward") is nn.Module.forward:
            raise InputError(
                f"{self.name} has no forward. Pass the method that takes observations, or a module that calls it."
            )
        tensors = list(itertools.chain(module.parameters(), module.buffers()))
        if any(nn.parameter.is_lazy(x) or x.is_meta for x in tensors):
            raise not_built(self.name)
        self.parameter_count = sum(x.numel() for x in tensors)
        first = next((x for x in tensors if x.is_floating_point()), torch.zeros(0, device="cpu").float())
        if first.dtype not in (torch.float32, torch.float64):
            raise low_precision(self.name, str(first.dtype))
        self._like = {"dtype": first.dtype, "device": first.device}

    def _tensors(self, batch: Batch) -> list[Tensor]:
        return [torch.tensor(x, **self._like) for x in batch.arrays]

    def _call(self, batch: Batch, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        return self._outputs_in(self.function(batch.nest(tensors)), torch.is_tensor)

    @contextlib.contextmanager
    def jittered(self, errors: RoundingErrors) -> Iterator[None]:
        """Each weight points to other data for a while, so its own is never written to."""
        tensors = itertools.chain(self.module.parameters(), self.module.buffers())
        originals = [(x, x.data) for x in tensors if x.dtype == self._like["dtype"]]
        try:
            for x, data in originals:
                x.data = data.new_tensor(errors.jitter(to_array(data)))
            with _JitteredFunctions(errors):
                yield
        finally:
            for x, data in originals:
                x.data = data

    def _run(self, batch: Batch) -> dict[str, Array]:
        with self._evaluating(), torch.no_grad():
            return {name: to_array(x) for name, x in self._call(batch, self._tensors(batch)).items()}

    def _gradients(self, batch: Batch, coefficients: Mapping[str, Array]) -> list[Array]:
        def loss(tensors: Sequence[Tensor]) -> Tensor:
            outputs = self._call(batch, tensors)
            return sum(
                (outputs[name] * outputs[name].new_tensor(x)).sum() for name, x in coefficients.items()
            )

        with self._evaluating():
            return input_gradients(loss, self._tensors(batch))

    def _record(self, batch: Batch) -> dict[str, Node]:
        tensors = self._tensors(batch)
        recorder = Recorder(self.module, tensors)
        with self._evaluating(), torch.no_grad():
            with recorder.recording():
                outputs = self._call(batch, tensors)
            return {name: recorder.output(x) for name, x in outputs.items()}

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(full_precision(self._like["device"].type))
            stack.enter_context(torch.random.fork_rng(devices=[]))
            # The fused path of a transformer is one operator, and gives other values for padding than training does.
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            for module in self.module.modules():
                stack.enter_context(_restored(module))
                module.training = False
            yield


@contextlib.contextmanager
def _restored(module: nn.Module) -> Iterator[None]:
    """Put back the mode of `module`, and the attributes and buffers that a call may assign or change."""
    training = module.training
    attributes = dict(vars(module))
    buffers = {name: (x, x.clone()) for name, x in module.named_buffers(recurse=False)}
    try:
        yield
    finally:
        vars(module).clear()
        vars(module).update(attributes)
        module.training = training
        for name, (buffer, value) in buffers.items():
            compat.buffers(module)[name] = buffer
            if not torch.equal(buffer, value):
                with torch.no_grad():
                    buffer.copy_(value)
