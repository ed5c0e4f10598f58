"""Act with a model: observations in, members of the action space out."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinrl import backends
from twinrl.core.distributions.product import Product
from twinrl.core.errors import InputError, InputTypeError, RunError
from twinrl.core.networks.call import BoundLayers
from twinrl.core.networks.inputs import POLICY_STATE, Inputs, gather_memory, gather_observation
from twinrl.core.networks.masks import mask_parts
from twinrl.core.networks.reading import as_tensor
from twinrl.core.ops import Array
from twinrl.core.runtime import Runtime
from twinrl.core.spaces.layout import numbers
from twinrl.models import HOST, run_checked, to_host
from twinrl.numpy_backend.ops import NumpyOps
from twinrl.records import translator


@dataclass(frozen=True)
class Decision:
    """A batch of actions; the policy's log-probability of each as it is returned; and the state for the next step."""

    action: Any
    log_prob: Array
    state: dict[str, Array]


class Policy:
    """Acts with the model's present weights, in evaluation mode. One seed gives the same draws on every backend.

    On a Q head it is greedy, or a softmax of the Q-values at a `temperature` above 0.
    """

    def __init__(self, model: Any, seed: int | None = 0, temperature: float | None = None) -> None:
        runtime = backends.runtime(model)
        self.model, self._plan, self._head = model, runtime.plan, runtime.plan.acting_head()
        self._translator = translator(runtime)
        if temperature is not None and self._head.key != "q_values":
            raise InputError("temperature applies to Q heads only; this model has a distribution of its own.")
        if temperature is not None and not 0 <= temperature < math.inf:
            raise InputError(f"temperature: expected a number from 0 up, got {temperature}.")
        self.temperature = temperature
        try:
            self._rng = np.random.default_rng(seed)
        except (TypeError, ValueError):
            raise InputError(f"seed: expected a whole number from 0 up, got {seed!r}.") from None
        self._state: dict[str, Array] | None = None
        self._hosts: dict[str, tuple[NumpyOps, BoundLayers]] = {}

    def reset(self) -> None:
        """Forget the memory that `act` carries: call it when an episode starts."""
        self._state = None

    def act(self, obs: Any, deterministic: bool = False, action_mask: Any = None, reward: Any = None) -> Any:
        """The action for one observation. `reward` is that of the last action, if the memory takes rewards."""
        runtime, layout = backends.runtime(self.model), self._plan.observations
        given, mask = self._translator.one(obs, action_mask)
        values = zip(layout.fields, layout.flatten(given, 0), strict=True)
        batch = [as_tensor(HOST, x, f.name, f.shape if f.length is None else None)[None] for f, x in values]
        if mask is not None:
            mask = np.concatenate([numbers(part, "action_mask").ravel() for part in mask_parts(mask, 0)])[
                None
            ]
        rewards = None if reward is None or not self._plan.prev_rewards else np.reshape(reward, -1)
        actions, _, state = self._decide(
            runtime, layout.nest(batch), self._state, None, deterministic, mask, rewards
        )
        self._state = state or None
        # A Box of shape () holds arrays, and a Discrete holds scalars.
        one = [
            x[0] if field.discrete else x[0, ...]
            for field, x in zip(self._plan.actions.fields, actions, strict=True)
        ]
        return self._translator.action(self._plan.actions.nest(one), obs)

    def step(
        self,
        obs: Any,
        state: Mapping[str, Any] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_mask: Any = None,
        reward: Any = None,
    ) -> Decision:
        """Decide for a batch, carrying nothing. Pass the last decision's `state`, which holds its actions too."""
        runtime = backends.runtime(self.model)
        given, mask = self._translator.batch(obs, action_mask)
        if state is not None and not isinstance(state, Mapping):
            raise InputTypeError(f"state: expected the last decision's state, got {type(state).__name__}.")
        state = to_host(runtime, state) if state else None
        actions, dist, after = self._decide(runtime, given, state, episode_start, deterministic, mask, reward)
        nested = self._plan.actions.nest(actions)
        log_prob = dist.ops.to_numpy(dist.log_prob(nested))
        log_prob = np.zeros_like(log_prob) if self._greedy() else log_prob
        return Decision(self._translator.actions(nested, obs), log_prob, after)

    def _greedy(self) -> bool:
        return self._head.key == "q_values" and not self.temperature

    def _decide(
        self, runtime: Runtime, obs: Any, state: Any, start: Any, deterministic: bool, mask: Any, reward: Any
    ) -> tuple[list[Array], Product, dict[str, Array]]:
        plan, head = self._plan, self._head
        inputs, lead = gather_observation(plan, HOST, obs, timed=False)
        if mask is not None:
            inputs["action_mask"] = head.mask.gather(HOST, mask, lead)
        if plan.has_memory:
            inputs = {name: x[:, None] for name, x in inputs.items()} | self._memory(
                lead[0], state, start, reward
            )
        elif state:
            raise InputError("state was given, but this model has no memory.")
        outputs = run_checked(runtime, inputs, with_value=False)
        after = outputs.pop("state", {})
        outputs = {key: x[:, 0] for key, x in outputs.items()} if plan.has_memory else outputs
        if not np.isfinite(outputs[head.key]).all():
            raise RunError(
                f"the model's {head.key} hold a NaN or an infinity: its weights may have diverged."
            )
        dist = self._distribution(runtime, outputs)
        chosen = dist.mode() if deterministic or self._greedy() else dist.sample(self._rng)
        values = zip(plan.actions.fields, plan.actions.flatten(chosen), strict=True)
        actions = [field.member(dist.ops.to_numpy(x)) for field, x in values]
        if plan.prev_actions:
            after |= {
                POLICY_STATE + f.name: x.copy() for f, x in zip(plan.actions.fields, actions, strict=True)
            }
        return actions, dist, after

    def _distribution(self, runtime: Runtime, outputs: dict[str, Array]) -> Product:
        """In NumPy, which is fastest on a few rows, unless it runs networks whose weights the model holds."""
        if self._head.factors.has_networks:
            return self._plan.distribution(runtime.ops, runtime.layers, outputs)
        dtype = outputs[self._head.key].dtype.name
        if dtype not in self._hosts:
            self._hosts[dtype] = (ops := NumpyOps(dtype), BoundLayers(ops, {}))
        return self._plan.distribution(*self._hosts[dtype], outputs, self.temperature or 1.0)

    def _memory(self, batch: int, state: Any, start: Any, reward: Any) -> Inputs:
        """The memory's inputs for one step. What came before may be left out only where an episode starts."""
        plan = self._plan
        start = np.zeros(batch, bool) if start is None else as_tensor(HOST, start, "episode_start", (batch,))
        fields, held = plan.actions.fields, state or {}
        continuing = (
            "memory.started" in held
            and np.shape(held["memory.started"]) == (batch,)
            and bool(np.any(np.logical_and(held["memory.started"], start == 0)))
        )
        if continuing and plan.prev_rewards and reward is None:
            raise InputError("reward is needed: this model's memory takes the reward of the last action.")
        if (
            continuing
            and plan.prev_actions
            and any(POLICY_STATE + field.name not in held for field in fields)
        ):
            raise InputError(
                "state: this model's memory takes the last action, so pass the last decision's state."
            )
        last = [
            held.get(POLICY_STATE + field.name, np.zeros((batch, *field.shape), field.dtype))
            for field in fields
        ]
        rewards = (
            np.zeros(batch)
            if reward is None or not plan.prev_rewards
            else as_tensor(HOST, reward, "reward", (batch,))
        )
        given = {
            "state": state,
            "episode_start": start[:, None],
            "lengths": None,
            "prev_action": plan.actions.nest([np.asarray(x)[:, None] for x in last]),
            "prev_reward": rewards[:, None],
        }
        return gather_memory(plan, HOST, (batch, 1), given)
