"""From an observation's fields to features: the policy's tower, and the value's if it has its own."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

import gymnasium

from twinrl.core.errors import SpecError
from twinrl.core.graph.call import Call
from twinrl.core.graph.encoder import Encoder, build_encoder, resolve_encoder
from twinrl.core.graph.memory import MEMORIES, Memory
from twinrl.core.graph.preprocessor import Preprocessor
from twinrl.core.graph.reading import keep_or_fill
from twinrl.core.graph.scope import Scope
from twinrl.core.graph.timeline import Timeline
from twinrl.core.memory.history import History
from twinrl.core.model.observations import ObservationParts, value_encoder
from twinrl.core.model.spec import ModelSpec, ValueTower
from twinrl.core.ops import Nest, Shape, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Path, Space
from twinrl.core.specs.places import at, within
from twinrl.core.specs.registry import check_built


class Preprocessing:
    """Picks a view out of the observation's fields, and runs preprocessors on it.

    A value tower that sees privileged parts has a second one, so that no preprocessor can carry those parts over
    to the policy, whatever it computes.

    Args:
        scope: The model's.
        steps: In the spec's order. None stands for one that does not apply to this view.
        view: The parts to preprocess.
        under: The keys under each preprocessor's place at which its weights are named.

    Attributes:
        space: The space of what it gives.
    """

    def __init__(
        self, scope: Scope, steps: Sequence[Preprocessor | None], view: Layout, under: Sequence[str] = ()
    ) -> None:
        self._view = view
        self._forwards = []
        self.space = view.space
        for index, step in enumerate(steps):
            if step is None:
                continue
            with at("preprocessors", index):
                built = step.build(scope.child("preprocessors", index, *under), self.space)
                forward, self.space = check_built(step, built, "the space of what it gives", _as_space)
            self._forwards.append(forward)

    def __call__(self, call: Call, fields: Mapping[str, Tensor]) -> Nest:
        """Return the view, nested as `space` is, from the observation's `fields` by name."""
        obs = self._view.nest([fields[field.name] for field in self._view.fields])
        for forward in self._forwards:
            obs = forward(call, obs)
        return obs


def _as_space(space: object) -> Space:
    if not isinstance(space, gymnasium.Space):
        raise TypeError
    return space


class Tower:
    """An encoder, and then perhaps a memory.

    Args:
        scope: The place under which `encoder` and `memory` are named.
        space: That of the preprocessed observation.
        encoder: Resolved for that space.
        memory: None if the tower has none.
        history: The previous actions and rewards that the memory takes. Two towers may share one.

    Attributes:
        feature_size: The width of what it gives.
    """

    def __init__(
        self, scope: Scope, space: Space, encoder: Encoder, memory: Memory | None, history: History
    ) -> None:
        self.history = history
        self.has_memory = memory is not None
        self.has_users_memory = memory is not None and not MEMORIES.is_builtin(type(memory))
        with at("encoder"):
            self._encode, self.feature_size = build_encoder(scope.child("encoder"), encoder, space)
        if memory is not None:
            with at("memory"):
                inputs = self.feature_size + history.width
                self._remember = memory.build_sequences(scope.child("memory"), inputs)
            self.feature_size = memory.size

    def __call__(
        self, call: Call, obs: Nest, previous: Sequence[Tensor], timeline: Timeline | None
    ) -> Tensor:
        """Return features `[N, feature_size]`. Those of a step that is padding are zeros.

        Args:
            call: The forward pass.
            obs: The preprocessed observation, each leaf `[N, ...]`.
            previous: What `history` gave.
            timeline: None if no tower of the model has a memory.
        """
        features = self._encode(call, obs)
        if timeline is None:
            return features
        ops = call.ops
        if self.has_memory:
            sequences = ops.reshape(features, (*call.batch_shape, features.shape[-1]))
            sequences = self._remember(call, ops.concat([sequences, *previous]), timeline)
            features = ops.reshape(sequences, (-1, sequences.shape[-1]))
        return keep_or_fill(ops, features, call.valid, 0.0)


class Towers:
    """Builds and runs a model's preprocessors and its one or two towers.

    Args:
        scope: The model's.
        spec: The model's, with its head resolved.
        parts: The observation, divided by its use.
        actions: The action space's fields.

    Attributes:
        spec: The spec, with the towers resolved too.
        feature_size: The width of the policy's features, and `value_feature_size` that of the value's.
        has_memory: Whether either tower has a memory, and `value_has_memory` whether a second tower does.
        has_users_memory: Whether either memory is not a built-in one.
        prev_actions: The most previous actions that a memory takes. Likewise `prev_rewards`.
        clips_actions: False if a memory takes them as they were drawn.
    """

    def __init__(self, scope: Scope, spec: ModelSpec, parts: ObservationParts, actions: Layout) -> None:
        has_value = spec.head is not None and spec.head.has_value()
        if spec.value_tower != "shared" and not has_value:
            subject = "separate" if spec.value_tower == "separate" else "a tower of its own"
            raise SpecError(
                f"value_tower: {subject} needs a head with a value: actor_critic, or a dueling Q head."
            )

        steps = [step.less_privileged(parts.is_privileged) for step in spec.preprocessors]
        history = History(scope.child("memory"), spec.memory, actions)
        self._privileged = parts.privileged
        with _explaining_absence(parts.privileged):
            self._preprocess = Preprocessing(scope, steps, parts.encoded)
            encoder = _policy_encoder(spec, self._preprocess.space, actions)
            self._policy = Tower(scope, self._preprocess.space, encoder, spec.memory, history)
        self.spec = spec.replace(encoder=encoder)

        self._value: Tower | None = None
        self._preprocess_for_value = self._preprocess
        if has_value and parts.critic_view is not parts.encoded:
            self._preprocess_for_value = Preprocessing(
                scope, spec.preprocessors, parts.critic_view, under=["value_tower"]
            )
        space = self._preprocess_for_value.space
        value_scope = scope.child("value_tower")
        if isinstance(spec.value_tower, ValueTower) or (has_value and parts.privileged):
            with at("value_tower"):
                own = _resolve_value_tower(spec, space)
                assert own.encoder is not None
                own_history = History(value_scope.child("memory"), own.memory, actions)
                self._value = Tower(value_scope, space, own.encoder, own.memory, own_history)
            self.spec = self.spec.replace(value_tower=own)
        elif spec.value_tower == "separate":
            self._value = Tower(value_scope, space, encoder, spec.memory, history)

        value = self._value or self._policy
        self.feature_size = self._policy.feature_size
        self.value_feature_size = value.feature_size
        self.value_has_memory = self._value is not None and value.has_memory
        self.has_memory = self._policy.has_memory or value.has_memory
        self.has_users_memory = self._policy.has_users_memory or value.has_users_memory
        self.clips_actions = history.clips_actions and value.history.clips_actions
        self.prev_actions = max(history.prev_actions, value.history.prev_actions)
        self.prev_rewards = max(history.prev_rewards, value.history.prev_rewards)

    def __call__(
        self, call: Call, fields: Mapping[str, Tensor], timeline: Timeline | None, with_value: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the policy's features and the value's, each `[N, size]`.

        Args:
            call: The forward pass.
            fields: The observation's, by name.
            timeline: None if the model has no memory.
            with_value: If false, a second tower does not run. Its features are then NaN, so that nothing can
                come to rely on them unseen.
        """
        obs = self._preprocess(call, fields)
        previous = [] if timeline is None else self._policy.history(call, timeline)
        features = self._policy(call, obs, previous, timeline)
        if self._value is None:
            return features, features
        if not with_value:
            rows = call.ops.shape(features)[0]
            return features, call.ops.zeros((rows, self.value_feature_size)) + math.nan

        if self._preprocess_for_value is not self._preprocess:
            obs = self._preprocess_for_value(call, fields)
        if timeline is not None and self._value.history is not self._policy.history:
            previous = self._value.history(call, timeline)
        return features, self._value(call, obs, previous, timeline)

    def try_out(self, call: Call, fields: Mapping[str, Tensor], timeline: Timeline | None) -> None:
        """Run both towers on made-up inputs, for the errors that only show when a piece runs."""
        with _explaining_absence(self._privileged):
            self(call, fields, timeline, with_value=True)

    def run_preprocessors(self, call: Call, fields: Mapping[str, Tensor]) -> None:
        """Run the preprocessors alone, for the sake of their statistics."""
        self._preprocess(call, fields)
        if self._preprocess_for_value is not self._preprocess:
            self._preprocess_for_value(call, fields)

    def check_history(self, call: Call, timeline: Timeline, with_value: bool) -> None:
        """Read the previous actions and rewards that the memories take, and refuse any wrong value."""
        self._policy.history(call, timeline)
        if with_value and self._value is not None and self._value.history is not self._policy.history:
            self._value.history(call, timeline)


def policy_state(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Return the entries of a model's state that belong to the policy's tower."""
    return {key: shape for key, shape in shapes.items() if within(key, "memory")}


def _policy_encoder(spec: ModelSpec, space: Space, actions: Layout) -> Encoder:
    encoder = spec.encoder
    head = spec.head
    score_count = None if head is None else head.scores_from_encoder(actions)
    with at("encoder"):
        if encoder is not None and score_count:
            encoder = encoder.with_output_size(score_count)
        return resolve_encoder(encoder, space, inner=head is not None and head.wants_bare_encoder())


def _resolve_value_tower(spec: ModelSpec, space: Space) -> ValueTower:
    """Return the value's tower with nothing left out."""
    memory = spec.memory
    if isinstance(spec.value_tower, ValueTower) and "memory" in spec.value_tower.model_fields_set:
        memory = spec.value_tower.memory
    with at("encoder"):
        return ValueTower(encoder=resolve_encoder(value_encoder(spec), space), memory=memory)


@contextlib.contextmanager
def _explaining_absence(privileged: Sequence[Path]) -> Iterator[None]:
    """Say why a part is missing, if one of the policy's pieces has looked for a privileged one."""
    try:
        yield
    except (SpecError, KeyError) as error:
        for path in privileged:
            if repr(str(path[-1])) in str(error) or f"inputs.{path[-1]}:" in str(error):
                cause = error if isinstance(error, SpecError) else f"privileged: a piece looks for {error}."
                raise SpecError(
                    f"{cause} {tree.dotted('obs', path)} is privileged, so the policy's preprocessors and "
                    "encoder do not see it. Only value_tower.encoder may read it."
                ) from None
        raise
