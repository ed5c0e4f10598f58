"""The forward pass: read the inputs, preprocess, encode, remember, run the head, and mask."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import gymnasium

from twinrl.core.errors import SpecError
from twinrl.core.graph.actions import Actions
from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.encoder import Encoder, build_encoder, resolve_encoder
from twinrl.core.graph.head import HEADS, Head, HeadContext, HeadForward, HeadInputs
from twinrl.core.graph.memory import MemoryForward
from twinrl.core.graph.primitives import Layers
from twinrl.core.graph.reading import keep_or_fill, read_fields
from twinrl.core.graph.scope import Scope
from twinrl.core.graph.timeline import Timeline
from twinrl.core.heads.building import build_head, plan_actions, plan_extra_inputs
from twinrl.core.memory.history import History
from twinrl.core.model.inputs import extra_key, missing_extra
from twinrl.core.model.observations import check_mask, split_observation, warn_of_unused_mask
from twinrl.core.model.sequences import read_state, read_timeline
from twinrl.core.model.spec import ModelSpec
from twinrl.core.ops import BatchShape, Nest, Ops, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.places import at
from twinrl.core.specs.registry import check_built

Outputs: TypeAlias = dict[str, Tensor]
_TRIAL_ROWS = 7
"""How many rows a head is tried on. Few axes have this size by chance."""


class Tower(NamedTuple):
    """A path from the preprocessed observation to features: an encoder, then a memory if the model has one."""

    encoder: Forward
    memory: MemoryForward | None
    feature_size: int


class ForwardPass:
    """Builds the parts of a spec, and runs them.

    Every part but the memory sees batch and time merged into one axis of `N` rows.

    Attributes:
        spec: The spec, with every option that follows from the spaces filled in.
        observations: The parts of the observation that the model reads.
        encoded: Those of them that the encoder sees, before any preprocessor.
        mask_fields: Those of them that hold the action mask.
        actions: The action space's fields.
        feature_size: The width of the features that reach the head.
        head: How the head's outputs become actions. None for a model that does not act.
        extra_inputs: The layout of each further argument that the head takes, by its name.
    """

    def __init__(self, scope: Scope, spec: ModelSpec, observation_space: Space, action_space: Space) -> None:
        tree.check_depth(action_space)
        self.actions = Layout(action_space, "action")
        if not self.actions.fields:
            raise SpecError("the action space has no leaves.")
        self.observations, self.encoded, self.mask_fields = split_observation(
            spec, observation_space, self.actions
        )
        self.critic_view = self.encoded
        self.has_memory = spec.memory is not None
        self.prev_actions = 0 if spec.memory is None else spec.memory.prev_actions
        self.prev_rewards = 0 if spec.memory is None else spec.memory.prev_rewards
        self._state_shapes = scope.declarations.state

        self._preprocessors, encoder_space = _build_preprocessors(scope, spec, self.encoded.space)
        with at("head"):
            head = None if spec.head is None else spec.head.resolve(self.observations.space, self.actions)
        encoder = self._resolve_encoder(spec.encoder, head, encoder_space)
        self.spec = spec.replace(encoder=encoder, head=head)

        has_value_tower = spec.value_tower == "separate"
        if has_value_tower and not (head is not None and head.has_value()):
            raise SpecError(
                "value_tower: separate needs a head with a value: actor_critic, or a dueling Q head."
            )
        self._history = None
        if spec.memory is not None:
            self._history = History(scope.child("memory"), spec.memory, self.actions)
        self._tower = self._build_tower(scope, encoder, encoder_space)
        self._value_tower = None
        if has_value_tower:
            self._value_tower = self._build_tower(scope.child("value_tower"), encoder, encoder_space)
        self.feature_size = self._tower.feature_size
        self._value_feature_size = (self._value_tower or self._tower).feature_size

        self.head: Actions | None = None
        self.extra_inputs: dict[str, Layout] = {}
        self._head_forward: HeadForward | None = None
        if head is not None:
            with at("head"):
                self._build_head(scope.child("head"), head)

        if spec.mask_key is not None:
            rule = None if self.head is None else self.head.mask
            check_mask(self.observations, spec.mask_key, self.mask_fields, rule)
        elif self.head is not None and "mask_key" not in spec.model_fields_set:
            warn_of_unused_mask(self.encoded, self.head.mask)

        # Acting cannot skip a value tower that has a state to carry, nor one that feeds the Q-values.
        self._always_needs_value = self.has_memory or (self.head is not None and self.head.are_q_values)

    def _resolve_encoder(self, encoder: Encoder | None, head: Head | None, space: Space) -> Encoder:
        score_count = None if head is None else head.scores_from_encoder(self.actions)
        with at("encoder"):
            if encoder is not None and score_count:
                encoder = encoder.with_output_size(score_count)
            return resolve_encoder(encoder, space, inner=head is not None and head.wants_bare_encoder())

    def _build_head(self, scope: Scope, head: Head) -> None:
        self.head = plan_actions(scope, head, self.actions)
        self.extra_inputs = plan_extra_inputs(head, self.actions)
        context = HeadContext(
            feature_size=self.feature_size,
            value_feature_size=self._value_feature_size,
            observation_space=self.observations.space,
            action_space=self.actions.space,
            actions=self.head,
            has_memory=self.has_memory,
        )
        self._head_forward = build_head(scope, head, context)

    def _build_tower(self, scope: Scope, encoder: Encoder, space: Space) -> Tower:
        with at("encoder"):
            encoder_forward, size = build_encoder(scope.child("encoder"), encoder, space)
        memory = self.spec.memory
        if memory is None or self._history is None:
            return Tower(encoder_forward, None, size)
        with at("memory"):
            memory_forward = memory.build(scope.child("memory"), size + self._history.width)
        return Tower(encoder_forward, memory_forward, memory.size)

    def batch_shape(self, ops: Ops, inputs: Mapping[str, Tensor]) -> BatchShape:
        """Return the leading axes of `inputs`: `(B,)`, or with memory `(B, T)`. A call is made with these."""
        shape = ops.shape(inputs[self.observations.fields[0].name])
        return shape[:2] if self.has_memory else shape[:1]

    def __call__(self, call: Call) -> Outputs:
        """Return the model's outputs by name, each with the call's leading axes. With memory, also `state`."""
        timeline = None
        if self.has_memory:
            call, timeline = self._start_sequences(call)
        fields = self._read_observation(call)
        obs = self._preprocess(call, fields)
        history = [] if timeline is None else self._read_history(call, timeline)

        features = _run_tower(call, self._tower, obs, history, timeline)
        value_features = features
        if self._value_tower is not None and (call.with_value or self._always_needs_value):
            value_features = _run_tower(call, self._value_tower, obs, history, timeline)

        if self._head_forward is None:
            outputs = {"features": features}
        else:
            raw_obs = self.observations.nest(list(fields.values()))
            head_inputs = HeadInputs(features, value_features, raw_obs, self._read_extra_inputs(call))
            outputs = self._apply_masks(call, self._head_forward(call, head_inputs), fields)

        if timeline is not None:
            return _finish_sequences(call, outputs)
        if call.bad_rows:
            return _add_nan(outputs, call.nan_in_bad_rows())
        return outputs

    def run_preprocessors(self, call: Call) -> None:
        """Run the preprocessors alone on the call's observations, for the sake of their statistics."""
        if self.has_memory:
            call, _ = self._start_sequences(call)
        self._preprocess(call, self._read_observation(call))

    def check_inputs(self, call: Call) -> None:
        """Read every input but the mask and the noise, and refuse any wrong value. No layer runs."""
        timeline = None
        if self.has_memory:
            call, timeline = self._start_sequences(call)
        self._read_observation(call)
        self._read_extra_inputs(call)
        if timeline is not None:
            self._read_history(call, timeline)

    def check_head(self, ops: Ops, layers: Layers) -> None:
        """Run a user's own head once, so that it is held to its outputs before anything relies on them."""
        head = self.spec.head
        if head is None or self._head_forward is None or head.branches()[0].type in HEADS.builtin:
            return
        # Every row counts as padding, so that no value is refused, and each is replaced by a harmless one.
        call = Call(ops, layers, batch_shape=(_TRIAL_ROWS,), valid=ops.zeros((_TRIAL_ROWS,), "bool"))

        def made_up(layout: Layout) -> Nest:
            zeros = [ops.zeros((_TRIAL_ROWS, *field.shape)) for field in layout.fields]
            return layout.nest(list(read_fields(call, layout, zeros, call.valid).values()))

        inputs = HeadInputs(
            features=ops.zeros((_TRIAL_ROWS, self.feature_size)),
            value_features=ops.zeros((_TRIAL_ROWS, self._value_feature_size)),
            obs=made_up(self.observations),
            extra={name: made_up(layout) for name, layout in self.extra_inputs.items()},
        )
        self._head_forward(call, inputs)

    def _start_sequences(self, call: Call) -> tuple[Call, Timeline]:
        """Read the timeline and the state. The returned call knows which rows are padding."""
        timeline = read_timeline(call)
        if timeline.valid is not None:
            call = call.with_rows(call.batch_shape, call.ops.reshape(timeline.valid, (-1,)))
        call.state.update(read_state(call, self._state_shapes))
        return call, timeline

    def _to_rows(self, call: Call, x: Tensor) -> Tensor:
        return call.ops.reshape(x, (-1, *x.shape[2:])) if self.has_memory else x

    def _read_observation(self, call: Call) -> dict[str, Tensor]:
        """Return each field of the observation by name, checked, as `[N, *shape]`."""
        rows = [self._to_rows(call, call.inputs[field.name]) for field in self.observations.fields]
        return read_fields(call, self.observations, rows, call.valid)

    def _read_extra_inputs(self, call: Call) -> dict[str, Nest]:
        """Return each of the head's extra inputs by name, checked, nested, and with `N` rows."""
        extra = {}
        for name, layout in self.extra_inputs.items():
            if any(extra_key(field) not in call.inputs for field in layout.fields):
                raise missing_extra(name)
            rows = [self._to_rows(call, call.inputs[extra_key(field)]) for field in layout.fields]
            extra[name] = layout.nest(list(read_fields(call, layout, rows, call.valid).values()))
        return extra

    def _preprocess(self, call: Call, fields: dict[str, Tensor]) -> Nest:
        obs = self.encoded.nest([fields[field.name] for field in self.encoded.fields])
        for preprocessor in self._preprocessors:
            obs = preprocessor(call, obs)
        return obs

    def _read_history(self, call: Call, timeline: Timeline) -> list[Tensor]:
        return [] if self._history is None else self._history(call, timeline)

    def _apply_masks(self, call: Call, outputs: Outputs, fields: dict[str, Tensor]) -> Outputs:
        """Mask the head's scores. An action must be allowed by the observation, by the caller and by the head."""
        ops = call.ops
        head = self.head
        if head is None:
            return outputs

        masks = []
        if self.mask_fields:
            columns = [
                ops.reshape(ops.cast(fields[field.name]), (-1, math.prod(field.shape)))
                for field in self.mask_fields
            ]
            observed = head.mask.read(call, ops.concat(columns), self.mask_fields[0].name)
            masks.append(head.to_returned_mask(ops, observed))
        if "action_mask" in call.inputs:
            passed = head.mask.read(call, self._to_rows(call, call.inputs["action_mask"]), "action_mask")
            masks.append(head.to_returned_mask(ops, passed))
        if "action_mask" in outputs:
            masks.append(keep_or_fill(ops, outputs["action_mask"], call.valid, True))
        if not masks:
            return outputs

        mask = masks[0]
        for other in masks[1:]:
            mask = mask & other
        scores = ops.cast(outputs[head.scores_key])  # Under autocast its type may not hold `ops.lowest`.
        return {**outputs, head.scores_key: head.apply_mask(ops, scores, mask), "action_mask": mask}


def _build_preprocessors(scope: Scope, spec: ModelSpec, space: Space) -> tuple[list[Forward], Space]:
    """Return the built preprocessors, and the space of what the last one gives."""
    forwards = []
    for index, preprocessor in enumerate(spec.preprocessors):
        with at("preprocessors", index):
            built = preprocessor.build(scope.child("preprocessors", index), space)
            forward, space = check_built(preprocessor, built, "the space of what it gives", _as_space)
        forwards.append(forward)
    return forwards, space


def _as_space(space: object) -> Space:
    if not isinstance(space, gymnasium.Space):
        raise TypeError
    return space


def _run_tower(
    call: Call, tower: Tower, obs: Nest, history: list[Tensor], timeline: Timeline | None
) -> Tensor:
    """Return features `[N, feature_size]`. Those of a step that is padding are zeros."""
    features = tower.encoder(call, obs)
    if tower.memory is None or timeline is None:
        return features
    ops = call.ops
    sequences = ops.reshape(features, (*call.batch_shape, features.shape[-1]))
    sequences = tower.memory(call, ops.concat([sequences, *history]), timeline)
    features = ops.reshape(sequences, (-1, sequences.shape[-1]))
    return keep_or_fill(ops, features, call.valid, 0.0)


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
