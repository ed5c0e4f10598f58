"""Translate a caller's observations for a model, and the model's actions for the caller.

A model that was trained from a log takes raw records and answers as that log writes actions. An environment's
observation, which is an array, a number or a tuple, gets an environment's action.
"""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import InputError
from twinrl.core.execution.runtime import Runtime
from twinrl.core.ops import Array
from twinrl.core.spaces.agents import AGENT, Agents, agents_of
from twinrl.core.spaces.tree import Space
from twinrl.records.log_schema import LogSchema, category_text, joint_action_name, observation, schema_of
from twinrl.records.raw_features import RecordReader, index_columns, is_blank, is_sequence
from twinrl.records.text_values import KnownLabels, plain_number, read_label, read_list


class Translator:
    """Changes nothing: observations and actions are members of the model's own spaces. Subclasses take raw records."""

    def one(self, obs: Any, action_mask: Any) -> tuple[Any, Any]:
        """Return one observation and its mask, which may be None, as the model takes them."""
        return obs, action_mask

    def batch(self, obs: Any, action_mask: Any) -> tuple[Any, Any]:
        """Return a batch of observations and their masks, which may be None, as the model takes them."""
        return obs, action_mask

    def action(self, action: Any, obs: Any) -> Any:
        """Return the model's `action` for the caller's `obs`, as the caller expects it."""
        return action

    def actions(self, actions: Any, obs: Any) -> Any:
        """Return the model's `actions` `[B, ...]` for the caller's batch `obs`, as the caller expects them."""
        return actions

    def answers_in(self, space: Space) -> bool:
        """Return whether an environment's observations get actions in `space`, though that is not the model's own."""
        return False


def translator(runtime: Runtime) -> Translator:
    """Return the translator for a model: one for raw records if it was trained from a log."""
    if agents := agents_of(runtime.plan.observation_space):
        return _OwnSpaces(agents)
    schema = schema_of(runtime.metadata)
    if schema is None:
        return Translator()
    if schema.action_low:
        return _ContinuousActions(schema)
    if schema.parametric:
        return _CandidateActions(schema)
    return _JointActions(schema) if schema.action_form == "multi_discrete" else _NamedActions(schema)


class Turn(NamedTuple):
    """The observation of one of several agents, as its environment gives it."""

    agent: int
    obs: Any


class _OwnSpaces(Translator):
    """Pads a `Turn`, and answers it in that agent's own space. Any other observation is padded already."""

    def __init__(self, agents: Agents) -> None:
        self._agents = agents

    def one(self, obs: Any, action_mask: Any) -> tuple[Any, Any]:
        if not isinstance(obs, Turn):
            return obs, action_mask
        agents = self._agents
        mask = None if action_mask is None else agents.pad_mask(obs.agent, action_mask)
        return agents.observations.nest(agents.pad(*obs)) | {AGENT: obs.agent}, mask

    def action(self, action: Any, obs: Any) -> Any:
        if not isinstance(obs, Turn):
            return action
        return self._agents.own_action(obs.agent, self._agents.actions.flatten(action, 0))


def _from_environment(obs: Any) -> bool:
    """Return whether `obs` is an environment's observation, and not a log's record."""
    return not isinstance(obs, Mapping | list | str) and not hasattr(obs, "iloc")


def _rows(batch: Any, with_index: bool = False) -> list[Any]:
    """Return the records in a list, a data frame, an array, or columns as a vector environment gives them."""
    if hasattr(batch, "iloc"):
        if with_index:
            batch = batch.assign(**{str(name): x.array for name, x in index_columns(batch).items()})
        return list(batch.to_dict("records"))
    if isinstance(batch, Mapping):
        columns = list(map(_rows, batch.values()))
        if len(set(map(len, columns))) == 1:
            return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]
    elif isinstance(batch, tuple) and batch and all(isinstance(part, np.ndarray) for part in batch):
        if len(set(map(len, batch))) == 1:
            return list(zip(*batch, strict=True))
    elif is_sequence(batch) and len(batch):
        return list(batch)
    raise InputError(f"obs: expected a batch of records, got {batch!r:.80}. For one record, use act.")


def _stack(observations: Sequence[Any]) -> Any:
    """Return a model's observations as a batch. Parts stay lists, since rows differ in their number of candidates."""
    if isinstance(observations[0], dict):
        return {key: [obs[key] for obs in observations] for key in observations[0]}
    return np.stack(observations)


class _RecordTranslator(Translator):
    """Reads the state in a raw record. Each subclass handles one way of writing actions."""

    def __init__(self, schema: LogSchema) -> None:
        self.schema = schema
        self._reader = RecordReader(schema, schema.features, schema.images)

    def _state(self, record: Any) -> dict[str, Any]:
        """Return the parts of the model's observation that hold a record's features and images."""
        if hasattr(record, "iloc"):
            record = record.to_dict()
        if isinstance(record, Mapping) and self.schema.state_field not in self._reader.names:
            record = record.get(self.schema.state_field, record.get("state_features", record))
        if not self.schema.features and not self.schema.images:
            return {"features": np.zeros(1, np.float32)}
        features, images = self._reader.read(record, "obs")
        return ({"features": features} if len(features) else {}) | images

    def _possible_actions(self, record: Any) -> Any:
        """Return a record's possible actions, or None if it lists none."""
        if not (isinstance(record, Mapping) or hasattr(record, "iloc")):
            return None
        possible = record.get(self.schema.possible_field or "", record.get("possible_actions"))
        if is_blank(possible):
            return None
        if isinstance(possible, str):
            with contextlib.suppress(ValueError):
                possible = read_list(possible.strip())
        if not (is_sequence(possible) and len(possible)):
            raise InputError(f"obs: possible actions: expected a list of one or more, got {possible!r:.80}.")
        return possible

    def batch(self, obs: Any, action_mask: Any) -> tuple[Any, Any]:
        records = _rows(obs, with_index=True)
        given_masks = [None] * len(records) if action_mask is None else list(action_mask)
        if len(given_masks) != len(records):
            raise InputError(f"action_mask: expected {len(records)} rows, got {len(given_masks)}.")
        rows, masks = zip(*map(self.one, records, given_masks), strict=True)
        batch = _stack(rows)
        if all(mask is None for mask in masks):
            return batch, None
        all_allowed = np.ones(self.schema.max_candidates or len(self.schema.actions), bool)
        return batch, np.stack([all_allowed if mask is None else mask for mask in masks])

    def actions(self, actions: Any, obs: Any) -> Any:
        answers = list(map(self.action, actions, _rows(obs, with_index=True)))
        dtype = object if isinstance(answers[0], Mapping | str) else None
        return np.array(answers, dtype)


class _NamedActions(_RecordTranslator):
    """Discrete actions, which a log writes as names, as numbers or as one-hot vectors."""

    def __init__(self, schema: LogSchema) -> None:
        super().__init__(schema)
        self._labels = KnownLabels(map(category_text, schema.actions))
        self._index = self._labels.codes
        # `042` is a name: as a number it could not be told from `42`.
        are_integers = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", text) for text in self._index)
        self._integers = np.array(list(map(int, self._index))) if are_integers else None

    def one(self, obs: Any, action_mask: Any) -> tuple[Any, Any]:
        mask = None if action_mask is None else self._model_mask(action_mask)
        possible = self._possible_actions(obs)
        if possible is not None:
            record_mask = self._mask_of(possible)
            mask = record_mask if mask is None else record_mask & (mask != 0)
        return observation(self._state(obs)), mask

    def _model_mask(self, mask: Any) -> Array:
        """Return a caller's mask as `[actions]`. An environment's also has flags for actions that the log lacks."""
        flags = np.ravel(mask)
        if len(flags) == len(self._index):
            return flags
        integers = self._integers
        if integers is None or integers.min() < 0 or integers.max() >= len(flags):
            raise InputError(f"action_mask: expected {len(self._index)} places, got {len(flags)}.")
        return np.asarray(flags[integers])

    def _mask_of(self, possible: Any) -> Array:
        """Return a record's possible actions as `[actions]` booleans. One that the log never had is left out."""
        if self.schema.possible_as_mask and len(possible) == len(self._index):
            flags = [plain_number(entry.strip()) if isinstance(entry, str) else entry for entry in possible]
            possible = flags if self._is_mask(flags) else possible
        if self._is_mask(possible):
            if len(possible) != len(self._index):
                raise InputError(
                    f"obs: possible actions: expected a mask of {len(self._index)}, got {possible!r:.80}."
                )
            return np.array(possible, bool)
        one_hot_indices = {int(np.argmax(action)) for action in possible if is_sequence(action)}
        names = {
            self._labels.match(read_label(action, self._index, self.schema))
            for action in possible
            if not is_sequence(action)
        }
        mask = np.array([name in names or index in one_hot_indices for name, index in self._index.items()])
        if not mask.any():
            raise InputError(f"obs: the model knows none of the possible actions {possible!r:.80}.")
        return mask

    def _is_mask(self, possible: Any) -> bool:
        """Return whether these are flags. `[0, 1]` could also name two actions, but a list of names has no repeats."""
        if any(isinstance(entry, str) or is_sequence(entry) or entry not in (0, 1) for entry in possible):
            return False
        return self.schema.possible_as_mask or len(set(possible)) < len(possible)

    def action(self, action: Any, obs: Any) -> Any:
        if _from_environment(obs) and self._integers is not None:
            return self._integers[action]
        if self.schema.action_form == "one_hot" and self._integers is not None:
            return [int(index == action) for index in range(len(self._index))]
        return self.schema.actions[action]

    def answers_in(self, space: Space) -> bool:
        if not isinstance(space, spaces.Discrete) or self._integers is None:
            return False
        return all(action in space for action in self._integers)


class _JointActions(_NamedActions):
    """The actions of a `MultiDiscrete` space, of which the model takes each combination as one action."""

    def __init__(self, schema: LogSchema) -> None:
        super().__init__(schema)
        self._vectors = np.array([json.loads(str(name)) for name in schema.actions])

    def _mask_of(self, possible: Any) -> Array:
        return super()._mask_of([joint_action_name(x) if is_sequence(x) else x for x in possible])

    def action(self, action: Any, obs: Any) -> Any:
        return self._vectors[action].copy()

    def answers_in(self, space: Space) -> bool:
        is_vector = isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary)
        return is_vector and all(vector.astype(space.dtype) in space for vector in self._vectors)


class _ContinuousActions(_RecordTranslator):
    """Actions that the model gives as numbers, one for each of the log's action features."""

    def one(self, obs: Any, action_mask: Any) -> tuple[Any, Any]:
        return observation(self._state(obs)), action_mask

    def action(self, action: Any, obs: Any) -> Any:
        if _from_environment(obs) or self.schema.action_form == "list":
            return action
        if self.schema.action_form == "number":
            return float(action[0])
        return dict(
            zip((feature.name for feature in self.schema.action_features), action.tolist(), strict=True)
        )

    def answers_in(self, space: Space) -> bool:
        return isinstance(space, spaces.Box) and space.shape == (len(self.schema.action_low),)


class _CandidateActions(_RecordTranslator):
    """Actions given by features: those that a record offers, or else the ones saved with the model."""

    def __init__(self, schema: LogSchema) -> None:
        super().__init__(schema)
        self._action_reader = RecordReader(schema, schema.action_features, absent=0.0)
        self._saved_candidates = np.array(schema.candidates, np.float32)
        is_square = len(self._saved_candidates) > 1 and len(self._saved_candidates) == len(
            schema.action_features
        )
        self._one_hot = is_square and np.array_equal(
            self._saved_candidates, np.eye(len(self._saved_candidates))
        )

    def one(self, obs: Any, action_mask: Any) -> tuple[Any, Any]:
        possible = self._possible_actions(obs)
        limit = self.schema.max_candidates
        candidates = self._saved_candidates
        if possible is not None:
            candidates = np.stack(
                [self._action_reader.read(each, "a possible action")[0] for each in possible]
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
        possible = self._possible_actions(obs)
        if possible is not None:
            return possible[action]
        if _from_environment(obs):
            return action if self._one_hot else self._saved_candidates[action].copy()
        vector = self.schema.candidates[action]
        if self.schema.action_form == "map":
            written = self._action_reader.write(vector)
            return (
                {name: value for name, value in written.items() if value != 0} if self._one_hot else written
            )
        if self.schema.action_form == "number":
            return vector[0]
        return self._saved_candidates[action].copy()

    def answers_in(self, space: Space) -> bool:
        if self._one_hot:
            return space == spaces.Discrete(len(self._saved_candidates))
        return (
            isinstance(space, spaces.Box)
            and len(self._saved_candidates) > 0
            and space.shape == self._saved_candidates.shape[1:]
        )
