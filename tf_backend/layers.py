"""The leaf layers as Keras layers, and their weights to and from the canonical form."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from twinrl.core.networks import leaves
from twinrl.core.networks.call import BoundLayers
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.tf_backend import compat
from twinrl.tf_backend.ops import TfOps


class Slot(NamedTuple):
    """Where a canonical weight lives: a variable or one row of it, perhaps with a GRU's gates in Keras's order."""

    variable: Any
    row: int | None = None
    gates: bool = False

    def canonical(self, native: Tensor) -> Tensor:
        """From the variable's value, or from its gradient."""
        x = native if self.row is None else native[self.row]
        if not self.gates:
            return x
        update, reset, new = tf.split(x, 3, -1)
        return tf.concat([reset, update, new], -1)

    def write(self, array: Array) -> None:
        value = tf.constant(np.asarray(array).astype(self.variable.dtype))
        if self.gates:  # Swapping two gates is its own inverse.
            value = self._replace(row=None).canonical(value)
        if self.row is not None:
            value = tf.tensor_scatter_nd_update(self.variable.value, [[self.row]], value[None])
        self.variable.assign(value)


class Weight(keras.layers.Layer):
    def __init__(self, leaf: leaves.Weight, **settings: Any) -> None:
        super().__init__(**settings)
        parameter = leaf.parameters["value"]
        self.value = self.add_weight(
            name="value", shape=parameter.shape, initializer="zeros", trainable=not parameter.statistic
        )

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.value.shape


class BatchNormalization(keras.layers.BatchNormalization):
    """The wiring supplies a batch's moments and moves the running ones, since it knows which rows are padding."""

    def call(self, x: Tensor, moments: Sequence[Tensor] | None = None) -> Tensor:
        own = (self.moving_mean, self.moving_variance)
        mean, variance, scale, offset = (
            tf.cast(part, x.dtype) for part in (*(moments or own), self.gamma, self.beta)
        )
        return (x - mean) * (scale * tf.math.rsqrt(variance + self.epsilon)) + offset


class LayerNormalization(keras.layers.LayerNormalization):
    """Keras's own formula takes the mean off after scaling, which loses digits where the mean is large."""

    def call(self, x: Tensor) -> Tensor:
        scale, offset = (tf.cast(part, x.dtype) for part in (self.gamma, self.beta))
        return TfOps(x.dtype.name).layer_norm(x, scale, offset, self.epsilon)


def _recurrent(cls: Any, leaf: leaves.Recurrent, settings: dict[str, Any]) -> Any:
    extra = {"unit_forget_bias": False} if isinstance(leaf, leaves.Lstm) else {"reset_after": True}
    zeros = {"kernel_initializer": "zeros", "recurrent_initializer": "zeros"}
    layer = cls(leaf.size, return_sequences=True, return_state=True, seed=0, **zeros, **extra, **settings)
    # Their random state serves dropout, which is off.
    compat.drop_seed_generators(layer)
    compat.drop_seed_generators(layer.cell)
    return layer


# Each gives the layer, and the shape of its input after the batch axis.
LAYERS: dict[str, Callable[[Any, dict[str, Any]], tuple[Any, Any]]] = {
    "weight": lambda leaf, settings: (Weight(leaf, **settings), ()),
    "dense": lambda leaf, settings: (
        keras.layers.Dense(leaf.outputs, use_bias=leaf.bias, kernel_initializer="zeros", **settings),
        (leaf.inputs,),
    ),
    "conv2d": lambda leaf, settings: (
        keras.layers.Conv2D(
            leaf.channels,
            leaf.size,
            leaf.stride,
            "same" if leaf.same else "valid",
            "channels_last",
            use_bias=leaf.bias,
            kernel_initializer="zeros",
            **settings,
        ),
        leaf.image,
    ),
    "layer_norm": lambda leaf, settings: (LayerNormalization(epsilon=leaf.epsilon, **settings), (leaf.size,)),
    "batch_norm": lambda leaf, settings: (
        BatchNormalization(momentum=1 - leaf.momentum, epsilon=leaf.epsilon, **settings),
        (leaf.size,),
    ),
    "embedding": lambda leaf, settings: (
        keras.layers.Embedding(leaf.count, leaf.size, embeddings_initializer="zeros", **settings),
        (),
    ),
    "lstm": lambda leaf, settings: (_recurrent(keras.layers.LSTM, leaf, settings), (None, leaf.inputs)),
    "gru": lambda leaf, settings: (_recurrent(keras.layers.GRU, leaf, settings), (None, leaf.inputs)),
}

SLOTS: dict[str, Callable[[Any], dict[str, Slot]]] = {
    "weight": lambda layer: {"value": Slot(layer.value)},
    "dense": lambda layer: {"kernel": Slot(layer.kernel), "bias": Slot(layer.bias)},
    "conv2d": lambda layer: {"kernel": Slot(layer.kernel), "bias": Slot(layer.bias)},
    "layer_norm": lambda layer: {"scale": Slot(layer.gamma), "offset": Slot(layer.beta)},
    "batch_norm": lambda layer: {
        "scale": Slot(layer.gamma),
        "offset": Slot(layer.beta),
        "mean": Slot(layer.moving_mean),
        "variance": Slot(layer.moving_variance),
    },
    "embedding": lambda layer: {"table": Slot(layer.embeddings)},
    "lstm": lambda layer: {
        key: Slot(getattr(layer.cell, key)) for key in ("kernel", "recurrent_kernel", "bias")
    },
    "gru": lambda layer: {
        "kernel": Slot(layer.cell.kernel, gates=True),
        "recurrent_kernel": Slot(layer.cell.recurrent_kernel, gates=True),
        "bias": Slot(layer.cell.bias, 0, gates=True),
        "recurrent_bias": Slot(layer.cell.bias, 1, gates=True),
    },
    # Keras numbers its layers' names across a process, so only the position is the same next time.
    "native": lambda layer: {
        f"{index}_{variable.name}": Slot(variable)
        for index, variable in enumerate(compat.variables_in_fixed_order(layer))
    },
}


def make_layer(leaf: leaves.Leaf, name: str, dtype: str) -> Any:
    """Built at once: left to Keras, the model's `call` would run twice."""
    if isinstance(leaf, leaves.Native):
        layer = leaf.make("tf")
        if not layer.built:
            layer(tf.zeros((1, *leaf.shape), dtype))
    else:
        layer, shape = LAYERS[leaf.kind](leaf, {"name": name, "dtype": dtype})
        layer.build((None, *shape))
    if leaf.frozen:
        layer.trainable = False
    return layer


def slots(leaf: leaves.Leaf, layer: Any) -> Iterator[tuple[str, Slot]]:
    """The canonical name and the slot of each of a leaf's weights."""
    if leaf.names and (getattr(layer, "quantization_mode", None) or getattr(layer, "lora_enabled", False)):
        raise leaves.altered(leaf)
    for key, slot in SLOTS[leaf.kind](layer).items():
        if slot.variable is not None:
            yield leaf.canonical(key), slot


class KerasLayers:
    """A model's own layers, by the names of their leaves."""

    def __init__(self, ops: Ops, layers: Mapping[str, Any]) -> None:
        self.ops, self.layers = ops, layers

    def apply(self, leaf: leaves.Leaf, *inputs: Any) -> Any:
        layer = self.layers[leaf.name]
        if isinstance(leaf, leaves.Recurrent):
            # Keras's loop cannot reset inside a sequence, so a masked scan runs on its cell's variables.
            weights = {
                key: slot.canonical(slot.variable.value) for key, slot in SLOTS[leaf.kind](layer).items()
            }
            return leaf.compute(self.ops, weights, *inputs)
        if isinstance(leaf, leaves.Native):
            return self.ops.cast(layer(inputs[0], training=inputs[1]))
        if len(inputs[0].shape) > 2 and isinstance(leaf, leaves.LayerNorm):  # It was built for rows.
            return self.ops.reshape(layer(tf.reshape(inputs[0], (-1, leaf.size))), self.ops.shape(inputs[0]))
        return layer(*inputs)

    def read(self, leaf: leaves.Leaf, key: str) -> Tensor:
        return self.ops.asarray(SLOTS[leaf.kind](self.layers[leaf.name])[key].variable.value)

    def assign(self, leaf: leaves.Leaf, key: str, value: Tensor) -> None:
        SLOTS[leaf.kind](self.layers[leaf.name])[key].variable.assign(tf.stop_gradient(value))

    def paused(self, path: tuple[str, ...]) -> bool:
        """In Keras, a batch norm that is not `trainable` uses its running statistics."""
        layer = self.layers.get(".".join(path))
        return isinstance(layer, BatchNormalization) and not layer.trainable


class TensorLayers(BoundLayers):
    """The leaves over any tensors; `layers` lends the native pieces."""

    def __init__(self, ops: Ops, weights: Mapping[str, Tensor], layers: Mapping[str, Any]) -> None:
        super().__init__(ops, weights)
        self.layers = layers

    def apply(self, leaf: leaves.Leaf, *inputs: Any) -> Any:
        if not isinstance(leaf, leaves.Native):
            return leaf.compute(self.ops, self.of(leaf), *inputs)
        layer = self.layers[leaf.name]
        variables = {name: slot.variable for name, slot in slots(leaf, layer)}
        values = [
            (variable, tf.cast(self.weights[name], variable.dtype)) for name, variable in variables.items()
        ]
        with keras.StatelessScope(values) as scope:
            y = layer(inputs[0], training=inputs[1])
        for name, variable in variables.items():
            if inputs[1] and not variable.trainable:
                self.assigned[name] = scope.get_current_value(variable)
        return self.ops.cast(y)
