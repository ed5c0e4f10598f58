"""Plan to `keras.Model`."""

import contextlib
import random
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from twinrl.core.arguments import flag
from twinrl.core.errors import RunError, TwinRLError
from twinrl.core.networks.call import BoundLayers
from twinrl.core.networks.inputs import Inputs
from twinrl.core.networks.plan import Plan
from twinrl.core.ops import Array, Tensor, untouched
from twinrl.core.runtime import NativeModel, Runtime, float_type, map_outputs, parse_device
from twinrl.core.spaces.serial import space_from_json, space_to_json
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.model import ModelSpec, SpecSource
from twinrl.tf_backend.layers import KerasLayers, Slot, TensorLayers, make_layer, slots
from twinrl.tf_backend.ops import TfOps, on_this_thread


class TfRuntime(Runtime):
    name = "tf"

    def __init__(self, plan: Plan, dtype: str, device: str) -> None:
        self.plan, self.ops, self.device, self.metadata = plan, TfOps(dtype), device, {}
        self.native: dict[str, Any] = {}
        taken: set[str] = set()
        with tf.init_scope(), tf.device(device):
            for leaf in plan.leaves.values():
                name = re.sub(r"[^A-Za-z0-9_]", "_", leaf.name)
                name += f"_{len(taken)}" * (name in taken)
                taken.add(name)
                self.native[leaf.name] = make_layer(leaf, name, dtype)
        self.layers = KerasLayers(self.ops, self.native)
        self._graphs: dict[Any, Any] = {}

    def _slots(self) -> Iterator[tuple[str, Slot]]:
        for leaf in self.plan.leaves.values():
            yield from slots(leaf, self.native[leaf.name])

    def get_weights(self) -> dict[str, Array]:
        # In a float16 model Keras keeps the weights of its norms in float32.
        planned = dict.fromkeys(self.plan.parameters, self.dtype)
        return {
            name: np.array(slot.canonical(slot.variable.value).numpy(), planned.get(name))
            for name, slot in self._slots()
        }

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        for name, slot in self._slots():
            if name in weights:
                slot.write(weights[name])

    def trainable(self) -> list[str]:
        return [name for name, slot in self._slots() if slot.variable.trainable]

    def predict(self, inputs: Inputs, with_value: bool = True) -> dict[str, Any]:
        """Runs a graph, which is many times faster than eager Keras. One step of memory gets a graph with no loop."""
        timed = self.plan.has_memory and next(iter(inputs.values())).shape[1] > 1
        key = (with_value, timed, *((name, x.dtype) for name, x in inputs.items()))
        if key not in self._graphs:
            self._graphs[key] = self._trace(inputs, with_value, 1 + timed)
        outputs: dict[str, Any] = self._graphs[key](inputs)
        if np.isnan(outputs["features" if self.plan.head is None else self.plan.head.key]).any():
            self.explain(inputs)
        return outputs

    def stepper(self, inputs: Inputs) -> Callable[[Inputs], dict[str, Any]]:
        graph = self._trace(inputs, with_value=False, open_axes=0)
        if self.plan.native or "GPU" in self.device:
            return graph

        def step(given: Inputs) -> dict[str, Any]:
            with on_this_thread():
                return graph(given)

        return step

    def _trace(self, inputs: Inputs, with_value: bool, open_axes: int) -> Callable[[Inputs], dict[str, Any]]:
        """A graph that takes any size in the first `open_axes` of batch and time."""

        def run(*tensors: Tensor) -> dict[str, Any]:
            named = dict(zip(names, tensors, strict=True))
            with tf.device(self.device):
                return self.plan.forward(self.ops, self.layers, named, with_value=with_value)

        names, signature = list(inputs), []
        for name, x in inputs.items():
            count = min(open_axes, 1 if name == "lengths" or name.startswith("state.") else 2)
            signature.append(tf.TensorSpec((*[None] * count, *x.shape[count:]), x.dtype))
        with _original_errors():
            graph = tf.function(run, autograph=False).get_concrete_function(*signature)
        captured = graph.captured_inputs

        def call(given: Inputs) -> dict[str, Any]:
            # The public call spends longer on matching its arguments than a small model takes to run.
            outputs = graph._call_flat([tf.constant(x) for x in given.values()], captured)
            return map_outputs(self.ops.to_numpy, outputs)

        return call

    def bind(self, weights: Mapping[str, Tensor]) -> BoundLayers:
        return TensorLayers(self.ops, weights, self.native)

    def gradients(self, loss: Callable[[], Tensor]) -> dict[str, Array]:
        learning = {name: slot for name, slot in self._slots() if slot.variable.trainable}
        with tf.GradientTape() as tape:
            value = loss()
        found = tape.gradient(
            value, [slot.variable.value for slot in learning.values()], unconnected_gradients="zero"
        )
        pairs = zip(learning.items(), found, strict=True)
        return {name: np.array(slot.canonical(tf.convert_to_tensor(x))) for (name, slot), x in pairs}

    @contextlib.contextmanager
    def exact(self) -> Iterator[None]:
        before = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(before)


@contextlib.contextmanager
def _original_errors() -> Iterator[None]:
    """Keras wraps an error's message in a dump of each enclosing layer's arguments."""
    try:
        yield
    except TwinRLError as error:
        original: BaseException = error
        while isinstance(original.__context__, TwinRLError) and "Exception encountered" in str(original):
            original = original.__context__
        raise original from None


@keras.saving.register_keras_serializable(package="twinrl")
class KerasModel(NativeModel, keras.Model):
    def __init__(self, plan: Plan, dtype: str, device: str, name: str = "twinrl") -> None:
        if keras.config.backend() != "tensorflow":
            raise RunError(
                f"Keras is set to the {keras.config.backend()} backend, and twinrl's tf backend needs it on "
                "TensorFlow. Set KERAS_BACKEND=tensorflow before Keras is imported."
            )
        # Autocast would round float64 inputs, and turn indices into floats.
        super().__init__(name=name, dtype=dtype, autocast=False)
        self.plan, self.twinrl_runtime = plan, TfRuntime(plan, dtype, device)
        self.leaves = list(self.twinrl_runtime.native.values())
        self.built = True

    @untouched
    def __call__(
        self,
        obs: Any,
        training: bool | None = None,
        action_mask: Any = None,
        noise: Any = None,
        **memory: Any,
    ) -> Any:
        """Keras cannot look through every nest that Gymnasium makes, so `call` gets a flat dict of tensors."""
        runtime = self.twinrl_runtime
        if any(isinstance(x, keras.KerasTensor) for x in (obs.values() if isinstance(obs, dict) else [obs])):
            return super().__call__(obs, training=training)
        with (
            _original_errors(),
            contextlib.nullcontext() if runtime.ops.tracing() else tf.device(runtime.device),
        ):
            inputs = self.plan.gather(runtime.ops, obs, action_mask=action_mask, noise=noise, **memory)
            mode = {} if training is None else {"training": flag("training", training)}
            return super().__call__(inputs, gathered=True, **mode)

    @untouched
    def call(self, obs: Any, training: bool | None = None, gathered: bool = False) -> dict[str, Any]:
        runtime = self.twinrl_runtime
        inputs = obs if gathered else self.plan.gather(runtime.ops, obs)
        return self.plan.forward(runtime.ops, runtime.layers, inputs, bool(training))

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "dtype": self.twinrl_runtime.dtype,
            "spec": self.spec.to_dict(),
            "observation_space": space_to_json(self.observation_space),
            "action_space": space_to_json(self.action_space),
            "metadata": self.twinrl_runtime.metadata,
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "KerasModel":
        """With fresh weights, as `clone_model` promises, seeded from the generator that Keras itself uses."""
        spaces = (space_from_json(config[key]) for key in ("observation_space", "action_space"))
        plan = Plan(ModelSpec(**config["spec"]), *spaces)
        model = cls(plan, config["dtype"], find_device(None), config["name"])
        model.twinrl_runtime.set_weights(plan.initial_weights(random.getrandbits(32), config["dtype"]))
        model.twinrl_runtime.metadata.update(config["metadata"])
        return model


def start() -> None:
    """Do the framework's noisy start-up now."""
    tf.config.list_physical_devices("GPU")


def find_device(device: Any) -> str:
    kind, index = parse_device(device)
    count = 0 if kind == "cpu" else len(tf.config.get_visible_devices("GPU"))
    if kind == "gpu" and index >= count:
        raise RunError(f"device {device}: TensorFlow sees {count} GPUs. Use cpu, or auto to fall back to it.")
    return f"/GPU:{index}" if count else "/CPU:0"


def from_plan(
    plan: Plan, weights: Mapping[str, Array], dtype: Any = "float32", device: Any = None
) -> KerasModel:
    model = KerasModel(plan, float_type(dtype), find_device(device))
    model.twinrl_runtime.set_weights(weights)
    return model


def build(
    spec: SpecSource,
    observation_space: Space,
    action_space: Space,
    *,
    seed: int | None = 0,
    dtype: Any = "float32",
    device: Any = None,
) -> KerasModel:
    """The model that `spec` describes, in evaluation mode."""
    plan = Plan(spec, observation_space, action_space)
    return from_plan(plan, plan.initial_weights(seed, float_type(dtype)), dtype, device)
