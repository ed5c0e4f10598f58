"""A log's states as a model's observations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from twinrl.core.errors import InputError, closest
from twinrl.core.ops import Array
from twinrl.core.preprocessors.scale_features import MISSING
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.layout import Layout
from twinrl.logs.log import Log
from twinrl.logs.wording import listed
from twinrl.records.log_schema import UNSEEN, Feature, LogSchema, observation
from twinrl.records.text_values import KnownLabels, plain_number

_SAMPLE_ROWS = 1000
_MOST_UNSEEN = 0.1


class Recoding:
    """Converts the features of one schema to those of another: by name, with categories matched by their text.

    Args:
        source: the features that a matrix holds.
        wanted: the features to give.
        absent: the value of a wanted feature that `source` lacks.
    """

    def __init__(self, source: Sequence[Feature], wanted: Sequence[Feature], absent: float = MISSING) -> None:
        column_of = {feature.name: index for index, feature in enumerate(source)}
        self.lacking = [feature.name for feature in wanted if feature.name not in column_of]
        self._source = source
        self._wanted = wanted
        self._absent = absent
        self._columns = np.array([column_of.get(feature.name, -1) for feature in wanted], np.int64)
        self._code_tables: dict[int, Array] = {}
        self._codes_of_numbers: dict[int, dict[float, list[int]]] = {}
        for index, (feature, column) in enumerate(zip(wanted, self._columns, strict=True)):
            if column >= 0 and source[column].categories is not None:
                self._code_tables[index] = _code_table(source[column], feature)
            elif column >= 0 and feature.categories is not None:
                self._codes_of_numbers[index] = _codes_by_number(feature.categories)

    def __call__(self, values: Array) -> Array:
        """Convert `[..., source features]` to `[..., wanted features]`."""
        if not self._source:
            return np.full((*values.shape[:-1], len(self._wanted)), self._absent, np.float32)
        result = values[..., self._columns]
        result[..., self._columns < 0] = self._absent
        result[np.isnan(result)] = MISSING
        for index, table in self._code_tables.items():
            # A missing value becomes -1, which selects the table's last entry.
            codes = result[..., index].clip(-1).astype(np.int64)
            result[..., index] = table[codes]
        for index in self._codes_of_numbers:
            numbers, inverse = np.unique(result[..., index], return_inverse=True)
            codes = np.array([self._code_of(index, float(number)) for number in numbers])
            result[..., index] = codes[inverse]
        return np.asarray(result)

    def _code_of(self, index: int, number: float) -> float:
        """Return the code of the category that a number stands for, in a log read without the model's schema."""
        if number == MISSING:
            return MISSING
        codes = self._codes_of_numbers[index].get(number, [UNSEEN])
        if len(codes) > 1:
            feature = self._wanted[index]
            labels = " or ".join(repr((feature.categories or ())[int(code)]) for code in codes[:2])
            raise InputError(
                f"the feature {feature.name} was read as numbers, so {number:g} may be {labels}. "
                f"Pass the log's source, or give read_log categorical=[{feature.name!r}]."
            )
        return codes[0]


def _as_number(category: str) -> float | None:
    """Return the `float32` that a log's reader makes of this text in a column of numbers, or None."""
    number = plain_number(category)
    return float(np.float32(number)) if number is not None and abs(number) <= -MISSING else None


def _codes_by_number(categories: Sequence[str]) -> dict[float, list[int]]:
    codes: dict[float, list[int]] = {}
    for code, category in enumerate(categories):
        if (number := _as_number(category)) is not None:
            codes.setdefault(number, []).append(code)
    return codes


def _code_table(source: Feature, wanted: Feature) -> Array:
    """Return the value that `wanted` takes for each code of `source`, and last that for a missing value."""
    values: list[float | None]
    if wanted.categories is None:
        values = list(map(_as_number, source.categories or ()))
        if None in values:
            raise InputError(
                f"the feature {source.name} holds text in this log, but the model takes a number."
            )
    else:
        labels = KnownLabels(wanted.categories)
        values = [labels.codes.get(labels.match(text), UNSEEN) for text in source.categories or ()]
    return np.array([*values, MISSING], np.float32)


class LogObservations:
    """Gives a log's states as the observations of a model that was trained from a log.

    Args:
        log: The states.
        schema: The model's schema, which may come from another log.
    """

    def __init__(self, log: Log, schema: LogSchema) -> None:
        if schema.parametric != log.schema.parametric:
            kinds = ("by name", "by features")
            raise InputError(
                f"{log.name}: gives actions {kinds[log.schema.parametric]}, but the model takes them "
                f"{kinds[schema.parametric]}."
            )
        self._log = log
        self._schema = schema
        self._features = Recoding(log.schema.features, schema.features)
        self._actions = Recoding(log.schema.action_features, schema.action_features, absent=0.0)
        images = {name: array.shape[1:] for name, array in log.images.items()}
        if absent := [image.part for image in schema.images if images.get(image.name) != image.shape]:
            raise InputError(f"{log.name}: lacks what the model reads: {listed(absent)}.")
        if lacking := self._features.lacking:
            read = {feature.name for feature in schema.features}
            meant = closest(lacking[0], [each.name for each in log.schema.features if each.name not in read])
            advice = (
                f"Is it called {meant!r} here?" if meant else "If it is unknown, add it with empty values."
            )
            raise InputError(f"{log.name}: lacks what the model reads: {listed(lacking)}. {advice}")

    def warnings(self) -> list[str]:
        """Say which of the model's features often hold a category that is new to it."""
        warnings = []
        states = self._log.decisions.state
        stride = len(states) // _SAMPLE_ROWS + 1
        sample = self._features(self._log.features[states[::stride]])
        for feature, values in zip(self._schema.features, sample.T, strict=True):
            share = (values == UNSEEN).mean()
            if feature.categories is not None and share > _MOST_UNSEEN:
                warnings.append(
                    f"In {share:.0%} of the decisions, {feature.name} has a category that the model does not know."
                )
        return warnings

    def __call__(self, states: Array, with_taken: bool = False) -> Any:
        """Return the observations `[*states.shape, ...]`, nested like the model's space.

        Args:
            states: Indices among the log's states.
            with_taken: For continuous actions, put each state's logged action first among its candidates.
        """
        log = self._log
        schema = self._schema
        parts = {}
        if schema.features:
            parts["features"] = self._features(log.features[states])
        elif not schema.images:
            parts["features"] = np.zeros((*states.shape, 1), np.float32)
        parts |= {image.part: log.images[image.name][states] for image in schema.images}
        if not schema.chooses_candidates:
            return observation(parts)
        return {**parts, "candidates": self._candidates(states, with_taken)}

    def action_vectors(self, states: Array) -> Array:
        """Return the features `[*states.shape, A]` of the actions that were taken, in the model's order and bounds."""
        assert self._log.choices.vectors is not None
        vectors = self._actions(self._log.choices.vectors[states])
        low, high = np.array([self._schema.action_low, self._schema.action_high], np.float32)
        return np.asarray(vectors.clip(low, high))

    def _candidates(self, states: Array, with_taken: bool) -> dict[str, Array]:
        choices = self._log.choices
        schema = self._schema
        if choices.counts is not None:
            values, length = choices.padded(states, schema.max_candidates)
            if length.max() > schema.max_candidates:
                raise InputError(
                    f"{self._log.name}: a row has {length.max()} candidates, but the model's "
                    f"max_candidates is {schema.max_candidates}."
                )
            return {"values": self._actions(values), "length": length.astype(np.int64)}
        if not schema.candidates:
            raise InputError(f"{self._log.name}: lists no possible actions for the model to choose among.")
        assert choices.vectors is not None
        count = len(schema.candidates) + with_taken
        values = np.zeros((*states.shape, schema.max_candidates, len(schema.action_features)), np.float32)
        values[..., int(with_taken) : count, :] = schema.candidates
        if with_taken:
            values[..., 0, :] = self._actions(choices.vectors[states])
        return {"values": values, "length": np.full(states.shape, count, np.int64)}


class SpaceObservations:
    """Gives a log's states as the observations of a model that was built on an environment's space.

    Features are matched by name, as `record` writes them, or else by position.

    Args:
        log: The states.
        layout: The fields of the model's observation.
    """

    def __init__(self, log: Log, layout: Layout) -> None:
        self._log = log
        self._layout = layout
        # The categories of a discrete space are its numbers.
        numeric = [
            Feature(name=feature.name)
            for feature in log.schema.features
            if None not in map(_as_number, feature.categories or ())
        ]
        self._as_numbers = Recoding(log.schema.features, numeric)
        self._column_of = {feature.name: index for index, feature in enumerate(numeric)}
        self._columns = [self._find(field) for field in layout.fields]

    def warnings(self) -> list[str]:
        """Return no warnings: such a model needs every feature, so whatever is amiss has been refused."""
        return []

    def _find(self, field: Field) -> str | list[int]:
        """Return the name of the log's image that holds `field`, or else the columns of its features."""
        name = ".".join(map(str, field.path))
        if name in self._log.images and self._log.images[name][0].size == field.size:
            return name
        names = [".".join(map(str, (*field.path, *index))) for index in np.ndindex(*field.shape)]
        if all(each in self._column_of for each in names):
            return [self._column_of[each] for each in names]
        are_all_numeric = len(self._column_of) == len(self._log.schema.features)
        if len(self._layout.fields) == 1 and are_all_numeric and field.size == len(self._column_of):
            return list(range(field.size))
        held = ", ".join([feature.name for feature in self._log.schema.features][:20])
        raise InputError(
            f"{self._log.name}: the model reads {field.name} of shape {field.shape}; the log has: {held}."
        )

    def __call__(self, states: Array) -> Any:
        """Return the observations `[*states.shape, ...]` at these indices, nested like the model's space."""
        features = self._as_numbers(self._log.features[states])
        features[features == MISSING] = np.nan
        arrays = []
        for field, source in zip(self._layout.fields, self._columns, strict=True):
            values = self._log.images[source][states] if isinstance(source, str) else features[..., source]
            arrays.append(values.reshape(*states.shape, *field.shape))
        return self._layout.nest(arrays)
