"""Record the operators that a user's torch module runs, as a graph."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from twinrl.core.foreign.graph import BRANCH, Node, Place, constant
from twinrl.core.foreign.moves import positions
from twinrl.core.foreign.network import check_operation_count, named_outputs
from twinrl.core.ops import Array, Tensor
from twinrl.torch_backend import compat
from twinrl.torch_backend.foreign_formulas import FORMULAS
from twinrl.torch_backend.foreign_layers import MOVES, READERS, Operator

_READS_ONLY_THE_SHAPE = (
    "zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty",
)  # fmt: skip
_READS_ONLY_ITS_FIRST = ("expand_as", "view_as", "reshape_as", "type_as", "to")
_GIVES_A_PYTHON_VALUE = ("item", "is_nonzero", "_local_scalar_dense", "equal", "allclose")
_PARTIAL_WRITE = "a write into a part of a tensor"


def to_array(x: Tensor) -> Array:
    """Return a copy of `x`, which later changes in place do not reach."""
    return np.array((x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True))


def _tensors_in(nest: object) -> list[Tensor]:
    return list(named_outputs(nest, torch.is_tensor).values())


def _memory(x: Tensor) -> int:
    """Return what `x` and all its views have in common."""
    return int(x.untyped_storage().data_ptr())


class _WatchingCopies(torch.overrides.TorchFunctionMode):
    """Calls `note(x)` when the values of a tensor leave torch, which no operator shows."""

    def __init__(self, note: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(function, "__name__", "") in ("tolist", "numpy", "__array__"):
            self._note(args[0])
        return function(*args, **(kwargs or {}))


class Recorder:
    """Gives each tensor that depends on `inputs` a node.

    Args:
        network: The module whose layers' names the nodes get.
        inputs: The leaves of the observation.
    """

    def __init__(self, network: nn.Module, inputs: Sequence[Tensor]) -> None:
        self._module_names = {id(module): name for name, module in network.named_modules()}
        self._weight_places = {
            weight.data_ptr(): Place(name, id(module))
            for name, module in network.named_modules()
            for weight in module.parameters(recurse=False)
        }
        self._places = [Place("", id(network))]
        self._operations = 0
        self._running: list[str] = []
        """The operator that the network has called, and the smaller ones inside it that are being read."""
        self._branch: Node | None = None
        # By the id of each tensor. The tensors are kept too, so that no other gets one's id.
        self._nodes = {
            id(x): (x, Node("input", to_array(x), settings={"position": position}))
            for position, x in enumerate(inputs)
        }
        self._learned = {
            id(x): (x, Place(name, id(x))) for name, x in network.named_parameters() if x.requires_grad
        }
        self._written: dict[int, Node] = {}
        """By its `_memory`, what has been written into a tensor that did not depend on the observation."""

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        def enter(module: nn.Module, *_: object) -> None:
            if id(module) in self._module_names:
                is_layer = next(module.children(), None) is None or nn.utils.parametrize.is_parametrized(
                    module
                )
                name = self._module_names[id(module)]
                self._places.append(Place(name if is_layer else "", id(module), name))

        def leave(module: nn.Module, *_: object) -> None:
            if id(module) in self._module_names:
                self._places.pop()

        def note_copy(x: Tensor) -> None:
            if not self._running and id(x) in self._nodes:
                self._branch = self._nodes[id(x)][1]

        with (
            nn.modules.module.register_module_forward_pre_hook(enter),
            nn.modules.module.register_module_forward_hook(leave),
            _WatchingCopies(note_copy),
            compat.intercepting(self._run_operator),
        ):
            yield

    def output(self, x: Tensor) -> Node:
        """Return the node of one of the network's outputs."""
        node = self._node(x)
        if self._branch is None:
            return node
        return Node("unknown", node.value, (node,), Place(self._branch.name), BRANCH)

    def _is_variable(self, x: Tensor) -> bool:
        return id(x) in self._nodes or bool(self._written and _memory(x) in self._written)

    def _node(self, x: Tensor) -> Node:
        value = to_array(x)
        if not self._is_variable(x):
            return constant(value, self._learned[id(x)][1] if id(x) in self._learned else None)
        if id(x) not in self._nodes:
            return Node("unknown", value, (self._written[_memory(x)],), self._places[-1], _PARTIAL_WRITE)
        _, node = self._nodes[id(x)]
        if _holds(node, value):
            return node
        return Node("unknown", value, (node,), self._places[-1], _PARTIAL_WRITE)

    def _run_operator(self, call: compat.Intercepted) -> Any:
        tensors = _tensors_in(call.arguments)[: 1 if call.name in _READS_ONLY_ITS_FIRST else None]
        if call.name in _READS_ONLY_THE_SHAPE:
            return call.function(**call.arguments)
        if not any(map(self._is_variable, tensors)):
            return self._run_on_constants(call, tensors)
        self._operations += 1
        check_operation_count(self._operations)
        self._running.append(call.name.removesuffix("_"))
        try:
            return self._follow(call, tensors)
        finally:
            self._running.pop()

    def _run_on_constants(self, call: compat.Intercepted, tensors: Sequence[Tensor]) -> Any:
        """What comes from a weight is learned too, as position embeddings are after they have been resized."""
        result = call.function(**call.arguments)
        weight = next((self._learned[id(x)][1] for x in tensors if id(x) in self._learned), None)
        if weight is not None:
            self._learned |= {id(x): (x, weight) for x in _tensors_in(result) if x.is_floating_point()}
        return result

    def _follow(self, call: compat.Intercepted, tensors: Sequence[Tensor]) -> Any:
        """Run an operator that depends on the observation, and give its results their nodes."""
        name = self._running[-1]
        is_known = name in (*MOVES, *READERS, *_GIVES_A_PYTHON_VALUE)
        rewritten = NotImplemented
        with compat.intercepting(self._run_operator):
            if name in FORMULAS:
                rewritten = FORMULAS[name](
                    **{"x" if key == "self" else key: x for key, x in call.arguments.items()}
                )
            elif not is_known and (result := call.by_parts()) is not NotImplemented:
                return result

        nodes = {id(x): self._node(x) for x in tensors}  # Before an operator in place changes them.
        if name in _GIVES_A_PYTHON_VALUE:
            self._branch = next(node for node in nodes.values() if node.kind != "constant")
        result = call.function(**call.arguments)
        results = _tensors_in(result)
        if not results:
            return result

        weight_places = (self._weight_places.get(x.data_ptr()) for x in tensors)
        place = next((each for each in weight_places if each and each.name), self._places[-1])
        inputs = [nodes[id(x)] for x in tensors]
        values = [to_array(x) for x in results]
        operator = Operator(name, inputs, values[0], place, call.function, call.arguments, nodes)
        if rewritten is not NotImplemented:
            read = [self._node(rewritten)]
        elif name in MOVES:
            read = _read_move(operator, tensors[0])
        else:
            read = [READERS[name](operator)] if name in READERS else []

        for index, (x, value) in enumerate(zip(results, values, strict=True)):
            node = (
                read[index]
                if index < len(read)
                else Node("unknown", value, tuple(inputs), place, self._running[0])
            )
            if not _holds(node, value):  # A formula may round in its own way.
                node = Node("reshape", value, (node,), place, name, {"shape": value.shape})
            if id(x) in nodes and nodes[id(x)].kind == "constant":
                self._written[_memory(x)] = node
            self._nodes[id(x)] = x, node
        return result


def _holds(node: Node, value: Array) -> bool:
    return node.value is value or np.array_equal(node.value, value, equal_nan=value.dtype.kind == "f")


def _read_move(operator: Operator, data: Tensor) -> list[Node]:
    """Find where an operator puts each value, by running it on the values' positions."""
    if not operator.has_fixed_weights():
        return [operator.unknown("indices that depend on the observation")]
    # Counted from 1, so that padding is told from the first value. Some of these operators take only floats.
    numbered = torch.tensor(positions(data.shape) + 1, dtype=torch.float64, device=data.device)
    moved = operator.function(**operator.arguments | {next(iter(operator.arguments)): numbered})
    return [operator.as_move(to_array(x).astype(np.int64) - 1) for x in _tensors_in(moved)]
