"""Every call into torch that is not public, so that an upgrade of torch has one file to check."""

import contextlib
import functools
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils._python_dispatch import TorchDispatchMode

from twinrl.core.ops import Tensor

# A module's own tables. They are much faster than `getattr`, and accept any name.


def submodules(module: nn.Module) -> dict[str, nn.Module]:
    table: dict[str, nn.Module] = module._modules
    return table


def parameters(module: nn.Module) -> dict[str, Tensor]:
    """Return the table that `torch.func.functional_call` writes to, so a reference to it stays current."""
    table: dict[str, Tensor] = module._parameters
    return table


def buffers(module: nn.Module) -> dict[str, Tensor]:
    table: dict[str, Tensor] = module._buffers
    return table


def gradients(value: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """Return the gradient of the scalar `value` for each of `weights`: zeros for one that it does not depend on.

    `torch.autograd.grad` spends as long on checking its arguments as a small model's backward pass takes.
    """
    found = torch.autograd.Variable._execution_engine.run_backward(
        (value,), (torch.ones_like(value),), False, False, tuple(weights), True, accumulate_grad=False
    )
    return [
        torch.zeros_like(weight) if part is None else part
        for weight, part in zip(weights, found, strict=True)
    ]


def recurrent_kernel(is_lstm: bool) -> Callable[..., Any]:
    """Return the fused function behind `nn.LSTM` or `nn.GRU`, which takes its weights as arguments."""
    kernel: Callable[..., Any] = torch.lstm if is_lstm else torch.gru
    return kernel


def in_func_transform() -> bool:
    """Return whether this runs under `torch.func.grad`, `vmap` or another of those transforms."""
    return bool(torch._C._are_functorch_transforms_active())


def weight_from_hook(module: nn.Module, name: str) -> Tensor | None:
    """Return the present value of a weight that pruning, `weight_norm` or `spectral_norm` computes in a hook.

    The module's attribute holds the value of the last call, which is stale after an optimiser's step.
    Returns None if no such hook computes `name`.
    """
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, prune.BasePruningMethod) and hook._tensor_name == name:
            return hook.apply_mask(module)
        if isinstance(hook, WeightNorm) and hook.name == name:
            return hook.compute_weight(module)
        if isinstance(hook, SpectralNorm) and hook.name == name:
            return hook.compute_weight(module, do_power_iteration=False)
    return None


# The public `fp32_precision` attributes cannot reach every level in every version.
get_precision: Callable[[str, str], str] = torch._C._get_fp32_precision_getter
set_precision: Callable[[str, str, str], None] = torch._C._set_fp32_precision_setter


@contextlib.contextmanager
def cudnn_flag_says_no_tf32() -> Iterator[None]:
    """Let `torch.backends.cudnn.allow_tf32` read False. It raises where `fp32_precision` disagrees with it.

    The flag itself is left alone: writing it ends cuDNN's following the general level, and nothing can undo that.
    """
    stand_ins = [
        (type(torch.backends.cudnn), "allow_tf32", property(lambda _: False, lambda _, value: None)),
        (torch._C, "_get_cudnn_allow_tf32", lambda: False),  # These two serve `cudnn.flags`.
        (torch._C, "_set_cudnn_allow_tf32", lambda value: None),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in stand_ins:
            stack.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, stand_in)
        yield


@contextlib.contextmanager
def export_leaves_precision_alone() -> Iterator[None]:
    """Keep `torch.export` from reading or writing the precision settings.

    It only means to switch cuDNN and oneDNN off while it traces. But it does so through `set_flags`, which
    raises if the user has set `fp32_precision`, and afterwards writes other values back than it found.
    """
    libraries: Sequence[tuple[Any, Callable[[bool], None]]] = (
        (torch.backends.cudnn, torch._C._set_cudnn_enabled),
        (torch.backends.mkldnn, torch._C._set_mkldnn_enabled),
    )

    def switch(library: Any, set_enabled: Callable[[bool], None], enabled: bool) -> tuple[bool]:
        before = library.enabled
        set_enabled(enabled)
        return (before,)

    with contextlib.ExitStack() as stack:
        for library, set_enabled in libraries:
            only_switches = functools.partial(switch, library, set_enabled)
            stack.enter_context(mock.patch.object(library, "set_flags", only_switches))
        yield


@dataclass
class Intercepted:
    """One call of an operator in `torch.ops.aten`, which has not run yet.

    Attributes:
        name: The operator's.
        arguments: By the names in its schema, with the defaults.
        function: `function(**arguments)` runs it.
        by_parts: Runs the smaller operators that torch writes it in, or gives `NotImplemented` if there are none.
    """

    name: str
    arguments: dict[str, Any]
    function: Callable[..., Any]
    by_parts: Callable[[], Any]


@contextlib.contextmanager
def intercepting(run: Callable[[Intercepted], Any]) -> Iterator[None]:
    """Let `run` stand in for every operator.

    Autograd is bypassed, since it would break `linear` or `layer_norm` into smaller operators first.
    """

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(
            self, operator: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
        ) -> Any:
            schema = operator._schema.arguments
            given = {argument.name: value for argument, value in zip(schema, args, strict=False)} | (
                kwargs or {}
            )
            arguments = {
                argument.name: given.get(argument.name, argument.default_value) for argument in schema
            }

            def function(**values: Any) -> Any:
                positional = [values[argument.name] for argument in schema[: len(args)]]
                return operator(*positional, **{name: values[name] for name in kwargs or {}})

            by_parts = functools.partial(operator.decompose, *args, **kwargs or {})
            return run(Intercepted(operator.overloadpacket.__name__, arguments, function, by_parts))

    with torch._C._AutoDispatchBelowAutograd(), Mode():
        yield


def is_fake(x: Tensor) -> bool:
    """Return whether `x` is one of the stand-ins of `dry_run` and `trace`, which have no values."""
    return isinstance(x, FakeTensor)


def dry_run(
    function: Callable[..., object], example: Sequence[Tensor], note: Callable[[Any, Sequence[Any]], None]
) -> None:
    """Call `function` on stand-ins for `example`, and `note(operator, arguments)` for each operator that it runs."""

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(
            self, operator: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
        ) -> Any:
            if operator.namespace == "aten":
                note(operator, args)
            return operator(*args, **(kwargs or {}))

    fakes = FakeTensorMode(allow_non_fake_inputs=True)
    stand_ins = [fakes.from_tensor(x) for x in example]
    with fakes, Mode():
        function(*stand_ins)


def trace(
    function: Callable[..., list[Tensor]],
    example: Sequence[Tensor],
    rewrites: Mapping[Any, Callable[..., Any]],
) -> fx.GraphModule:
    """Return the graph of the operators that `function(*example)` runs, those of any backward pass included.

    It runs on stand-ins, so that code which reads a value fails, and is not traced for that one value.

    Args:
        rewrites: For some operators, a function that is traced in its place, unless it returns `NotImplemented`.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    graph: fx.GraphModule = make_fx(function, dict(rewrites), "fake", _allow_non_fake_inputs=True)(*example)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def has_compiler() -> bool:
    """Return whether the C++ compiler that Inductor would call is installed."""
    from torch._inductor import config

    return any(name and shutil.which(name) for name in config.cpp.cxx)


def compile_graph(graph: fx.GraphModule, example: Sequence[Tensor]) -> Callable[..., list[Tensor]]:
    """Return a graph as Inductor's native code. On a CPU, the calls between its kernels are in C++ too."""
    from torch import _inductor

    for node in graph.graph.nodes:
        node.meta.pop("val", None)  # Inductor traces again, and would take these for its own.
    # A pool of compiling processes would outlive the call. The pattern matcher would undo the rewrites.
    options = {"cpp_wrapper": example[0].is_cpu, "compile_threads": 1, "pattern_matcher": False}
    with torch.no_grad():
        native: Callable[..., list[Tensor]] = _inductor.compile(graph, list(example), options)
    return native
