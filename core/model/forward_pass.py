"""The whole forward pass: read, preprocess, encode, remember, score, mask."""

import math
from typing import Any

import gymnasium

from twinrl.core.errors import SpecError
from twinrl.core.graph.call import Call
from twinrl.core.graph.encoder import build_encoder, resolve_encoder
from twinrl.core.graph.head import Site, Trunk
from twinrl.core.graph.reading import masked_fill, read_fields
from twinrl.core.graph.scope import Scope
from twinrl.core.graph.timeline import Timeline
from twinrl.core.memory.history import History
from twinrl.core.model.observations import check_mask, split_observation, warn_of_unused_mask
from twinrl.core.model.spec import ModelSpec
from twinrl.core.ops import Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.places import at
from twinrl.core.specs.registry import check_built


class ForwardPass:
    """Builds the parts of a spec in `scope`, and runs them. Between the parts, batch and time are one axis."""

    def __init__(self, scope: Scope, spec: ModelSpec, observation_space: Space, action_space: Space) -> None:
        list(tree.leaves(action_space))
        self.actions = Layout(action_space, "action")
        if not self.actions.fields:
            raise SpecError("the action space has no leaves.")
        self.observations, self.encoded, self.mask_fields = split_observation(
            spec, observation_space, self.actions
        )
        space, self._preprocessors = self.encoded.space, []
        for index, preprocessor in enumerate(spec.preprocessors):
            with at("preprocessors", index):
                built = preprocessor.build(scope.child("preprocessors", index), space)
                step, space = check_built(preprocessor, built, "the space of what it gives", _as_space)
            self._preprocessors.append(step)
        with at("head"):
            head = None if spec.head is None else spec.head.resolve(self.observations.space, self.actions)
        scores = head and head.direct_scores(self.actions)
        with at("encoder"):
            encoder = resolve_encoder(
                spec.encoder.sized(scores) if spec.encoder and scores else spec.encoder, space
            )
        self.spec = spec = spec.replace(encoder=encoder, head=head)
        self.features = features = self._build_towers(scope, space)
        self.head, self._score = None, None
        if head is not None:
            with at("head"):
                self.head = head.plan_actions(scope.child("head"), self.actions)
                site = Site(features, self.observations.space, self.head, spec.memory is not None)
                self._score = head.build(scope.child("head"), site)
        if spec.mask_key is not None:
            rule = None if self.head is None else self.head.mask
            check_mask(self.observations, spec.mask_key, self.mask_fields, rule)
        elif self.head is not None and "mask_key" not in spec.model_fields_set:
            warn_of_unused_mask(self.encoded, self.head.mask)
        self._state_shapes, self._has_memory = scope.tables.state, spec.memory is not None
        self._value_steers = self._has_memory or (self.head is not None and self.head.are_q_values)

    def _build_towers(self, scope: Scope, space: Space) -> int:
        spec, places = self.spec, [scope]
        if spec.value_tower == "separate":
            if spec.head is None or not spec.head.has_value():
                raise SpecError(
                    "value_tower: separate needs a head with a value: actor_critic, or a dueling Q head."
                )
            places.append(scope.child("value_tower"))
        self._history = (
            None if spec.memory is None else History(scope.child("memory"), spec.memory, self.actions.width)
        )
        self._towers = []
        for place in places:
            with at("encoder"):
                assert spec.encoder is not None
                encode, size = build_encoder(place.child("encoder"), spec.encoder, space)
            remember = None
            if spec.memory is not None and self._history is not None:
                with at("memory"):
                    remember = spec.memory.build(place.child("memory"), size + self._history.width)
                size = spec.memory.size
            self._towers.append((encode, remember))
        return size

    def __call__(self, call: Call) -> dict[str, Any]:
        ops = call.ops
        obs, values, time = self.read(call)
        seen = self.preprocess(call, values)
        history = [] if time is None else self.read_history(call, time)
        features = []
        for encode, remember in self._towers if call.with_value or self._value_steers else self._towers[:1]:
            x = encode(call, seen)
            if remember is not None and time is not None:
                x = remember(
                    call, ops.concat([ops.reshape(x, (*call.batch_shape, x.shape[-1])), *history]), time
                )
                x = masked_fill(ops, ops.reshape(x, (-1, x.shape[-1])), call.valid, 0.0)
            features.append(x)
        if self._score is None:
            outputs = {"features": features[0]}
        else:
            outputs = self._masked(call, self._score(call, Trunk(features[0], features[-1], obs)), values)
        if time is not None:
            outputs = {key: ops.reshape(x, (*call.batch_shape, *x.shape[1:])) for key, x in outputs.items()}
        if call.faults:
            outputs = _poisoned(call, outputs, time)
        return outputs if time is None else {**outputs, "state": call.state}

    def _rows(self, call: Call, x: Tensor) -> Tensor:
        return call.ops.reshape(x, (-1, *x.shape[2:])) if self._has_memory else x

    def read(self, call: Call) -> tuple[Any, dict[str, Tensor], Timeline | None]:
        """The checked observation as rows, nested and by field name; and the timeline if there is memory."""
        layout = self.observations
        given = [call.inputs[field.name] for field in layout.fields]
        call.batch_shape = call.ops.shape(given[0])[: 1 + self._has_memory]
        time = self._read_time(call) if self._has_memory else None
        values = read_fields(call, layout, [self._rows(call, x) for x in given], call.valid)
        return (
            layout.nest(values),
            {field.name: x for field, x in zip(layout.fields, values, strict=True)},
            time,
        )

    def preprocess(self, call: Call, values: dict[str, Tensor]) -> Any:
        obs = self.encoded.nest([values[field.name] for field in self.encoded.fields])
        for step in self._preprocessors:
            obs = step(call, obs)
        return obs

    def observe(self, call: Call) -> None:
        """Let the preprocessors update their statistics from the call's observations."""
        call.updating = call.finite = True
        self.preprocess(call, self.read(call)[1])

    def _read_time(self, call: Call) -> Timeline:
        ops, inputs = call.ops, call.inputs
        start, lengths = inputs.get("episode_start"), inputs.get("lengths")
        if lengths is not None:
            steps = ops.asarray(call.batch_shape[1], "int")
            bad = (ops.cast(lengths, "int") < 0) | (ops.cast(lengths, "int") > steps)
            bad = bad | (ops.floor(lengths) != lengths) if "float" in str(lengths.dtype) else bad
            flags, given = (ops.broadcast_to(x[:, None], call.batch_shape) for x in (bad, lengths))
            call.refuse(flags, given, "lengths", "a whole number from 0 to the length of the time axis")
            lengths = ops.where(bad, steps, ops.cast(lengths, "int"))
        time = Timeline(ops, call.batch_shape, None if start is None else ops.cast(start, "bool"), lengths)
        call.valid = None if time.valid is None else ops.reshape(time.valid, (-1,))
        for key, shape in self._state_shapes.items():
            given = inputs.get(f"state.{key}")
            call.state[key] = ops.zeros((time.batch, *shape)) if given is None else ops.cast(given)
            if call.finite:
                batch_shape, call.batch_shape = call.batch_shape, call.batch_shape[:1]
                call.refuse_unless_finite(call.state[key], f"state[{key!r}]")
                call.batch_shape = batch_shape
        return time

    def read_history(self, call: Call, time: Timeline) -> list[Tensor]:
        history, ops = self._history, call.ops
        if history is None or not history.width:
            return []
        known, latest = history.known(call, time), {}
        for name, _, _ in history.parts:
            if name == "actions":
                given = [self._rows(call, call.inputs[field.name]) for field in self.actions.fields]
                x = self.actions.encode(ops, self.actions.nest(read_fields(call, self.actions, given, known)))
            else:
                x = ops.reshape(ops.cast(call.inputs["prev_reward"]), (-1, 1))
            x = masked_fill(ops, x, known, 0.0)
            if call.finite:
                call.refuse_unless_finite(x, "prev_reward")
            latest[name] = ops.reshape(x, (*call.batch_shape, x.shape[-1]))
        return history(call, latest, time)

    def _masked(self, call: Call, outputs: dict[str, Tensor], values: dict[str, Tensor]) -> dict[str, Tensor]:
        """A mask in the observation, one in the call and the end of a list of candidates all apply."""
        ops, head, masks = call.ops, self.head, []
        assert head is not None
        if self.mask_fields:
            flags = [
                ops.reshape(ops.cast(values[f.name]), (-1, math.prod(f.shape))) for f in self.mask_fields
            ]
            masks.append(
                head.widen_mask(ops, head.mask.read(call, ops.concat(flags), self.mask_fields[0].name))
            )
        if "action_mask" in call.inputs:
            given = self._rows(call, call.inputs["action_mask"])
            masks.append(head.widen_mask(ops, head.mask.read(call, given, "action_mask")))
        if "action_mask" in outputs:
            masks.append(masked_fill(ops, outputs["action_mask"], call.valid, True))
        if not masks:
            return outputs
        mask = masks[0]
        for other in masks[1:]:
            mask = mask & other
        scores = ops.cast(outputs[head.key])  # Under autocast its type may not hold `ops.lowest`.
        return {**outputs, head.key: head.apply_mask(ops, scores, mask), "action_mask": mask}


def _as_space(space: Any) -> Space:
    if not isinstance(space, gymnasium.Space):
        raise TypeError
    return space


def _poisoned(call: Call, outputs: dict[str, Tensor], time: Timeline | None) -> dict[str, Tensor]:
    """NaN in every row that held a wrong value; with memory, in its later steps and its state too."""
    ops, poison = call.ops, call.poison()

    def spoil(x: Tensor, where: Tensor) -> Tensor:
        return x + where[(..., *[None] * (len(x.shape) - len(where.shape)))]

    if time is not None:
        poison = ops.reshape(poison, call.batch_shape)
        call.state = {key: spoil(x, ops.sum(poison, 1)) for key, x in call.state.items()}
        poison = ops.cumsum(poison, 1)
    return {key: x if key == "action_mask" else spoil(x, poison) for key, x in outputs.items()}
