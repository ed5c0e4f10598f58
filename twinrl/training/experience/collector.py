"""The environments as a model sees them: flat named arrays, with the memory that the model carries."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.errors import InputError, RunError, SpecError
from twinrl.core.execution.engine import Arrays
from twinrl.core.execution.workers import Workers
from twinrl.core.graph.distribution import DISTRIBUTIONS
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array
from twinrl.envs import Step
from twinrl.envs.calls import MethodCall
from twinrl.envs.copies import lost_episode
from twinrl.envs.masks import goes_against
from twinrl.envs.stepping import EPISODES_KEY, EnvError, Environments
from twinrl.numpy_backend.ops import NUMPY_OPS

_MARKED_ROLLOUTS = 16
"""A mark keeps an episode that is as long as this many rollouts. Keeping a longer one each time would cost too much."""


class _Mark(NamedTuple):
    state: dict[str, Any]
    rng: np.random.Generator
    rng_state: Mapping[str, Any]


class Collector:
    """Steps the environments with a model's actions.

    Args:
        envs: This worker's.
        plan: That of the model that acts.
        dtype: The run's float type.
        readers: The plans of further networks, whose memories may take previous actions or rewards too.

    Attributes:
        obs: Each environment's observation, mask, and previous action and reward, by the model's input names.
        memory: The model's state before that observation, likewise.
    """

    def __init__(self, envs: Environments, plan: Plan, dtype: str, readers: Sequence[Plan] = ()) -> None:
        self.envs = envs
        self._calls: list[MethodCall] = []
        self._plan = plan
        self._dtype = dtype
        self._keeps_actions = any(each.prev_actions for each in (plan, *readers))
        self._keeps_rewards = any(each.prev_rewards for each in (plan, *readers))
        self._types = [(f.name, dtype if f.dtype.kind == "f" else f.dtype) for f in plan.observations.fields]
        self.memory = {
            f"state.{key}": np.zeros((envs.count, *shape), dtype) for key, shape in plan.state_shapes.items()
        }
        if envs.masks is not None:
            try:
                plan.acting_head().mask.gather(NUMPY_OPS, envs.masks, (envs.count,))
            except InputError as error:
                raise SpecError(f"env: info[{error}] To ignore it, set masks: false.") from None
        head = plan.acting_head()
        # Only a user's own distribution could draw an action whose logit is masked.
        self._checks_actions = not head.are_q_values and not all(
            DISTRIBUTIONS.is_builtin(factor.cls) for factor in head.factors.factors
        )
        self._mark: _Mark | None = None
        self._failure: EnvError | None = None
        self._state_before_failure: dict[str, Any] | None = None
        nothing = [np.zeros((envs.count, *field.shape), field.dtype) for field in plan.actions.fields]
        self._previous = self._history(nothing, np.zeros(envs.count))
        self.obs = self._read(envs.observations, envs.masks)

    def inputs(self) -> Arrays:
        """Return what the model acts on next."""
        return self._timed(self.obs, self.envs.starts)

    def continuation(self, next_obs: Arrays) -> Arrays:
        """Return the model's inputs for the next observations that `step` gave, as if no episode had ended."""
        return self._timed(next_obs, np.zeros(self.envs.count, bool))

    def standing(self, actions: Sequence[Array], outputs: Arrays) -> tuple[Sequence[Array], Arrays]:
        """Return the decisions that the next `step` is to get. They are these, unless several agents take turns."""
        return actions, outputs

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
        if self._checks_actions:
            self._refuse_masked(taken, outputs)
        try:
            if self._failure:  # A checkpoint came upon it, and was saved first.
                raise self._failure
            step = self.envs.step(layout.nest(taken))
        except EnvError as failure:
            self.give_up(failure)
            raise
        if self.memory:
            self._remember(actions, outputs, step)
        next_obs = self._read(step.next_obs, step.next_masks)
        self.obs = self._read(self.envs.observations, self.envs.masks) if step.has_ends else next_obs
        return step, next_obs

    def _remember(self, actions: Sequence[Array], outputs: Arrays, step: Step) -> None:
        self.memory = {name: outputs[name] for name in self.memory}
        self._previous = self._history(actions, step.rewards)

    def mark(self, rng: np.random.Generator, steps: int, workers: Workers) -> None:
        """Note where the run stands before a rollout of `steps`.

        If an environment fails in it, `state` and `rng` go back to here.
        """
        if workers.size == 1:
            self._mark = _Mark(self.state(workers, _MARKED_ROLLOUTS * steps), rng, rng.bit_generator.state)

    def give_up(self, failure: EnvError) -> None:
        """Step the environments no further, and go back to the `mark` if there is one."""
        self._failure = failure
        if self._mark:
            self._state_before_failure = self._mark.state
            self._mark.rng.bit_generator.state = self._mark.rng_state

    def _refuse_masked(self, actions: Sequence[Array], outputs: Arrays) -> None:
        plan, count = self._plan, self.envs.count
        masks = [
            (arrays["action_mask"].reshape(count, -1), plan.acting_head().mask)
            for arrays in (self.obs, outputs)
            if "action_mask" in arrays
        ]
        if fields := plan.forward_pass.mask_fields:
            observed = np.hstack([self.obs[field.name].reshape(count, -1) for field in fields])
            masks.append((observed, plan.forward_pass.observed_mask))
        if any(goes_against(mask, rule, plan.actions, actions).any() for mask, rule in masks):
            raise RunError(
                "the model's distribution drew a masked action. Its `draw` must never choose one whose logit is "
                "`ops.lowest`."
            )

    def call(self, call: MethodCall) -> list[Any]:
        """Call a method of every environment, and keep the call for the checkpoints."""
        results = self.envs.call(call)
        self._calls.append(call)
        return results

    def state(self, workers: Workers, longest: int | None = None) -> dict[str, Any]:
        """Return the state of every worker's environments, in order, so that any number can take it up.

        After one has failed in a rollout, it is the state at the `mark`. After any other failure the episodes are lost.
        """
        if self._state_before_failure:
            return self._state_before_failure
        lanes = [lost_episode(self.envs.steps_per_copy)] * self.envs.copies.count
        if self._failure is None:
            try:
                lanes = self.envs.snapshot(longest)[EPISODES_KEY]
            except EnvError as failure:
                self._failure = failure
        lanes = [lane for part in workers.exchange_values(lanes) for lane in part]
        carried = {name: workers.join_rows(x) for name, x in (self.memory | self._previous).items()}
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
        previous = {"prev_reward": rewards.astype(self._dtype)} if self._keeps_rewards else {}
        if self._keeps_actions:
            names = [field.name for field in plan.actions.fields]
            previous |= zip(names, plan.remembered(actions), strict=True)
        return previous

    def _timed(self, obs: Arrays, starts: Array) -> Arrays:
        if not self.memory:
            return obs
        return (
            {name: x[:, None] for name, x in obs.items()} | self.memory | {"episode_start": starts[:, None]}
        )
