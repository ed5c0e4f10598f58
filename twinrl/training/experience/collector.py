"""The environments as a model sees them: flat named arrays, with the memory that the model carries."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from twinrl.core.errors import InputError, SpecError
from twinrl.core.execution.engine import Arrays
from twinrl.core.execution.workers import Workers
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array
from twinrl.envs import Step
from twinrl.envs.calls import MethodCall
from twinrl.envs.stepping import EPISODES_KEY, Environments
from twinrl.numpy_backend.ops import NUMPY_OPS


class Collector:
    """Steps the environments with a model's actions.

    Attributes:
        obs: Each environment's observation, mask, and previous action and reward, by the model's input names.
        memory: The model's state before that observation, likewise.
    """

    def __init__(self, envs: Environments, plan: Plan, dtype: str) -> None:
        self.envs = envs
        self._calls: list[MethodCall] = []
        self._plan = plan
        self._dtype = dtype
        self._types = [(f.name, dtype if f.dtype.kind == "f" else f.dtype) for f in plan.observations.fields]
        self.memory = {
            f"state.{key}": np.zeros((envs.count, *shape), dtype) for key, shape in plan.state_shapes.items()
        }
        if envs.masks is not None:
            try:
                plan.acting_head().mask.gather(NUMPY_OPS, envs.masks, (envs.count,))
            except InputError as error:
                raise SpecError(f"env: info[{error}] To ignore it, set masks: false.") from None
        nothing = [np.zeros((envs.count, *field.shape), field.dtype) for field in plan.actions.fields]
        self._previous = self._history(nothing, np.zeros(envs.count))
        self.obs = self._read(envs.observations, envs.masks)

    def inputs(self) -> Arrays:
        """Return what the model acts on next."""
        return self._timed(self.obs, self.envs.starts)

    def continuation(self, next_obs: Arrays) -> Arrays:
        """Return the model's inputs for the next observations that `step` gave, as if no episode had ended."""
        return self._timed(next_obs, np.zeros(self.envs.count, bool))

    def step(self, actions: Sequence[Array], outputs: Arrays) -> tuple[Step, dict[str, Array]]:
        """Take one step in each environment.

        Args:
            actions: Each field of the actions, `[envs, ...]`. They are brought into the action space here.
            outputs: The model's, for the memory among them.

        Returns:
            The step, and the next observations in the form of `obs`. Where an episode ended, that is its final one.
        """
        layout = self._plan.actions
        taken = [field.clip_to_space(action) for field, action in zip(layout.fields, actions, strict=True)]
        step = self.envs.step(layout.nest(taken))
        if self.memory:
            self.memory = {name: outputs[name] for name in self.memory}
            self._previous = self._history(taken, step.rewards)
        next_obs = self._read(step.next_obs, step.next_masks)
        self.obs = self._read(self.envs.observations, self.envs.masks) if step.episodes else next_obs
        return step, next_obs

    def call(self, call: MethodCall) -> list[Any]:
        """Call a method of every environment, and keep the call for the checkpoints."""
        results = self.envs.call(call)
        self._calls.append(call)
        return results

    def state(self, workers: Workers) -> dict[str, Any]:
        """Return the state of every worker's environments, in order, so that any number can take it up."""
        lanes = self.envs.snapshot()[EPISODES_KEY]
        if workers.size > 1:
            message = json.dumps(lanes, default=lambda array: array.tolist()).encode()
            lanes = [lane for part in workers.exchange(message) for lane in json.loads(part)]
        carried = {name: join_rows(workers, x) for name, x in (self.memory | self._previous).items()}
        return {EPISODES_KEY: lanes, "carried": carried, "calls": json.dumps(self._calls)}

    def restore(
        self, state: Mapping[str, Any], rows: slice, steps: int, note: Callable[[str], None]
    ) -> list[int]:
        """Take up the `rows` of a `state`. Return those whose episodes did not replay."""
        self._calls = [MethodCall(*call) for call in json.loads(state["calls"])]
        fresh = self.envs.restore({"steps": steps, EPISODES_KEY: state[EPISODES_KEY][rows]}, self._calls)
        if fresh:
            note(
                f"{len(fresh)} of {self.envs.count} episodes {self.envs.why_fresh}, and start afresh. "
                "The run goes on, but not bit for bit as an unbroken one would."
            )
        self.memory = {name: state["carried"][name][rows] for name in self.memory}
        self._previous = {name: state["carried"][name][rows] for name in self._previous}
        self.obs = self._read(self.envs.observations, self.envs.masks)
        return fresh

    def _read(self, observations: Any, masks: Array | None) -> dict[str, Array]:
        values = self._plan.observations.flatten(observations)
        obs = {name: np.asarray(x, dtype) for (name, dtype), x in zip(self._types, values, strict=True)}
        if masks is not None:
            obs["action_mask"] = masks.reshape(len(masks), -1)
        return obs | self._previous if self._previous else obs

    def _history(self, actions: Sequence[Array], rewards: Array) -> dict[str, Array]:
        plan = self._plan
        previous = {"prev_reward": rewards.astype(self._dtype)} if plan.prev_rewards else {}
        if plan.prev_actions:
            previous |= {field.name: x for field, x in zip(plan.actions.fields, actions, strict=True)}
        return previous

    def _timed(self, obs: Arrays, starts: Array) -> Arrays:
        if not self.memory:
            return obs
        return (
            {name: x[:, None] for name, x in obs.items()} | self.memory | {"episode_start": starts[:, None]}
        )


def join_rows(workers: Workers, array: Array, axis: int = 0) -> Array:
    """Return every worker's `array`, end to end along `axis`."""
    if workers.size == 1:
        return array
    parts = [
        np.frombuffer(part, array.dtype).reshape(array.shape) for part in workers.exchange(array.tobytes())
    ]
    return np.concatenate(parts, axis)
