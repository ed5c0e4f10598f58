"""Run a user's own Keras model, and leave it as it was."""

import contextlib
import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from twinrl.core.errors import UnsupportedError
from twinrl.core.foreign.graph import Node
from twinrl.core.foreign.network import Batch, ForeignNetwork, RoundingErrors, low_precision, not_built
from twinrl.core.ops import Array, Tensor
from twinrl.tf_backend import compat
from twinrl.tf_backend.foreign_graph import record
from twinrl.tf_backend.precision import full_precision


def wrap(network: object) -> ForeignNetwork | None:
    """Return `network` as twinrl runs it, if it is a Keras model or layer, or a method of one."""
    model = network.__self__ if inspect.ismethod(network) else network
    if not (isinstance(model, keras.Layer) and callable(network)):
        return None
    return KerasNetwork(model, network)


def input_gradients(loss: Callable[[Sequence[Tensor]], Tensor], inputs: Sequence[Tensor]) -> list[Array]:
    """Return the gradient of `loss(inputs)` for each input."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        value = loss(inputs)
    gradients = tape.gradient(value, inputs, unconnected_gradients="zero")
    return [np.array(tf.convert_to_tensor(x)) for x in gradients]


class KerasNetwork(ForeignNetwork):
    backend = "tf"

    def __init__(self, model: keras.Layer, function: Callable[..., object]) -> None:
        """`function` is `model` itself, or one of its methods."""
        self.model = model
        self.function = function
        self.name = type(model).__name__
        if keras.config.backend() != "tensorflow":
            raise UnsupportedError(
                f"{self.name} runs on {keras.config.backend()}. Set KERAS_BACKEND=tensorflow."
            )
        if not model.built and not model.weights:
            raise not_built(self.name)
        for layer in compat.layers_within(model):
            if layer.compute_dtype not in ("float32", "float64"):
                raise low_precision(layer.name, layer.compute_dtype)
        self.parameter_count = sum(math.prod(weight.shape) for weight in model.weights)

    def _call(self, batch: Batch, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        mode = {"training": False} if self.function is self.model else {}
        return self._outputs_in(self.function(batch.nest(tensors), **mode), tf.is_tensor)

    def jittered(self, errors: RoundingErrors) -> contextlib.AbstractContextManager[object]:
        weights = [x for x in self.model.weights if isinstance(x, keras.Variable) and "float" in x.dtype]
        scope: contextlib.AbstractContextManager[object] = keras.StatelessScope(
            [(x, errors.jitter(x.numpy())) for x in weights]
        )
        return scope

    def _run(self, batch: Batch) -> dict[str, Array]:
        with self._evaluating():
            outputs = self._call(batch, [tf.constant(x) for x in batch.arrays])
            return {name: np.array(x) for name, x in outputs.items()}

    def _gradients(self, batch: Batch, coefficients: Mapping[str, Array]) -> list[Array]:
        def loss(tensors: Sequence[Tensor]) -> Tensor:
            outputs = self._call(batch, tensors)
            return sum(
                tf.reduce_sum(tf.cast(outputs[name], tf.float32) * x) for name, x in coefficients.items()
            )

        with self._evaluating():
            return input_gradients(loss, [tf.constant(x) for x in batch.arrays])

    def _record(self, batch: Batch) -> dict[str, Node]:
        with self._evaluating():
            return record(self.model, lambda tensors: self._call(batch, tensors), batch.arrays)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Put back what a call may change even in evaluation mode, such as a counter or a layer's random state."""
        statistics = [(variable, variable.numpy()) for variable in self.model.non_trainable_variables]
        try:
            with full_precision():
                yield
        finally:
            for variable, value in statistics:
                if not np.array_equal(variable.numpy(), value):
                    variable.assign(value)

    def _cause(self, error: Exception) -> str:
        """Keras puts the first cause in bold, amid a dump of each enclosing layer's arguments."""
        in_bold = re.findall("\x1b\\[1m([^\x1b]*)\x1b\\[0m", str(error))
        return " ".join((in_bold[0] if in_bold else str(error)).split())
