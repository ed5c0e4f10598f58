"""A rollout: a fixed number of steps from each environment, in preallocated arrays."""

import functools

import numpy as np

from twinrl.core.execution.engine import Arrays, Tensors
from twinrl.core.execution.network import BoundModel
from twinrl.core.learning.packing import members
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array
from twinrl.numpy_backend.ops import NUMPY_OPS
from twinrl.training.experience.actor import Actor, NetworkFunction, sample_actions
from twinrl.training.experience.collector import Collector

_sample_without_value = functools.partial(sample_actions, with_value=False)


def _value(model: BoundModel, inputs: Tensors) -> Tensors:
    return {"value": model(inputs)["value"]}


def _log_prob(model: BoundModel, outputs: Tensors) -> Tensors:
    layout = model.plan.actions
    action = layout.nest([outputs[f"action/{field.name}"] for field in layout.fields])
    return {"log_prob": model.distribution(outputs).log_prob(action)}


class Rollout:
    """Arrays `[steps, envs, ...]`.

    Args:
        collector: The environments.
        plan: The model's.
        steps: How many steps each environment takes.
        sequence_length: The memory is kept only before every this many steps.
        keep_next_obs: Whether to keep each step's next observation too.
    """

    def __init__(
        self, collector: Collector, plan: Plan, steps: int, sequence_length: int, keep_next_obs: bool
    ) -> None:
        self._collector = collector
        self._plan = plan
        self._steps = steps
        self._sequence_length = sequence_length
        self.obs = _allocate(collector.obs, steps)
        self.next_obs = _allocate(collector.obs, steps) if keep_next_obs else {}
        self.memory = _allocate(collector.memory, steps // sequence_length)
        self._outputs: dict[str, Array] = {}
        shape = (steps, collector.envs.count)
        self.rewards = np.zeros(shape)
        self.values = np.zeros(shape)
        self.next_values = np.zeros(shape)
        self.starts = np.zeros(shape, bool)
        self.terminated = np.zeros(shape, bool)
        self.truncated = np.zeros(shape, bool)
        self.taken = np.ones(shape, bool)
        """False where a vector environment only reset. Such a row counts as a whole episode that is worth nothing."""
        self.episodes: list[tuple[float, int]] = []
        """The return and the length of each episode that ended."""
        self.episode_metrics: list[dict[str, float]] = []

    @property
    def actions(self) -> dict[str, Array]:
        """Each field of the actions as they were sampled, before they were brought into the action space."""
        return members("action", self._outputs)

    @property
    def ends(self) -> Array:
        return self.terminated | self.truncated | ~self.taken

    def collect(self, actor: Actor, noise: Array) -> None:
        """Fill the arrays, sampling each step's actions with its row of `noise [steps, envs, size]`."""
        collector = self._collector
        # In NumPy the cost is for each call, so a value with layers of its own is left for one call at the end.
        defer_values = actor.in_numpy and self._plan.spec.value_tower != "shared" and not self.memory
        sample = _sample_without_value if defer_values else sample_actions
        action_names = [f"action/{field.name}" for field in self._plan.actions.fields]
        self.episodes = []
        self.episode_metrics = []
        for time in range(self._steps):
            outputs, rows = self._act(actor, sample, time, noise[time])
            step, next_obs = collector.step([rows[name] for name in action_names], outputs)
            if self.next_obs:
                _store(self.next_obs, time, next_obs)
            self.rewards[time] = step.rewards
            self.terminated[time] = step.terminated
            self.truncated[time] = step.truncated
            self.taken[time] = True if step.taken is None else step.taken
            self.episodes += step.episodes
            self.episode_metrics += step.episode_metrics
            # Elsewhere the next value is that of the next step.
            if time == self._steps - 1 or (step.episodes and step.truncated.any()):
                self.next_values[time] = actor(_value, collector.continuation(next_obs))["value"].reshape(-1)

        with_values = actor(_value, flat_rows(self.obs)) if defer_values else self._outputs
        self.values = with_values["value"].reshape(self.rewards.shape)
        np.copyto(self.next_values[:-1], self.values[1:], where=~self.truncated[:-1])
        self.next_values[self.terminated] = 0

    def _act(self, actor: Actor, sample: NetworkFunction, time: int, noise: Array) -> tuple[Arrays, Arrays]:
        """Store what the model sees and gives. Return its outputs, and those less the memory and the time axis."""
        collector = self._collector
        _store(self.obs, time, collector.obs)
        if self.memory:
            self.starts[time] = collector.envs.starts
            if time % self._sequence_length == 0:
                _store(self.memory, time // self._sequence_length, collector.memory)
            outputs = actor(sample, {**collector.inputs(), "action_noise": noise[:, None]})
            rows = {name: x[:, 0] for name, x in outputs.items() if name not in self.memory}
        else:
            rows = outputs = actor(sample, {**collector.obs, "action_noise": noise})
        if self._plan.spec.aux:  # No loss reads them.
            rows = {name: x for name, x in rows.items() if name not in self._plan.spec.aux}
        if "action_mask" in rows:  # A compiled model cannot raise.
            self._plan.acting_head().returned_mask.refuse_empty_rows(NUMPY_OPS, rows["action_mask"])
        if not self._outputs:
            self._outputs = _allocate(rows, self._steps)
        _store(self._outputs, time, rows)
        return outputs, rows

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
