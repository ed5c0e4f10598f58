"""A target policy's probabilities at each of a log's decisions: from an array, or from a model."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

import twinrl
from twinrl import backends
from twinrl.core.distributions.discrete import Categorical
from twinrl.core.errors import InputError, RunError
from twinrl.core.ops import Array
from twinrl.core.spaces.layout import numbers
from twinrl.logs.log import Log
from twinrl.offline.evaluation.target_summary import Target, TargetBlock
from twinrl.offline.observations import LogObservations, Recoding, SpaceObservations
from twinrl.records.log_schema import LogSchema, category_text, schema_of

_VALUES_AT_ONCE = 1 << 21
_VALUES_PER_CANDIDATE = 64
_VALUES_PER_ACTION = 8
"""About how many numbers a model holds for each candidate, and for each discrete action, as it runs."""


def uniform(log: Log) -> Target:
    """The policy that gives each possible action the same probability."""
    _refuse_continuous(log)
    return Target(_uniform_blocks(log))


def _uniform_blocks(log: Log) -> Iterator[TargetBlock]:
    """Yield the decisions that have the same number of possible actions together, so that none is padded."""
    masks, states = log.choices.masks, log.decisions.state
    counts = _possible_counts(log)
    order = np.argsort(counts, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(counts[order])) + 1):
        count = int(counts[group[0]])
        if count == len(log.actions):
            yield TargetBlock(group, np.full((1, count), 1 / count))
            continue
        for decisions in _split(group, count):
            actions = None if masks is None else masks.pairs(states[decisions])[1].reshape(-1, count)
            yield TargetBlock(decisions, np.full((len(decisions), count), 1 / count), actions)


def _split(decisions: Array, values_each: int) -> list[Array]:
    """Split `decisions` into blocks of about `_VALUES_AT_ONCE` values."""
    return np.array_split(decisions, min(len(decisions) * values_each // _VALUES_AT_ONCE + 1, len(decisions)))


def _refuse_continuous(log: Log) -> None:
    if log.continuous:
        raise InputError(
            f"{log.name}: its actions are continuous, so the target must be a model trained from a log."
        )


def _possible_counts(log: Log, decisions: Array | slice = slice(None)) -> Array:
    """How many actions or candidates are possible at each of `decisions`."""
    counts, states = log.choices.possible_counts, log.decisions.state[decisions]
    return np.full(len(states), len(log.actions)) if counts is None else np.asarray(counts[states])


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
    """Take the target's probabilities from `given`, which is checked as its blocks are read.

    Args:
        given: `[rows, actions]`, with a row for each of the log's rows or for each that has an action;
            or `[actions]`, which holds for all of them.
    """
    _refuse_continuous(log)
    array = numbers(_in_order_of_actions(log, given), "target")
    states = log.decisions.state
    acting = np.flatnonzero(log.choices.taken[: log.rows] >= 0)
    is_shared = array.ndim == 1
    if is_shared:
        array = np.broadcast_to(array, (log.rows, len(array)))
    count = len(log.actions) or int(_possible_counts(log).max())
    width = array.shape[-1] if array.ndim else 0
    columns = np.arange(count) if width == count else _as_indices(log, 0, width)
    if array.ndim != 2 or len(array) not in (log.rows, len(acting)) or columns is None:
        raise InputError(
            f"target: expected probabilities of shape ({log.rows}, {count}), in the order of the log's "
            f"rows and of its actions; got {array.shape}."
        )
    rows = states if len(array) == log.rows else np.searchsorted(acting, states)
    decisions = np.argsort(rows)  # So that an error names the first bad row.
    if is_shared and log.choices.possible_counts is None:
        blocks = [(decisions, rows[decisions[:1]])]
    else:
        blocks = [(block, rows[block]) for block in _split(decisions, width)]
    return Target(_checked_block(log, block, array, block_rows, columns) for block, block_rows in blocks)


def _checked_block(log: Log, decisions: Array, array: Array, rows: Array, columns: Array) -> TargetBlock:
    """Return these `rows` and `columns` of a user's probabilities, as those of `decisions`."""
    given = array[rows].astype(np.float64)
    invalid = ~((given >= 0).all(axis=1) & (np.abs(given.sum(axis=1) - 1) < 1e-4))
    if invalid.any():
        raise InputError(
            f"target[{rows[invalid][0]}]: the probabilities are not from 0 to 1 with a sum of 1."
        )
    probabilities = given[:, columns]
    choices, states = log.choices, log.decisions.state[decisions]
    if choices.masks is not None:
        possible = choices.masks[states]
    elif choices.counts is not None:
        possible = np.arange(len(columns)) < choices.counts[states, None]
    else:
        return TargetBlock(decisions, probabilities)
    impossible = (probabilities * ~possible).sum(axis=1) > 1e-6
    if impossible.any():
        raise InputError(
            f"target[{rows[impossible][0]}]: the probabilities favour an action that is not possible there."
        )
    return TargetBlock(decisions, probabilities * possible)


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
        if temperature and not self._plan.acting_head().are_q_values:
            raise InputError("temperature applies to Q heads only; this model has a distribution of its own.")
        self._start, self._count = int(space.start), int(space.n)
        self._observations = (
            LogObservations(log, self._schema)
            if self._schema
            else SpaceObservations(log, self._plan.observations)
        )
        self.warnings = self._observations.warnings()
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
        """Return `model` as a target. It runs as the target's blocks are read."""
        saved = None
        if self._log.continuous:
            assert isinstance(self._schema, LogSchema)
            recode = Recoding(self._schema.action_features, self._log.schema.action_features, absent=0.0)
            saved = recode(np.array(self._schema.candidates, np.float32))
        return Target((self._block(model, rows, saved) for rows in self._batches()), saved)

    def _block(self, model: Any, rows: Array, saved: Array | None) -> TargetBlock:
        probabilities = self._probabilities(model, rows)
        if self._columns is not None:
            probabilities = probabilities[:, self._columns] * (self._columns >= 0)
        elif saved is not None:
            probabilities = probabilities[:, : len(saved)]
        else:  # The rest is padding.
            counts = _possible_counts(self._log, rows.ravel())
            probabilities = probabilities * (np.arange(self._count) < counts[:, None])
        return TargetBlock(rows.ravel(), probabilities)

    def _batches(self) -> Iterator[Array]:
        """Decisions `[rows]`; for a model with memory, one episode at a time as `[1, steps]`."""
        starts = self._log.decisions.starts
        decisions = np.arange(starts[-1])
        if self._plan.has_memory:
            return (episode[None] for episode in np.split(decisions, starts[1:-1]))
        per_action = _VALUES_PER_CANDIDATE if self._log.schema.parametric else _VALUES_PER_ACTION
        observation_size = sum(field.size for field in self._plan.observations.fields)
        return iter(_split(decisions, max(per_action * self._count, 128) + observation_size))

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
        (part,) = dist.parts
        if type(part) is Categorical:  # One call, where a user's own distribution needs one for each action.
            return np.asarray(np.exp(ops.to_numpy(part.log_probabilities()), dtype=np.float64))
        logs = [
            ops.to_numpy(dist.log_prob(np.full(len(outputs["dist_inputs"]), action))) for action in actions
        ]
        return np.asarray(np.exp(np.transpose(logs), dtype=np.float64))
