"""Gather the arguments of a model's call into one flat dict of tensors, with their shapes checked.

Values are checked later, inside the forward pass. With `...` for the leading axes, `[B]` or with memory `[B, T]`,
the keys are:

    obs, obs.KEY          each field of the observation, `[..., *shape]`
    action_mask           `[..., size]`
    noise.NAME            each random input of training mode
    state.KEY             each entry of the memory's state, `[B, *shape]`
    episode_start         `[B, T]`
    lengths               `[B]`
    action, action.KEY    each field of the previous action, `[B, T, *shape]`
    prev_reward           `[B, T]`
    head.NAME             each field of each extra input of the head, `[..., *shape]`
    output_rows           ints `[B, S]`: of the `B * T` steps, those at which the head runs
"""

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeAlias

import numpy as np

from twinrl.core.errors import InputError, InputTypeError, suggest
from twinrl.core.graph.call import count_rows
from twinrl.core.graph.declarations import NoiseInput
from twinrl.core.graph.reading import as_tensor, refuse_rng_in_graph
from twinrl.core.ops import Array, BatchShape, Dim, Kind, Nest, Ops, Shape, Tensor, is_floating
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.layout import Layout

Inputs: TypeAlias = dict[str, Tensor]
OUTPUT_ROWS = "output_rows"
"""With this input the outputs, and the head's extra inputs, have its shape as their leading axes."""
POLICY_STATE = "policy."
"""`Policy` keeps the last action in the state, under keys with this prefix. A model passes over them."""


class InputPlan(Protocol):
    """What a `Plan` says about its model's inputs."""

    observations: Layout
    actions: Layout
    has_memory: bool
    prev_actions: int
    prev_rewards: int
    state_shapes: dict[str, Shape]
    noise: dict[str, NoiseInput]

    def draw_noise(self, rng: np.random.Generator, rows: int) -> dict[str, Array]: ...


def gather_observation(plan: InputPlan, ops: Ops, obs: Nest, timed: bool = True) -> tuple[Inputs, BatchShape]:
    """Return the tensors of a batch of observations, and their leading axes.

    With memory those are `(B, T)`, unless `timed` is false. Otherwise they are `(B,)`.
    """
    # The first field may have any sizes, and the later ones must have the same.
    batch_shape: BatchShape = ("batch", "time") if plan.has_memory and timed else ("batch",)
    batch_rank = len(batch_shape)
    layout = plan.observations
    inputs: Inputs = {}
    for field, value in zip(layout.fields, layout.flatten(obs, batch_rank), strict=True):
        row_shape = field.shape if field.length is None else ("length", *field.leaf_shape)
        x = as_tensor(ops, value, field.name, (*batch_shape, *row_shape))
        batch_shape = ops.shape(x)[:batch_rank]
        if field.length is None:
            inputs[field.name] = x
        else:
            _add_sequence(ops, inputs, field, x, item_axis=batch_rank)
    if any(isinstance(size, int) and size == 0 for size in batch_shape):
        raise InputError(f"obs: the batch is empty: its leading axes are {batch_shape}.")
    return inputs, batch_shape


def gather_rows(plan: InputPlan, ops: Ops, observations: Sequence[Nest]) -> Inputs:
    """Return the arrays of some single observations, as one batch with no time axis. `ops` are NumPy's."""
    layout = plan.observations
    columns = zip(*[layout.flatten(obs, 0) for obs in observations], strict=True)
    inputs: Inputs = {}
    for field, column in zip(layout.fields, columns, strict=True):
        shape, dtype = field.shape, field.dtype
        if field.length is not None:
            rows = [as_tensor(ops, x, field.name, ("length", *field.leaf_shape)) for x in column]
            padded = []
            for items, length in zip(rows, inputs[field.length.name], strict=True):
                padded.append({field.length.name: length[None]})
                _add_sequence(ops, padded[-1], field, items[None], item_axis=1)
            inputs[field.name] = np.concatenate([row[field.name] for row in padded])
            continue
        # What an environment gives needs no further check.
        rows = [
            x
            if type(x) is np.ndarray and x.shape == shape and x.dtype == dtype
            else as_tensor(ops, x, field.name, shape)
            for x in column
        ]
        inputs[field.name] = rows[0][None] if len(rows) == 1 else np.array(rows)
    return inputs


def _add_sequence(ops: Ops, inputs: Inputs, field: Field, items: Tensor, item_axis: int) -> None:
    """Put a `Sequence`'s items in `inputs`, padded or cut to the model's length. Its lengths are there already."""
    assert field.length is not None
    max_length = field.shape[0]
    shape = ops.shape(items)
    given_length = shape[item_axis]
    if isinstance(given_length, int) and given_length == max_length:
        inputs[field.name] = items
        return

    lengths = ops.cast(inputs[field.length.name], "int")
    lacks_items = (lengths > ops.asarray(given_length, "int")) & (lengths <= max_length)
    if not ops.has_values():
        # A graph cannot raise. The forward pass refuses a length of -1 in its own way.
        inputs[field.length.name] = ops.where(lacks_items, -1, lengths)
    elif ops.to_numpy(lacks_items).any():
        raise InputError(
            f"{field.length.name}: a length is over the {given_length} items that {field.name} holds."
        )

    # Floats stay floats even in a discrete field, so that a fraction is still refused.
    kind: Kind = "int" if field.discrete and not is_floating(items) else "float"
    padded_shape = (*shape[:item_axis], *field.shape)
    too_long = ops.concat([ops.cast(items, kind), ops.zeros(padded_shape, kind)], item_axis)
    leading_axes = [slice(None)] * item_axis
    inputs[field.name] = ops.reshape(too_long[(*leading_axes, slice(max_length))], padded_shape)


def extra_key(field: Field) -> str:
    """Return the key, among a model's inputs, of a field of one of the head's extra inputs."""
    return f"head.{field.name}"


def gather_extra(
    layouts: Mapping[str, Layout], ops: Ops, batch_shape: BatchShape, given: Mapping[str, Nest]
) -> Inputs:
    """Return the tensors of the head's extra inputs.

    Args:
        layouts: The fields of each, by its name.
        ops: The backend's tensor operations.
        batch_shape: The observation's leading axes.
        given: The value of each, nested as its space is.
    """
    inputs = {}
    for name, layout in layouts.items():
        if given.get(name) is None:
            raise missing_extra(name)
        for field, value in zip(layout.fields, layout.flatten(given[name], len(batch_shape)), strict=True):
            inputs[extra_key(field)] = as_tensor(ops, value, field.name, (*batch_shape, *field.shape))
    return inputs


def missing_extra(name: str) -> InputError:
    """Return the error for a call that lacks the head's extra input `name`."""
    return InputError(f"{name} is needed, since the head takes it: call model(obs, {name}=...).")


def gather_memory(plan: InputPlan, ops: Ops, batch_shape: BatchShape, given: Mapping[str, Nest]) -> Inputs:
    """Return the tensors that only a model with memory takes.

    Args:
        plan: The model's plan.
        ops: The backend's tensor operations.
        batch_shape: The observation's leading axes.
        given: `state`, `episode_start`, `lengths`, `prev_action` and `prev_reward`. Each may be None.
    """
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
        values = plan.actions.flatten(given["prev_action"])
        for field, value in zip(plan.actions.fields, values, strict=True):
            inputs[field.name] = as_tensor(ops, value, f"prev_{field.name}", (*batch_shape, *field.shape))
    return inputs


def _gather_state(plan: InputPlan, ops: Ops, batch: Dim, state: object) -> Inputs:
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


def gather_noise(plan: InputPlan, ops: Ops, batch_shape: BatchShape, noise: object) -> Inputs:
    """Return the random inputs of training mode. `noise` is a NumPy generator, or arrays by name."""
    rows = count_rows(batch_shape)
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
