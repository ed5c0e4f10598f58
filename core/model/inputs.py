"""The arguments of a model's call, as one flat dict of tensors with checked shapes.

Keys: the name of each observation field (`obs`, `obs.image`); `action_mask`; `noise.NAME`; and with memory
`state.KEY`, `episode_start`, `lengths`, the name of each field of the previous action (`action`), and `prev_reward`.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from twinrl.core.errors import InputError, InputTypeError, suggest
from twinrl.core.graph.reading import as_tensor, refuse_rng_in_graph
from twinrl.core.ops import Ops, Tensor
from twinrl.core.spaces.field import Field

if TYPE_CHECKING:
    from twinrl.core.model.plan import Plan

Inputs = dict[str, Tensor]
POLICY_STATE = "policy."
"""`Policy` keeps the last action in the state, under keys that start so. A model passes over them."""


def gather_observation(
    plan: "Plan", ops: Ops, obs: Any, timed: bool = True
) -> tuple[Inputs, tuple[Any, ...]]:
    """The observation's tensors, and their leading axes. With memory there are two, if `timed`."""
    batch_shape: tuple[Any, ...] = ("batch", "time") if plan.has_memory and timed else ("batch",)
    inputs: Inputs = {}
    for field, value in zip(
        plan.observations.fields, plan.observations.flatten(obs, len(batch_shape)), strict=True
    ):
        shape = field.shape if field.length is None else ("length", *field.leaf_shape)
        x = as_tensor(ops, value, field.name, (*batch_shape, *shape))
        batch_shape = ops.shape(x)[: len(batch_shape)]
        inputs[field.name] = x if field.length is None else _refit(ops, inputs, field, x, len(batch_shape))
    if any(isinstance(size, int) and size == 0 for size in batch_shape):
        raise InputError(f"obs: the batch is empty: its leading axes are {batch_shape}.")
    return inputs, batch_shape


def gather_one(plan: "Plan", ops: Ops, obs: Any) -> Inputs:
    """One observation, as a batch of one with no time axis."""
    inputs: Inputs = {}
    for field, value in zip(plan.observations.fields, plan.observations.flatten(obs, 0), strict=True):
        if field.length is not None:
            x = as_tensor(ops, value, field.name, ("length", *field.leaf_shape))
            inputs[field.name] = _refit(ops, inputs, field, x[None], 1)
        elif type(value) is np.ndarray and value.shape == field.shape and value.dtype == field.dtype:
            inputs[field.name] = value[None]
        else:
            inputs[field.name] = as_tensor(ops, value, field.name, field.shape)[None]
    return inputs


def _refit(ops: Ops, inputs: Inputs, field: Field, x: Tensor, axis: int) -> Tensor:
    """A sequence's values at the model's padded length."""
    shape, full = ops.shape(x), field.shape[0]
    if isinstance(shape[axis], int) and shape[axis] == full:
        return x
    assert field.length is not None
    length = ops.cast(inputs[field.length.name], "int")
    # A length past the values that were given is made one that is refused.
    lacking = (length > ops.asarray(shape[axis], "int")) & (length <= full)
    if ops.has_values() and ops.to_numpy(lacking).any():
        raise InputError(
            f"{field.length.name}: a length is over the {shape[axis]} items that {field.name} holds."
        )
    if not ops.has_values():
        inputs[field.length.name] = ops.where(lacking, -1, length)
    kind: Any = "int" if field.discrete and "float" not in str(x.dtype) else "float"
    padded = ops.concat([ops.cast(x, kind), ops.zeros((*shape[:axis], *field.shape), kind)], axis)
    return ops.reshape(padded[(*[slice(None)] * axis, slice(full))], (*shape[:axis], *field.shape))


def gather_memory(plan: "Plan", ops: Ops, batch_shape: tuple[Any, ...], given: Mapping[str, Any]) -> Inputs:
    """`given` holds `state`, `episode_start`, `lengths`, `prev_action` and `prev_reward`, each perhaps None."""
    inputs = _gather_state(plan, ops, batch_shape[0], given["state"])
    for name, shape in (("episode_start", batch_shape), ("lengths", batch_shape[:1])):
        if given[name] is not None:
            inputs[name] = as_tensor(ops, given[name], name, shape)
    for name, count in (("prev_action", plan.prev_actions), ("prev_reward", plan.prev_rewards)):
        if count and given[name] is None:
            raise InputError(
                f"{name} is needed, since the memory has {name}s: {count}. At an episode's start it is not read."
            )
    if plan.prev_rewards:
        inputs["prev_reward"] = as_tensor(ops, given["prev_reward"], "prev_reward", batch_shape)
    if plan.prev_actions:
        for field, value in zip(plan.actions.fields, plan.actions.flatten(given["prev_action"]), strict=True):
            inputs[field.name] = as_tensor(ops, value, f"prev_{field.name}", (*batch_shape, *field.shape))
    return inputs


def _gather_state(plan: "Plan", ops: Ops, batch: Any, state: Any) -> Inputs:
    if state is None:
        return {}
    if not isinstance(state, Mapping):
        raise InputTypeError(
            f"state: expected the dict that the model or initial_state gave, got {type(state).__name__}."
        )
    keys = [key for key in state if not str(key).startswith(POLICY_STATE)]
    if set(keys) != set(plan.state_shapes):
        raise InputError(f"state: expected the keys {list(plan.state_shapes)}, got {keys}.")
    return {
        f"state.{key}": as_tensor(ops, state[key], f"state[{key!r}]", (batch, *shape))
        for key, shape in plan.state_shapes.items()
    }


def gather_noise(plan: "Plan", ops: Ops, batch_shape: tuple[Any, ...], noise: Any) -> Inputs:
    rows = batch_shape[0] if len(batch_shape) == 1 else batch_shape[0] * batch_shape[1]
    if isinstance(noise, np.random.Generator):
        noise = plan.draw_noise(refuse_rng_in_graph(ops, noise), rows)
    if not isinstance(noise, Mapping):
        raise InputTypeError(
            f"noise: expected a numpy.random.Generator or the result of twinrl.draw_noise, got {type(noise).__name__}."
        )
    for name in noise:
        if name not in plan.noise:
            raise InputError(f"noise: the model draws no {name!r}. {suggest(name, plan.noise)}")
    inputs = {}
    for name, entry in plan.noise.items():
        if name not in noise:
            raise InputError(f"noise: {name!r} is missing.")
        shape = (rows, *entry.shape) if entry.per_row else entry.shape
        inputs[f"noise.{name}"] = as_tensor(ops, noise[name], f"noise[{name!r}]", shape)
    return inputs
