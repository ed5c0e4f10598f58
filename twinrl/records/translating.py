"""Between what a policy's caller speaks and what its model reads and gives.

A model that was trained from a log takes raw records and answers as that log writes actions. An environment's
observation, which is an array, a number or a tuple, gets an environment's action.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import InputError
from twinrl.core.execution.runtime import Runtime
from twinrl.core.ops import Array
from twinrl.records.log_schema import LogSchema, category_text, joint_action_name, observation, schema_of
from twinrl.records.raw_features import (
    RecordReader,
    index_columns,
    is_blank,
    is_sequence,
    parse_if_printed,
)
from twinrl.records.written_numbers import known_spelling


class Translator:
    """The identity: observations and actions are members of the model's own spaces."""

    def one(self, obs: Any, action_mask: Any) -> tuple[Any, Any]:
        """One observation and its mask, in the model's terms."""
        return obs, action_mask

    def batch(self, obs: Any, action_mask: Any) -> tuple[Any, Any]:
        """A batch of observations and their masks, in the model's terms."""
        return obs, action_mask

    def action(self, action: Any, obs: Any) -> Any:
        """The model's action for the caller's `obs`, in the caller's terms."""
        return action

    def actions(self, actions: Any, obs: Any) -> Any:
        """As `action`, for a batch."""
        return actions

    def answers_in(self, space: spaces.Space[Any]) -> bool:
        """Whether an environment's observations get members of `space`, though the model has another."""
        return False


def translator(runtime: Runtime) -> Translator:
    schema = schema_of(runtime.metadata)
    if schema is None:
        return Translator()
    if schema.parametric:
        return _Candidates(schema)
    return _JointActions(schema) if schema.action_form == "multi_discrete" else _Names(schema)


def _from_environment(obs: Any) -> bool:
    return not isinstance(obs, Mapping | list | str) and not hasattr(obs, "iloc")


def _rows(batch: Any, with_index: bool = False) -> list[Any]:
    """Records, from a list of them, a data frame, an array, or columns as a vector environment gives them."""
    if hasattr(batch, "iloc"):
        if with_index:
            batch = batch.assign(**{str(name): x.array for name, x in index_columns(batch).items()})
        return list(batch.to_dict("records"))
    if isinstance(batch, Mapping):
        columns = list(map(_rows, batch.values()))
        if len(set(map(len, columns))) == 1:
            return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]
    elif isinstance(batch, tuple) and batch and all(isinstance(part, np.ndarray) for part in batch):
        return list(zip(*batch, strict=False))
    elif is_sequence(batch) and len(batch):
        return list(batch)
    raise InputError(f"obs: expected a batch of records, got {batch!r:.80}. For one record, use act.")


class _Records(Translator):
    def __init__(self, schema: LogSchema) -> None:
        self.schema = schema
        self._legacy = schema.version == 1
        self._reader = RecordReader(
            schema.features, schema.images, decimal=schema.decimal, legacy=self._legacy
        )

    def _state(self, record: Any) -> dict[str, Any]:
        if hasattr(record, "iloc"):
            record = record.to_dict()
        if isinstance(record, Mapping) and self.schema.state_field not in self._reader.names:
            record = record.get(self.schema.state_field, record.get("state_features", record))
        if not self.schema.features and not self.schema.images:
            return {"features": np.zeros(1, np.float32)}
        features, images = self._reader.read(record, "obs")
        return ({"features": features} if len(features) else {}) | images

    def _offered(self, record: Any) -> Any:
        """A record's possible actions, if it lists them."""
        if not (isinstance(record, Mapping) or hasattr(record, "iloc")):
            return None
        offered = record.get(self.schema.possible_field or "", record.get("possible_actions"))
        if is_blank(offered):
            return None
        if not self._legacy:
            offered = parse_if_printed(offered, "obs: possible actions")
        if not (is_sequence(offered) and len(offered)):
            raise InputError(f"obs: possible actions: expected a list of one or more, got {offered!r:.80}.")
        return offered

    def batch(self, obs: Any, action_mask: Any) -> tuple[Any, Any]:
        records = _rows(obs, with_index=not self._legacy)
        given = [None] * len(records) if action_mask is None else list(action_mask)
        if len(given) != len(records):
            raise InputError(f"action_mask: expected {len(records)} rows, got {len(given)}.")
        rows, masks = zip(*map(self.one, records, given), strict=True)
        stacked = (
            {key: [row[key] for row in rows] for key in rows[0]}
            if isinstance(rows[0], dict)
            else np.stack(rows)
        )
        if all(mask is None for mask in masks):
            return stacked, None
        everything = np.ones(self.schema.max_candidates or len(self.schema.actions), bool)
        return stacked, np.stack([everything if mask is None else mask for mask in masks])

    def actions(self, actions: Any, obs: Any) -> Any:
        answers = list(map(self.action, actions, _rows(obs, with_index=not self._legacy)))
        return np.array(answers, object if isinstance(answers[0], Mapping | str) else None)


class _Names(_Records):
    """Discrete actions."""

    def __init__(self, schema: LogSchema) -> None:
        super().__init__(schema)
        self._index = {category_text(name): index for index, name in enumerate(schema.actions)}
        # `042` is a name: as a number it could not be told from `42`.
        integer = r"-?\d{1,18}" if self._legacy else r"0|-?[1-9]\d{0,17}"
        are_integers = all(re.fullmatch(integer, text) for text in self._index)
        self._numbers = np.array(list(map(int, self._index))) if are_integers else None

    def one(self, obs: Any, action_mask: Any) -> tuple[Any, Any]:
        mask, offered = None if action_mask is None else self._own_mask(action_mask), self._offered(obs)
        if offered is not None:
            mask = self._allowed(offered) if mask is None else self._allowed(offered) & (mask != 0)
        return observation(self._state(obs)), mask

    def _own_mask(self, mask: Any) -> Array:
        """An environment's mask also has places for the actions that the log never took."""
        flags, numbers = np.ravel(mask), self._numbers
        if len(flags) == len(self._index):
            return flags
        if numbers is None or numbers.min() < 0 or numbers.max() >= len(flags):
            raise InputError(f"action_mask: expected {len(self._index)} places, got {len(flags)}.")
        return np.asarray(flags[numbers])

    def _allowed(self, offered: Any) -> Array:
        """An action that the log never had cannot be scored, so it is never chosen."""
        flags = not any(isinstance(x, str) or is_sequence(x) or x not in (0, 1) for x in offered)
        if flags and (self.schema.possible_as_mask or len(set(offered)) < len(offered)):
            if len(offered) != len(self._index):
                raise InputError(
                    f"obs: possible actions: expected a mask of {len(self._index)}, got {offered!r:.80}."
                )
            return np.array(offered, bool)
        places = {int(np.argmax(x)) for x in offered if is_sequence(x)}
        names = {category_text(x) for x in offered if not is_sequence(x)}
        if not self._legacy:
            names = {known_spelling(name, self._index, self.schema.decimal) for name in names}
        allowed = np.array([name in names or place in places for name, place in self._index.items()])
        if not allowed.any():
            raise InputError(f"obs: the model knows none of the possible actions {offered!r:.80}.")
        return allowed

    def action(self, action: Any, obs: Any) -> Any:
        if _from_environment(obs) and self._numbers is not None:
            return self._numbers[action]
        if self.schema.action_form == "one_hot" and self._numbers is not None:
            return [int(index == action) for index in range(len(self._index))]
        return self.schema.actions[action]

    def answers_in(self, space: spaces.Space[Any]) -> bool:
        return (
            isinstance(space, spaces.Discrete)
            and self._numbers is not None
            and all(n in space for n in self._numbers)
        )


class _JointActions(_Names):
    """The actions of a `MultiDiscrete` space, of which the model takes each combination as one action."""

    def __init__(self, schema: LogSchema) -> None:
        super().__init__(schema)
        self._vectors = np.array([json.loads(str(name)) for name in schema.actions])

    def _allowed(self, offered: Any) -> Array:
        return super()._allowed([joint_action_name(x) if is_sequence(x) else x for x in offered])

    def action(self, action: Any, obs: Any) -> Any:
        return self._vectors[action].copy()

    def answers_in(self, space: spaces.Space[Any]) -> bool:
        is_vector = isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary)
        return is_vector and all(vector.astype(space.dtype) in space for vector in self._vectors)


class _Candidates(_Records):
    """Actions given by features: those that a record offers, or else the ones saved with the model."""

    def __init__(self, schema: LogSchema) -> None:
        super().__init__(schema)
        self._action_reader = RecordReader(
            schema.action_features, absent=0.0, decimal=schema.decimal, legacy=self._legacy
        )
        self._saved = np.array(schema.candidates, np.float32)
        is_square = len(self._saved) > 1 and len(self._saved) == len(schema.action_features)
        self._one_hot = is_square and np.array_equal(self._saved, np.eye(len(self._saved)))

    def one(self, obs: Any, action_mask: Any) -> tuple[Any, Any]:
        offered, limit, candidates = self._offered(obs), self.schema.max_candidates, self._saved
        if offered is not None:
            candidates = np.stack(
                [self._action_reader.read(each, "a possible action")[0] for each in offered]
            )
        if not len(candidates):
            raise InputError(
                f"obs: this model chooses among a record's {self.schema.possible_field}, and it has none."
            )
        if len(candidates) > limit:
            raise InputError(
                f"obs: {len(candidates)} possible actions is over the model's max_candidates, {limit}."
            )
        if action_mask is not None and np.size(action_mask) == len(candidates):
            action_mask = np.pad(np.ravel(action_mask), (0, limit - len(candidates)))
        return self._state(obs) | {"candidates": candidates}, action_mask

    def action(self, action: Any, obs: Any) -> Any:
        if (offered := self._offered(obs)) is not None:
            return offered[action]
        if _from_environment(obs):
            return action if self._one_hot else self._saved[action].copy()
        vector = self.schema.candidates[action]
        if self.schema.action_form == "map":
            written = self._action_reader.write(vector)
            return {name: x for name, x in written.items() if x != 0} if self._one_hot else written
        return vector[0] if self.schema.action_form == "number" else self._saved[action].copy()

    def answers_in(self, space: spaces.Space[Any]) -> bool:
        if self._one_hot:
            return space == spaces.Discrete(len(self._saved))
        return isinstance(space, spaces.Box) and len(self._saved) > 0 and space.shape == self._saved.shape[1:]
