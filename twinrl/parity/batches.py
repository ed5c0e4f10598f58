"""The batch that a user's own network is given: the leaves of its observations, as float32."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import InputError, UnsupportedError
from twinrl.core.foreign.network import Batch
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array, Nest, Tensor
from twinrl.core.spaces.layout import numbers
from twinrl.parity.observations import Observations, evenly_chosen
from twinrl.parity.samples import FEWEST_ROWS, call_batch_shape, row_count

MAX_OBSERVATION_VALUES = 10_000_000


def check_observation_size(values: int) -> None:
    """Refuse observations that each hold that many `values`, if those are too many."""
    if values > MAX_OBSERVATION_VALUES:
        raise UnsupportedError(
            f"an observation holds {values:,} values, over the limit of {MAX_OBSERVATION_VALUES:,}."
        )


def batch_for(
    plan: Plan,
    rng: np.random.Generator,
    rows: int,
    source: Observations | None = None,
    weights: Mapping[str, Array] | None = None,
) -> Batch:
    """Return about that many `rows` of a model's observations: `[B]`, or with memory `[B, T]`.

    Args:
        source: Where they come from. The default is to make them up.
        weights: As in `Observations.batch`.
    """
    layout = plan.observations
    check_observation_size(sum(math.prod(field.shape) for field in layout.fields))
    shape = call_batch_shape(plan, rows)
    obs = (source or Observations(plan)).batch(rng, shape, weights)
    arrays = [np.asarray(x, np.float32) for x in layout.flatten(obs, len(shape))]
    return Batch(arrays, lambda tensors: _in_own_order(plan.observation_space, layout.nest(tensors)))


def _in_own_order(space: spaces.Space[Any], nest: Nest) -> Nest:
    """Order each dict as its space is, and so as an environment's are: a network may join its `values()`."""
    if isinstance(space, spaces.Dict) and isinstance(nest, Mapping):
        return {key: _in_own_order(part, nest[key]) for key, part in space.items() if key in nest}
    if isinstance(space, spaces.Tuple) and isinstance(nest, tuple):
        return tuple(map(_in_own_order, space, nest))
    return nest


def stacked(observations: Sequence[Any] | None) -> Batch:
    """Return single observations of no known space as one batch. A dict or a tuple is taken to hold parts."""
    if observations is None:
        raise InputError("observations: neither network has a space to draw from, so give a list of them.")
    first = _leaves(evenly_chosen(observations, 1)[0])
    values = sum(x.size for x in first)
    check_observation_size(values)
    rows = [_leaves(each) for each in evenly_chosen(observations, row_count(values, len(observations)))]
    rows *= math.ceil(FEWEST_ROWS / len(rows))
    if any([x.shape for x in row] != [x.shape for x in first] for row in rows):
        raise InputError("observations: they differ in their shapes, so they do not make one batch.")
    arrays = [np.stack(column).astype(np.float32) for column in zip(*rows, strict=True)]

    def nest(tensors: Sequence[Tensor]) -> Nest:
        remaining = iter(tensors)
        return _map_leaves(lambda _: next(remaining), observations[0])

    return Batch(arrays, nest)


def _map_leaves(function: Callable[[object], object], nest: Nest) -> Nest:
    if isinstance(nest, Mapping):
        return {key: _map_leaves(function, nest[key]) for key in sorted(nest, key=str)}
    if isinstance(nest, tuple):
        return tuple(_map_leaves(function, part) for part in nest)
    return function(nest)


def _leaves(observation: Nest) -> list[Array]:
    found: list[Array] = []
    _map_leaves(lambda leaf: found.append(numbers(leaf, "observations")), observation)
    return found
