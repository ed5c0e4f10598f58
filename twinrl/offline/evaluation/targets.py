"""A target policy's probabilities at each of a log's decisions: from an array, or from a model."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

import twinrl
from twinrl import backends
from twinrl.core.distributions.discrete import Categorical
from twinrl.core.errors import InputError, RunError
from twinrl.core.execution.runtime import BuiltModel
from twinrl.core.ops import Array
from twinrl.core.spaces.layout import numbers
from twinrl.envs.saved import saved_reward_clip
from twinrl.logs import parts
from twinrl.logs.log import Log
from twinrl.offline.evaluation.target_summary import Target, TargetBlock
from twinrl.offline.observations import LogObservations, Recoding, SpaceObservations
from twinrl.records.log_schema import LogSchema, category_text, schema_of

_VALUES_AT_ONCE = 1 << 21
_VALUES_PER_CANDIDATE = 64
_VALUES_PER_ACTION = 8
"""About how many numbers a model holds for each candidate, and for each discrete action, as it runs."""


def uniform(log: Log) -> Target:
    """Return the policy that gives each possible action of `log` the same probability."""
    _refuse_continuous(log)
    return Target(_uniform_blocks(log))


def _uniform_blocks(log: Log) -> Iterator[TargetBlock]:
    """Yield the decisions that have the same number of possible actions together, so that none is padded."""
    masks = log.choices.masks
    states = log.decisions.state
    counts = _possible_counts(log)
    order = parts.argsort(counts)
    group_ends = parts.bincount(counts, counts.max() + 1).cumsum()
    for count, group in enumerate(np.split(order, group_ends[:-1])):
        if not len(group):
            continue
        if count == len(log.actions):
            yield from (TargetBlock(part, np.full((1, count), 1 / count)) for (part,) in parts.split(group))
            continue
        for decisions in _split(group, count):
            actions = None
            if masks is not None:
                _, possible = masks.pairs(states[decisions])
                actions = possible.reshape(-1, count)
            yield TargetBlock(decisions, np.full((len(decisions), count), 1 / count), actions)


def _split(decisions: Array, values_each: int) -> list[Array]:
    """Split `decisions` into blocks of about `_VALUES_AT_ONCE` values."""
    num_blocks = len(decisions) * values_each // _VALUES_AT_ONCE + 1
    return np.array_split(decisions, min(num_blocks, len(decisions)))


def _refuse_continuous(log: Log) -> None:
    if log.continuous:
        raise InputError(
            f"{log.name}: its actions are continuous, so the target must be a model trained from a log."
        )


def _possible_counts(log: Log, decisions: Array | slice = slice(None)) -> Array:
    """Return how many actions or candidates are possible at each of `decisions`."""
    counts = log.choices.possible_counts
    states = log.decisions.state[decisions]
    return np.broadcast_to(len(log.actions), len(states)) if counts is None else parts.take(counts, states)


def _as_indices(log: Log, start: int, count: int) -> Array | None:
    """Return each logged action's index in `Discrete(count, start=start)`, or None unless all are members."""
    texts = [category_text(action) for action in log.actions]
    if not texts or not all(re.fullmatch(r"-?\d+", text) for text in texts):
        return None
    indices = [int(text) - start for text in texts]
    return np.array(indices) if all(0 <= index < count for index in indices) else None


def _in_order_of_actions(log: Log, given: Any) -> Any:
    """Put a data frame's columns, or a series' entries, in the order of the log's actions if those are its labels."""
    if not hasattr(given, "iloc"):
        return given
    labels = [category_text(label) for label in given.axes[-1]]
    actions = [category_text(action) for action in log.actions]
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
    acting = parts.flatnonzero(log.choices.taken[: log.rows] >= 0)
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
    rows = states if len(array) == log.rows else parts.apply(acting.searchsorted, states)
    decisions = parts.argsort(rows, stable=False)  # So that an error names the first bad row.
    if is_shared and log.choices.possible_counts is None:
        blocks = ((block, rows[decisions[:1]]) for (block,) in parts.split(decisions))
    else:
        blocks = ((block, rows[block]) for block in _split(decisions, width))
    return Target(_checked_block(log, block, array, block_rows, columns) for block, block_rows in blocks)


def _checked_block(log: Log, decisions: Array, array: Array, rows: Array, columns: Array) -> TargetBlock:
    """Return these `rows` and `columns` of a user's probabilities, as those of `decisions`."""
    given = array[rows].astype(np.float64)
    sums_to_one = np.abs(given.sum(axis=1) - 1) < 1e-4
    invalid = ~((given >= 0).all(axis=1) & sums_to_one)
    if invalid.any():
        raise InputError(
            f"target[{rows[invalid][0]}]: the probabilities are not from 0 to 1 with a sum of 1."
        )
    probabilities = given[:, columns]
    choices = log.choices
    states = log.decisions.state[decisions]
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
    """Turns models into targets on one log. Training makes one, and calls it with each new set of weights.

    Args:
        log: The decisions at which the models act.
        model: A model with the plan and the schema that all of them have.
        temperature: A Q head is a softmax at this temperature, or else greedy. 0 makes a policy head greedy too.

    Attributes:
        warnings: What the user should know of how the log fits the model.
    """

    def __init__(self, log: Log, model: BuiltModel, temperature: float | None) -> None:
        runtime = backends.runtime(model)
        self._log = log
        self._plan = runtime.plan
        self._temperature = temperature
        self._schema = schema_of(runtime.metadata)
        self._reward_clip = saved_reward_clip(runtime.metadata)
        space = runtime.plan.action_space
        if self._schema is None and (log.schema.parametric or not isinstance(space, spaces.Discrete)):
            raise InputError(
                "a model that was not trained from a log needs discrete actions, in the log as well."
            )
        self._gives_vectors = not isinstance(space, spaces.Discrete)
        if self._gives_vectors and not log.continuous:
            raise InputError(f"{log.name}: lists its possible actions, but the model gives continuous ones.")
        if temperature and not self._plan.acting_head().are_q_values:
            raise InputError("temperature applies to Q heads only; this model has a distribution of its own.")
        self._first_action = int(space.start) if isinstance(space, spaces.Discrete) else 0
        self._num_actions = int(space.n) if isinstance(space, spaces.Discrete) else 1
        self._observations = (
            LogObservations(log, self._schema)
            if self._schema
            else SpaceObservations(log, self._plan.observations)
        )
        self.warnings = self._observations.warnings()
        self._columns = None if log.schema.parametric else self._match_actions()

    def _match_actions(self) -> Array:
        """Return the model's index for each of the log's actions, or -1 for one that it does not know."""
        log = self._log
        if self._schema is not None:
            known = {category_text(name): index for index, name in enumerate(self._schema.actions)}
            columns = np.array([known.get(category_text(name), -1) for name in log.actions])
            if (columns < 0).all():
                raise InputError(
                    f"{log.name}: the model knows none of this log's actions. It knows: {', '.join(list(known)[:20])}."
                )
            return columns
        indices = _as_indices(log, self._first_action, self._num_actions)
        if indices is not None:
            return indices
        if log.options.actions is None or len(log.actions) != self._num_actions:
            raise InputError(
                f"{log.name}: the model acts in {self._plan.action_space}. List the names with --actions."
            )
        return np.arange(self._num_actions)

    def __call__(self, model: BuiltModel) -> Target:
        """Return `model` as a target. It runs as the target's blocks are read."""
        if self._gives_vectors:
            return Target(self._vector_block(model, rows) for rows in self._batches())
        saved_candidates = None
        if self._log.continuous:
            assert isinstance(self._schema, LogSchema)
            recode = Recoding(self._schema.action_features, self._log.schema.action_features, absent=0.0)
            saved_candidates = recode(np.array(self._schema.candidates, np.float32))
        return Target(
            (self._block(model, rows, saved_candidates) for rows in self._batches()), saved_candidates
        )

    def _vector_block(self, model: BuiltModel, rows: Array) -> TargetBlock:
        """A policy over continuous actions is evaluated by its best one."""
        assert self._schema is not None
        outputs = twinrl.predict(
            model, self._observations(self._log.decisions.state[rows]), **self._history(rows)
        )
        best = backends.runtime(model).ops.to_numpy(twinrl.distribution(model, outputs).mode())
        rows, best = rows.ravel(), best.reshape(rows.size, -1)
        _require_finite(best)
        best = self._plan.actions.fields[0].clip_to_space(best)
        recode = Recoding(self._schema.action_features, self._log.schema.action_features, absent=0.0)
        return TargetBlock(rows, np.ones((len(rows), 1)), vectors=recode(best))

    def _block(self, model: BuiltModel, rows: Array, saved_candidates: Array | None) -> TargetBlock:
        probabilities = self._probabilities(model, rows)
        if self._columns is not None:
            probabilities = probabilities[:, self._columns] * (self._columns >= 0)
        elif saved_candidates is not None:
            probabilities = probabilities[:, : len(saved_candidates)]
        else:  # The rest is padding.
            counts = _possible_counts(self._log, rows.ravel())
            probabilities = probabilities * (np.arange(self._num_actions) < counts[:, None])
        return TargetBlock(rows.ravel(), probabilities)

    def _batches(self) -> Iterator[Array]:
        """Yield decisions' indices `[B]`. For a model with memory, yield one episode at a time, as `[1, steps]`."""
        starts = self._log.decisions.starts
        if self._plan.has_memory:
            return (np.arange(start, end)[None] for start, end in itertools.pairwise(starts))
        decisions = parts.copy(range(starts[-1]))
        per_action = _VALUES_PER_CANDIDATE if self._log.schema.parametric else _VALUES_PER_ACTION
        observation_size = sum(field.size for field in self._plan.observations.fields)
        observation_size += self._schema.category_count if self._schema else 0
        return iter(_split(decisions, max(per_action * self._num_actions, 128) + observation_size))

    def _probabilities(self, model: BuiltModel, rows: Array) -> Array:
        """Run the model at the decisions `rows`. Return `[rows.size, the model's actions]` probabilities."""
        states = self._log.decisions.state[rows]
        mask = self._mask(states)
        outputs = twinrl.predict(model, self._observations(states), action_mask=mask, **self._history(rows))
        outputs.pop("state", None)
        if rows.ndim > 1:
            outputs = {name: array[0] for name, array in outputs.items()}
        head = self._plan.acting_head()
        _require_finite(outputs[head.scores_key])
        if head.are_q_values:
            return _q_probabilities(outputs[head.scores_key].astype(np.float64), self._temperature)
        return self._policy_probabilities(model, outputs, rows.size)

    def _mask(self, states: Array) -> Array | None:
        """Return the log's possible actions as a mask `[*states.shape, the model's actions]`, if it lists them."""
        masks = self._log.choices.masks
        if self._columns is None or masks is None:
            return None
        known = self._columns >= 0
        mask = np.zeros((*states.shape, self._num_actions), bool)
        mask[..., self._columns[known]] = masks[states][..., known]
        has_no_action = ~mask.any(axis=-1)
        if has_no_action.any():
            row = states[has_no_action].min() + 1
            raise InputError(f"{self._log.name}: row {row}: the model knows no possible action.")
        return mask

    def _history(self, rows: Array) -> dict[str, Array]:
        """Return the previous actions and rewards `[1, steps]` of an episode, if the model's memory takes them."""
        history = {}
        decisions = self._log.decisions
        if self._plan.prev_rewards:
            rewards = np.clip(decisions.reward[rows], -self._reward_clip, self._reward_clip)
            history["prev_reward"] = np.roll(rewards, 1, axis=-1)
        if self._plan.prev_actions and self._columns is not None:
            taken = self._columns[self._log.choices.taken[decisions.state[rows]]]
            history["prev_action"] = np.roll(taken + self._first_action, 1, axis=-1)
        elif self._plan.prev_actions and isinstance(self._observations, LogObservations):
            history["prev_action"] = np.roll(
                self._observations.action_vectors(decisions.state[rows]), 1, axis=1
            )
        return history

    def _policy_probabilities(self, model: BuiltModel, outputs: dict[str, Array], batch_size: int) -> Array:
        dist = twinrl.distribution(model, outputs)
        ops = backends.runtime(model).ops
        actions = np.arange(self._num_actions) + self._first_action
        if self._temperature == 0:
            return np.asarray(actions == ops.to_numpy(dist.mode())[:, None], np.float64)
        (part,) = dist.parts
        if type(part) is Categorical:  # One call, where a user's own distribution needs one for each action.
            log_probs = ops.to_numpy(part.log_probabilities())
        else:
            by_action = [ops.to_numpy(dist.log_prob(np.full(batch_size, action))) for action in actions]
            log_probs = np.transpose(by_action)
        return np.asarray(np.exp(log_probs, dtype=np.float64))


def _require_finite(output: Array) -> None:
    if not np.isfinite(output).all():
        raise RunError("the model gives a NaN or an infinity: its weights may have diverged.")


def _q_probabilities(q_values: Array, temperature: float | None) -> Array:
    """Return `[B, A]` probabilities: a softmax of `q_values` at `temperature`, or else 1 for the best action."""
    if not temperature:
        is_best = np.arange(q_values.shape[1]) == q_values.argmax(axis=1)[:, None]
        return np.asarray(is_best, np.float64)
    with np.errstate(over="ignore"):
        weights = np.exp((q_values - q_values.max(axis=1, keepdims=True)) / temperature)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))
