"""The primitives as Keras layers, and their weights to and from the canonical form."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from twinrl.core.graph import primitives
from twinrl.core.graph.call import BoundLayers
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.tf_backend import compat
from twinrl.tf_backend.ops import TfOps
from twinrl.tf_backend.settings import refuse_edits, spec_settings


class Slot(NamedTuple):
    """Where a canonical weight lives."""

    variable: keras.Variable
    row: int | None = None
    """The row of the variable, if it holds several weights."""
    swaps_gates: bool = False
    """Whether it holds a GRU's gates, of which Keras has the first two the other way round."""

    def canonical(self, native: Tensor) -> Tensor:
        """Return the variable's value, or its gradient, in canonical layout."""
        x = native if self.row is None else native[self.row]
        if not self.swaps_gates:
            return x
        update, reset, new = tf.split(x, 3, -1)
        return tf.concat([reset, update, new], -1)

    def read(self) -> Tensor:
        """Return the weight in canonical layout."""
        return self.canonical(self.variable.value)

    def write(self, array: Array) -> None:
        """Set the weight from an array in canonical layout."""
        value = tf.constant(np.asarray(array).astype(self.variable.dtype))
        if self.swaps_gates:  # Swapping two gates is its own inverse.
            value = self._replace(row=None).canonical(value)
        if self.row is not None:
            value = tf.tensor_scatter_nd_update(self.variable.value, [[self.row]], value[None])
        self.variable.assign(value)


class Weight(keras.layers.Layer):
    """A free tensor, which does not train if it is a statistic."""

    def __init__(self, primitive: primitives.Weight, **settings: Any) -> None:
        super().__init__(**settings)
        parameter = primitive.parameters["value"]
        self.value = self.add_weight(
            name="value", shape=parameter.shape, initializer="zeros", trainable=not parameter.statistic
        )

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.value.shape


class BatchNormalization(keras.layers.BatchNormalization):
    """Takes a batch's moments from its caller, who knows which rows are padding, and moves the running ones."""

    def call(self, x: Tensor, moments: Sequence[Tensor] | None = None) -> Tensor:
        moments = moments or (self.moving_mean, self.moving_variance)
        mean, variance = (tf.cast(part, x.dtype) for part in moments)
        scale, offset = (tf.cast(part, x.dtype) for part in (self.gamma, self.beta))
        return (x - mean) * (scale * tf.math.rsqrt(variance + self.epsilon)) + offset


class LayerNormalization(keras.layers.LayerNormalization):
    """Keras's own formula takes the mean off after scaling, which loses digits where the mean is large."""

    def call(self, x: Tensor) -> Tensor:
        scale, offset = (tf.cast(part, x.dtype) for part in (self.gamma, self.beta))
        return TfOps(x.dtype.name).layer_norm(x, scale, offset, self.epsilon)


class RMSNormalization(keras.layers.RMSNormalization):
    """Runs core's formula, which does not overflow in float16."""

    def call(self, x: Tensor) -> Tensor:
        return primitives.rms_norm(TfOps(x.dtype.name), x, tf.cast(self.scale, x.dtype), self.epsilon)


class GroupNormalization(keras.layers.GroupNormalization):
    """As with `LayerNormalization`, Keras's own formula loses digits where the mean is large."""

    def call(self, x: Tensor) -> Tensor:
        scale, offset = (tf.cast(part, x.dtype) for part in (self.gamma, self.beta))
        return primitives.group_norm(TfOps(x.dtype.name), x, scale, offset, self.groups, self.epsilon)


class Conv2D(keras.layers.Conv2D):
    """For groups and dilations. Keras's own needs XLA for the first, and takes no stride with the second."""

    def convolution_op(self, x: Tensor, kernel: Tensor) -> Tensor:
        options = self.strides, self.padding == "same", self.dilation_rate, self.groups
        return TfOps(x.dtype.name).conv2d(x, tf.cast(kernel, x.dtype), None, *options)


class Conv1D(keras.layers.Conv1D):
    """As `Conv2D`, for a series."""

    def call(self, x: Tensor) -> Tensor:
        # Keras's `Conv1D.call` goes round `convolution_op`. That of its base class does not.
        return super(keras.layers.Conv1D, self).call(x)

    def convolution_op(self, x: Tensor, kernel: Tensor) -> Tensor:
        options = (1, self.strides[0]), self.padding == "same", (1, self.dilation_rate[0]), self.groups
        return TfOps(x.dtype.name).conv2d(x[:, None], tf.cast(kernel, x.dtype)[None], None, *options)[:, 0]


def _unbuilt_layer(primitive: primitives.Primitive, **settings: str) -> tuple[keras.Layer, tuple[Any, ...]]:
    """Return the Keras layer of `primitive`, and the shape of its input after the batch axis."""
    match primitive:
        case primitives.Weight():
            return Weight(primitive, **settings), ()
        case primitives.Dense(inputs=inputs, outputs=outputs, bias=bias):
            layer = keras.layers.Dense(outputs, use_bias=bias, kernel_initializer="zeros", **settings)
            return layer, (inputs,)
        case primitives.Conv():
            return _conv(keras.layers.Conv2D, Conv2D, primitive, **settings), primitive.image
        case primitives.Conv1d():
            return _conv(keras.layers.Conv1D, Conv1D, primitive, **settings), primitive.series
        case primitives.LayerNorm(size=size, epsilon=epsilon):
            return LayerNormalization(epsilon=epsilon, **settings), (size,)
        case primitives.RmsNorm(shape=shape, epsilon=epsilon):
            return RMSNormalization(epsilon=epsilon, **settings), shape
        case primitives.GroupNorm(shape=shape, groups=groups, epsilon=epsilon):
            return GroupNormalization(groups, epsilon=epsilon, **settings), shape
        case primitives.BatchNorm(size=size, epsilon=epsilon, momentum=momentum):
            return BatchNormalization(momentum=1 - momentum, epsilon=epsilon, **settings), (size,)
        case primitives.Embedding(count=count, size=size):
            return keras.layers.Embedding(count, size, embeddings_initializer="zeros", **settings), ()
        case primitives.Lstm(inputs=inputs, size=size):
            return _recurrent(keras.layers.LSTM, size, unit_forget_bias=False, **settings), (None, inputs)
        case primitives.Gru(inputs=inputs, size=size):
            return _recurrent(keras.layers.GRU, size, reset_after=True, **settings), (None, inputs)
    raise TypeError(f"no Keras layer stands for a {primitive.kind}.")


def _conv(
    plain: type[keras.Layer],
    general: type[keras.Layer],
    primitive: primitives.Conv | primitives.Conv1d,
    **settings: str,
) -> keras.Layer:
    is_plain = primitive.groups == 1 and primitive.span == primitive.size
    layer = (plain if is_plain else general)(
        primitive.channels,
        primitive.size,
        primitive.stride,
        padding="same" if primitive.same else "valid",
        data_format="channels_last",
        groups=primitive.groups,
        use_bias=primitive.bias,
        kernel_initializer="zeros",
        **settings,
    )
    if not is_plain:  # The constructor refuses a dilation beside a stride.
        layer.dilation_rate = tuple(np.atleast_1d(primitive.dilation).tolist())
    return layer


def _recurrent(cls: type[keras.Layer], size: int, **settings: object) -> keras.Layer:
    layer = cls(
        size,
        return_sequences=True,
        return_state=True,
        kernel_initializer="zeros",
        recurrent_initializer="zeros",
        seed=0,
        **settings,
    )
    # Their random state serves dropout, which is off.
    compat.drop_seed_generators(layer)
    compat.drop_seed_generators(layer.cell)
    return layer


# For each kind of primitive, the slot of each weight of its layer.
SLOTS: dict[str, Callable[[keras.Layer], dict[str, Slot]]] = {
    "weight": lambda layer: {"value": Slot(layer.value)},
    "dense": lambda layer: {"kernel": Slot(layer.kernel), "bias": Slot(layer.bias)},
    "conv2d": lambda layer: {"kernel": Slot(layer.kernel), "bias": Slot(layer.bias)},
    "conv1d": lambda layer: {"kernel": Slot(layer.kernel), "bias": Slot(layer.bias)},
    "layer_norm": lambda layer: {"scale": Slot(layer.gamma), "offset": Slot(layer.beta)},
    "rms_norm": lambda layer: {"scale": Slot(layer.scale)},
    "group_norm": lambda layer: {"scale": Slot(layer.gamma), "offset": Slot(layer.beta)},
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
        "kernel": Slot(layer.cell.kernel, swaps_gates=True),
        "recurrent_kernel": Slot(layer.cell.recurrent_kernel, swaps_gates=True),
        "bias": Slot(layer.cell.bias, 0, swaps_gates=True),
        "recurrent_bias": Slot(layer.cell.bias, 1, swaps_gates=True),
    },
    # Keras numbers its layers' names across a process, so only the position is the same next time.
    "native": lambda layer: {
        f"{index}_{variable.name}": Slot(variable)
        for index, variable in enumerate(compat.variables_in_fixed_order(layer))
    },
}


def make_layers(planned: Iterable[primitives.Primitive], dtype: str) -> dict[str, keras.Layer]:
    """Return a new layer for each primitive, by the primitive's name."""
    layers: dict[str, keras.Layer] = {}
    keras_names: set[str] = set()
    for primitive in planned:
        keras_name = re.sub(r"[^A-Za-z0-9_]", "_", primitive.name)
        if keras_name in keras_names:
            keras_name += f"_{len(keras_names)}"
        keras_names.add(keras_name)
        layers[primitive.name] = _make_layer(primitive, keras_name, dtype)
    return layers


def _make_layer(primitive: primitives.Primitive, name: str, dtype: str) -> keras.Layer:
    """Build the layer at once. If that were left to Keras, the model's `call` would run twice."""
    if isinstance(primitive, primitives.Native):
        layer = primitive.make("tf")
        if not layer.built:
            layer(tf.zeros((1, *primitive.shape), dtype))
    else:
        layer, shape = _unbuilt_layer(primitive, name=name, dtype=dtype)
        layer.build((None, *shape))
    if primitive.frozen:
        layer.trainable = False
    return layer


def slots(primitive: primitives.Primitive, layer: keras.Layer) -> Iterator[tuple[str, Slot]]:
    """Yield the canonical name and the slot of each weight of `primitive`, which `layer` runs."""
    is_altered = layer.quantization_mode or getattr(layer, "lora_enabled", False)
    if primitive.names and is_altered:
        raise primitives.altered(primitive)
    for key, slot in SLOTS[primitive.kind](layer).items():
        if slot.variable is not None:
            yield primitive.canonical(key), slot


def _seeded_states(layer: keras.Layer, seed: Tensor | None) -> list[tuple[keras.Variable, Tensor]]:
    """Return a new state for each random generator of a native piece. `seed` is as `primitives.Native` gives it."""
    if seed is None:
        return []
    whole = tf.cast(tf.cast(seed[0], tf.float32) * 2**24, tf.int32)
    # The second number counts the draws, so each generator starts far from the others.
    return [
        (state, tf.cast(tf.stack([whole, index << 16]), state.dtype))
        for index, state in enumerate(compat.seed_states(layer))
    ]


class NativeLayers:
    """Runs each primitive through the model's own Keras layer."""

    def __init__(self, ops: Ops, layers: Mapping[str, keras.Layer]) -> None:
        self.ops = ops
        self.layers = layers
        self._as_built = {name: spec_settings(layer) for name, layer in layers.items()}

    def refuse_edits(self, primitive: primitives.Primitive) -> None:
        """Refuse a primitive whose layer no longer computes what the spec says."""
        if not isinstance(primitive, primitives.Native):
            refuse_edits(primitive, self.layers[primitive.name], self._as_built[primitive.name])

    def _slots(self, primitive: primitives.Primitive) -> dict[str, Slot]:
        return SLOTS[primitive.kind](self.layers[primitive.name])

    def apply(self, primitive: primitives.Primitive, *inputs: Any) -> Any:
        layer = self.layers[primitive.name]
        x = inputs[0]
        if isinstance(primitive, primitives.Recurrent):
            # Keras's loop cannot reset inside a sequence, so a masked scan runs on its cell's variables.
            self.refuse_edits(primitive)
            weights = {key: slot.read() for key, slot in self._slots(primitive).items()}
            return primitive.compute(self.ops, weights, *inputs)
        if isinstance(primitive, primitives.Native):
            _, training, seed = inputs
            for state, value in _seeded_states(layer, seed):
                state.assign(value)
            return self.ops.cast(layer(x, training=training))
        if len(x.shape) > 2 and isinstance(primitive, primitives.LayerNorm):  # It was built for rows.
            rows = tf.reshape(x, (-1, primitive.size))
            return self.ops.reshape(self.ops.cast(layer(rows)), self.ops.shape(x))
        return self.ops.cast(layer(*inputs))  # The user may have given the layer another `dtype_policy`.

    def next_momentum(self, norm: primitives.BatchNorm) -> float:
        """Keras's `momentum` is the weight of the old statistics."""
        momentum: float = self.layers[norm.name].momentum
        return 1 - momentum

    def read(self, primitive: primitives.Primitive, key: str) -> Tensor:
        return self.ops.asarray(self._slots(primitive)[key].variable.value)

    def assign(self, primitive: primitives.Primitive, key: str, value: Tensor) -> None:
        self._slots(primitive)[key].variable.assign(tf.stop_gradient(value))

    def is_in_eval_mode(self, path: tuple[str, ...]) -> bool:
        """In Keras, a batch norm that is not `trainable` uses its running statistics."""
        layer = self.layers.get(".".join(path))
        return isinstance(layer, BatchNormalization) and not layer.trainable


class FunctionalLayers(BoundLayers):
    """Runs each primitive as a function of `weights`. `layers` lends the native pieces."""

    def __init__(self, ops: Ops, weights: Mapping[str, Tensor], layers: Mapping[str, keras.Layer]) -> None:
        super().__init__(ops, weights)
        self.layers = layers

    def apply(self, primitive: primitives.Primitive, *inputs: Any) -> Any:
        if isinstance(primitive, primitives.Native):
            return self._apply_native(primitive, *inputs)
        return super().apply(primitive, *inputs)

    def _apply_native(
        self, primitive: primitives.Native, x: Tensor, training: bool, seed: Tensor | None
    ) -> Tensor:
        layer = self.layers[primitive.name]
        variables = {name: slot.variable for name, slot in slots(primitive, layer)}
        values = [
            (variable, tf.cast(self.weights[name], variable.dtype)) for name, variable in variables.items()
        ]
        with keras.StatelessScope(values + _seeded_states(layer, seed)) as scope:
            y = layer(x, training=training)
        for name, variable in variables.items():
            if training and not variable.trainable:
                self.assigned[name] = scope.get_current_value(variable)
        return self.ops.cast(y)
