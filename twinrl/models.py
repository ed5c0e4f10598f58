"""Build a model, run it, and move its weights."""

import copy
import weakref
from collections.abc import Collection, Mapping, Set
from typing import Any

import numpy as np

from twinrl import backends
from twinrl.core.errors import InputError, InputTypeError, suggest
from twinrl.core.execution.runtime import BackendName, BuiltModel, DeviceLike, DTypeLike, Outputs, Runtime
from twinrl.core.graph.action_distribution import ActionDistribution
from twinrl.core.graph.call import BoundLayers
from twinrl.core.graph.primitives import has_no_twin
from twinrl.core.graph.reading import as_tensor, refuse_rng_in_graph
from twinrl.core.model.inputs import Inputs, gather_observation
from twinrl.core.model.plan import Plan
from twinrl.core.model.spec import SpecSource
from twinrl.core.ops import Array, Tensor, no_autograph
from twinrl.core.spaces.layout import numbers
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.arguments import checked
from twinrl.core.specs.options import Size, Sizes
from twinrl.core.specs.places import within
from twinrl.numpy_backend.ops import NUMPY_OPS, NumpyOps

_EXACT_STATISTICS: weakref.WeakKeyDictionary[BuiltModel, dict[str, Array]] = weakref.WeakKeyDictionary()
"""For each model, the float64 values from which `update_statistics` last rounded its statistics."""


@checked
def build(
    spec: SpecSource,
    observation_space: Space,
    action_space: Space,
    backend: BackendName | None = None,
    *,
    seed: int | None = 0,
    dtype: DTypeLike = "float32",
    device: DeviceLike = None,
) -> BuiltModel:
    """Return the model that `spec` describes, in evaluation mode: a module of torch, Keras or Flax, or NumPy's.

    Args:
        spec: A `ModelSpec`, a mapping, or the path of a YAML or JSON file.
        observation_space: The Gymnasium space of one observation.
        action_space: The Gymnasium space of one action.
        backend: `torch`, `tf`, `jax` or `numpy`. The default is `$TWINRL_BACKEND`, else the first that is installed.
        seed: Decides the initial weights, which are the same on every backend. With the default, two builds of one
            spec are identical: give each member of an ensemble its own seed, or pass None for fresh weights.
        dtype: `float32`, `float64` or `float16`, by name or as a framework's type.
        device: `cpu` (the default), `gpu`, `gpu:N` or `auto`.
    """
    return backends.load(backend).build(
        spec, observation_space, action_space, seed=seed, dtype=dtype, device=device
    )


def predict(model: BuiltModel, obs: Any, action_mask: Any = None, **memory: Any) -> Outputs:
    """Return the outputs for a batch, in evaluation mode: NumPy in, NumPy out. A NaN or an infinity is refused.

    Args:
        model: A built model.
        obs: Nested as the space is, with the leading axes `[B]`, or `[B, T]` if the model has memory.
        action_mask: True for each allowed action, `[B, A]` or `[B, T, A]`.
        memory: Any of `state`, `episode_start`, `lengths`, `prev_action` and `prev_reward`; and the head's extra
            inputs, such as a critic's `action`.
    """
    runtime = backends.runtime(model)
    if isinstance(memory.get("state"), Mapping):
        memory["state"] = to_host(runtime, memory["state"])
    inputs = runtime.plan.gather(NUMPY_OPS, obs, action_mask=action_mask, **memory)
    check_finite(runtime, inputs)
    return runtime.predict(inputs)


def to_host(runtime: Runtime, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a state that may hold the model's own tensors, as arrays."""
    return {key: runtime.ops.to_numpy(x) if hasattr(x, "numpy") else x for key, x in state.items()}


def portable(dtype: str) -> str:
    """Return the type in which a model's numbers leave it: NumPy has no bfloat16."""
    return "float32" if dtype == "bfloat16" else dtype


def largest(x: Array) -> float:
    """Return the greatest magnitude in `x`; NaN if it holds one."""
    magnitudes = np.abs(x)
    return float(magnitudes.item(magnitudes.argmax()))  # On a few numbers this is much faster than `max`.


def check_finite(runtime: Runtime, inputs: Inputs) -> None:
    """Refuse a NaN, an infinity, or a number too large for the model's float type, unless it is padding."""
    for x in inputs.values():
        if x.dtype.kind == "f" and not largest(x) <= -runtime.ops.lowest:
            refuse_non_finite(runtime.plan, inputs, runtime.dtype)
            return


def refuse_non_finite(plan: Plan, inputs: Inputs, dtype: str) -> None:
    """Name the first NaN or infinity that the model would read. Padding may hold any."""
    with np.errstate(all="ignore"):
        plan.check_finite(NumpyOps(portable(dtype)), inputs)


@no_autograph
def initial_state(model: BuiltModel, batch_size: int | Tensor) -> dict[str, Tensor]:
    """Return the memory at an episode's start: the model's own tensors by name, each `[batch_size, ...]`.

    Args:
        model: A built model. If it has no memory, the result is empty.
        batch_size: The number of rows. In a graph it may be a scalar tensor.
    """
    runtime = backends.runtime(model)
    if isinstance(batch_size, int | np.integer):
        wrong = isinstance(batch_size, bool) or batch_size < 1
    else:  # A size that a graph leaves open.
        wrong = not runtime.ops.tracing() and "int" not in str(getattr(batch_size, "dtype", ""))
    if wrong:
        raise InputError(f"batch_size: expected a whole number from 1 up, got {batch_size!r:.80}.")
    with runtime.ops.on_device():
        return {
            key: runtime.ops.zeros((batch_size, *shape)) for key, shape in runtime.plan.state_shapes.items()
        }


@no_autograph
def distribution(model: BuiltModel, outputs: Mapping[str, Any]) -> ActionDistribution:
    """Return the action distribution that `outputs` stand for, on the model's backend.

    Args:
        model: A built model. For a Q head, the distribution is the softmax of the Q-values.
        outputs: What a call of the model returned. The distribution has its leading axes, `[B]` or `[B, T]`.
    """
    runtime = backends.runtime(model)
    return runtime.plan.distribution(runtime.ops, runtime.layers, outputs)


@no_autograph
@checked
def draw_noise(model: BuiltModel, rng: np.random.Generator, batch_shape: Size | Sizes) -> dict[str, Array]:
    """Return the `noise=` of one call in training mode, as arrays by name that a compiled graph can take.

    Args:
        model: A built model.
        rng: The generator to draw from.
        batch_shape: The leading axes of the call: `B`, or `(B, T)` if the model has memory.
    """
    runtime = backends.runtime(model)
    return runtime.plan.draw_noise(refuse_rng_in_graph(runtime.ops, rng), int(np.prod(batch_shape)))


def update_statistics(model: BuiltModel, obs: Any, lengths: Any = None) -> None:
    """Let the model's preprocessors see a batch of observations. Nothing else changes their statistics.

    Args:
        model: A built model, whose statistics change in place.
        obs: Nested as the space is, with the leading axes `[B]`, or `[B, T]` if the model has memory.
        lengths: With memory, the number of real steps in each row, `[B]`. Later steps are not counted.
    """
    runtime = backends.runtime(model)
    plan = runtime.plan
    inputs, batch_shape = gather_observation(plan, NUMPY_OPS, obs)
    if lengths is not None and not plan.has_memory:
        raise InputError("lengths was given, but this model has no memory.")
    if lengths is not None:
        inputs["lengths"] = as_tensor(NUMPY_OPS, lengths, "lengths", batch_shape[:1])
    if any(within(name, "preprocessors") for name in plan.native):  # Only its own backend runs such a piece.
        with runtime.exact():
            tensors = {name: runtime.ops.tensor(x) for name, x in inputs.items()}
            plan.observe(runtime.ops, runtime.layers, tensors)
        return
    stored = {name: x for name, x in runtime.get_weights().items() if within(name, "preprocessors")}
    layers = BoundLayers(NUMPY_OPS, unrounded(stored, _EXACT_STATISTICS.get(model, {})))
    plan.observe(NUMPY_OPS, layers, inputs)
    set_weights(model, layers.assigned, only=list(layers.assigned))
    _EXACT_STATISTICS[model] = layers.assigned


def unrounded(stored: Mapping[str, Array], exact: Mapping[str, Array]) -> dict[str, Array]:
    """Return a model's statistics in float64, with the digits that storing them has cut off.

    A running mean in float32 stops moving once each update is smaller than its rounding error.

    Args:
        stored: The statistics as the model holds them.
        exact: The float64 values that were last stored. One that no longer rounds to the stored value has been
            overwritten since, and is not used.
    """
    statistics = {name: x.astype(np.float64) for name, x in stored.items()}
    for name, x in exact.items():
        unchanged = np.asarray(x, stored[name].dtype) == stored[name]
        statistics[name] = np.where(unchanged, x, statistics[name])
    return statistics


def get_weights(model: BuiltModel) -> dict[str, Array]:
    """Return a copy of each weight by its canonical name, alike on every backend. Kernels are `[..., in, out]`."""
    return backends.runtime(model).get_weights()


def set_weights(
    model: BuiltModel, weights: Mapping[str, Any], only: Collection[str] | str | None = None
) -> None:
    """Assign a model's weights. If any is refused, none changes.

    Args:
        model: A built model.
        weights: Arrays or tensors by canonical name, shaped as `get_weights` gives them.
        only: The parts to assign, such as `["encoder"]`. The default is the whole model.
    """
    runtime = backends.runtime(model)
    runtime.set_weights(checked_weights(runtime.shapes(), weights, runtime.dtype, only))


def checked_weights(
    shapes: Mapping[str, tuple[int, ...]],
    weights: Mapping[str, Any],
    dtype: str,
    only: Collection[str] | str | None = None,
) -> dict[str, Array]:
    """Return the weights that `set_weights` would assign, as arrays, and refuse any that does not fit.

    Args:
        shapes: The shape of each of the model's weights, by canonical name.
        weights: What the caller gave.
        dtype: The float type that must be able to hold them.
        only: As in `set_weights`.
    """
    if not isinstance(weights, Mapping):
        raise InputTypeError(f"weights: expected a dict from name to array, got {type(weights).__name__}.")
    wanted = list(shapes)
    given = list(weights)
    if only is not None:
        parts = checked_parts(only, shapes)
        wanted = [name for name in wanted if any(within(name, part) for part in parts)]
        given = [name for name in given if any(within(str(name), part) for part in parts)]
    if missing := [name for name in wanted if name not in weights]:
        raise InputError(f"the weight {missing[0]} is missing{_and_more(missing)}.")
    if extra := [name for name in given if name not in shapes]:
        raise InputError(f"the model has no weight {extra[0]}{_and_more(extra)}.")
    arrays = {name: numbers(weights[name], name) for name in wanted}
    highest = -NumpyOps(portable(dtype)).lowest
    for name, array in arrays.items():
        if array.shape != shapes[name]:
            raise InputError(f"{name}: expected the shape {shapes[name]}, got {array.shape}.")
        if array.dtype.kind == "f" and array.size and not largest(array) <= highest:
            raise InputError(f"{name}: holds a NaN, an infinity, or a number too large for {dtype}.")
    return arrays


def checked_parts(only: Collection[str] | str, weight_names: Collection[str]) -> list[str]:
    """Return the parts that a caller's `only` lists, and refuse one at which the model has no weights."""
    parts = []
    for part in only if isinstance(only, list | tuple | Set) else [only]:
        if not isinstance(part, str) or not any(within(name, part) for name in weight_names):
            top_parts = {name.partition(".")[0] for name in weight_names}
            raise InputError(f"only: the model has no weights at {part!r}. {suggest(part, top_parts)}")
        parts.append(part)
    return parts


def _and_more(names: list[str]) -> str:
    return f", and {len(names) - 1} more" if len(names) > 1 else ""


def refuse_foreign_weights(runtime: Runtime, weights: Mapping[str, Array]) -> None:
    """Refuse the weights of a native piece if they are those of another framework's module."""
    for piece in runtime.plan.native:
        own = {name for name in runtime.shapes() if within(name, piece)}
        given = {name for name in weights if within(name, piece)}
        if own != given and own.isdisjoint(given):
            raise has_no_twin(piece)


@checked
def convert(
    model: BuiltModel, backend: BackendName, *, dtype: DTypeLike = None, device: DeviceLike = None
) -> BuiltModel:
    """Return a twin of `model`, with its own copy of the weights.

    Args:
        model: A built model.
        backend: `torch`, `tf`, `jax` or `numpy`. It may be the model's own.
        dtype: The twin's float type. The default is the model's.
        device: `cpu` (the default), `gpu`, `gpu:N` or `auto`.
    """
    backends.runtime(model).refuse_edits()
    return rebuild(model, backend, dtype=dtype, device=device)


def rebuild(
    model: BuiltModel, backend: str, *, dtype: DTypeLike = None, device: DeviceLike = None
) -> BuiltModel:
    """As `convert`, from the spec and the weights alone. A check holds a model whose layers were edited to that."""
    source = backends.runtime(model)
    if dtype is None:
        dtype = portable(source.dtype)
    twin = backends.load(backend).from_plan(source.plan, {}, dtype, device)
    weights = source.get_weights()
    refuse_foreign_weights(backends.runtime(twin), weights)
    set_weights(twin, weights)
    backends.runtime(twin).metadata.update(copy.deepcopy(source.metadata))
    return twin
