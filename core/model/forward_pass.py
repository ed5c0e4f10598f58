"""The forward pass: read the inputs, preprocess, encode, remember, run the head, and mask."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from twinrl.core.errors import SpecError
from twinrl.core.graph.actions import Actions
from twinrl.core.graph.call import Call
from twinrl.core.graph.head import HEADS, Head, HeadContext, HeadForward, HeadInputs
from twinrl.core.graph.observed_mask import ObservedMask
from twinrl.core.graph.preprocessor import Preprocessor
from twinrl.core.graph.primitives import Layers
from twinrl.core.graph.reading import keep_or_fill, read_fields
from twinrl.core.graph.scope import Scope
from twinrl.core.graph.timeline import Timeline, read_state, read_timeline
from twinrl.core.heads.building import build_head, is_value_output, plan_actions, plan_extra_inputs, try_head
from twinrl.core.heads.value_scale import with_value_scale
from twinrl.core.model.agent_padding import AGENT_INPUT, ActionPadding
from twinrl.core.model.aux_outputs import build_aux_outputs
from twinrl.core.model.extras import NormalizedExtras
from twinrl.core.model.inputs import OUTPUT_ROWS, extra_key, missing_extra
from twinrl.core.model.observations import check_mask, split_observation, warn_of_unused_mask
from twinrl.core.model.spec import ModelSpec
from twinrl.core.model.tensor_names import field_names, state_name
from twinrl.core.model.towers import Towers, policy_state
from twinrl.core.ops import BatchShape, Nest, Ops, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.agents import agents_of
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.places import at

Outputs: TypeAlias = dict[str, Tensor]
_TRIAL_ROWS = 7
"""How many rows a user's part is tried on. Few axes have this size by chance."""


class ForwardPass:
    """Builds the parts of a spec, and runs them.

    Every part but the memory sees batch and time merged into one axis of `N` rows. A call that holds no
    privileged field runs the policy alone.

    Attributes:
        spec: The spec, with every option that follows from the spaces filled in.
        parts: The observation, divided by its use.
        mask_fields: Its fields that hold the action mask, and `observed_mask` that mask's form.
        actions: The action space's fields.
        towers: What turns the observation into the features that reach the head.
        head: How the head's outputs become actions. None for a model that does not act.
        extra_inputs: The layout of each further argument that the head takes, by its name.
    """

    def __init__(self, scope: Scope, spec: ModelSpec, observation_space: Space, action_space: Space) -> None:
        tree.check_depth(action_space)
        self.actions = Layout(action_space, "action")
        if not self.actions.fields:
            raise SpecError("the action space has no leaves.")
        self.parts = parts = split_observation(spec, observation_space, self.actions)
        self.mask_fields = parts.mask_fields
        self._privileged_fields = parts.privileged_fields()

        with at("head"):
            head = None if spec.head is None else spec.head.resolve(parts.policy_view.space, self.actions)
        self.towers = towers = Towers(scope, spec.replace(head=head), parts, self.actions)
        self.spec = towers.spec
        self._state_shapes = scope.declarations.state
        self._noise = scope.declarations.noise
        self._extras = None
        if spec.normalize_extras:
            self._extras = NormalizedExtras(scope, head, parts.policy_view.space, towers.prev_rewards > 0)

        self.head: Actions | None = None
        self.extra_inputs: dict[str, Layout] = {}
        self._head_forward: HeadForward | None = None
        with at("mask_key"):
            self.observed_mask = ObservedMask.at(parts.read.space, spec.mask_key, self.actions)
        if head is not None:
            with at("head"):
                self._build_head(scope.child("head"), head)
        agents = agents_of(observation_space)
        self._padding = None
        if agents is not None and agents.actions.space == action_space:
            with at("head"):
                self._padding = ActionPadding(agents, self.head)
        self._aux = build_aux_outputs(scope, spec.aux, towers.feature_size, self._names_in_use())

        if spec.mask_key is not None:
            rule = None if self.head is None else self.observed_mask
            check_mask(parts.read, spec.mask_key, self.mask_fields, rule)
        elif self.head is not None and "mask_key" not in spec.model_fields_set:
            warn_of_unused_mask(parts.encoded, self.head.mask)

        # Acting cannot skip a value tower that has a state to carry, nor one that feeds the Q-values.
        self._always_needs_value = towers.value_has_memory or (
            self.head is not None and self.head.are_q_values
        )

    def _build_head(self, scope: Scope, head: Head) -> None:
        depends_on = self.observed_mask.depends_on
        self.head = plan_actions(scope, head, self.actions, depends_on)
        if self.head is not None:  # A user's distribution may take no flags for bits.
            self.observed_mask = ObservedMask(self.head.mask, depends_on)
        self.extra_inputs = plan_extra_inputs(head, self.actions)
        context = HeadContext(
            feature_size=self.towers.feature_size,
            value_feature_size=self.towers.value_feature_size,
            observation_space=self.parts.policy_view.space,
            action_space=self.actions.space,
            actions=self.head,
            has_memory=self.spec.memory is not None,
        )
        self._head_forward = build_head(scope, head, context)
        if self.spec.scale_values:
            self._head_forward = with_value_scale(scope, head, self._head_forward)

    def _names_in_use(self) -> set[str]:
        """Return the names of the head's outputs, and of the other tensors that an exported file may have."""
        head = self.spec.head
        names = (
            {"features"}
            if head is None
            else {name for each in head.branches() for name in each.output_names()}
        )
        for layout in (self.parts.read, self.actions, *self.extra_inputs.values()):
            names.update(field_names(layout).values())
        names.update(f"prev_{name}" for name in (*field_names(self.actions).values(), "reward"))
        return names | set(map(state_name, self._state_shapes))

    def for_actions_only(self) -> "ForwardPass":
        """Return a copy that runs no `aux` layers, and a value tower only if that feeds the Q-values."""
        trimmed = copy.copy(self)
        trimmed._aux = {}
        trimmed._always_needs_value = self.head is not None and self.head.are_q_values
        return trimmed

    def less_privileged(self, preprocessors: Sequence[Preprocessor]) -> list[Preprocessor]:
        """Return `preprocessors` as they apply to `encoded`, for another model that sees only that."""
        steps = [step.less_privileged(self.parts.is_privileged) for step in preprocessors]
        return [step for step in steps if step is not None]

    def batch_shape(self, ops: Ops, inputs: Mapping[str, Tensor]) -> BatchShape:
        """Return the leading axes of `inputs`: `(B,)`, or with memory `(B, T)`. A call is made with these."""
        shape = ops.shape(inputs[self.parts.policy_view.fields[0].name])
        return shape[:2] if self.towers.has_memory else shape[:1]

    def __call__(self, call: Call) -> Outputs:
        """Return the model's outputs by name, each with the call's leading axes. With memory, also `state`."""
        call, timeline = self._start(call)
        fields = self._read_observation(call)
        can_give_value = self._has_whole_observation(call)
        with_value = can_give_value and (call.with_value or self._always_needs_value)
        head_obs = self._observation_for_head(call, fields)
        features, value_features = self.towers(call, fields, timeline, with_value)
        if OUTPUT_ROWS in call.inputs:
            call, select = self._at_output_rows(call)
            fields = {name: select(x) for name, x in fields.items()}
            features, value_features = select(features), select(value_features)
            view = self.parts.policy_view
            head_obs = view.nest([select(x) for x in view.flatten(head_obs)])

        if self._head_forward is None:
            outputs = {"features": features}
        else:
            head_inputs = HeadInputs(
                features, value_features, head_obs, self._read_extra_inputs(call, fields)
            )
            outputs = self._apply_masks(call, self._head_forward(call, head_inputs), fields)
        if not can_give_value:
            outputs = {name: x for name, x in outputs.items() if not is_value_output(name)}
        for name, aux in self._aux.items():
            outputs[name] = aux(call, features)

        if timeline is not None:
            return _finish_sequences(call, outputs)
        if call.bad_rows:
            return _add_nan(outputs, call.nan_in_bad_rows())
        return outputs

    def _at_output_rows(self, call: Call) -> tuple[Call, Callable[[Tensor], Tensor]]:
        """Return the call for only those steps, and what selects them from a tensor `[N, ...]`."""
        ops = call.ops
        shape = ops.shape(call.inputs[OUTPUT_ROWS])
        rows = ops.reshape(call.inputs[OUTPUT_ROWS], (-1,))

        def select(x: Tensor) -> Tensor:
            return ops.take(x, rows)

        inputs = dict(call.inputs)
        if "action_mask" in inputs:
            mask = select(self._to_rows(call, inputs["action_mask"]))
            inputs["action_mask"] = ops.reshape(mask, (*shape, mask.shape[-1]))
        for name, noise in self._noise.items():
            if noise.per_row and f"noise.{name}" in inputs:
                inputs[f"noise.{name}"] = select(inputs[f"noise.{name}"])
        selected = call.with_rows(shape, valid=None)
        selected.inputs = inputs
        selected.bad_rows = [select(bad) for bad in call.bad_rows]
        return selected, select

    def next_state(self, ops: Ops, layers: Layers, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the memory's state after these sequences, in evaluation mode. The head does not run."""
        call, timeline = self._start(Call(ops, layers, False, inputs, self.batch_shape(ops, inputs)))
        fields = self._read_observation(call)
        self._observation_for_head(call, fields)
        self.towers(call, fields, timeline, self.towers.value_has_memory)
        return call.state

    def run_preprocessors(self, call: Call) -> None:
        """Run the preprocessors alone on the call's observations, for the sake of their statistics."""
        call, _ = self._start(call)
        fields = self._read_observation(call)
        self._observation_for_head(call, fields)
        self.towers.run_preprocessors(call, fields)

    def _observation_for_head(self, call: Call, fields: Mapping[str, Tensor]) -> Nest:
        """Return the raw observation, nested. With `normalize_extras`, this is where those are normalised."""
        view = self.parts.policy_view
        obs = view.nest([fields[field.name] for field in view.fields])
        return obs if self._extras is None else self._extras(call, obs)

    def check_inputs(self, call: Call) -> None:
        """Read every input but the mask and the noise, and refuse any wrong value. No layer runs."""
        call, timeline = self._start(call)
        self._read_extra_inputs(call, self._read_observation(call))
        if timeline is not None:
            self.towers.check_history(call, timeline, self._has_whole_observation(call))

    def check_towers(self, ops: Ops, layers: Layers) -> None:
        """Run the towers once if a memory is a user's own, or if a piece might look for a privileged part."""
        if not (self.towers.has_users_memory or self._privileged_fields):
            return
        # Every row counts as padding, so that no value is refused, and each is replaced by a harmless one.
        batch_shape = (_TRIAL_ROWS, 1) if self.towers.has_memory else (_TRIAL_ROWS,)
        fields = (*self.parts.read.fields, *self.actions.fields)
        inputs = {field.name: ops.zeros((*batch_shape, *field.shape)) for field in fields}
        inputs |= {"prev_reward": ops.zeros(batch_shape), "lengths": ops.zeros((_TRIAL_ROWS,), "int")}
        call = Call(ops, layers, False, inputs, batch_shape, valid=ops.zeros((_TRIAL_ROWS,), "bool"))
        call, timeline = self._start(call)
        self.towers.try_out(call, self._read_observation(call), timeline)

    def check_head(self, ops: Ops, layers: Layers) -> None:
        """Run a user's own head once, so that it is held to its outputs before anything relies on them."""
        head = self.spec.head
        if head is None or self._head_forward is None or HEADS.is_builtin(type(head.branches()[0])):
            return
        # Every row counts as padding, so that no value is refused, and each is replaced by a harmless one.
        call = Call(ops, layers, batch_shape=(_TRIAL_ROWS,), valid=ops.zeros((_TRIAL_ROWS,), "bool"))

        def made_up(layout: Layout) -> Nest:
            zeros = [ops.zeros((_TRIAL_ROWS, *field.shape)) for field in layout.fields]
            return layout.nest(list(read_fields(call, layout, zeros, call.valid).values()))

        inputs = HeadInputs(
            features=ops.zeros((_TRIAL_ROWS, self.towers.feature_size)),
            value_features=ops.zeros((_TRIAL_ROWS, self.towers.value_feature_size)),
            obs=made_up(self.parts.policy_view),
            extra={name: made_up(layout) for name, layout in self.extra_inputs.items()},
        )
        try_head(head, self._head_forward, call, inputs)

    def _start(self, call: Call) -> tuple[Call, Timeline | None]:
        """With memory, read the timeline and the state. The returned call knows which rows are padding."""
        if not self.towers.has_memory:
            return call, None
        timeline = read_timeline(call)
        if timeline.valid is not None:
            call = call.with_rows(call.batch_shape, call.ops.reshape(timeline.valid, (-1,)))
        if self._padding and self.towers.prev_actions:
            agent, given = call.inputs[AGENT_INPUT], call.inputs
            call.inputs = dict(given) | {
                field.name: self._padding.cleared(call.ops, agent, field, given[field.name])
                for field in self.actions.fields
                if field.name in given
            }
        shapes = self._state_shapes
        if not self._has_whole_observation(call):
            shapes = policy_state(shapes)
        call.state.update(read_state(call, shapes))
        return call, timeline

    def _to_rows(self, call: Call, x: Tensor) -> Tensor:
        return call.ops.reshape(x, (-1, *x.shape[2:])) if self.towers.has_memory else x

    def _read_observation(self, call: Call) -> dict[str, Tensor]:
        """Return each field of the observation by name, checked, as `[N, *shape]`."""
        layout = self.parts.read if self._has_whole_observation(call) else self.parts.policy_view
        rows = [self._to_rows(call, call.inputs[field.name]) for field in layout.fields]
        return read_fields(call, layout, rows, call.valid)

    def _has_whole_observation(self, call: Call) -> bool:
        return all(field.name in call.inputs for field in self._privileged_fields)

    def _read_extra_inputs(self, call: Call, fields: Mapping[str, Tensor]) -> dict[str, Nest]:
        """Return each of the head's extra inputs by name, checked, nested, and with `N` rows."""
        extra = {}
        for name, layout in self.extra_inputs.items():
            if any(extra_key(field) not in call.inputs for field in layout.fields):
                raise missing_extra(name)
            rows = [self._to_rows(call, call.inputs[extra_key(field)]) for field in layout.fields]
            values = list(read_fields(call, layout, rows, call.valid).values())
            if self._padding and name == "action":
                values = [
                    self._padding.cleared(call.ops, fields[AGENT_INPUT], field, x)
                    for field, x in zip(layout.fields, values, strict=True)
                ]
            extra[name] = layout.nest(values)
        return extra

    def _apply_masks(self, call: Call, outputs: Outputs, fields: dict[str, Tensor]) -> Outputs:
        """Mask the head's scores. An action must be allowed by the observation, by the caller and by the head."""
        ops = call.ops
        head = self.head
        if head is None:
            return outputs

        observed = None
        if self.mask_fields:
            columns = [
                ops.reshape(ops.cast(fields[field.name]), (-1, math.prod(field.shape)))
                for field in self.mask_fields
            ]
            observed = self.observed_mask.read(call, ops.concat(columns), self.mask_fields[0].name)
            observed = head.to_returned_mask(ops, observed)
        masks = []
        if self._padding:
            agent = fields[AGENT_INPUT]
            own_scores = self._padding.masked_scores(ops, agent, outputs[head.scores_key])
            outputs = {**outputs, head.scores_key: own_scores}
            if (own_choices := self._padding.mask(ops, agent)) is not None:
                masks.append(head.to_returned_mask(ops, own_choices))
        if "action_mask" in call.inputs:
            passed = head.mask.read(call, self._to_rows(call, call.inputs["action_mask"]), "action_mask")
            masks.append(head.to_returned_mask(ops, passed))
        if "action_mask" in outputs:
            masks.append(keep_or_fill(ops, outputs["action_mask"], call.valid, True))
        if observed is None and not masks:
            return outputs

        allowed = self.observed_mask.combine(ops, observed, masks)
        scores = ops.cast(outputs[head.scores_key])  # Under autocast its type may not hold `ops.lowest`.
        return {
            **outputs,
            head.scores_key: head.apply_mask(ops, scores, allowed),
            "action_mask": allowed.flags,
        }


def _finish_sequences(call: Call, outputs: Outputs) -> Outputs:
    """Give the outputs their `[B, T]` axes back, and add the next state.

    A wrong input that a graph could not refuse makes its step NaN, and also the later steps and the state.
    """
    ops = call.ops
    outputs = {key: ops.reshape(x, (*call.batch_shape, *x.shape[1:])) for key, x in outputs.items()}
    state = call.state
    if call.bad_rows:
        nan_by_step = ops.reshape(call.nan_in_bad_rows(), call.batch_shape)
        nan_by_sequence = ops.sum(nan_by_step, axis=1)
        state = _add_nan(state, nan_by_sequence)
        outputs = _add_nan(outputs, ops.cumsum(nan_by_step, axis=1))
    return {**outputs, "state": state}


def _add_nan(tensors: Outputs, nan_or_zero: Tensor) -> Outputs:
    """Add `nan_or_zero`, which has the leading axes, to each tensor but the boolean mask."""
    marked = dict(tensors)
    for key, x in tensors.items():
        if key != "action_mask":
            new_axes = [None] * (len(x.shape) - len(nan_or_zero.shape))
            marked[key] = x + nan_or_zero[(..., *new_axes)]
    return marked
