"""Record the operators that a user's torch module runs, as a graph."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from twinrl.core.foreign.graph import Node, Place, constant, move, positions
from twinrl.core.foreign.network import check_operation_count, named_outputs
from twinrl.core.ops import Array, Tensor
from twinrl.torch_backend import compat
from twinrl.torch_backend.foreign_layers import MOVES, READERS, Operator

_READS_ONLY_THE_SHAPE = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
_GIVES_A_PYTHON_VALUE = ("item", "is_nonzero", "_local_scalar_dense", "equal", "allclose")


def to_array(x: Tensor) -> Array:
    """Return a copy of `x`, which later changes in place do not reach."""
    return np.array((x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True))


def _tensors_in(nest: object) -> list[Tensor]:
    return list(named_outputs(nest, torch.is_tensor).values())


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
        self._branch: Node | None = None
        # The tensors are kept too, so that no other gets one's id.
        self._nodes = {
            id(x): (x, Node("input", to_array(x), settings={"position": position}))
            for position, x in enumerate(inputs)
        }

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        def enter(module: nn.Module, *_: object) -> None:
            if id(module) in self._module_names:
                is_layer = next(module.children(), None) is None or nn.utils.parametrize.is_parametrized(
                    module
                )
                name = self._module_names[id(module)] if is_layer else ""
                self._places.append(Place(name, id(module)))

        def leave(module: nn.Module, *_: object) -> None:
            if id(module) in self._module_names:
                self._places.pop()

        with (
            nn.modules.module.register_module_forward_pre_hook(enter),
            nn.modules.module.register_module_forward_hook(leave),
            compat.intercepting(self._run_operator),
        ):
            yield

    def output(self, x: Tensor) -> Node:
        """Return the node of one of the network's outputs."""
        node = self._node(x)
        if self._branch is None:
            return node
        operation = "a Python value read from a tensor, as by `if` or `item()`,"
        return Node("unknown", node.value, (node, self._branch), self._branch.place, operation)

    def _node(self, x: object) -> Node:
        if not torch.is_tensor(x):
            return constant(x)
        value = to_array(x)
        if id(x) not in self._nodes:
            return constant(value)
        _, node = self._nodes[id(x)]
        if np.array_equal(node.value, value, equal_nan=value.dtype.kind == "f"):
            return node
        return Node("unknown", value, (node,), self._places[-1], "a write into a part of a tensor")

    def _run_operator(self, name: str, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        tensors = _tensors_in(arguments)
        if name in _READS_ONLY_THE_SHAPE or not any(id(x) in self._nodes for x in tensors):
            return function(**arguments)
        self._operations += 1
        check_operation_count(self._operations)
        nodes = {id(x): self._node(x) for x in tensors}  # Before an operator in place changes them.
        result = function(**arguments)

        weight_places = (self._weight_places.get(x.data_ptr()) for x in tensors)
        place = next((each for each in weight_places if each and each.name), self._places[-1])
        name = name.removesuffix("_")
        results = _tensors_in(result)
        if name in _GIVES_A_PYTHON_VALUE:
            self._branch = next(node for node in nodes.values() if node.kind != "constant")
        if name in MOVES and not arguments.get("value"):
            read = _read_move(name, function, arguments, nodes, place)
        elif name in READERS:
            inputs = [nodes[id(x)] for x in tensors]
            read = [
                READERS[name](Operator(name, inputs, to_array(results[0]), place, function, arguments, nodes))
            ]
        else:
            read = []
        for index, x in enumerate(results):
            unknown = Node("unknown", to_array(x), tuple(nodes.values()), place, name)
            self._nodes[id(x)] = x, read[index] if index < len(read) else unknown
        return result


def _read_move(
    name: str, function: Callable[..., Any], arguments: dict[str, Any], nodes: dict[int, Node], place: Place
) -> list[Node]:
    """Find where an operator puts each value, by running it on the values' positions."""
    key, data = next(iter(arguments.items()))
    tensors = _tensors_in(data)
    inputs = [nodes[id(x)] for x in tensors]
    others = [] if name.endswith("_as") else [node for node in nodes.values() if node not in inputs]
    if any(node.kind != "constant" for node in others):
        return []  # The observation decides what goes where.
    # Counted from 1, so that padding is told from the first value.
    numbered = [torch.tensor(x + 1, device=tensors[0].device) for x in positions(inputs)]
    moved = function(**arguments | {key: numbered[0] if torch.is_tensor(data) else numbered})
    return [move(inputs, to_array(x) - 1, place, name) for x in _tensors_in(moved)]
