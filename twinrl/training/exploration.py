"""How a replay algorithm chooses its actions while it trains."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from twinrl.core.execution.engine import Arrays, Tensors
from twinrl.core.execution.network import BoundModel
from twinrl.core.heads.actions import QActions
from twinrl.core.learning.schedules import Schedule
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array
from twinrl.numpy_backend.ops import NUMPY_OPS
from twinrl.training.action_scale import ActionScale
from twinrl.training.actor import Actor, flat_outputs, sample_actions


class Situation(NamedTuple):
    """What is known when the environments' next actions are chosen."""

    actor: Actor
    inputs: Arrays
    """What the model reads, with one row for each environment."""
    num_envs: int
    rng: np.random.Generator
    warming_up: bool
    """True until `learning_starts`."""
    value_of: Callable[[Schedule], float]


class Exploration(ABC):
    @abstractmethod
    def act(self, situation: Situation) -> tuple[list[Array], Arrays]:
        """Return each field of the actions, `[num_envs, ...]`; and the model's outputs, for their memory."""

    def report(self, situation: Situation) -> dict[str, float]:
        """Return metrics that say how much it explores now."""
        return {}


class EpsilonGreedy(Exploration):
    """For a Q head: the best action, or with probability `epsilon` a random one of those that the mask allows."""

    def __init__(self, plan: Plan, epsilon: Schedule) -> None:
        assert isinstance(plan.head, QActions) and plan.spec.head is not None
        self._plan = plan
        self._head = plan.head
        self._epsilon = epsilon
        self._has_noisy_layers = any(head.has_noisy_layers() for head in plan.spec.head.branches())
        self._action_is_its_index = not self._head.field.shape and self._head.field.compact_low == 0

    def act(self, situation: Situation) -> tuple[list[Array], Arrays]:
        rng = situation.rng
        outputs = self._outputs(situation)
        q_values = outputs[self._head.scores_key].reshape(situation.num_envs, -1)
        mask = outputs.get("action_mask")
        if mask is not None:  # A compiled model cannot raise.
            self._head.returned_mask.refuse_empty_rows(NUMPY_OPS, mask)

        choices = q_values.argmax(1)
        epsilon = self._present_epsilon(situation)
        for row, draw in enumerate(rng.random(situation.num_envs).tolist()):
            if draw < epsilon:
                legal = range(q_values.shape[1]) if mask is None else np.flatnonzero(mask[row])
                choices[row] = legal[rng.integers(len(legal))]
        return [choices if self._action_is_its_index else self._head.action(NUMPY_OPS, choices)], outputs

    def report(self, situation: Situation) -> dict[str, float]:
        return {"epsilon": self._present_epsilon(situation)}

    def _present_epsilon(self, situation: Situation) -> float:
        return 1.0 if situation.warming_up else situation.value_of(self._epsilon)

    def _outputs(self, situation: Situation) -> Arrays:
        if not self._has_noisy_layers:
            return situation.actor(_outputs, situation.inputs)
        noise = self._plan.draw_noise(situation.rng, situation.num_envs)
        inputs = {**situation.inputs, **{f"noise.{name}": x for name, x in noise.items()}}
        return situation.actor(_outputs_with_noisy_layers, inputs)


def _outputs(model: BoundModel, inputs: Tensors) -> Tensors:
    return flat_outputs(model(inputs))


def _outputs_with_noisy_layers(model: BoundModel, inputs: Tensors) -> Tensors:
    return flat_outputs(model.plan.forward(model.ops, model.layers, dict(inputs), exploring=True))


class SampleFromPolicy(Exploration):
    """For a policy over continuous actions: uniform actions until learning starts, and then the policy's samples."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._scale = ActionScale(plan.actions)

    def act(self, situation: Situation) -> tuple[list[Array], Arrays]:
        fields = self._plan.actions.fields
        if situation.warming_up:
            actions = self._scale.uniform(situation.rng, situation.num_envs)
        else:
            noise = self._plan.draw_action_noise(situation.rng, (situation.num_envs,))
            outputs = situation.actor(sample_actions, {**situation.inputs, "action_noise": noise})
            actions = [outputs[f"action/{field.name}"] for field in fields]
        return [field.clip_to_space(action) for field, action in zip(fields, actions, strict=True)], {}
