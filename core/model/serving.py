"""The whole policy as one function of named tensors: what an exported file computes."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from twinrl.core.distributions.bounded import bounded_components
from twinrl.core.distributions.discrete import Bernoulli, Categorical, JointCategorical
from twinrl.core.errors import InputError
from twinrl.core.graph.action_distribution import ActionDistribution
from twinrl.core.graph.distribution import Distribution
from twinrl.core.graph.factors import Factor
from twinrl.core.graph.primitives import Layers
from twinrl.core.graph.reading import keep_or_fill
from twinrl.core.model.acting import acting_plan, action_only_plan
from twinrl.core.model.inputs import extra_key
from twinrl.core.model.plan import Plan
from twinrl.core.model.tensor_names import field_names, noise_name, state_name
from twinrl.core.model.wrapping import Adapter, Wrappers
from twinrl.core.ops import Array, Ops, Shape, Tensor
from twinrl.core.spaces.agents import agents_of
from twinrl.core.spaces.field import Field, constant

Runner: TypeAlias = Callable[[Mapping[str, Array]], dict[str, Array]]
"""An exported file, loaded in its runtime."""
_PORTABLE_INTEGERS = ("bool", "uint8", "int8", "int32", "int64")
_LOWEST_INT32 = -(2**31)
_STATE_PREFIX = "state."
_WRAPPER_STATE = "state.wrappers."
_OWN_ACTION = "action"
"""The entry of the wrappers' state that holds the last action as the memory takes it."""
_NOISE_LIMIT = 1e9
"""Noise is clipped to this. The Gumbel transform of a uniform 0 is minus infinity, to which a mask would lose."""
_ROUNDING = 2.0**-22
"""How far, as a share of the bounds, float32 can put a squashed action outside them."""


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
    """One step of the policy, for a batch with no time axis.

    Memory comes in as `state_*` and goes out as `next_state_*`. Zeros start an episode. A head's extra inputs
    come in under their own names, and a model that does not act gives its outputs alone.

    Attributes:
        plan: The model's plan as acting sees it: with no privileged input, nor the value that reads one.
        adapter: Turns the bare environment's observations into the model's, and the model's actions into its own.
        inputs: The file's inputs, in order.
        action_names: By the name of each field of the action space, the name of its output in the file.
        noise: By the name of each noise input, the part of the distribution that draws with it.
    """

    def __init__(
        self,
        plan: Plan,
        action_mask: bool = False,
        temperature: float | None = None,
        *,
        action_only: bool = False,
        sample: bool = False,
        wrappers: Wrappers | None = None,
    ) -> None:
        """Name the inputs and the outputs.

        Args:
            plan: The model's plan.
            action_mask: Whether the file takes a mask.
            temperature: For a Q head, the temperature of the softmax that `probabilities` holds and that
                `sample` draws from. With None, the greedy action has probability 1.
            action_only: Whether the file gives only the action, its `log_prob` and the next state.
            sample: Whether the file takes noise and draws the action, in place of taking the best.
            wrappers: Those that the file holds. What they remember is state, as a memory is.
        """
        _check_options(plan, temperature, action_only, sample)
        self.plan = action_only_plan(plan) if action_only else acting_plan(plan)
        self._with_value = self.plan is plan
        self.adapter = Adapter(
            self.plan, wrappers or Wrappers.none(self.plan.observations.space, plan.action_space)
        )
        is_changed = self.adapter.wrappers.action_changes or not self.plan.clips_actions
        self._keeps_own_action = bool(self.plan.prev_actions and is_changed)
        self.temperature = temperature
        self.action_only = action_only
        self.sample = sample
        self.action_names = field_names(plan.actions)
        factors = plan.acting_head().factors.factors if sample else ()
        noise = [(noise_name(plan.actions, factor.path), factor) for factor in factors if factor.noise]
        self.noise = dict(noise)
        self.inputs = [*self._ports(action_mask), *(_noise_port(name, factor) for name, factor in noise)]

        names = [port.name for port in self.inputs]
        if plan.head is not None:
            names += self.action_names.values()
        if sample:
            names.append("log_prob")
        if plan.spec.head is not None and not action_only:
            names += [name for name in plan.spec.head.output_names() if name != "action_mask"]
            names += plan.spec.aux or ()
        for name, uses in Counter(names).items():
            if uses > 1:
                raise InputError(
                    f"the file would have two tensors named {name}. Rename that key of the space or the spec."
                )

    def _ports(self, action_mask: bool) -> Iterator[Port]:
        plan = self.plan
        obs_names = field_names(self.adapter.observations)
        for field in self.adapter.observations.fields:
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
        if plan.prev_actions and not self._keeps_own_action:
            for field in plan.actions.fields:
                yield Port(
                    f"prev_{self.action_names[field.name]}", field.name, field.shape, _port_dtype(field)
                )
        if plan.prev_rewards:
            yield Port("prev_reward", "prev_reward", (), "float32")
        for key, shape in plan.state_shapes.items():
            yield Port(state_name(key), _STATE_PREFIX + key, shape, "float32")
        wrapper_state = dict(self.adapter.state_shapes)
        if self._keeps_own_action:
            wrapper_state[_OWN_ACTION] = (sum(field.size for field in plan.actions.fields),)
        for key, shape in wrapper_state.items():
            yield Port(state_name(f"wrappers.{key}"), _WRAPPER_STATE + key, shape, "float32")

    @property
    def has_state(self) -> bool:
        return any(port.is_state for port in self.inputs)

    def __call__(self, ops: Ops, layers: Layers, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the file's outputs by name, for one tensor `[B, *shape]` per port."""
        outputs = self.all_outputs(ops, layers, tensors)
        return {name: x for name, x in outputs.items() if self.gives(name)}

    def gives(self, name: str) -> bool:
        """Return whether the file has the entry `name` of `all_outputs`."""
        is_action = name in self.action_names.values() or (self.sample and name == "log_prob")
        return not self.action_only or is_action or name.startswith("next_state_")

    def all_outputs(self, ops: Ops, layers: Layers, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the actions, the model's outputs and the next state, whether the file gives them or not."""
        plan = self.plan
        inputs, wrapper_state = self._model_inputs(ops, tensors)
        if plan.has_memory:
            inputs = {key: x if key.startswith(_STATE_PREFIX) else x[:, None] for key, x in inputs.items()}

        outputs = plan.forward(ops, layers, inputs, with_value=self._with_value)
        state = outputs.pop("state", {})
        if plan.has_memory:
            outputs = {key: x[:, 0] for key, x in outputs.items()}
        mask = outputs.pop("action_mask", None)

        actions = {}
        if plan.head is not None:
            actions = self.decide(ops, layers, outputs[plan.head.scores_key], tensors, mask)
        next_state = {f"next_{state_name(key)}": state[key] for key in plan.state_shapes}
        next_state |= {_next_wrapper_state(key): x for key, x in wrapper_state.items()}
        if self._keeps_own_action:
            next_state[_next_wrapper_state(_OWN_ACTION)] = actions.pop(_next_wrapper_state(_OWN_ACTION))
        return actions | outputs | next_state

    def _model_inputs(
        self, ops: Ops, tensors: Mapping[str, Tensor]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the model's inputs by key, with no time axis, and the next state of the wrappers."""
        given = {port.key: tensors[port.name] for port in self.inputs if port.name not in self.noise}
        bare = {field.name: given.pop(field.name) for field in self.adapter.observations.fields}
        state = {key: given.pop(_WRAPPER_STATE + key) for key in self.adapter.state_shapes}
        observed, next_state = self.adapter.observe(ops, bare, state)
        if self._keeps_own_action:
            fields = self.plan.actions.fields
            columns = ops.split(given.pop(_WRAPPER_STATE + _OWN_ACTION), [field.size for field in fields])
            for field, x in zip(fields, columns, strict=True):
                given[field.name] = ops.reshape(x, (-1, *field.shape))
        if self.plan.prev_rewards:
            given["prev_reward"] = self.adapter.reward(ops, given["prev_reward"])
        return observed | given, next_state

    def decide(
        self,
        ops: Ops,
        layers: Layers,
        scores: Tensor,
        tensors: Mapping[str, Tensor],
        mask: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Return the actions for the head's `scores [B, size]`, and discrete ones' probabilities.

        With `sample` they are drawn with the noise among `tensors`, and come with their `log_prob`.

        `mask` is the one that the scores were masked with. A row with a wrong input, or with no action left to choose,
        gets NaN, or one below the lowest action.
        """
        plan = self.plan
        outputs = {plan.acting_head().scores_key: scores}
        distribution = plan.distribution(ops, layers, outputs, self.temperature or 1.0)
        noise = {name: ops.clip(tensors[name], -_NOISE_LIMIT, _NOISE_LIMIT) for name in self.noise}

        row_ok = _all_finite(ops, ops.concat([scores, *noise.values()], axis=1))
        if mask is not None:
            row_ok = row_ok & plan.acting_head().returned_mask.allows_an_action(ops, mask)
        for part in distribution.parts:
            if isinstance(part, Categorical):
                row_ok = row_ok & ~part.has_no_choice()

        if self.sample:
            actions, log_prob = self._draw(distribution, noise)
            log_stretch = sum(change.log_stretch for change in self.adapter.wrappers.action_changes)
            further = {"log_prob": log_prob - log_stretch if log_stretch else log_prob}
        else:
            actions = plan.actions.flatten(distribution.mode())
            further = {}
        if not self.action_only:
            further |= self._probabilities(distribution)
        if self._keeps_own_action:
            further[_next_wrapper_state(_OWN_ACTION)] = self._remembered(ops, actions)

        results = {}
        for field, action in zip(self.adapter.actions.fields, self.adapter.act(ops, actions), strict=True):
            results[self.action_names[field.name]] = _action_output(ops, field, action, row_ok)
        return results | {name: keep_or_fill(ops, x, row_ok, np.nan) for name, x in further.items()}

    def _remembered(self, ops: Ops, drawn: Sequence[Tensor]) -> Tensor:
        """Return the fields of the actions side by side, as floats `[B, size]`; see `Plan.remembered`."""
        columns = []
        for field, x in zip(self.plan.actions.fields, drawn, strict=True):
            if field.discrete or field.binary:
                x = ops.cast(x)
            elif self.plan.clips_actions or field.dtype.kind != "f":
                x = field.nearest(ops, x)
            columns.append(ops.reshape(x, (-1, field.size)))
        return ops.concat(columns, axis=1)

    def _draw(
        self, distribution: ActionDistribution, noise: Mapping[str, Tensor]
    ) -> tuple[list[Tensor], Tensor]:
        """Return a sample of each field of the action, and the log-probability `[B]` of the whole."""
        ops = distribution.ops
        noise_by_path = {factor.path: noise[name] for name, factor in self.noise.items()}
        actions = []
        log_probs = []
        for part, factor in zip(distribution.parts, self.plan.acting_head().factors.factors, strict=True):
            if not factor.noise:  # Its one action has the probability 1.
                actions += part.layout.flatten(part.draw({}))
                continue
            part_actions, log_prob = _draw_part(part, _split_noise(ops, factor, noise_by_path[factor.path]))
            actions += part_actions
            log_probs.append(log_prob)
        return actions, sum(log_probs[1:], log_probs[0])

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
            elif isinstance(part, Categorical | Bernoulli):
                probabilities[name] = part.probabilities()
        return probabilities


def _check_options(plan: Plan, temperature: float | None, action_only: bool, sample: bool) -> None:
    """Refuse an option that would have no effect on this model, and a model whose actions a file cannot give."""
    agents = agents_of(plan.observation_space)
    if agents is not None and plan.head is not None and agents.stretches_actions:
        raise InputError(
            "the agents have different bounds for one component of their actions, and a file can hold only one pair. "
            "Give them the same bounds, or put those components under different keys."
        )
    if temperature is not None and (plan.head is None or not plan.head.are_q_values):
        raise InputError("temperature applies to Q heads only.")
    if temperature and action_only and not sample:
        raise InputError(
            "temperature shapes only the probabilities, which action_only leaves out. Add sample, to draw from them."
        )
    if not sample:
        return
    head = plan.acting_head()
    if head.are_q_values and not temperature:
        raise InputError("a Q head has no distribution of its own. To sample, give a temperature above 0.")
    if not head.factors.noise:
        raise InputError("this model's distribution is deterministic, so there is nothing to sample.")


def _next_wrapper_state(key: str) -> str:
    return f"next_{state_name(f'wrappers.{key}')}"


def _noise_port(name: str, factor: Factor) -> Port:
    size = sum(math.prod(shape) for _, shape in factor.noise.values())
    return Port(name, name, (size,), "float32")


def _split_noise(ops: Ops, factor: Factor, flat: Tensor) -> dict[str, Tensor]:
    """Return the noise `flat [B, size]` as the named tensors that the factor's `draw` takes."""
    shapes = {name: shape for name, (_, shape) in factor.noise.items()}
    columns = ops.split(flat, [math.prod(shape) for shape in shapes.values()])
    return {name: ops.reshape(x, (-1, *shapes[name])) for name, x in zip(shapes, columns, strict=True)}


def _draw_part(part: Distribution, noise: Mapping[str, Tensor]) -> tuple[list[Tensor], Tensor]:
    """Return each field of a sample as it is drawn, and the log-probability `[B]` of its nearest in the space."""
    ops = part.ops
    sample, log_prob = part.draw_and_log_prob(noise)
    fields = part.layout.flatten(sample)
    actions = []
    moved_components = []
    for field, drawn in zip(part.layout.fields, fields, strict=True):
        if not isinstance(field.space, spaces.Box):
            actions.append(drawn)
            continue
        inside = field.nearest(ops, drawn)
        bounds = np.where(bounded_components(field.space), [field.low, field.high], 0.0)
        has_moved = ops.abs(inside - drawn) > _ROUNDING * float(np.abs(bounds).max())
        actions.append(inside)
        moved_components.append(part.total(ops.cast(has_moved)))
    if not moved_components:
        return fields, log_prob
    # A draw that stays where it is keeps its own log-probability, which is the more exact near a bound.
    row_has_moved = sum(moved_components[1:], moved_components[0]) > 0
    return fields, ops.where(row_has_moved, part.log_prob(part.layout.nest(actions)), log_prob)


def _all_finite(ops: Ops, x: Tensor) -> Tensor:
    """Return booleans `[B]`: true where a row of `x [B, size]` holds no NaN and no infinity."""
    # The finite entries are counted, because LiteRT's converter turns `not <=` into `>`, which a NaN passes.
    is_finite = ops.abs(x) <= -ops.lowest
    return ops.sum(ops.cast(is_finite), axis=1) == x.shape[1]


def _action_output(ops: Ops, field: Field, action: Tensor, row_ok: Tensor) -> Tensor:
    """Return the nearest action inside the space; in a row that is not `row_ok [B]`, one that is outside it."""
    if field.dtype.kind == "f":
        low, high = _bounds_in_float32(field)
        return keep_or_fill(ops, ops.clip(action, ops.asarray(low), ops.asarray(high)), row_ok, np.nan)
    if not (field.discrete or field.binary):
        action = field.nearest(ops, action)
    below_lowest = np.maximum(field.low.astype(np.int64), _LOWEST_INT32 + 1) - 1
    return keep_or_fill(ops, ops.cast(action, "int"), row_ok, constant(ops, below_lowest, "int"))


def _bounds_in_float32(field: Field) -> tuple[Array, Array]:
    """Return the bounds of a `Box`, rounded inwards. The float32 that is nearest to 0.1 lies above it."""
    with np.errstate(over="ignore"):
        low, high = field.low.astype(np.float32), field.high.astype(np.float32)
    inner_low = np.where(low < field.low, np.nextafter(low, np.float32(np.inf)), low)
    inner_high = np.where(high > field.high, np.nextafter(high, np.float32(-np.inf)), high)
    has_room = inner_low <= inner_high
    return np.where(has_room, inner_low, low), np.where(has_room, inner_high, high)


def _port_dtype(field: Field, kept_integers: Collection[str] = ()) -> str:
    if field.dtype.kind == "f":
        return "float32"
    return field.dtype.name if field.dtype.name in kept_integers else "int64"
