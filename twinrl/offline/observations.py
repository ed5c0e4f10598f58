"""A log's states as a model's observations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from twinrl.core.errors import InputError
from twinrl.core.ops import Array
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.layout import Layout
from twinrl.core.specs.log_schema import MISSING, UNSEEN, Feature, LogSchema, category_text, observation
from twinrl.offline.logs.log import Log


class Recoding:
    """From the features of one schema to those of another: by name, with categories matched by their text."""

    def __init__(self, source: Sequence[Feature], wanted: Sequence[Feature], absent: float = MISSING) -> None:
        places = {feature.name: index for index, feature in enumerate(source)}
        self.lacking = [feature.name for feature in wanted if feature.name not in places]
        self._source, self._wanted, self._absent = source, wanted, absent
        self._places = np.array([places.get(feature.name, -1) for feature in wanted], np.int64)
        self._tables = {
            index: self._table(source[place], feature)
            for index, (feature, place) in enumerate(zip(wanted, self._places, strict=True))
            if place >= 0 and source[place].categories is not None
        }
        self._numbered = {
            index: {text: code for code, text in enumerate(feature.categories)}
            for index, (feature, place) in enumerate(zip(wanted, self._places, strict=True))
            if place >= 0 and feature.categories is not None and index not in self._tables
        }

    @staticmethod
    def _table(source: Feature, wanted: Feature) -> Array:
        if wanted.categories is None:
            raise InputError(
                f"the feature {source.name} holds text in this log, but the model takes a number."
            )
        codes = {text: code for code, text in enumerate(wanted.categories)}
        return np.array([*(codes.get(text, UNSEEN) for text in source.categories or ()), MISSING], np.float32)

    def __call__(self, values: Array) -> Array:
        if not self._source:
            return np.full((*values.shape[:-1], len(self._wanted)), self._absent, np.float32)
        result = values[..., self._places]
        result[..., self._places < 0] = self._absent
        result[np.isnan(result)] = MISSING
        for index, table in self._tables.items():
            result[..., index] = table[result[..., index].clip(-1).astype(np.int64)]
        for index, codes in self._numbered.items():
            numbers, inverse = np.unique(result[..., index], return_inverse=True)
            recoded = [MISSING if x == MISSING else codes.get(category_text(x), UNSEEN) for x in numbers]
            result[..., index] = np.array(recoded)[inverse]
        return np.asarray(result)


class LogObservations:
    """For a model that carries `schema`, which may come from another log."""

    def __init__(self, log: Log, schema: LogSchema) -> None:
        if schema.parametric != log.schema.parametric:
            kinds = ("by name", "by features")
            raise InputError(
                f"{log.name}: gives actions {kinds[log.schema.parametric]}, but the model takes them "
                f"{kinds[schema.parametric]}."
            )
        self._log, self._schema = log, schema
        self._features = Recoding(log.schema.features, schema.features)
        self._actions = Recoding(log.schema.action_features, schema.action_features, absent=0.0)
        self.lacking = self._features.lacking
        """The model's features that the log does not have."""
        images = {name: array.shape[1:] for name, array in log.images.items()}
        absent = [image.part for image in schema.images if images.get(image.name) != image.shape]
        if absent or (self.lacking and len(self.lacking) == len(schema.features)):
            raise InputError(
                f"{log.name}: lacks what the model reads: {', '.join((absent or self.lacking)[:10])}."
            )

    def __call__(self, states: Array, with_taken: bool = False) -> Any:
        """For continuous actions, `with_taken` puts each state's own action first among its candidates."""
        log, schema, parts = self._log, self._schema, {}
        if schema.features:
            parts["features"] = self._features(log.features[states])
        elif not schema.images:
            parts["features"] = np.zeros((*states.shape, 1), np.float32)
        parts |= {image.part: log.images[image.name][states] for image in schema.images}
        if not schema.parametric:
            return observation(parts)
        return {**parts, "candidates": self._candidates(states, with_taken)}

    def _candidates(self, states: Array, with_taken: bool) -> dict[str, Array]:
        choices, schema = self._log.choices, self._schema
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
    """For a model built on an environment's space: by name, as `record` writes them, or by position."""

    def __init__(self, log: Log, layout: Layout) -> None:
        self._log, self._layout = log, layout
        self._places = {f.name: index for index, f in enumerate(log.schema.features) if f.categories is None}
        self._columns = [self._find(field) for field in layout.fields]
        self.lacking: list[str] = []

    def _find(self, field: Field) -> str | list[int]:
        name = ".".join(map(str, field.path))
        if name in self._log.images and self._log.images[name][0].size == field.size:
            return name
        names = [".".join(map(str, (*field.path, *index))) for index in np.ndindex(*field.shape)]
        if all(each in self._places for each in names):
            return [self._places[each] for each in names]
        if len(self._layout.fields) == 1 and field.size == len(self._places) == len(
            self._log.schema.features
        ):
            return list(range(field.size))
        held = ", ".join([feature.name for feature in self._log.schema.features][:20])
        raise InputError(
            f"{self._log.name}: the model reads {field.name} of shape {field.shape}; the log has: {held}."
        )

    def __call__(self, states: Array) -> Any:
        log = self._log
        arrays = [
            log.images[c][states] if isinstance(c, str) else log.features[states][..., c]
            for c in self._columns
        ]
        shaped = zip(arrays, self._layout.fields, strict=True)
        return self._layout.nest([array.reshape(*states.shape, *field.shape) for array, field in shaped])
