"""Plan to `keras.Model`."""

import contextlib
import functools
import random
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from twinrl.core.errors import InputError, RunError, TwinRLError
from twinrl.core.execution.compiling import Program, PureFunction, compile
from twinrl.core.execution.runtime import (
    BuiltModel,
    ModelFunction,
    Runtime,
    float_type,
    map_outputs,
    parse_device,
)
from twinrl.core.graph.call import BoundLayers
from twinrl.core.model.inputs import Inputs
from twinrl.core.model.plan import Plan
from twinrl.core.model.spec import ModelSpec, SpecSource
from twinrl.core.ops import Array, Ops, Tensor, no_autograph
from twinrl.core.spaces.serial import space_from_json, space_to_json
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.arguments import flag
from twinrl.tf_backend import compat
from twinrl.tf_backend.devices import exactly_on, find_device, full_precision, hide_gpus, is_default
from twinrl.tf_backend.layers import KerasLayers, Slot, TensorLayers, make_layer, slots
from twinrl.tf_backend.ops import TfOps, on_this_thread


class TfRuntime(Runtime):
    name = "tf"

    def __init__(self, plan: Plan, dtype: str, device: str) -> None:
        self.plan, self.ops, self.device, self.metadata = plan, TfOps(dtype, device), device, {}
        self.native: dict[str, Any] = {}
        taken: set[str] = set()
        with tf.init_scope(), tf.device(device):
            for primitive in plan.primitives.values():
                name = re.sub(r"[^A-Za-z0-9_]", "_", primitive.name)
                name += f"_{len(taken)}" * (name in taken)
                taken.add(name)
                self.native[primitive.name] = make_layer(primitive, name, dtype)
        self.layers = KerasLayers(self.ops, self.native)
        self._graphs: dict[Any, Any] = {}

    def _slots(self) -> Iterator[tuple[str, Slot]]:
        for primitive in self.plan.primitives.values():
            yield from slots(primitive, self.native[primitive.name])

    def get_weights(self) -> dict[str, Array]:
        # In a float16 model Keras keeps the weights of its norms in float32.
        planned = dict.fromkeys(self.plan.parameters, self.dtype)
        with tf.device(self.device):
            return {
                name: np.array(slot.canonical(slot.variable.value).numpy(), planned.get(name))
                for name, slot in self._slots()
            }

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        slots = dict(self._slots())  # A layer that has been altered is refused before any weight changes.
        with tf.device(self.device):
            for name in slots.keys() & weights.keys():
                slots[name].write(weights[name])

    def trainable(self) -> list[str]:
        return [name for name, slot in self._slots() if slot.variable.trainable]

    def predict(self, inputs: Inputs, with_value: bool = True) -> dict[str, Any]:
        """Runs a graph, which is many times faster than eager Keras. One step of memory gets a graph with no loop."""
        timed = self.plan.has_memory and next(iter(inputs.values())).shape[1] > 1
        key = (with_value, timed, *((name, x.dtype) for name, x in inputs.items()))
        if key not in self._graphs:
            forward = functools.partial(self.plan.forward, with_value=with_value)
            self._graphs[key] = self._trace(forward, inputs, 1 + timed)
        outputs: dict[str, Any] = self._graphs[key](inputs)
        if np.isnan(outputs["features" if self.plan.head is None else self.plan.head.key]).any():
            self.explain(inputs)
        return outputs

    def compile(self, function: ModelFunction) -> Callable[[Inputs], dict[str, Any]]:
        return compile(
            lambda ops, layers, inputs: function(ops, layers, dict(inputs)), self._compile_for_acting
        )

    def _compile_for_acting(self, function: PureFunction, example: Mapping[str, Array]) -> Program:
        graph: Program = self._trace(function, example, open_axes=0)
        if self.plan.native or "GPU" in self.device:
            return graph

        def step(inputs: Mapping[str, Array]) -> Any:
            with on_this_thread():
                return graph(inputs)

        return step

    def _trace(self, function: Callable[..., Any], inputs: Mapping[str, Array], open_axes: int) -> Program:
        """A graph of `function(ops, layers, inputs)` that takes any size in the first `open_axes` of batch and time."""

        def run(*tensors: Tensor) -> Any:
            return function(self.ops, self.layers, dict(zip(names, tensors, strict=True)))

        names, signature = list(inputs), []
        for name, x in inputs.items():
            count = min(open_axes, 1 if name == "lengths" or name.startswith("state.") else 2)
            signature.append(tf.TensorSpec((*[None] * count, *x.shape[count:]), x.dtype))
        with _original_errors(), tf.device(self.device):
            graph = tf.function(run, autograph=False).get_concrete_function(*signature)
        run_graph = compat.flat_call(graph)
        in_order = tf.nest.flatten(graph.structured_outputs)
        positions = tf.nest.pack_sequence_as(graph.structured_outputs, range(len(in_order)))

        def call(given: Mapping[str, Array]) -> dict[str, Any]:
            with exactly_on(self.device):
                outputs = run_graph([tf.constant(x) for x in given.values()])
            return map_outputs(lambda position: self.ops.to_numpy(outputs[position]), positions)

        return call

    def bind(self, ops: Ops, weights: Mapping[str, Tensor]) -> BoundLayers:
        return TensorLayers(ops, weights, self.native)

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
        with tf.device(self.device), full_precision():
            yield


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


def _is_symbolic(nest: Any) -> bool:
    """Whether a nest of arguments holds a `keras.Input`, or something computed from one."""
    if isinstance(nest, Mapping):
        return any(map(_is_symbolic, nest.values()))
    if isinstance(nest, list | tuple):
        return any(map(_is_symbolic, nest))
    return isinstance(nest, keras.KerasTensor)


@keras.saving.register_keras_serializable(package="twinrl")
class KerasModel(BuiltModel, keras.Model):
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
        # `fit` and `predict` would compile for the default device, and XLA cannot reach weights on another.
        self.supports_jit = is_default(device)

    @no_autograph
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
        arguments = {"action_mask": action_mask, "noise": noise, **memory}
        arguments = {name: value for name, value in arguments.items() if value is not None}
        mode = {} if training is None else {"training": flag("training", training)}
        if _is_symbolic(obs) or _is_symbolic(arguments):
            return self._add_to_graph(obs, arguments | mode)
        with _original_errors(), runtime.ops.on_device():
            inputs = self.plan.gather(runtime.ops, obs, action_mask=action_mask, noise=noise, **memory)
            return super().__call__(inputs, gathered=True, **mode)

    def _add_to_graph(self, obs: Any, arguments: dict[str, Any]) -> Any:
        """A call on `keras.Input`s. The functional model later repeats it with tensors in their places."""
        if isinstance(arguments.get("noise"), np.random.Generator):
            raise InputError(
                "noise: a functional model cannot hold a NumPy generator. Pass keras.Input tensors."
            )
        with _original_errors():
            return compat.symbolic_call(self, obs, **arguments)

    @no_autograph
    def call(
        self, obs: Any, training: bool | None = None, gathered: bool = False, **arguments: Any
    ) -> dict[str, Any]:
        runtime = self.twinrl_runtime
        inputs = obs if gathered else self.plan.gather(runtime.ops, obs, **arguments)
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


def start(device: Any = "auto") -> None:
    """Prepare a process of twinrl's own for work on `device`, doing TensorFlow's noisy start-up now."""
    tf.config.list_physical_devices("GPU")
    if parse_device(device)[0] == "cpu":
        hide_gpus()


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
