"""A rollout: a fixed number of steps from each environment, in preallocated arrays."""

import functools
from collections.abc import Callable

import numpy as np

from twinrl.core.execution.bound_model import BoundModel
from twinrl.core.execution.engine import Arrays, Tensors
from twinrl.core.learning.packing import grouped, members
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array
from twinrl.numpy_backend.ops import NUMPY_OPS
from twinrl.training.experience.actor import Actor, sample_actions
from twinrl.training.experience.collector import Collector

_sample_without_value = functools.partial(sample_actions, with_value=False)


def _values(model: BoundModel, inputs: Tensors) -> Tensors:
    """Return the outputs that `state_values` reads."""
    outputs = model(inputs)
    return {name: outputs[name] for name in ("q_values", "value") if name in outputs}


def _log_prob(model: BoundModel, outputs: Tensors) -> Tensors:
    layout = model.plan.actions
    action = layout.nest([outputs[f"action/{field.name}"] for field in layout.fields])
    return {"log_prob": model.distribution(outputs).log_prob(action)}


class Rollout:
    """Arrays `[steps, envs, ...]`.

    With several agents there is a column for each. It holds that agent's transitions end to end, and then filler.

    Args:
        collector: The environments.
        plan: The model's.
        steps: How many steps each environment takes.
        sequence_length: The memory is kept only before every this many steps.
    """

    def __init__(self, collector: Collector, plan: Plan, steps: int, sequence_length: int) -> None:
        self._collector = collector
        self._plan = plan
        self._steps = steps
        assert plan.spec.head is not None
        self._has_values = plan.spec.head.kind() != "policy"
        self.obs = _allocate(collector.obs, steps)
        self._has_gaps = collector.envs.agents is not None
        self._memory_every = 1 if self._has_gaps else sequence_length
        self._memories = _allocate(collector.memory, steps // self._memory_every)
        self.memory = {
            name: x[:: sequence_length // self._memory_every] for name, x in self._memories.items()
        }
        self._outputs: dict[str, Array] = {}
        self._reached: dict[int, Arrays] = {}
        """The next observations at each time at which they may not be the `obs` of the step after."""
        self._next_obs: dict[str, Array] = {}
        shape = (steps, collector.envs.count)
        self.rewards = np.zeros(shape)
        self.values = np.zeros(shape)
        self.next_values = np.zeros(shape)
        self.starts = np.zeros(shape, bool)
        self.terminated = np.zeros(shape, bool)
        self.truncated = np.zeros(shape, bool)
        self.taken = np.ones(shape, bool)
        """False where a vector environment only reset, and in filler. Such a row is worth nothing."""
        self.episodes: list[tuple[float, int]] = []
        """The return and the length of each episode that ended."""
        self.episode_metrics: list[dict[str, float]] = []

    @property
    def actions(self) -> dict[str, Array]:
        """Each field of the actions as they were sampled, before they were brought into the action space."""
        return members("action", self._outputs)

    @property
    def ends(self) -> Array:
        """True where the next row of a column does not follow from this one."""
        ends: Array = self.terminated | self.truncated | ~self.taken
        ends[:-1] |= ~self.taken[1:]
        return ends

    @property
    def next_obs(self) -> dict[str, Array]:
        """What each step reached: where an episode ended, its final observation. It is put together on demand."""
        if not self._next_obs:
            self._next_obs = {name: np.roll(x, -1, axis=0) for name, x in self.obs.items()}
            for time, reached in self._reached.items():
                _store(self._next_obs, time, reached)
        return self._next_obs

    def sample(self, actor: Actor, noise: Array) -> None:
        """Fill the arrays, sampling each step's actions with its row of `noise [steps, envs, size]`."""
        # In NumPy the cost is for each call, so a value with layers of its own is left for one call at the end.
        defer_values = actor.in_numpy and self._plan.spec.value_tower != "shared" and not self.memory
        sample = _sample_without_value if defer_values else sample_actions

        def act(time: int) -> Arrays:
            outputs = actor.step(sample, {**self._collector.inputs(), "action_noise": noise[time]})
            if "action_mask" in outputs:  # A compiled model cannot raise.
                self._plan.acting_head().returned_mask.refuse_empty_rows(NUMPY_OPS, outputs["action_mask"])
            return outputs

        self._collect(actor, act, defer_values)

    def explore(self, actor: Actor, choose: Callable[[], tuple[list[Array], Arrays]]) -> None:
        """Fill the arrays with the actions that `choose` gives, as an explorer's `act` does."""
        names = [field.name for field in self._plan.actions.fields]

        def act(time: int) -> Arrays:
            actions, outputs = choose()
            return {**outputs, **grouped("action", dict(zip(names, actions, strict=True)))}

        self._collect(actor, act, defer_values=False)

    def _collect(self, actor: Actor, act: Callable[[int], Arrays], defer_values: bool) -> None:
        """`act(time)` gives the model's outputs, and under `action/` the fields of the actions."""
        collector = self._collector
        action_names = [f"action/{field.name}" for field in self._plan.actions.fields]
        self.episodes, self.episode_metrics, self._reached, self._next_obs = [], [], {}, {}
        for time in range(self._steps):
            self._store_inputs(time)
            outputs = act(time)
            actions, outputs = collector.standing([outputs[name] for name in action_names], outputs)
            self._store_outputs(time, outputs)
            step, next_obs = collector.step(actions, outputs)
            self.rewards[time] = step.rewards
            self.terminated[time] = step.terminated
            self.truncated[time] = step.truncated
            self.taken[time] = True if step.taken is None else step.taken
            is_last = time == self._steps - 1
            if not (is_last or step.has_ends):
                continue  # The next observation and its value are those of the next step.
            self.episodes += step.episodes
            self.episode_metrics += step.episode_metrics
            self._reached[time] = {name: x.copy() for name, x in next_obs.items()}
            if self._has_values and (is_last or step.truncated.any()):
                self.next_values[time] = self._state_values(
                    actor.step(_values, collector.continuation(next_obs))
                )

        if self._has_values:
            outputs = actor(_values, flat_rows(self.obs)) if defer_values else self._outputs
            self.values = self._state_values(outputs).reshape(self.rewards.shape)
        np.copyto(self.next_values[:-1], self.values[1:], where=~self.truncated[:-1])
        self.next_values[self.terminated] = 0
        if self._has_gaps and not self.taken.all():
            self._close_gaps()

    def _close_gaps(self) -> None:
        """Move each agent's transitions together, so that returns and memory run from one turn to its next."""
        times = np.argsort(~self.taken, axis=0, kind="stable")
        columns = np.arange(times.shape[1])
        named = (self.next_obs, self.obs, self._memories, self._outputs)
        flags = (self.starts, self.terminated, self.truncated, self.taken)
        self.values = self.values.copy()  # It may be a view of an output.
        numbers = (self.rewards, self.values, self.next_values)
        for array in (*(x for each in named for x in each.values()), *numbers, *flags):
            array[:] = array[times, columns]

    def _state_values(self, outputs: Arrays) -> Array:
        """For a Q head, that is the best action's value. A state with no possible action has no future."""
        if not self._plan.acting_head().are_q_values:
            return outputs["value"]
        best = outputs["q_values"].max(-1)
        return np.where(best > np.finfo(best.dtype).min, best, 0)

    def _store_inputs(self, time: int) -> None:
        collector = self._collector
        _store(self.obs, time, collector.obs)
        if self.memory:
            self.starts[time] = collector.envs.starts
            if time % self._memory_every == 0:
                _store(self._memories, time // self._memory_every, collector.memory)

    def _store_outputs(self, time: int, outputs: Arrays) -> None:
        if not self._outputs:
            unread = {*self.memory, *self._plan.spec.aux}
            self._outputs = _allocate(
                {name: x for name, x in outputs.items() if name not in unread}, self._steps
            )
        _store(self._outputs, time, outputs)

    def log_probs(self, actor: Actor) -> Array:
        """Return those of the actions taken, as flat rows. One call for the rollout is far cheaper than one a step."""
        return actor(_log_prob, flat_rows(self._outputs))["log_prob"]


def flat_rows(arrays: Arrays) -> dict[str, Array]:
    """Return arrays `[steps, envs, ...]` as `[steps * envs, ...]`."""
    return {name: array.reshape(-1, *array.shape[2:]) for name, array in arrays.items()}


def _allocate(example: Arrays, steps: int) -> dict[str, Array]:
    return {name: np.zeros((steps, *rows.shape), rows.dtype) for name, rows in example.items()}


def _store(arrays: Arrays, time: int, rows: Arrays) -> None:
    for name, array in arrays.items():
        array[time] = rows[name]
