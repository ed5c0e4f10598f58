"""The leaf layers as Keras layers, and their weights to and from the canonical form."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from twinrl.core.graph import primitives
from twinrl.core.graph.call import BoundLayers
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
    def __init__(self, primitive: primitives.Weight, **settings: Any) -> None:
        super().__init__(**settings)
        parameter = primitive.parameters["value"]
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


def _recurrent(cls: Any, primitive: primitives.Recurrent, settings: dict[str, Any]) -> Any:
    extra = {"unit_forget_bias": False} if isinstance(primitive, primitives.Lstm) else {"reset_after": True}
    zeros = {"kernel_initializer": "zeros", "recurrent_initializer": "zeros"}
    layer = cls(
        primitive.size, return_sequences=True, return_state=True, seed=0, **zeros, **extra, **settings
    )
    # Their random state serves dropout, which is off.
    compat.drop_seed_generators(layer)
    compat.drop_seed_generators(layer.cell)
    return layer


# Each gives the layer, and the shape of its input after the batch axis.
LAYERS: dict[str, Callable[[Any, dict[str, Any]], tuple[Any, Any]]] = {
    "weight": lambda primitive, settings: (Weight(primitive, **settings), ()),
    "dense": lambda primitive, settings: (
        keras.layers.Dense(
            primitive.outputs, use_bias=primitive.bias, kernel_initializer="zeros", **settings
        ),
        (primitive.inputs,),
    ),
    "conv2d": lambda primitive, settings: (
        keras.layers.Conv2D(
            primitive.channels,
            primitive.size,
            primitive.stride,
            "same" if primitive.same else "valid",
            "channels_last",
            use_bias=primitive.bias,
            kernel_initializer="zeros",
            **settings,
        ),
        primitive.image,
    ),
    "layer_norm": lambda primitive, settings: (
        LayerNormalization(epsilon=primitive.epsilon, **settings),
        (primitive.size,),
    ),
    "batch_norm": lambda primitive, settings: (
        BatchNormalization(momentum=1 - primitive.momentum, epsilon=primitive.epsilon, **settings),
        (primitive.size,),
    ),
    "embedding": lambda primitive, settings: (
        keras.layers.Embedding(primitive.count, primitive.size, embeddings_initializer="zeros", **settings),
        (),
    ),
    "lstm": lambda primitive, settings: (
        _recurrent(keras.layers.LSTM, primitive, settings),
        (None, primitive.inputs),
    ),
    "gru": lambda primitive, settings: (
        _recurrent(keras.layers.GRU, primitive, settings),
        (None, primitive.inputs),
    ),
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


def make_layer(primitive: primitives.Primitive, name: str, dtype: str) -> Any:
    """Built at once: left to Keras, the model's `call` would run twice."""
    if isinstance(primitive, primitives.Native):
        layer = primitive.make("tf")
        if not layer.built:
            layer(tf.zeros((1, *primitive.shape), dtype))
    else:
        layer, shape = LAYERS[primitive.kind](primitive, {"name": name, "dtype": dtype})
        layer.build((None, *shape))
    if primitive.frozen:
        layer.trainable = False
    return layer


def slots(primitive: primitives.Primitive, layer: Any) -> Iterator[tuple[str, Slot]]:
    """The canonical name and the slot of each of a leaf's weights."""
    if primitive.names and (
        getattr(layer, "quantization_mode", None) or getattr(layer, "lora_enabled", False)
    ):
        raise primitives.altered(primitive)
    for key, slot in SLOTS[primitive.kind](layer).items():
        if slot.variable is not None:
            yield primitive.canonical(key), slot


class KerasLayers:
    """A model's own layers, by the names of their leaves."""

    def __init__(self, ops: Ops, layers: Mapping[str, Any]) -> None:
        self.ops, self.layers = ops, layers

    def apply(self, primitive: primitives.Primitive, *inputs: Any) -> Any:
        layer = self.layers[primitive.name]
        if isinstance(primitive, primitives.Recurrent):
            # Keras's loop cannot reset inside a sequence, so a masked scan runs on its cell's variables.
            weights = {
                key: slot.canonical(slot.variable.value) for key, slot in SLOTS[primitive.kind](layer).items()
            }
            return primitive.compute(self.ops, weights, *inputs)
        if isinstance(primitive, primitives.Native):
            return self.ops.cast(layer(inputs[0], training=inputs[1]))
        if len(inputs[0].shape) > 2 and isinstance(primitive, primitives.LayerNorm):  # It was built for rows.
            return self.ops.reshape(
                layer(tf.reshape(inputs[0], (-1, primitive.size))), self.ops.shape(inputs[0])
            )
        return layer(*inputs)

    def read(self, primitive: primitives.Primitive, key: str) -> Tensor:
        return self.ops.asarray(SLOTS[primitive.kind](self.layers[primitive.name])[key].variable.value)

    def assign(self, primitive: primitives.Primitive, key: str, value: Tensor) -> None:
        SLOTS[primitive.kind](self.layers[primitive.name])[key].variable.assign(tf.stop_gradient(value))

    def paused(self, path: tuple[str, ...]) -> bool:
        """In Keras, a batch norm that is not `trainable` uses its running statistics."""
        layer = self.layers.get(".".join(path))
        return isinstance(layer, BatchNormalization) and not layer.trainable


class TensorLayers(BoundLayers):
    """The leaves over any tensors; `layers` lends the native pieces."""

    def __init__(self, ops: Ops, weights: Mapping[str, Tensor], layers: Mapping[str, Any]) -> None:
        super().__init__(ops, weights)
        self.layers = layers

    def apply(self, primitive: primitives.Primitive, *inputs: Any) -> Any:
        if not isinstance(primitive, primitives.Native):
            return primitive.compute(self.ops, self.of(primitive), *inputs)
        layer = self.layers[primitive.name]
        variables = {name: slot.variable for name, slot in slots(primitive, layer)}
        values = [
            (variable, tf.cast(self.weights[name], variable.dtype)) for name, variable in variables.items()
        ]
        with keras.StatelessScope(values) as scope:
            y = layer(inputs[0], training=inputs[1])
        for name, variable in variables.items():
            if inputs[1] and not variable.trainable:
                self.assigned[name] = scope.get_current_value(variable)
        return self.ops.cast(y)
