"""The whole policy as one function of named tensors: what an exported file computes."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from twinrl.core.distributions.discrete import Bernoulli, Categorical, JointCategorical
from twinrl.core.errors import InputError
from twinrl.core.graph.action_distribution import ActionDistribution
from twinrl.core.graph.primitives import Layers
from twinrl.core.graph.reading import keep_or_fill
from twinrl.core.model.acting import acting_plan
from twinrl.core.model.inputs import extra_key
from twinrl.core.model.plan import Plan
from twinrl.core.model.tensor_names import field_names, state_name
from twinrl.core.ops import Array, Ops, Shape, Tensor
from twinrl.core.spaces.field import Field, constant

Runner: TypeAlias = Callable[[Mapping[str, Array]], dict[str, Array]]
"""An exported file, loaded in its runtime."""
_PORTABLE_INTEGERS = ("bool", "uint8", "int8", "int32", "int64")
_LOWEST_INT32 = -(2**31)
_STATE_PREFIX = "state."


class Port(NamedTuple):
    """An input of an exported file.

    Attributes:
        name: Its name in the file.
        key: Its key among the model's inputs.
        shape: Its shape, without the batch axis.
        dtype: The name of its NumPy type.
    """

    name: str
    key: str
    shape: Shape
    dtype: str

    @property
    def is_state(self) -> bool:
        return self.key.startswith(_STATE_PREFIX)


class Serving:
    """One step of the deterministic policy, for a batch with no time axis.

    Memory comes in as `state_*` and goes out as `next_state_*`. Zeros start an episode. A head's extra inputs
    come in under their own names, and a model that does not act gives its outputs alone.

    Attributes:
        plan: The model's plan as acting sees it: with no privileged input, nor the value that reads one.
        inputs: The file's inputs, in order.
        action_names: By the name of each field of the action space, the name of its output in the file.
    """

    def __init__(self, plan: Plan, action_mask: bool = False, temperature: float | None = None) -> None:
        """Name the inputs and the outputs.

        Args:
            plan: The model's plan.
            action_mask: Whether the file takes a mask.
            temperature: For a Q head, the temperature of the softmax that `probabilities` holds. With None,
                the greedy action has probability 1.
        """
        if temperature is not None and (plan.head is None or not plan.head.are_q_values):
            raise InputError("temperature applies to Q heads only.")
        self.plan = acting_plan(plan)
        self._with_value = self.plan is plan
        self.temperature = temperature
        self.action_names = field_names(plan.actions)
        self.inputs = list(self._ports(action_mask))

        names = [port.name for port in self.inputs]
        if plan.head is not None:
            names += self.action_names.values()
        if plan.spec.head is not None:
            names += plan.spec.head.output_names()
        for name, uses in Counter(names).items():
            if uses > 1:
                raise InputError(
                    f"the file would have two tensors named {name}. Rename that key of the space."
                )

    def _ports(self, action_mask: bool) -> Iterator[Port]:
        plan = self.plan
        obs_names = field_names(plan.observations)
        for field in plan.observations.fields:
            yield Port(obs_names[field.name], field.name, field.shape, _port_dtype(field, _PORTABLE_INTEGERS))
        for layout in plan.extra_inputs.values():
            names = field_names(layout)
            for field in layout.fields:
                yield Port(names[field.name], extra_key(field), field.shape, _port_dtype(field))
        if action_mask:
            rule = plan.acting_head().mask
            if rule.refusal:
                raise InputError(f"this model takes no action mask: {rule.refusal}.")
            yield Port("action_mask", "action_mask", (rule.size,), "bool")
        if plan.prev_actions:
            for field in plan.actions.fields:
                yield Port(
                    f"prev_{self.action_names[field.name]}", field.name, field.shape, _port_dtype(field)
                )
        if plan.prev_rewards:
            yield Port("prev_reward", "prev_reward", (), "float32")
        for key, shape in plan.state_shapes.items():
            yield Port(state_name(key), _STATE_PREFIX + key, shape, "float32")

    def __call__(self, ops: Ops, layers: Layers, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the actions, the model's outputs and the next state, for one tensor `[B, *shape]` per port."""
        plan = self.plan
        inputs = {}
        for port in self.inputs:
            needs_time_axis = plan.has_memory and not port.is_state
            inputs[port.key] = tensors[port.name][:, None] if needs_time_axis else tensors[port.name]

        outputs = plan.forward(ops, layers, inputs, with_value=self._with_value)
        state = outputs.pop("state", {})
        outputs.pop("action_mask", None)
        if plan.has_memory:
            outputs = {key: x[:, 0] for key, x in outputs.items()}

        actions = {} if plan.head is None else self.decide(ops, layers, outputs[plan.head.scores_key])
        next_state = {
            f"next_{port.name}": state[port.key.removeprefix(_STATE_PREFIX)]
            for port in self.inputs
            if port.is_state
        }
        return actions | outputs | next_state

    def decide(self, ops: Ops, layers: Layers, scores: Tensor) -> dict[str, Tensor]:
        """Return the deterministic actions for the head's `scores [B, size]`, and discrete ones' probabilities.

        A row with a wrong input, or with no action left to choose, gets NaN, or one below the lowest action.
        """
        plan = self.plan
        outputs = {plan.acting_head().scores_key: scores}
        distribution = plan.distribution(ops, layers, outputs, self.temperature or 1.0)

        # The finite scores are counted, because LiteRT's converter turns `not <=` into `>`, which a NaN passes.
        is_finite = ops.abs(scores) <= -ops.lowest
        row_ok = ops.sum(ops.cast(is_finite), axis=1) == scores.shape[1]
        for part in distribution.parts:
            if isinstance(part, Categorical):
                row_ok = row_ok & ~part.has_no_choice()

        results = {}
        actions = plan.actions.flatten(distribution.mode())
        for field, action in zip(plan.actions.fields, actions, strict=True):
            results[self.action_names[field.name]] = _action_output(ops, field, action, row_ok)
        for name, probabilities in self._probabilities(distribution).items():
            results[name] = keep_or_fill(ops, probabilities, row_ok, np.nan)
        return results

    def _probabilities(self, distribution: ActionDistribution) -> dict[str, Tensor]:
        ops = distribution.ops
        probabilities = {}
        field_index = 0
        for part in distribution.parts:
            first_field = self.plan.actions.fields[field_index]
            field_index += len(part.layout.fields)
            name = self.action_names[first_field.name].replace("action", "probabilities", 1)
            if isinstance(part, JointCategorical) and not self.temperature:
                q_values = part.params["logits"]
                probabilities[name] = ops.one_hot(ops.argmax(q_values), q_values.shape[-1])
            elif isinstance(part, Categorical):
                probabilities[name] = ops.softmax(part.logits())
            elif isinstance(part, Bernoulli):
                probabilities[name] = ops.sigmoid(part.params["logits"])
        return probabilities


def _action_output(ops: Ops, field: Field, action: Tensor, row_ok: Tensor) -> Tensor:
    """Return the nearest action inside the space; in a row that is not `row_ok [B]`, one that is outside it."""
    if not (field.discrete or field.binary):
        action = field.nearest(ops, action)
    if field.dtype.kind == "f":
        return keep_or_fill(ops, action, row_ok, np.nan)
    below_lowest = np.maximum(field.low.astype(np.int64), _LOWEST_INT32 + 1) - 1
    return keep_or_fill(ops, ops.cast(action, "int"), row_ok, constant(ops, below_lowest, "int"))


def _port_dtype(field: Field, kept_integers: Collection[str] = ()) -> str:
    if field.dtype.kind == "f":
        return "float32"
    return field.dtype.name if field.dtype.name in kept_integers else "int64"
