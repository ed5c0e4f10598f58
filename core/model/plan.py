"""A spec and two spaces, resolved into everything that a backend needs to build and run the model."""

import functools
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.distributions.product import Product
from twinrl.core.errors import InputError, InputTypeError, SpecError, suggest
from twinrl.core.graph.call import BoundLayers, Call, Layers
from twinrl.core.graph.primitives import Native
from twinrl.core.graph.scope import Scope, Tables, initial_value
from twinrl.core.heads.actions import Actions
from twinrl.core.model import inputs as gathering
from twinrl.core.model.forward_pass import ForwardPass
from twinrl.core.model.inputs import Inputs
from twinrl.core.model.spec import ModelSpec, SpecSource
from twinrl.core.ops import Array, Ops, Shape, Tensor, no_autograph
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.arguments import checked
from twinrl.core.specs.options import Count
from twinrl.core.specs.places import within


class Plan:
    """Immutable, and free of tensors: models on every backend can share one."""

    def __init__(self, spec: SpecSource, observation_space: Space, action_space: Space) -> None:
        for name, space in (("observation_space", observation_space), ("action_space", action_space)):
            if not isinstance(space, spaces.Space):
                raise InputTypeError(
                    f"{name}: expected a Gymnasium space, got {type(space).__module__}.{type(space).__name__}."
                )
        given = ModelSpec.read(spec)
        tables = Tables(given.freeze)
        try:
            self.network = ForwardPass(Scope(tables), given, observation_space, action_space)
            Scope(tables).check_size()
            _check_frozen(tables)
        except SpecError as error:
            named = not isinstance(spec, ModelSpec | Mapping)
            raise SpecError(f"{spec}: {error}" if named else str(error)) from None
        self.observation_space, self.action_space = observation_space, action_space
        self.spec = self.network.spec
        self.observations, self.actions = self.network.observations, self.network.actions
        self.encoded = self.network.encoded
        """The layout of the observation's parts that the encoder sees, before any preprocessor."""
        self.feature_size = self.network.features
        self.head: Actions | None = self.network.head
        self.primitives, self.noise = tables.primitives, tables.noise
        self.state_shapes, self.rows = tables.state, tables.rows
        self.parameters = {
            primitive.names[key]: parameter
            for primitive in self.primitives.values()
            for key, parameter in primitive.parameters.items()
        }
        self.native = [name for name, primitive in self.primitives.items() if isinstance(primitive, Native)]
        memory = self.spec.memory
        self.has_memory = memory is not None
        self.prev_actions, self.prev_rewards = (
            (memory.prev_actions, memory.prev_rewards) if memory else (0, 0)
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Plan":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.spec, self.observation_space, self.action_space)

    @checked
    def initial_weights(self, seed: Count | None = 0, dtype: str = "float32") -> dict[str, Array]:
        """Each weight has its own stream, so that adding a layer leaves the others' initial values alone."""
        entropy: Any = np.random.SeedSequence(seed).entropy
        return {
            name: initial_value(
                parameter, functools.partial(np.random.default_rng, [entropy, zlib.crc32(name.encode())])
            ).astype(dtype)
            for name, parameter in self.parameters.items()
        }

    def draw_noise(self, rng: np.random.Generator, rows: int) -> dict[str, Array]:
        """The `noise` of one call in training mode. With memory, `rows` is batch times time."""
        drawn = {}
        for name, entry in self.noise.items():
            law = rng.standard_normal if entry.kind == "normal" else rng.random
            drawn[name] = law((rows, *entry.shape) if entry.per_row else entry.shape, np.float32)
        return drawn

    def draw_action_noise(self, rng: np.random.Generator, batch_shape: Shape) -> Array:
        """The `noise` of one sample from the distribution, `[*lead, size]`."""
        return self.acting_head().factors.draw_noise(rng, batch_shape)

    def observe(self, ops: Ops, layers: Layers, inputs: Inputs) -> None:
        """Let the preprocessors update their statistics in `layers` from the observations in `inputs`."""
        self.network.observe(Call(ops, layers, inputs=inputs))

    def check_finite(self, ops: Ops, inputs: Inputs) -> None:
        """Raise an `InputError` that names the first NaN or infinity that the model would read from `inputs`."""
        call = Call(ops, BoundLayers(ops, {}), inputs=inputs)
        call.finite = True
        time = self.network.read(call)[2]
        if time is not None:
            self.network.read_history(call, time)

    def trace(self, ops: Ops, layers: Layers, inputs: Inputs, training: bool = False) -> dict[str, Tensor]:
        """Run the model, and return the output of each layer by name, in the order that they ran."""
        call = Call(ops, layers, training, inputs)
        call.trace = {}
        self.network(call)
        return call.trace

    def acting_head(self) -> Actions:
        if self.head is None:
            raise InputError("this model has head: null, so it gives features and no actions.")
        return self.head

    @no_autograph
    def gather(
        self,
        ops: Ops,
        obs: Any,
        *,
        action_mask: Any = None,
        noise: Any = None,
        state: Any = None,
        episode_start: Any = None,
        lengths: Any = None,
        prev_action: Any = None,
        prev_reward: Any = None,
        **unknown: Any,
    ) -> Inputs:
        """The arguments of a call as the flat dict that `forward` takes; `inputs.py` lists its keys."""
        for name in unknown:
            known = ("action_mask", "state", "episode_start", "lengths", "prev_action", "prev_reward")
            raise InputTypeError(f"unknown argument {name!r}. {suggest(name, known)}")
        inputs, batch_shape = gathering.gather_observation(self, ops, obs)
        if action_mask is not None:
            inputs["action_mask"] = self.acting_head().mask.gather(ops, action_mask, batch_shape)
        if noise is not None:
            inputs |= gathering.gather_noise(self, ops, batch_shape, noise)
        timed = {
            "state": state,
            "episode_start": episode_start,
            "lengths": lengths,
            "prev_action": prev_action,
            "prev_reward": prev_reward,
        }
        if self.has_memory:
            inputs |= gathering.gather_memory(self, ops, batch_shape, timed)
        elif used := [
            name
            for name, value in timed.items()
            if value is not None and not (isinstance(value, Mapping) and not value)
        ]:
            raise InputError(f"{used[0]} was given, but this model has no memory.")
        return inputs

    @no_autograph
    def forward(
        self,
        ops: Ops,
        layers: Layers,
        inputs: Inputs,
        training: bool = False,
        with_value: bool = True,
        exploring: bool = False,
    ) -> dict[str, Any]:
        """The model's outputs. Without `with_value`, an actor-critic that has no memory skips its value."""
        call = Call(ops, layers, training, inputs)
        call.with_value, call.exploring = with_value, exploring
        return self.network(call)

    @no_autograph
    def distribution(
        self, ops: Ops, layers: Layers, outputs: Mapping[str, Tensor], temperature: float = 1.0
    ) -> Product:
        """For a Q head, the softmax of its Q-values at `temperature`."""
        with ops.on_device():
            return self.acting_head().distribution(Call(ops, layers), outputs, temperature)


def _check_frozen(tables: Tables) -> None:
    for part in tables.frozen:
        if not any(within(name, part) for name in tables.primitives):
            known = {
                ".".join(primitive.path[:end])
                for primitive in tables.primitives.values()
                for end in range(1, len(primitive.path) + 1)
            }
            tops = {name for name in known if "." not in name or "." in part}
            raise SpecError(f"freeze: no layer with weights is at {part!r}. {suggest(part, tops)}")
