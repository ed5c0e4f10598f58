"""The previous actions and rewards that a memory takes beside the features."""

import math
from collections.abc import Callable
from typing import NamedTuple

from gymnasium import spaces

from twinrl.core.graph.call import Call
from twinrl.core.graph.memory import Memory
from twinrl.core.graph.reading import keep_or_fill, read_fields
from twinrl.core.graph.scope import Scope
from twinrl.core.graph.timeline import Timeline
from twinrl.core.ops import Ops, Tensor
from twinrl.core.spaces.field import Field, constant
from twinrl.core.spaces.layout import Layout


class _Series(NamedTuple):
    """The previous actions, or the previous rewards.

    Attributes:
        read: Gives the newest one for each step, `[B * T, width]`, from the call and the steps that have one.
        older: How many more are kept in the state.
        state_key: Their key in the state. It is empty if `older` is 0.
    """

    read: Callable[[Call, Tensor], Tensor]
    older: int
    state_key: str


class History:
    """Turns `prev_action` and `prev_reward` into further inputs of a memory.

    Attributes:
        prev_actions: How many previous actions the memory takes. Likewise `prev_rewards`.
        clips_actions: False if it takes them as they were drawn.
        width: How many columns those inputs take in all. It is 0 if the memory asks for none.
    """

    def __init__(self, scope: Scope, memory: Memory | None, actions: Layout) -> None:
        self._actions = actions
        self._scales_actions = memory is not None and memory.scale_actions
        self.clips_actions = memory is None or memory.clip_actions
        self.prev_actions = 0 if memory is None else memory.prev_actions
        self.prev_rewards = 0 if memory is None else memory.prev_rewards
        self.width = self.prev_actions * actions.width + self.prev_rewards
        # A zero here makes the initial state the start of an episode, whether or not the caller marks it.
        self._started_key = scope.state("started", ()) if self.width else ""
        self._series = []
        for name, count, width, read in (
            ("actions", self.prev_actions, actions.width, self._read_action),
            ("rewards", self.prev_rewards, 1, _read_reward),
        ):
            if count:
                older = count - 1
                state_key = scope.state(name, (older, width)) if older else ""
                self._series.append(_Series(read, older, state_key))

    def __call__(self, call: Call, timeline: Timeline) -> list[Tensor]:
        """Return the columns, each `[B, T, width]`, and advance their part of `call.state`.

        The actions come first and then the rewards, each newest first. Before an episode's start they are zeros.
        """
        if not self.width:
            return []
        ops = call.ops
        has_previous = self._has_previous_step(call, timeline)
        columns = []
        for series in self._series:
            newest = keep_or_fill(ops, series.read(call, has_previous), has_previous, 0.0)
            if call.finite:
                call.refuse_unless_finite(newest, "prev_reward")
            newest = ops.reshape(newest, (*call.batch_shape, newest.shape[-1]))
            columns.append(newest)
            if series.older:
                columns += _older_columns(call, timeline, series, newest)

        if timeline.lengths is None:
            call.state[self._started_key] = ops.zeros((timeline.batch,)) + 1
        else:
            call.state[self._started_key] = ops.where(
                timeline.lengths > 0, 1.0, call.state[self._started_key]
            )
        return columns

    def _has_previous_step(self, call: Call, timeline: Timeline) -> Tensor:
        """Return booleans `[B * T]`: true for the real steps that are not the first of their episode."""
        ops = call.ops
        fresh_state = call.state[self._started_key][:, None] == 0
        is_first = fresh_state & (ops.arange(timeline.steps) == 0)
        if timeline.start is not None:
            is_first = is_first | timeline.start
        has_previous = ~is_first
        if timeline.valid is not None:
            has_previous = has_previous & timeline.valid
        return ops.reshape(has_previous, (-1,))

    def _read_action(self, call: Call, has_previous: Tensor) -> Tensor:
        """Return the previous action as floats: discrete leaves one-hot, and the rest flattened."""
        ops = call.ops
        layout = self._actions
        given = [call.inputs[field.name] for field in layout.fields]
        rows = [ops.reshape(x, (-1, *x.shape[2:])) for x in given]
        checked = read_fields(call, layout, rows, has_previous)
        actions = list(checked.values())
        if self._scales_actions:
            actions = [_scaled(ops, field, x) for field, x in zip(layout.fields, actions, strict=True)]
        return layout.encode(ops, layout.nest(actions))


def _scaled(ops: Ops, field: Field, action: Tensor) -> Tensor:
    """Return `action` in [-1, 1], if it is of a `Box` with a finite range in every component."""
    if not isinstance(field.space, spaces.Box) or not math.isfinite(field.log_radius):
        return action
    return (ops.cast(action) - constant(ops, field.centre)) / constant(ops, field.radius)


def _read_reward(call: Call, has_previous: Tensor) -> Tensor:
    return call.ops.reshape(call.ops.cast(call.inputs["prev_reward"]), (-1, 1))


def _older_columns(call: Call, timeline: Timeline, series: _Series, newest: Tensor) -> list[Tensor]:
    """Return `newest [B, T, width]` delayed by 1, 2, ... steps, and keep its last steps in the state."""
    ops = call.ops
    older = series.older
    window = ops.concat([call.state[series.state_key], newest], axis=1)
    episodes = timeline.episode_numbers(older)
    columns = []
    for lag in range(1, older + 1):
        delayed = window[:, older - lag : -lag]
        same_episode = episodes[:, older - lag : -lag] == episodes[:, older:]
        columns.append(ops.where(same_episode[..., None], delayed, 0.0))
    call.state[series.state_key] = timeline.last_steps(window, older)
    return columns
