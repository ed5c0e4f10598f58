"""Build a model, run it, and move its weights."""

import copy
import weakref
from collections.abc import Collection, Mapping, Set
from typing import Any

import numpy as np

from twinrl import backends
from twinrl.core.distributions.product import Product
from twinrl.core.errors import InputError, InputTypeError, suggest
from twinrl.core.execution.runtime import Runtime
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

_EXACT_STATISTICS: weakref.WeakKeyDictionary[Any, dict[str, Array]] = weakref.WeakKeyDictionary()
"""For each model, the float64 values from which `update_statistics` last rounded its statistics."""


@checked
def build(
    spec: SpecSource,
    observation_space: Space,
    action_space: Space,
    backend: str | None = None,
    *,
    seed: int | None = 0,
    dtype: Any = "float32",
    device: Any = None,
) -> Any:
    """A `torch.nn.Module`, a `keras.Model` or a NumPy model, in evaluation mode.

    One seed gives the same weights on every backend. The default seed is 0, so two builds of one spec are
    identical: give each member of an ensemble its own seed, or pass `seed=None` for fresh weights.

    `device` is `cpu` (the default), `gpu`, `gpu:N` or `auto`.
    """
    builder = backends.load(backend)
    return builder.build(spec, observation_space, action_space, seed=seed, dtype=dtype, device=device)


def predict(model: Any, obs: Any, action_mask: Any = None, **memory: Any) -> dict[str, Any]:
    """The outputs for a batch, in evaluation mode: checked NumPy in, NumPy out.

    With memory it also takes `state`, `episode_start`, `lengths`, `prev_action` and `prev_reward`.
    """
    runtime = backends.runtime(model)
    if isinstance(memory.get("state"), Mapping):
        memory["state"] = to_host(runtime, memory["state"])
    inputs = runtime.plan.gather(NUMPY_OPS, obs, action_mask=action_mask, **memory)
    check_finite(runtime, inputs)
    return runtime.predict(inputs)


def to_host(runtime: Runtime, state: Mapping[str, Any]) -> dict[str, Any]:
    """A state that may hold the model's own tensors, as arrays."""
    return {key: runtime.ops.to_numpy(x) if hasattr(x, "numpy") else x for key, x in state.items()}


def portable(dtype: str) -> str:
    """The type in which a model's numbers leave it: NumPy has no bfloat16."""
    return "float32" if dtype == "bfloat16" else dtype


def largest(x: Array) -> float:
    """The greatest magnitude in `x`; NaN if it holds one."""
    return float(np.maximum.reduce(np.abs(x), None))


def check_finite(runtime: Runtime, inputs: Inputs) -> None:
    for x in inputs.values():
        if x.dtype.kind == "f" and not largest(x) <= -runtime.ops.lowest:
            return refuse_non_finite(runtime.plan, inputs, runtime.dtype)
    return None


def refuse_non_finite(plan: Plan, inputs: Inputs, dtype: str) -> None:
    """Name the first NaN or infinity that the model would read. Padding may hold any."""
    with np.errstate(all="ignore"):
        plan.check_finite(NumpyOps(portable(dtype)), inputs)


@no_autograph
def initial_state(model: Any, batch_size: Any) -> dict[str, Tensor]:
    """The memory at an episode's start, as the model's own tensors. It is empty for a model with no memory."""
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
def distribution(model: Any, outputs: Mapping[str, Any]) -> Product:
    """The action distribution that `outputs` stand for, on the model's backend. For a Q head, their softmax."""
    runtime = backends.runtime(model)
    return runtime.plan.distribution(runtime.ops, runtime.layers, outputs)


@no_autograph
@checked
def draw_noise(model: Any, rng: np.random.Generator, batch_shape: Size | Sizes) -> dict[str, Array]:
    """The `noise=` of one training-mode call, to pass into a compiled graph. `batch_shape` is its leading axes."""
    runtime = backends.runtime(model)
    return runtime.plan.draw_noise(refuse_rng_in_graph(runtime.ops, rng), int(np.prod(batch_shape)))


def update_statistics(model: Any, obs: Any, lengths: Any = None) -> None:
    """Let the model's preprocessors see a batch of observations. Nothing else changes their statistics."""
    runtime = backends.runtime(model)
    plan, (inputs, batch_shape) = runtime.plan, gather_observation(runtime.plan, NUMPY_OPS, obs)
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
    """A model's statistics in float64, with the digits that storing them has cut off.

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


def get_weights(model: Any) -> dict[str, Array]:
    """Copies of all weights by canonical name, the same on every backend. Kernels are `[..., in, out]`."""
    return backends.runtime(model).get_weights()


def set_weights(model: Any, weights: Mapping[str, Any], only: Collection[str] | str | None = None) -> None:
    """Assign all weights, or those under the parts in `only`, such as `["encoder"]`. A failure changes nothing."""
    runtime = backends.runtime(model)
    runtime.set_weights(checked_weights(runtime.shapes(), weights, runtime.dtype, only))


def checked_weights(
    shapes: Mapping[str, tuple[int, ...]],
    weights: Mapping[str, Any],
    dtype: str,
    only: Collection[str] | str | None = None,
) -> dict[str, Array]:
    if not isinstance(weights, Mapping):
        raise InputTypeError(f"weights: expected a dict from name to array, got {type(weights).__name__}.")
    parts: Any = None if only is None else list(only) if isinstance(only, list | tuple | Set) else [only]
    for part in parts or ():
        if not isinstance(part, str) or not any(within(name, part) for name in shapes):
            raise InputError(
                f"only: the model has no weights at {part!r}. {suggest(part, {n.split('.')[0] for n in shapes})}"
            )
    wanted, given = (
        [name for name in names if parts is None or any(within(str(name), part) for part in parts)]
        for names in (shapes, weights)
    )
    if missing := [name for name in wanted if name not in weights]:
        raise InputError(f"the weight {missing[0]} is missing{_and_more(missing)}.")
    if extra := [name for name in given if name not in shapes]:
        raise InputError(f"the model has no weight {extra[0]}{_and_more(extra)}.")
    arrays = {name: numbers(weights[name], name) for name in wanted}
    limit = NumpyOps(portable(dtype)).lowest
    for name, array in arrays.items():
        if array.shape != shapes[name]:
            raise InputError(f"{name}: expected the shape {shapes[name]}, got {array.shape}.")
        if array.dtype.kind == "f" and array.size and not float(np.abs(array).max()) <= -limit:
            raise InputError(f"{name}: holds a NaN, an infinity, or a number too large for {dtype}.")
    return arrays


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
def convert(model: Any, backend: str, *, dtype: Any = None, device: Any = None) -> Any:
    """A twin of `model` on `backend`, with its own copy of the weights."""
    source = backends.runtime(model)
    kind = portable(source.dtype) if dtype is None else dtype
    twin = backends.load(backend).from_plan(source.plan, {}, kind, device)
    weights = source.get_weights()
    refuse_foreign_weights(backends.runtime(twin), weights)
    set_weights(twin, weights)
    backends.runtime(twin).metadata.update(copy.deepcopy(source.metadata))
    return twin
