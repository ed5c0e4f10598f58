"""A target policy's probabilities at each of a log's decisions: from an array, or from a model."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

import twinrl
from twinrl import backends
from twinrl.core.errors import InputError, RunError
from twinrl.core.ops import Array
from twinrl.core.spaces.layout import numbers
from twinrl.core.specs.log_schema import LogSchema, category_text, schema_of
from twinrl.offline.evaluation.model_values import Target
from twinrl.offline.logs.log import Log
from twinrl.offline.observations import LogObservations, Recoding, SpaceObservations

_VALUES_AT_ONCE = 1 << 21


def uniform(log: Log) -> Target:
    """Each possible action alike."""
    possible = _possible(log)
    return Target(possible / possible.sum(axis=1, keepdims=True))


def _possible(log: Log) -> Array:
    choices, states = log.choices, log.decisions.state
    if log.continuous:
        raise InputError(
            f"{log.name}: its actions are continuous, so the target must be a model trained from a log."
        )
    if choices.counts is not None:
        return np.asarray(np.arange(choices.counts[states].max()) < choices.counts[states, None])
    return np.ones((len(states), len(log.actions)), bool) if choices.masks is None else choices.masks[states]


def _as_indices(log: Log, start: int, count: int) -> Array | None:
    """The log's actions as places among the `count` integers from `start`, if they all are."""
    texts = list(map(category_text, log.actions))
    if not texts or not all(
        re.fullmatch(r"-?\d+", text) and 0 <= int(text) - start < count for text in texts
    ):
        return None
    return np.array([int(text) - start for text in texts])


def _in_order_of_actions(log: Log, given: Any) -> Any:
    """A data frame's columns, or a series' entries, go by their labels where those are the actions."""
    if not hasattr(given, "iloc"):
        return given
    labels, actions = (list(map(category_text, names)) for names in (given.axes[-1], log.actions))
    if sorted(labels) != sorted(actions):
        return given
    return np.asarray(given)[..., [labels.index(action) for action in actions]]


def from_array(log: Log, given: Any) -> Target:
    """One row for each of the log's rows, or for each that has an action; or one row for all."""
    given = _in_order_of_actions(log, given)
    array, possible, states = numbers(given, "target").astype(np.float64), _possible(log), log.decisions.state
    acting = np.flatnonzero(log.choices.taken[: log.rows] >= 0)
    if array.ndim == 1:
        array = np.broadcast_to(array, (log.rows, len(array)))
    count = possible.shape[1]
    columns = np.arange(count) if array.shape[-1:] == (count,) else _as_indices(log, 0, (0, *array.shape)[-1])
    if array.ndim != 2 or len(array) not in (log.rows, len(acting)) or columns is None:
        raise InputError(
            f"target: expected probabilities of shape ({log.rows}, {count}), in the order of the log's "
            f"rows and of its actions; got {array.shape}."
        )
    rows = states if len(array) == log.rows else np.searchsorted(acting, states)
    array = array[rows]
    faults = {
        "are not from 0 to 1 with a sum of 1": ~(
            (array >= 0).all(axis=1) & (np.abs(array.sum(axis=1) - 1) < 1e-4)
        ),
        "favour an action that is not possible there": (array[:, columns] * ~possible).sum(axis=1) > 1e-6,
    }
    for cause, bad in faults.items():
        if bad.any():
            raise InputError(f"target[{rows[bad].min()}]: the probabilities {cause}.")
    return Target(array[:, columns])


class ModelTarget:
    """Runs models of one plan and schema on a log. A Q head is greedy, or a softmax at a `temperature`."""

    def __init__(self, log: Log, model: Any, temperature: float | None) -> None:
        runtime = backends.runtime(model)
        self._log, self._plan, self._temperature = log, runtime.plan, temperature
        self._schema, space = schema_of(runtime.metadata), runtime.plan.action_space
        if self._schema is None and (log.schema.parametric or not isinstance(space, spaces.Discrete)):
            raise InputError(
                "a model that was not trained from a log needs discrete actions, in the log as well."
            )
        assert isinstance(space, spaces.Discrete)
        if temperature and self._plan.acting_head().key != "q_values":
            raise InputError("temperature applies to Q heads only; this model has a distribution of its own.")
        self._start, self._count = int(space.start), int(space.n)
        self._observations = (
            LogObservations(log, self._schema)
            if self._schema
            else SpaceObservations(log, self._plan.observations)
        )
        self.lacking = self._observations.lacking
        self._columns = None if log.schema.parametric else self._match_actions()

    def _match_actions(self) -> Array:
        """The model's index for each of the log's actions; -1 for one that it does not know."""
        log = self._log
        if self._schema is not None:
            known = {category_text(name): index for index, name in enumerate(self._schema.actions)}
            columns = np.array([known.get(category_text(name), -1) for name in log.actions])
            if (columns < 0).all():
                raise InputError(
                    f"{log.name}: the model knows none of its actions, but: {', '.join(list(known)[:20])}."
                )
            return columns
        if (indices := _as_indices(log, self._start, self._count)) is not None:
            return indices
        if log.options.actions is None or len(log.actions) != self._count:
            raise InputError(
                f"{log.name}: the model acts in {self._plan.action_space}. List the names with --actions."
            )
        return np.arange(self._count)

    def __call__(self, model: Any) -> Target:
        probabilities = np.concatenate([self._probabilities(model, rows) for rows in self._batches()])
        if self._columns is not None:
            return Target(probabilities[:, self._columns] * (self._columns >= 0))
        if not self._log.continuous:
            return Target(probabilities)
        assert isinstance(self._schema, LogSchema)
        saved = np.array(self._schema.candidates, np.float32)
        recode = Recoding(self._schema.action_features, self._log.schema.action_features, absent=0.0)
        return Target(probabilities[:, : len(saved)], recode(saved))

    def _batches(self) -> Iterator[Array]:
        """Decisions `[rows]`; for a model with memory, one episode at a time as `[1, steps]`."""
        starts = self._log.decisions.starts
        if self._plan.has_memory:
            return (episode[None] for episode in np.split(np.arange(starts[-1]), starts[1:-1]))
        size = 64 * self._count + sum(field.size for field in self._plan.observations.fields)
        return iter(
            np.array_split(np.arange(starts[-1]), min(starts[-1] * size // _VALUES_AT_ONCE + 1, starts[-1]))
        )

    def _probabilities(self, model: Any, rows: Array) -> Array:
        states, mask = self._log.decisions.state[rows], None
        if self._columns is not None and self._log.choices.masks is not None:
            mask = np.zeros((*states.shape, self._count), bool)
            mask[..., self._columns[self._columns >= 0]] = self._log.choices.masks[states][
                ..., self._columns >= 0
            ]
            if (stuck := ~mask.any(axis=-1)).any():
                raise InputError(
                    f"{self._log.name}: row {states[stuck].min() + 1}: the model knows no possible action."
                )
        outputs = twinrl.predict(model, self._observations(states), action_mask=mask, **self._history(rows))
        outputs.pop("state", None)
        if rows.ndim > 1:
            outputs = {name: array[0] for name, array in outputs.items()}
        if not np.isfinite(outputs[self._plan.acting_head().key]).all():
            raise RunError("the model gives a NaN or an infinity: its weights may have diverged.")
        return self._from_outputs(model, outputs)

    def _history(self, rows: Array) -> dict[str, Array]:
        history, decisions = {}, self._log.decisions
        if self._plan.prev_rewards:
            history["prev_reward"] = np.roll(decisions.reward[rows], 1, axis=-1)
        if self._plan.prev_actions and self._columns is not None:
            taken = self._columns[self._log.choices.taken[decisions.state[rows]]]
            history["prev_action"] = np.roll(taken + self._start, 1, axis=-1)
        return history

    def _from_outputs(self, model: Any, outputs: dict[str, Array]) -> Array:
        if "q_values" in outputs:
            values = outputs["q_values"].astype(np.float64)
            if not self._temperature:
                return np.asarray(np.arange(self._count) == values.argmax(axis=1)[:, None], np.float64)
            with np.errstate(over="ignore"):
                odds = np.exp((values - values.max(axis=1, keepdims=True)) / self._temperature)
            return np.asarray(odds / odds.sum(axis=1, keepdims=True))
        dist, ops = twinrl.distribution(model, outputs), backends.runtime(model).ops
        actions = np.arange(self._count) + self._start
        if self._temperature == 0:
            return np.asarray(actions == ops.to_numpy(dist.mode())[:, None], np.float64)
        logs = [
            ops.to_numpy(dist.log_prob(np.full(len(outputs["dist_inputs"]), action))) for action in actions
        ]
        return np.asarray(np.exp(np.transpose(logs), dtype=np.float64))
