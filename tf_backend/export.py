"""TensorFlow's deployment formats: a SavedModel with a serving signature, and LiteRT."""

import contextlib
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from twinrl.core.errors import import_extra
from twinrl.core.execution.backend import ExportSource
from twinrl.core.model import elementary
from twinrl.core.model.serving import Runner
from twinrl.core.ops import Array, Kind, Ops, Tensor
from twinrl.tf_backend.ops import TfOps

_LITERT_IDENTIFIER = b"TFL3"


class _LiteOps(TfOps):
    """The same functions, in the operators that LiteRT has built in."""

    def __init__(self) -> None:
        super().__init__("float32")
        self._types["int"] = tf.int32  # Many of its kernels lack int64.

    def cast(self, x: Tensor, kind: Kind = "float") -> Tensor:
        if kind == "int" and x.dtype == tf.int64:  # A wrong value must not wrap around into the range.
            x = tf.minimum(tf.maximum(x, -(2**31)), 2**31 - 1)
        return super().cast(x, kind)

    def arange(self, count: int | Tensor) -> Tensor:
        return tf.range(count) if tf.is_tensor(count) else self.asarray(np.arange(count), "int")

    def split(self, x: Tensor, sizes: Sequence[int], axis: int = -1) -> list[Tensor]:
        if x.dtype != tf.bool:
            return super().split(x, sizes, axis)
        return [part > 0 for part in super().split(self.cast(x), sizes, axis)]

    def argmax(self, x: Tensor, axis: int = -1) -> Tensor:
        return tf.argmax(x, axis, output_type=tf.int32)

    def softplus(self, x: Tensor) -> Tensor:
        """LiteRT's own stops at 88.4."""
        return tf.nn.relu(x) + tf.math.log(1 + tf.exp(-tf.abs(x)))

    def erf(self, x: Tensor) -> Tensor:
        """Abramowitz and Stegun's 7.1.26, whose error of 1.5e-7 is that of float32 itself."""
        t = 1 / (1 + 0.3275911 * tf.abs(x))
        coefficients = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
        polynomial = sum(a * math.prod([t] * power) for power, a in enumerate(coefficients, 1))
        magnitude = 1 - polynomial * tf.exp(-x * x)
        return tf.where(x < 0, -magnitude, magnitude)

    def lgamma(self, x: Tensor) -> Tensor:
        return elementary.lgamma(self, x)

    def solve_triangular(self, lower: Tensor, b: Tensor) -> Tensor:
        return elementary.solve_triangular(self, lower, b)


def _save(source: ExportSource, ops: Ops, path: Path) -> list[str]:
    """Write a SavedModel whose one signature runs the serving function with `ops`. Return its outputs, in order."""
    output_names: list[str] = []
    serving = source.serving
    # Plain variables: from a Keras model's own, LiteRT's converter gives garbage and no error.
    weights = {name: tf.Variable(x, trainable=False) for name, x in source.weights.items()}

    def serve(**tensors: Tensor) -> dict[str, Tensor]:
        values = {name: tf.convert_to_tensor(variable) for name, variable in weights.items()}
        outputs = serving(ops, source.runtime.bind(ops, values), tensors)
        output_names[:] = outputs
        return {name: tf.cast(x, tf.int64) if x.dtype.is_integer else x for name, x in outputs.items()}

    signature = {
        port.name: tf.TensorSpec((None, *port.shape), port.dtype, port.name) for port in serving.inputs
    }
    module = tf.Module()
    module.weights = list(weights.values())
    graph = tf.function(serve, autograph=False).get_concrete_function(**signature)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    try:
        tf.saved_model.save(module, str(path), {"serving_default": graph}, options)
    except tf.errors.OpError as error:  # The graph is already traced, so this is the file system.
        cause = error.message.rpartition("; ")[2].partition(" [Op:")[0]
        raise OSError(cause) from error
    return output_names


def write_savedmodel(source: ExportSource, path: Path) -> None:
    """Write a SavedModel folder."""
    _save(source, source.runtime.ops, path)


def open_savedmodel(path: Path) -> Runner:
    """Load a SavedModel, as a function from named arrays to named arrays."""
    loaded = tf.saved_model.load(str(path))

    def run(inputs: Mapping[str, Array]) -> dict[str, Array]:
        outputs = loaded.signatures["serving_default"](**{name: tf.constant(x) for name, x in inputs.items()})
        return {name: x.numpy() for name, x in outputs.items()}

    return run


def write_litert(source: ExportSource, path: Path) -> None:
    """Write a LiteRT file of built-in operators only."""
    import_extra("ai_edge_litert", "litert", "export to LiteRT")
    with tempfile.TemporaryDirectory() as folder:
        output_names = _save(source, _LiteOps(), Path(folder))
        converter = tf.lite.TFLiteConverter.from_saved_model(folder)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        path.write_bytes(converter.convert())
    with editing_litert(path) as model:
        graph, signature = model.subgraphs[0], model.signatureDefs[0]
        graph.inputs = _in_order(graph, signature.inputs, list(source.example))
        graph.outputs = _in_order(graph, signature.outputs, output_names)


def _in_order(graph: Any, ports: list[Any], names: list[str]) -> list[int]:
    """Name and sort one side of a signature, and return its tensors. C programs read them by their index."""
    ports.sort(key=lambda port: names.index(port.name.decode()))
    for port in reversed(ports):  # Two outputs that are equal share a tensor, which gets the first name.
        graph.tensors[port.tensorIndex].name = port.name
    return [port.tensorIndex for port in ports]


@contextlib.contextmanager
def editing_litert(path: Path) -> Iterator[Any]:
    """Yield the content of a LiteRT file as the objects of its schema, and write them back."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    yield model
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), _LITERT_IDENTIFIER)
    path.write_bytes(builder.Output())
