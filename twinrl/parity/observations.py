"""The observations of a check: made up, or chosen from a user's own. Those may leave a part of the model unreached."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from twinrl.core.errors import InputError
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array, Nest, Shape
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.layout import numbers
from twinrl.parity.comparing import Arrays
from twinrl.parity.samples import (
    MAX_STEPS,
    accepted_values,
    fewest_items,
    length_fields,
    memory_window,
    rows_for,
    sample_observations,
)

_MOST_ROWS_READ = 10_000
_MOST_VALUES_READ = 10_000_000


def evenly_chosen(observations: Sequence[Any], count: int) -> list[Any]:
    """Return at most `count` of the user's `observations`, from the first to the last."""
    listed = isinstance(observations, Sequence) or np.shape(observations)
    if not listed or len(observations) == 0:
        raise InputError(
            f"observations: expected a list of one or more observations, got {observations!r:.80}."
        )
    return [observations[index] for index in _even_indices(len(observations), count)]


def _even_indices(length: int, count: int) -> Array:
    """Return at most `count` indices below `length`, evenly spaced from the first to the last."""
    return np.linspace(0, length - 1, min(count, length)).round().astype(int)


class Observations:
    """Gives the batches on which a model is checked.

    Args:
        plan: The model's.
        given: The user's single observations. None stands for made-up ones.

    Attributes:
        rows: How many rows the largest batch should have.
        notes: A sentence on each part of the model that the batches do not reach.
    """

    def __init__(self, plan: Plan, given: Sequence[Any] | None = None) -> None:
        self._plan = plan
        self._given: Arrays | None = None
        self._telling_rows: list[int] = []
        self.notes: list[str] = []
        if memory_window(plan) >= MAX_STEPS:
            self.notes.append(
                f"No sequence runs past the memory's window, since {MAX_STEPS:,} steps is the limit."
            )
        if given is None:
            self.rows = rows_for(plan)
            self.notes += [
                f"Not checked: {field.name} has more values than the {self.rows:,} rows can take."
                for field in _choice_fields(plan)
                if field.counts[0] > self.rows
            ]
            return
        values_in_a_row = sum(math.prod(field.shape) for field in plan.observations.fields)
        most_read = max(min(_MOST_VALUES_READ // values_in_a_row, _MOST_ROWS_READ), rows_for(plan))
        self._given = _as_columns(plan, evenly_chosen(given, most_read))
        self.rows = rows_for(plan, wanted=len(next(iter(self._given.values()))))
        for unreached, reaches in _parts(plan, self._given):
            if reaches.any():
                self._telling_rows.append(int(reaches.argmax()))
            else:
                self.notes.append(f"Not checked: no observation {unreached}.")

    def batch(
        self, rng: np.random.Generator, batch_shape: Shape, weights: Mapping[str, Array] | None
    ) -> Nest:
        """Return a nested, padded batch. The user's observations are repeated if there are too few.

        Made-up ones are partly in the units that the model's `weights` imply.
        """
        if self._given is None:
            return sample_observations(self._plan, rng, batch_shape, weights)
        count = math.prod(batch_shape)
        available = len(next(iter(self._given.values())))
        rows = np.resize(_even_indices(available, count), count)
        if available > count:  # The rows that reach each part must not be left out.
            telling = list(dict.fromkeys(self._telling_rows))[:count]
            rows[: len(telling)] = telling
        columns = [x[rows].reshape(*batch_shape, *x.shape[1:]) for x in self._given.values()]
        return self._plan.observations.nest(columns)


def _as_columns(plan: Plan, observations: Sequence[Any]) -> Arrays:
    """Return each field of single observations as one array `[rows, *shape]`, by the field's name."""
    layout = plan.observations
    columns = zip(*(layout.flatten(observation, 0) for observation in observations), strict=True)
    return {
        field.name: numbers(column, field.name) for field, column in zip(layout.fields, columns, strict=True)
    }


def _choice_fields(plan: Plan) -> list[Field]:
    """Return the fields that hold one choice, but for the tags of routes and the lengths of sequences."""
    others = {name for name, _ in accepted_values(plan)} | {field.name for field in length_fields(plan)}
    return [x for x in plan.observations.fields if x.discrete and not x.shape and x.name not in others]


def _parts(plan: Plan, columns: Arrays) -> Iterator[tuple[str, Array]]:
    """Yield what it takes to reach each part of the model, and booleans `[rows]` for the observations that do it."""
    for (name, position), tags in accepted_values(plan).items():
        column = columns[name].reshape(len(columns[name]), -1)[:, position]
        for tag in tags:
            yield f"takes the route head.routes.{tag}", column == tag
    for field in length_fields(plan):
        lengths = columns[field.name]
        sequence = field.name.removesuffix(".length")
        yield f"fills {sequence} to its {field.compact_high} items", lengths == field.compact_high
        if not fewest_items(plan, field):
            yield f"leaves {sequence} empty", lengths == 0
        if not lengths.any():
            yield f"has an item in {sequence}, so the layers that read one never count", lengths > 0
    for field in _choice_fields(plan):
        if unseen := field.counts[0] - len(np.unique(columns[field.name])):
            nowhere = np.zeros(len(columns[field.name]), bool)
            yield f"holds {unseen:,} of the {field.counts[0]:,} values of {field.name}", nowhere
    for field in plan.forward_pass.mask_fields:
        allowed = columns[field.name].reshape(len(columns[field.name]), -1) != 0
        yield f"masks an action by {field.name}", ~allowed.all(1)
        if never := np.flatnonzero(~allowed.any(0)).tolist():
            yield f"allows the flags {never!s:.200} of {field.name}", np.zeros(len(allowed), bool)
