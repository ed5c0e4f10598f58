"""Inputs and weights on which to compare models."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from twinrl.core.errors import InputError
from twinrl.core.heads.q import ParametricQHead
from twinrl.core.heads.routed import RoutedHead
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array, Shape
from twinrl.core.spaces import tree
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.layout import numbers


def sample_field(field: Field, rng: np.random.Generator, batch_shape: Shape) -> Array:
    """Values within the bounds; where those are far apart, values of an ordinary size."""
    shape = (*batch_shape, *field.shape)
    if field.discrete or field.binary or field.dtype.itemsize == 1:
        low, high = field.low.astype(np.int64), field.high.astype(np.int64)
        return np.asarray(rng.integers(low, high, shape, endpoint=True), field.dtype)
    reach = 3.0 if field.dtype.kind == "f" else 16.0
    low, high = np.maximum(field.low, field.filler - reach), np.minimum(field.high, field.filler + reach)
    return field.member(rng.uniform(low, high, shape))


def sample_mask(
    counts: Sequence[int], rng: np.random.Generator, batch_shape: Shape, keep_first: bool
) -> Array:
    """Leaves at least one choice of each component."""
    parts = []
    for count in counts:
        kept = np.zeros(batch_shape, np.int64) if keep_first else rng.integers(count, size=batch_shape)
        parts.append((rng.random((*batch_shape, count)) < 0.6) | (np.arange(count) == kept[..., None]))
    return np.concatenate(parts, -1)


def _candidates(plan: Plan) -> str | None:
    """The name of the field that counts the candidates, if the head has any."""
    head = plan.spec.head
    head = next(iter(head.routes.values())) if isinstance(head, RoutedHead) else head
    if not isinstance(head, ParametricQHead):
        return None
    return tree.dotted("obs", (*tree.find(plan.observation_space, head.candidates_key)[0], "length"))


def sample_observations(plan: Plan, rng: np.random.Generator, batch_shape: Shape) -> Any:
    """A padded batch that the model accepts: each tag has a route, and each row has an action to choose."""
    values = {field.name: sample_field(field, rng, batch_shape) for field in plan.observations.fields}
    if (counted := _candidates(plan)) is not None:
        values[counted] = np.maximum(values[counted], 1)
    if plan.network.mask_fields:
        flags = sample_mask(plan.acting_head().mask.counts, rng, batch_shape, counted is not None)
        for field in plan.network.mask_fields:
            values[field.name] = (
                flags[..., : field.size].reshape(*batch_shape, *field.shape).astype(field.dtype)
            )
            flags = flags[..., field.size :]
    if isinstance(head := plan.spec.head, RoutedHead):
        field, position = head.tag.locate(plan.observations.space)
        tags = np.resize(rng.permutation(list(head.routes)), batch_shape)
        values[field.name].reshape(*batch_shape, field.size)[..., position] = tags
    return plan.observations.nest(list(values.values()))


def _arrange(plan: Plan, observations: Sequence[Any], batch_shape: Shape) -> Any:
    """Single observations, repeated if there are too few, as one batch."""
    listed = isinstance(observations, Sequence) or np.shape(observations)
    if not listed or len(observations) == 0:
        raise InputError(
            f"observations: expected a list of one or more observations, got {observations!r:.80}."
        )
    layout, rows = plan.observations, math.prod(batch_shape)
    chosen = np.linspace(0, len(observations) - 1, rows).round().astype(int)
    columns = zip(*(layout.flatten(observations[index], 0) for index in chosen), strict=True)
    arrays = [numbers(column, field.name) for field, column in zip(layout.fields, columns, strict=True)]
    return layout.nest([x.reshape(*batch_shape, *x.shape[1:]) for x in arrays])


def sample_call(
    plan: Plan, rng: np.random.Generator, training: bool, observations: Sequence[Any] | None = None
) -> dict[str, Any]:
    """The arguments of one call. Training mode also gets noise, a mask and rows of unequal lengths."""
    routes = len(plan.spec.head.routes) if isinstance(plan.spec.head, RoutedHead) else 0
    batch_shape: Shape = (max(3, math.ceil(routes / 6)), 6) if plan.has_memory else (max(8, routes),)
    obs = (
        sample_observations(plan, rng, batch_shape)
        if observations is None
        else _arrange(plan, observations, batch_shape)
    )
    call: dict[str, Any] = {"obs": obs, "training": training}
    if training:
        call["noise"] = plan.draw_noise(rng, math.prod(batch_shape))
        if plan.head is not None and not plan.head.mask.refusal and not plan.network.mask_fields:
            call["action_mask"] = sample_mask(
                plan.head.mask.counts, rng, batch_shape, _candidates(plan) is not None
            )
    if plan.has_memory:
        call["state"] = {
            key: rng.uniform(0.1, 0.9, (batch_shape[0], *shape)) for key, shape in plan.state_shapes.items()
        }
        call["episode_start"] = np.arange(batch_shape[1]) == np.arange(batch_shape[0])[:, None] * 3 - 3
        call["prev_action"] = plan.actions.nest(
            [sample_field(field, rng, batch_shape) for field in plan.actions.fields]
        )
        call["prev_reward"] = rng.standard_normal(batch_shape)
        if training:
            call["lengths"] = np.maximum(batch_shape[1] - np.arange(batch_shape[0]) % 3, 1)
    return call


def random_weights(plan: Plan, own: Mapping[str, Array], rng: np.random.Generator) -> dict[str, Array]:
    """Random, non-zero and scaled by fan-in: zero biases hide faults, and large recurrent weights are chaotic."""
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
