"""How an algorithm chooses its actions while it trains.

An `Exploration` is a setting, which an algorithm's `explore` returns. Its `start` gives the `Explorer` of one run.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, model_validator

from twinrl.core.errors import SpecError
from twinrl.core.execution.bound_model import BoundModel
from twinrl.core.execution.engine import Arrays, Tensors
from twinrl.core.execution.host_inputs import ValueOf
from twinrl.core.heads.actions import QActions
from twinrl.core.learning.action_scale import ActionScale, as_columns, is_continuous
from twinrl.core.learning.schedules import Schedule, ScheduledFraction
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array
from twinrl.core.specs.options import AnyCase, Number, Options
from twinrl.numpy_backend.ops import NUMPY_OPS
from twinrl.training.experience.action_noise import ActionNoise, NoiseColor
from twinrl.training.experience.actor import Actor, flat_outputs, sample_actions

# A saved run holds null for this default, so it can never change.
_DEFAULT_EPSILON = Schedule(start=1, end=0.05, steps=10_000)


class Run(NamedTuple):
    """What stays the same throughout a run."""

    plan: Plan
    actor: Actor
    num_envs: int
    seed: int
    rng: np.random.Generator
    value_of: ValueOf
    is_trained: bool = False
    """Whether the model starts out trained, so that it acts better than chance does."""


class Moment(NamedTuple):
    """What is known when the environments' next actions are chosen."""

    inputs: Arrays
    """What the model reads, with one row for each environment."""
    episode_start: Array
    env_step: int
    """How many steps each environment has taken."""
    at_random: bool
    """Whether the model is still untrained, so that the actions should ignore it."""


class Explorer(ABC):
    @abstractmethod
    def act(self, moment: Moment) -> tuple[list[Array], Arrays]:
        """Return each field of the actions, `[num_envs, ...]`; and the model's outputs, for its memory and value.

        A model with memory runs even for a random action, so that it sees every step.
        """

    def report(self, moment: Moment) -> dict[str, float]:
        """Return metrics that say how much it explores now."""
        return {}

    def state(self) -> dict[str, Array]:
        """Return what it carries from step to step, for a checkpoint. Each array has a row for each environment."""
        return {}

    def restore(self, state: Mapping[str, Array]) -> None:  # noqa: B027  Most carry nothing.
        """Take up a `state`."""


class Exploration(Options):
    def start(self, run: Run) -> Explorer:
        """Return the explorer of a run, or raise a `SpecError` if its model cannot explore in this way."""
        raise NotImplementedError


class EpsilonGreedy(Exploration):
    """For a Q head: the best action, or with probability `epsilon` a random one of those that the mask allows.

    Attributes:
        epsilon: A number or a schedule. Left out, it goes from 1 to 0.05 over 10,000 steps; after a warm start
            it is 0.05, and with noisy layers 0.
    """

    epsilon: ScheduledFraction | None = None

    def start(self, run: Run) -> Explorer:
        if not run.plan.acting_head().are_q_values:
            raise SpecError("epsilon-greedy exploration needs a Q head.")
        assert run.plan.spec.head is not None
        noisy = [head.has_noisy_layers() for head in run.plan.spec.head.branches()]
        default = _DEFAULT_EPSILON
        if all(noisy):
            default = Schedule.constant(0)
        elif run.is_trained:
            default = Schedule.constant(_DEFAULT_EPSILON.end)
        return _EpsilonGreedyExplorer(run, self.epsilon or default, any(noisy))


class _EpsilonGreedyExplorer(Explorer):
    def __init__(self, run: Run, epsilon: Schedule, has_noisy_layers: bool) -> None:
        assert isinstance(run.plan.head, QActions)
        self._run = run
        self._head = run.plan.head
        self._epsilon = epsilon
        self._has_noisy_layers = has_noisy_layers
        self._action_is_its_index = not self._head.field.shape and self._head.field.compact_low == 0

    def act(self, moment: Moment) -> tuple[list[Array], Arrays]:
        rng, num_envs = self._run.rng, self._run.num_envs
        outputs = self._outputs(moment.inputs)
        q_values = outputs[self._head.scores_key]
        mask = outputs.get("action_mask")
        if mask is not None:  # A compiled model cannot raise.
            self._head.returned_mask.refuse_empty_rows(NUMPY_OPS, mask)

        choices = q_values.argmax(1)
        epsilon = self._present_epsilon(moment)
        for row, draw in enumerate(rng.random(num_envs).tolist()):
            if draw < epsilon:
                legal = range(q_values.shape[1]) if mask is None else np.flatnonzero(mask[row])
                choices[row] = legal[rng.integers(len(legal))]
        return [choices if self._action_is_its_index else self._head.action(NUMPY_OPS, choices)], outputs

    def report(self, moment: Moment) -> dict[str, float]:
        return {"epsilon": self._present_epsilon(moment)}

    def _present_epsilon(self, moment: Moment) -> float:
        return 1.0 if moment.at_random else self._run.value_of(self._epsilon)

    def _outputs(self, inputs: Arrays) -> Arrays:
        run = self._run
        if not self._has_noisy_layers:
            return run.actor.step(model_outputs, inputs)
        noise = {f"noise.{name}": x for name, x in run.plan.draw_noise(run.rng, run.num_envs).items()}
        return run.actor.step(_outputs_with_noisy_layers, {**inputs, **noise})


def model_outputs(model: BoundModel, inputs: Tensors) -> Tensors:
    return flat_outputs(model(inputs))


def _uniform(run: Run, scale: ActionScale, moment: Moment) -> tuple[list[Array], Arrays]:
    """Return continuous actions that ignore the model, as `Explorer.act` does."""
    outputs = run.actor.step(model_outputs, moment.inputs) if run.plan.has_memory else {}
    return _in_space(run.plan, scale.uniform(run.rng, run.num_envs)), outputs


def _outputs_with_noisy_layers(model: BoundModel, inputs: Tensors) -> Tensors:
    return flat_outputs(model.plan.forward(model.ops, model.layers, dict(inputs), exploring=True))


class SampleFromPolicy(Exploration):
    """Samples from the policy's own distribution.

    With white noise, continuous actions are uniform until learning starts.

    Attributes:
        noise_color: `white`, `pink`, `red`, or the exponent of the noise's power spectrum.
    """

    noise_color: NoiseColor = 0.0

    def start(self, run: Run) -> Explorer:
        return _Sampler(run, self.noise_color)


class _Sampler(Explorer):
    def __init__(self, run: Run, noise_color: float) -> None:
        self._run = run
        self._noise = ActionNoise(run.plan, noise_color, run.num_envs, run.seed)
        # An untrained policy is already about uniform over discrete actions, and it obeys their masks.
        starts_uniform = is_continuous(run.plan.actions) and not noise_color
        self._scale = ActionScale(run.plan.actions) if starts_uniform else None

    def act(self, moment: Moment) -> tuple[list[Array], Arrays]:
        run = self._run
        if moment.at_random and self._scale:
            return _uniform(run, self._scale, moment)
        (noise,) = self._noise.draw(run.rng, moment.env_step, 1)
        outputs = run.actor.step(sample_actions, {**moment.inputs, "action_noise": noise})
        run.plan.acting_head().returned_mask.refuse_empty_rows(NUMPY_OPS, outputs.get("action_mask"))
        actions = [outputs[f"action/{field.name}"] for field in run.plan.actions.fields]
        return _in_space(run.plan, actions), outputs


class NoisyActions(Exploration):
    """For continuous actions: the policy's best action plus noise, and uniform actions until learning starts.

    Attributes:
        type: `gaussian` noise is drawn anew at each step. `ornstein_uhlenbeck` noise drifts, and restarts with
            each episode (Lillicrap et al., 2016).
        std: The noise's standard deviation, for actions scaled to [-1, 1]. A number or a schedule.
        theta: For `ornstein_uhlenbeck`: the share of the noise that fades at each step.
    """

    type: Annotated[Literal["gaussian", "ornstein_uhlenbeck"], AnyCase] = "gaussian"
    std: Schedule = Schedule.constant(0.1)
    theta: Annotated[Number, Field(gt=0, le=1)] = 0.15

    @model_validator(mode="wrap")
    @classmethod
    def _name_alone(cls, data: Any, handler: Any) -> Any:
        return handler({"type": data} if isinstance(data, str) else data)

    def start(self, run: Run) -> Explorer:
        if not is_continuous(run.plan.actions):
            raise SpecError(f"action noise needs continuous actions, not {run.plan.action_space!s:.200}.")
        kept_share = 0.0 if self.type == "gaussian" else 1 - self.theta
        return _NoisyActionsExplorer(run, self.std, kept_share)


class _NoisyActionsExplorer(Explorer):
    def __init__(self, run: Run, std: Schedule, kept_share: float) -> None:
        self._run = run
        self._std = std
        self._kept_share = kept_share
        self._scale = ActionScale(run.plan.actions)
        self._noise = np.zeros((run.num_envs, len(self._scale.radius)))
        """With a standard deviation of 1."""

    def act(self, moment: Moment) -> tuple[list[Array], Arrays]:
        run = self._run
        if moment.at_random:
            return _uniform(run, self._scale, moment)
        kept = np.where(moment.episode_start, 0.0, self._kept_share)[:, None]
        fresh = run.rng.standard_normal(self._noise.shape)
        self._noise = kept * self._noise + np.sqrt(1 - kept**2) * fresh
        outputs = run.actor.step(_with_best_action, moment.inputs)
        noisy = outputs["best_action"] + run.value_of(self._std) * self._scale.radius * self._noise
        return _in_space(run.plan, self._scale.split(noisy)), outputs

    def state(self) -> dict[str, Array]:
        return {"noise": self._noise}

    def restore(self, state: Mapping[str, Array]) -> None:
        self._noise = state["noise"]


def _in_space(plan: Plan, actions: list[Array]) -> list[Array]:
    return [field.clip_to_space(action) for field, action in zip(plan.actions.fields, actions, strict=True)]


def _with_best_action(model: BoundModel, inputs: Tensors) -> Tensors:
    """Return the model's outputs, and as `best_action` the mode, flattened to `[..., A]`."""
    outputs = model(inputs)
    best = as_columns(model.ops, model.plan.actions, model.distribution(outputs).mode())
    return flat_outputs(outputs | {"best_action": best})
