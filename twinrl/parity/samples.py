"""Inputs and weights on which to compare models."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from twinrl.core.errors import InputError
from twinrl.core.heads.policy import PolicyHead
from twinrl.core.heads.q import ParametricQHead
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array, Shape
from twinrl.core.spaces import tree
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.layout import Layout, numbers

SEQUENCE_STEPS = 6


def sample_field(field: Field, rng: np.random.Generator, batch_shape: Shape) -> Array:
    """Return values `[*batch_shape, *field.shape]` within the bounds, and of an ordinary size where those are wide."""
    shape = (*batch_shape, *field.shape)
    if field.discrete or field.binary or field.dtype.itemsize == 1:
        low, high = field.low.astype(np.int64), field.high.astype(np.int64)
        return np.asarray(rng.integers(low, high, shape, endpoint=True), field.dtype)
    reach = 3.0 if field.dtype.kind == "f" else 16.0
    low = np.maximum(field.low, field.filler - reach)
    high = np.minimum(field.high, field.filler + reach)
    return field.clip_to_space(rng.uniform(low, high, shape))


def sample_mask(
    counts: Sequence[int], rng: np.random.Generator, batch_shape: Shape, keep_first: bool
) -> Array:
    """Return booleans `[*batch_shape, sum(counts)]` that allow at least one choice of each component.

    Args:
        counts: The number of choices of each component of the action.
        keep_first: Whether the choice that is surely allowed is the first, and not a random one.
    """
    parts = []
    for count in counts:
        kept = np.zeros(batch_shape, np.int64) if keep_first else rng.integers(count, size=batch_shape)
        allowed = rng.random((*batch_shape, count)) < 0.6
        parts.append(allowed | (np.arange(count) == kept[..., None]))
    return np.concatenate(parts, -1)


def _candidate_count_field(plan: Plan) -> str | None:
    """Return the name of the field that counts the candidates, if the head has any."""
    head = None if plan.spec.head is None else plan.spec.head.branches()[0]
    if not isinstance(head, ParametricQHead | PolicyHead) or head.candidates_key is None:
        return None
    path, _ = tree.find(plan.observation_space, head.candidates_key)
    return tree.dotted("obs", (*path, "length"))


def _accepted_values(plan: Plan) -> dict[tuple[str, int], tuple[int, ...]]:
    return {} if plan.spec.head is None else plan.spec.head.accepted_values(plan.observations.space)


def rows_needed(plan: Plan) -> int:
    """Return how many rows `sample_observations` needs to hold every value that the head tells apart."""
    return max(map(len, _accepted_values(plan).values()), default=1)


def sample_observations(plan: Plan, rng: np.random.Generator, batch_shape: Shape) -> Any:
    """Return a nested, padded batch that the model accepts, in which each row has an action to choose."""
    fields = {field.name: field for field in plan.observations.fields}
    values = {name: sample_field(field, rng, batch_shape) for name, field in fields.items()}
    count_field = _candidate_count_field(plan)
    if count_field is not None:
        values[count_field] = np.maximum(values[count_field], 1)
    if plan.forward_pass.mask_fields:
        mask = sample_mask(
            plan.acting_head().mask.counts, rng, batch_shape, keep_first=count_field is not None
        )
        for field in plan.forward_pass.mask_fields:
            part, mask = np.split(mask, [field.size], axis=-1)
            values[field.name] = part.reshape(*batch_shape, *field.shape).astype(field.dtype)
    for (name, position), accepted in _accepted_values(plan).items():
        flat_view = values[name].reshape(*batch_shape, fields[name].size)
        flat_view[..., position] = np.resize(rng.permutation(accepted), batch_shape)
    return plan.observations.nest(list(values.values()))


def sample_nest(layout: Layout, rng: np.random.Generator, batch_shape: Shape) -> Any:
    """Return a batch of values of a space with no `Sequence`, nested as it is."""
    return layout.nest([sample_field(field, rng, batch_shape) for field in layout.fields])


def evenly_chosen(observations: Sequence[Any], count: int) -> list[Any]:
    """Return `count` of the user's `observations`, from the first to the last, repeated if there are too few."""
    listed = isinstance(observations, Sequence) or np.shape(observations)
    if not listed or len(observations) == 0:
        raise InputError(
            f"observations: expected a list of one or more observations, got {observations!r:.80}."
        )
    return [observations[index] for index in np.linspace(0, len(observations) - 1, count).round().astype(int)]


def arrange(plan: Plan, observations: Sequence[Any], batch_shape: Shape) -> Any:
    """Return single observations, repeated if there are too few, as one batch."""
    layout = plan.observations
    chosen = evenly_chosen(observations, math.prod(batch_shape))
    columns = zip(*(layout.flatten(observation, 0) for observation in chosen), strict=True)
    arrays = [numbers(column, field.name) for field, column in zip(layout.fields, columns, strict=True)]
    return layout.nest([x.reshape(*batch_shape, *x.shape[1:]) for x in arrays])


def call_batch_shape(plan: Plan) -> Shape:
    """Return the leading axes of `sample_call`'s arguments: `(B,)`, or `(B, T)` if the model has memory."""
    if plan.has_memory:
        return max(3, math.ceil(rows_needed(plan) / SEQUENCE_STEPS)), SEQUENCE_STEPS
    return (max(8, rows_needed(plan)),)


def sample_call(
    plan: Plan, rng: np.random.Generator, training: bool, observations: Sequence[Any] | None = None
) -> dict[str, Any]:
    """Return the keyword arguments of one call of the model.

    Args:
        training: The call's mode. Training mode also gets noise, a mask and rows of unequal lengths.
        observations: Single observations, to use in place of random ones.
    """
    batch_shape = call_batch_shape(plan)
    if observations is None:
        obs = sample_observations(plan, rng, batch_shape)
    else:
        obs = arrange(plan, observations, batch_shape)
    call = {"obs": obs, "training": training}
    call |= {name: sample_nest(layout, rng, batch_shape) for name, layout in plan.extra_inputs.items()}
    if training:
        call["noise"] = plan.draw_noise(rng, math.prod(batch_shape))
        if plan.head is not None and not plan.head.mask.refusal and not plan.forward_pass.mask_fields:
            has_candidates = _candidate_count_field(plan) is not None
            call["action_mask"] = sample_mask(
                plan.head.mask.counts, rng, batch_shape, keep_first=has_candidates
            )
    if plan.has_memory:
        call |= _sample_memory_arguments(plan, rng, batch_shape, padded=training)
    return call


def _sample_memory_arguments(
    plan: Plan, rng: np.random.Generator, batch_shape: Shape, padded: bool
) -> dict[str, Any]:
    batch, steps = batch_shape
    rows = np.arange(batch)
    # The first row goes on from its state, the second starts an episode at once, and the third in its middle.
    start_steps = 3 * (rows - 1)
    arguments = {
        "state": {key: rng.uniform(0.1, 0.9, (batch, *shape)) for key, shape in plan.state_shapes.items()},
        "episode_start": np.arange(steps) == start_steps[:, None],
        "prev_action": sample_nest(plan.actions, rng, batch_shape),
        "prev_reward": rng.standard_normal(batch_shape),
    }
    if padded:
        arguments["lengths"] = steps - rows % 3
    return arguments


def random_weights(plan: Plan, own: Mapping[str, Array], rng: np.random.Generator) -> dict[str, Array]:
    """Return weights by canonical name that are random, non-zero and scaled by fan-in.

    Zero biases would hide faults, and large recurrent weights would be chaotic. Statistics stay near those in `own`.
    """
    weights = {}
    for name, parameter in plan.parameters.items():
        shape = parameter.shape
        if parameter.statistic:  # A variance must stay positive.
            weights[name] = own[name] * rng.uniform(0.8, 1.25, shape) + rng.uniform(0.01, 0.1, shape)
        elif len(shape) > 1:
            weights[name] = rng.standard_normal(shape) / math.sqrt(math.prod(shape[:-1]))
        else:
            centre = parameter.init if isinstance(parameter.init, float) else 0.0
            weights[name] = centre + 0.2 * rng.standard_normal(shape)
    return weights
