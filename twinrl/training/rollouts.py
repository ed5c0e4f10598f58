"""PPO's experience: a fixed number of steps from each environment, in preallocated arrays."""

import functools

import numpy as np

from twinrl.core.execution.learner import Arrays, Tensors
from twinrl.core.learning.network import Models
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array
from twinrl.numpy_backend.ops import NUMPY_OPS
from twinrl.training.actor import Actor, Decide, flat_outputs
from twinrl.training.batches import merge_leading
from twinrl.training.collector import Collector


def sample_actions(models: Models, inputs: Tensors, with_value: bool = True) -> Tensors:
    """The model's outputs, and under `action/` the fields of the sample that `action_noise` stands for."""
    model = models["model"]
    outputs, layout = model(inputs, with_value=with_value), model.plan.actions
    actions = layout.flatten(model.distribution(outputs).sample(noise=inputs["action_noise"]))
    for field, action in zip(layout.fields, actions, strict=True):
        outputs[f"action/{field.name}"] = action
    return flat_outputs(outputs)


def _value(models: Models, inputs: Tensors) -> Tensors:
    return {"value": models["model"](inputs)["value"]}


# An actor compiles each function for one shape, so each use has its own.
_all_values = functools.partial(_value)
_sample_without_value = functools.partial(sample_actions, with_value=False)


def _log_prob(models: Models, outputs: Tensors) -> Tensors:
    model, layout = models["model"], models["model"].plan.actions
    actions = layout.nest([outputs[f"action/{field.name}"] for field in layout.fields])
    return {"log_prob": model.distribution(outputs).log_prob(actions)}


class Rollout:
    """Arrays `[steps, envs, ...]`. The memory is kept only before every `length` steps."""

    def __init__(self, collector: Collector, plan: Plan, steps: int, length: int, successors: bool) -> None:
        self._collector, self._plan, self.steps, self.length = collector, plan, steps, length
        self.envs = collector.envs.count
        self.seen, self.memory = (
            _allocate(collector.seen, steps),
            _allocate(collector.memory, steps // length),
        )
        self.following = _allocate(collector.seen, steps) if successors else {}
        self.outputs: dict[str, Array] = {}
        self.rewards, self.values, self.next_values = np.zeros((3, steps, self.envs))
        self.starts, self.terminated, self.truncated = np.zeros((3, steps, self.envs), bool)
        self.episodes: list[tuple[float, int]] = []

    def collect(self, actor: Actor, noise: Array) -> None:
        """Fill the arrays, acting with one row of `noise` for each step."""
        collector, last = self._collector, self.steps - 1
        # In NumPy the cost is for each call, so a value with layers of its own is left for one call at the end.
        later = actor.in_numpy and self._plan.spec.value_tower == "separate" and not self.memory
        decide = _sample_without_value if later else sample_actions
        names = [f"action/{field.name}" for field in self._plan.actions.fields]
        self.episodes = []
        for time in range(self.steps):
            outputs, rows = self._act(actor, decide, time, noise[time])
            step, following = collector.step([rows[name] for name in names], outputs)
            if self.following:
                _store(self.following, time, following)
            self.rewards[time], self.terminated[time], self.truncated[time] = step[2:5]
            self.episodes += step.episodes
            if time == last or (step.episodes and step.truncated.any()):
                self.next_values[time] = actor(_value, collector.continuation(following))["value"].reshape(-1)
        values = actor(_all_values, flat_rows(self.seen)) if later else self.outputs
        self.values = values["value"].reshape(self.steps, self.envs)
        np.copyto(self.next_values[:-1], self.values[1:], where=~self.truncated[:-1])
        self.next_values[self.terminated] = 0

    def _act(self, actor: Actor, decide: Decide, time: int, noise: Array) -> tuple[Arrays, Arrays]:
        """Store what the model sees and gives. Returns its outputs, and those less the memory and time axis."""
        collector = self._collector
        _store(self.seen, time, collector.seen)
        if self.memory:
            self.starts[time] = collector.envs.starts
            if time % self.length == 0:
                _store(self.memory, time // self.length, collector.memory)
            outputs = actor(decide, {**collector.inputs(), "action_noise": noise[:, None]})
            rows = {name: x[:, 0] for name, x in outputs.items() if name not in self.memory}
        else:
            rows = outputs = actor(decide, {**collector.seen, "action_noise": noise})
        if "action_mask" in rows:  # A compiled model cannot raise.
            self._plan.acting_head().returned_mask.refuse_empty_rows(NUMPY_OPS, rows["action_mask"])
        self.outputs = self.outputs or _allocate(rows, self.steps)
        _store(self.outputs, time, rows)
        return outputs, rows

    def log_probs(self, actor: Actor) -> Array:
        """Of the actions taken, as flat rows. One call for the rollout is far cheaper than one a step."""
        return actor(_log_prob, flat_rows(self.outputs))["log_prob"]


def flat_rows(arrays: Arrays) -> dict[str, Array]:
    """`[steps, envs, ...]` as `[steps * envs, ...]`."""
    return {name: merge_leading(array) for name, array in arrays.items()}


def _allocate(example: Arrays, steps: int) -> dict[str, Array]:
    return {name: np.zeros((steps, *rows.shape), rows.dtype) for name, rows in example.items()}


def _store(arrays: Arrays, time: int, rows: Arrays) -> None:
    for name, array in arrays.items():
        array[time] = rows[name]
