"""A spec and two spaces, resolved into everything that a backend needs to build and run the model."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.distributions.parts import DistributionPart, describe_part
from twinrl.core.errors import InputError, InputTypeError, SpecError, suggest
from twinrl.core.graph.action_distribution import ActionDistribution
from twinrl.core.graph.actions import Actions
from twinrl.core.graph.call import BoundLayers, Call
from twinrl.core.graph.declarations import Declarations
from twinrl.core.graph.encoder import build_written_encoder
from twinrl.core.graph.initializers import Initializer
from twinrl.core.graph.layer import build_written_stack
from twinrl.core.graph.primitives import Layers, Native
from twinrl.core.graph.scope import PartBuilders, Scope
from twinrl.core.learning.action_scale import ActionScale, is_continuous
from twinrl.core.model.forward_pass import ForwardPass, Outputs
from twinrl.core.model.inputs import (
    OUTPUT_ROWS,
    Inputs,
    gather_extra,
    gather_memory,
    gather_noise,
    gather_observation,
)
from twinrl.core.model.registries import built_in_names
from twinrl.core.model.spec import ModelSpec, SpecSource
from twinrl.core.ops import Array, Nest, Ops, Shape, Tensor, no_autograph
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.arguments import checked
from twinrl.core.specs.naming import SAVED_KEY, names_as_saved
from twinrl.core.specs.options import Count

_PART_BUILDERS = PartBuilders(stack=build_written_stack, encoder=build_written_encoder)


class Plan:
    """A model without its weights. It never changes and holds no tensors, so models on every backend share one.

    Attributes:
        spec: The spec, with every option that follows from the spaces filled in.
        built_in: The names that meant twinrl's own parts when it was made. Whatever stores it keeps them.
        observations: The layout of the observation's parts that the model reads.
        encoded: The layout of those that the encoder sees, before any preprocessor.
        critic_view: The layout of what a critic reads: `encoded`, and the privileged parts.
        actions: The layout of the action space.
        forward_pass: The built parts, and the forward pass over them.
        feature_size: The width of the features that reach the head.
        head: How the head's outputs become actions. None for a model that does not act.
        extra_inputs: The layout of each further argument that the head takes, by its name.
        primitives: The layers that a backend must build, by dotted name.
        parameters: Every weight of those layers, by canonical name.
        native: The names of the primitives that are a framework's own modules.
        noise: The random inputs of training mode, by name.
        state_shapes: The shape of each entry of the memory's state, without the batch axis.
        summary: The lines of the model's summary.
        prev_actions: How many previous actions the memory takes. Likewise `prev_rewards`.
        clips_actions: False if it takes them as they were drawn, and not as the environment got them.
    """

    def __init__(self, spec: SpecSource, observation_space: Space, action_space: Space) -> None:
        for name, space in (("observation_space", observation_space), ("action_space", action_space)):
            if not isinstance(space, spaces.Space):
                raise InputTypeError(
                    f"{name}: expected a Gymnasium space, got {type(space).__module__}.{type(space).__name__}."
                )
        written = ModelSpec.read(spec)
        declarations = Declarations(frozen=written.freeze)
        try:
            forward_pass = ForwardPass(
                Scope(declarations, _PART_BUILDERS), written, observation_space, action_space
            )
            declarations.check_size()
            declarations.check_frozen()
        except SpecError as error:
            is_file = not isinstance(spec, ModelSpec | Mapping)
            raise SpecError(f"{spec}: {error}" if is_file else str(error)) from None

        self.observation_space = observation_space
        self.action_space = action_space
        self.forward_pass = forward_pass
        self.spec = forward_pass.spec
        self.built_in = built_in_names()
        self.observations = forward_pass.parts.read
        self.encoded = forward_pass.parts.encoded
        self.critic_view = forward_pass.parts.critic_view
        self.actions = forward_pass.actions
        self.feature_size = forward_pass.towers.feature_size
        self.head = forward_pass.head
        self.extra_inputs = forward_pass.extra_inputs

        self.primitives = declarations.primitives
        self.noise = declarations.noise
        self.state_shapes = declarations.state
        self.summary = declarations.summary
        self.parameters = {
            primitive.names[key]: parameter
            for primitive in self.primitives.values()
            for key, parameter in primitive.parameters.items()
        }
        self.native = [name for name, primitive in self.primitives.items() if isinstance(primitive, Native)]

        self.has_memory = forward_pass.towers.has_memory
        self.prev_actions = forward_pass.towers.prev_actions
        self.prev_rewards = forward_pass.towers.prev_rewards
        self.clips_actions = forward_pass.towers.clips_actions

    def __deepcopy__(self, memo: dict[int, object]) -> "Plan":
        return self

    def remembered(self, drawn: Sequence[Array]) -> list[Array]:
        """Return each field of some actions as the memory takes it at the next step, in a fresh array."""
        return [
            np.array(
                field.clip_to_space(x) if self.clips_actions or field.dtype.kind != "f" else x, field.dtype
            )
            for field, x in zip(self.actions.fields, drawn, strict=True)
        ]

    def saved_spec(self) -> dict[str, Any]:
        """Return the entries in which a file keeps the spec: its values, and what its names mean."""
        with names_as_saved(self.built_in):
            return {"spec": self.spec.to_dict(), SAVED_KEY: self.built_in}

    def acting_head(self) -> Actions:
        """Return `head`, or raise an `InputError` for a model that has none."""
        if self.spec.head is None:
            raise InputError("this model has head: null, so it gives features and no actions.")
        if self.head is None:
            outputs = " and ".join(self.spec.head.output_names())
            raise InputError(f"this model's {self.spec.head.type} head gives {outputs}, and no actions.")
        return self.head

    @property
    def distributions(self) -> list[DistributionPart]:
        """The policy's distribution over each part of the action space."""
        return [describe_part(factor) for factor in self.acting_head().factors.factors]

    @property
    def continuous_actions(self) -> int:
        """How many components of the action can vary, if each of its parts is a `Box`; and else 0."""
        return int(np.sum(~ActionScale(self.actions).fixed)) if is_continuous(self.actions) else 0

    @checked
    def initial_weights(
        self, seed: Count | None = 0, dtype: str = "float32", but: Sequence[str] = ()
    ) -> dict[str, Array]:
        """Return every weight's initial value by canonical name. With `seed=None` they are fresh each time.

        Each weight has its own random stream, so that adding a layer leaves the others' values alone.
        Those named in `but` are left out, and cost no time.
        """
        entropy: Any = np.random.SeedSequence(seed).entropy
        weights = {}
        left_out = set(but)
        for name, parameter in self.parameters.items():
            if name in left_out:
                continue
            if isinstance(parameter.init, Initializer):
                rng = np.random.default_rng([entropy, zlib.crc32(name.encode())])
                value = parameter.init.draw(rng, parameter.shape)
            else:
                value = np.broadcast_to(parameter.init, parameter.shape)
            weights[name] = value.astype(dtype)
        return weights

    def draw_noise(self, rng: np.random.Generator, rows: int) -> dict[str, Array]:
        """Return the `noise` of one call in training mode. With memory, `rows` is batch times time."""
        noise = {}
        for name, entry in self.noise.items():
            sample = rng.standard_normal if entry.kind == "normal" else rng.random
            shape = (rows, *entry.shape) if entry.per_row else entry.shape
            noise[name] = sample(shape, np.float32)
        return noise

    def draw_action_noise(self, rng: np.random.Generator, batch_shape: Shape) -> Array:
        """Return the `noise` of one sample from the action distribution, `[*batch_shape, size]`."""
        return self.acting_head().factors.draw_noise(rng, batch_shape)

    @no_autograph
    def gather(
        self,
        ops: Ops,
        obs: Nest,
        *,
        action_mask: Nest | None = None,
        noise: np.random.Generator | Mapping[str, Tensor] | None = None,
        state: Mapping[str, Tensor] | None = None,
        episode_start: Tensor | None = None,
        lengths: Tensor | None = None,
        prev_action: Nest | None = None,
        prev_reward: Tensor | None = None,
        **extra: Nest,
    ) -> Inputs:
        """Return the arguments of a model's call as the flat dict that `forward` takes, with their shapes checked.

        `model/inputs.py` lists its keys and shapes.
        """
        memory_inputs = {
            "state": state,
            "episode_start": episode_start,
            "lengths": lengths,
            "prev_action": prev_action,
            "prev_reward": prev_reward,
        }
        _refuse_unknown(extra, ["action_mask", *memory_inputs, *self.extra_inputs])

        inputs, batch_shape = gather_observation(self, ops, obs)
        inputs |= gather_extra(self.extra_inputs, ops, batch_shape, extra)
        if action_mask is not None:
            inputs["action_mask"] = self.acting_head().mask.gather(ops, action_mask, batch_shape)
        if noise is not None:
            inputs |= gather_noise(self, ops, batch_shape, noise)
        if self.has_memory:
            inputs |= gather_memory(self, ops, batch_shape, memory_inputs)
            return inputs
        for name, value in memory_inputs.items():
            # An empty dict passes, since that is the initial state of a model with no memory.
            if value is not None and not (isinstance(value, Mapping) and not value):
                raise InputError(f"{name} was given, but this model has no memory.")
        return inputs

    @no_autograph
    def head_inputs(self, ops: Ops, inputs: Inputs, **given: Nest) -> Inputs:
        """Return the flat entries for the head's extra inputs, such as `action=`, to add to gathered `inputs`."""
        _refuse_unknown(given, list(self.extra_inputs))
        rows = inputs.get(OUTPUT_ROWS)
        batch_shape = self.forward_pass.batch_shape(ops, inputs) if rows is None else ops.shape(rows)
        return gather_extra(self.extra_inputs, ops, batch_shape, given)

    @no_autograph
    def forward(
        self,
        ops: Ops,
        layers: Layers,
        inputs: Inputs,
        training: bool = False,
        with_value: bool = True,
        exploring: bool = False,
    ) -> Outputs:
        """Return the model's outputs by name, each with the leading axes of `inputs`. With memory, also `state`.

        Args:
            ops: The backend's tensor operations.
            layers: The model's weights.
            inputs: What `gather` returned.
            training: Whether dropout, noisy layers and batch statistics apply.
            with_value: If false, an actor-critic skips its value.
            exploring: Whether noisy layers use the noise in `inputs` even in evaluation mode.
        """
        batch_shape = self.forward_pass.batch_shape(ops, inputs)
        call = Call(ops, layers, training, inputs, batch_shape, with_value=with_value, exploring=exploring)
        return self.forward_pass(call)

    def trace(self, ops: Ops, layers: Layers, inputs: Inputs, training: bool = False) -> dict[str, Tensor]:
        """Run the model, and return the output of each layer by name, in the order that they ran."""
        trace: dict[str, Tensor] = {}
        self.forward_pass(
            Call(ops, layers, training, inputs, self.forward_pass.batch_shape(ops, inputs), trace=trace)
        )
        return trace

    def observe(self, ops: Ops, layers: Layers, inputs: Inputs) -> None:
        """Let the preprocessors update their statistics in `layers` from the observations in `inputs`."""
        batch_shape = self.forward_pass.batch_shape(ops, inputs)
        call = Call(ops, layers, inputs=inputs, batch_shape=batch_shape, updating=True, finite=True)
        self.forward_pass.run_preprocessors(call)

    def check_finite(self, ops: Ops, inputs: Inputs) -> None:
        """Raise an `InputError` that names the first NaN or infinity that the model would read from `inputs`."""
        batch_shape = self.forward_pass.batch_shape(ops, inputs)
        no_weights = BoundLayers(ops, {})
        self.forward_pass.check_inputs(
            Call(ops, no_weights, inputs=inputs, batch_shape=batch_shape, finite=True)
        )

    @no_autograph
    def distribution(
        self, ops: Ops, layers: Layers, outputs: Mapping[str, Tensor], temperature: float = 1.0
    ) -> ActionDistribution:
        """Return the distribution that `outputs` stand for. For a Q head, the softmax at `temperature`."""
        with ops.on_device():
            return self.acting_head().distribution(ops, layers, outputs, temperature)


def _refuse_unknown(arguments: Iterable[str], known: list[str]) -> None:
    for name in arguments:
        if name not in known:
            raise InputTypeError(f"unknown argument {name!r}. {suggest(name, known)}")
