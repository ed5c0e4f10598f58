"""Record what a user's Keras model computes, as a graph.

The model is traced, so that bare TensorFlow calls between its layers are seen too. A Keras layer that is many
operators, such as a norm, is read as a whole.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from twinrl.core.errors import UnsupportedError
from twinrl.core.foreign.graph import BRANCH, Node, Place, constant
from twinrl.core.foreign.network import check_operation_count
from twinrl.core.foreign.operation import Operation
from twinrl.core.ops import Array, Tensor
from twinrl.tf_backend import compat
from twinrl.tf_backend.foreign_layers import layer_reader
from twinrl.tf_backend.foreign_operators import read_operator

_READS_ONLY_THE_SHAPE = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")


class _WholeLayer(NamedTuple):
    """A call of a layer that is read as a whole. `is_first` is false for a further output, such as a state."""

    layer: keras.Layer
    inputs: list[Tensor]
    is_first: bool


def record(
    model: keras.Layer, call: Callable[[Sequence[Tensor]], dict[str, Tensor]], arrays: Sequence[Array]
) -> dict[str, Node]:
    """Return the nodes of what `call(tensors)` gives for `arrays`. It calls `model` or its layers."""
    trace = _Trace(model)

    def traced(*tensors: Tensor) -> dict[str, Tensor]:
        with trace.watching():
            outputs = {name: tf.convert_to_tensor(x) for name, x in call(tensors).items()}
        return trace.finish(tensors, outputs)

    tensors = [tf.constant(x) for x in arrays]
    try:
        function = tf.function(traced, autograph=False).get_concrete_function(*tensors)
    except tf.errors.OperatorNotAllowedInGraphError as error:
        raise UnsupportedError(
            f"{type(model).__name__}: twinrl has no layer for {BRANCH.rstrip(',')}."
        ) from error
    if _has_channels_first(function.graph):  # On many CPUs, only XLA has such kernels. Keras does the same.
        function = tf.function(function, jit_compile=True, autograph=False)
    values = function(*tensors)
    return trace.nodes({name: np.array(x) for name, x in values.items()})


def _has_channels_first(graph: tf.Graph) -> bool:
    attributes = (operation.node_def.attr for operation in graph.get_operations())
    return any("data_format" in each and each["data_format"].s.startswith(b"NC") for each in attributes)


@contextlib.contextmanager
def _inlining_functions() -> Iterator[None]:
    """Run each `tf.function` as plain Python, which in a trace shows its operators."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def _layer_names(model: keras.Layer) -> dict[int, str]:
    """Return, by each layer's id, its name, and the attribute that holds it if that is another."""
    layers = compat.layers_within(model)
    names = {id(layer): layer.name for layer in layers}
    for parent in layers:
        for attribute, layer in vars(parent).items():
            if id(layer) in names and attribute != layer.name and not attribute.startswith("_"):
                names[id(layer)] = f"{layer.name} (self.{attribute})"
    return names


class _Trace:
    """Notes, while a model is traced, which layer makes each operator. Tensors go by their names in the graph."""

    def __init__(self, model: keras.Layer) -> None:
        self._model = model
        self._names = _layer_names(model)
        self._graph: Any = None
        self._places: dict[str, Place] = {}
        self._whole_layers: dict[str, _WholeLayer] = {}
        self._inputs: list[str] = []
        self._outputs: dict[str, str] = {}
        self._variable: set[str] = set()
        """The tensors that depend on the observation."""
        self._learned: dict[str, Place] = {}
        """For each tensor that comes from a trainable weight, the place of that."""
        self._needed: list[Tensor] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._graph = tf.compat.v1.get_default_graph()
        with contextlib.ExitStack() as stack:
            stack.enter_context(_inlining_functions())
            for layer in compat.layers_within(self._model):
                if layer is not self._model or len(self._names) == 1:
                    stack.enter_context(_replaced(layer, "call", self._placing(layer, layer.call)))
                if found := layer_reader(layer):
                    method = getattr(layer, found.method)
                    stack.enter_context(_replaced(layer, found.method, self._as_whole(layer, method)))
            yield

    def _placing(self, layer: keras.Layer, method: Callable[..., Any]) -> Callable[..., Any]:
        holds_layers = len(compat.layers_within(layer)) > 1 and not layer_reader(layer)
        place = Place("" if holds_layers else self._names[id(layer)], id(layer))

        @functools.wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            graph = tf.compat.v1.get_default_graph()
            count = len(graph.get_operations())
            check_operation_count(count)
            result = method(*arguments, **keywords)
            if graph is self._graph:  # A loop has a graph of its own.
                for operator in graph.get_operations()[count:]:
                    self._places.setdefault(operator.name, place)
            return result

        return call

    def _as_whole(self, layer: keras.Layer, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            first = arguments[0] if arguments else next(iter(keywords.values()))
            inputs = [tf.convert_to_tensor(x) for x in (first, *arguments[1:2]) if x is not None]
            # A layer may give its input back, as dropout does, so each output gets a tensor of its own.
            result = tf.nest.map_structure(tf.identity, method(*arguments, **keywords))
            for index, output in enumerate(tf.nest.flatten(result)):
                if output.graph is self._graph:
                    self._whole_layers[output.name] = _WholeLayer(layer, inputs, is_first=index == 0)
            return result

        return call

    def _inputs_of(self, tensor: Tensor) -> list[Tensor]:
        if tensor.name in self._whole_layers:
            return self._whole_layers[tensor.name].inputs
        if tensor.op.type == "IdentityN":
            return [tensor.op.inputs[tensor.value_index]]
        return [x for x in tensor.op.inputs if x.dtype not in (tf.resource, tf.variant, tf.string)]

    def finish(self, inputs: Sequence[Tensor], outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return every tensor whose value `nodes` needs."""
        self._inputs = [x.name for x in inputs]
        self._outputs = {name: x.name for name, x in outputs.items()}
        self._variable = set(self._inputs)
        operators = inputs[0].graph.get_operations()
        check_operation_count(len(operators))
        weights = {
            id(weight.value.handle): Place(weight.name, id(weight))
            for weight in self._model.trainable_weights
            if isinstance(weight, keras.Variable)
        }
        captures = inputs[0].graph.captures
        self._learned = {inner.name: weights[id(outer)] for outer, inner in captures if id(outer) in weights}
        for operator in operators:
            names = [] if operator.type in _READS_ONLY_THE_SHAPE else [x.name for x in operator.inputs]
            if not self._variable.isdisjoint(names):
                self._variable.update(x.name for x in operator.outputs)
            elif weight := next((self._learned[name] for name in names if name in self._learned), None):
                self._learned |= {x.name: weight for x in operator.outputs}

        needed = set(self._outputs.values())
        for tensor in reversed([x for operator in operators for x in operator.outputs]):
            if tensor.name in needed:
                self._needed.append(tensor)
                if tensor.name in self._variable:
                    needed.update(x.name for x in self._inputs_of(tensor))
        self._needed.reverse()
        return {tensor.name: tensor for tensor in self._needed}

    def nodes(self, values: dict[str, Array]) -> dict[str, Node]:
        """Return the outputs' nodes, given the values of the tensors that `finish` has listed."""
        nodes: dict[str, Node] = {}
        for tensor in self._needed:
            value = values[tensor.name]
            if tensor.name in self._inputs:
                node = Node("input", value, settings={"position": self._inputs.index(tensor.name)})
            elif tensor.name not in self._variable:
                node = constant(value, self._learned.get(tensor.name))
            else:
                node = self._read(tensor, value, [nodes[x.name] for x in self._inputs_of(tensor)])
            nodes[tensor.name] = node
        return {name: nodes[tensor_name] for name, tensor_name in self._outputs.items()}

    def _read(self, tensor: Tensor, value: Array, inputs: list[Node]) -> Node:
        if tensor.name not in self._whole_layers:
            place = self._places.get(tensor.op.name, Place("", id(self._model)))
            return read_operator(tensor, value, inputs, place)
        layer, _, is_first = self._whole_layers[tensor.name]
        call = Operation(type(layer).__name__, inputs, value, Place(self._names[id(layer)], id(layer)))
        found = layer_reader(layer)
        return found.read(layer, call) if found and is_first else call.unknown("its state as an output")


@contextlib.contextmanager
def _replaced(layer: keras.Layer, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Give one layer another method for a while, unseen by Keras's tracking of attributes."""
    attributes = vars(layer)
    own = attributes.get(name)
    attributes[name] = method
    try:
        yield
    finally:
        if own is None:
            del attributes[name]
        else:
            attributes[name] = own
