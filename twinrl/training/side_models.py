"""Plans for models that only serve a run's learning, such as critics and curiosity's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import SpecError
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.encoder import Encoder, EncoderSpec
from twinrl.core.graph.preprocessor import Preprocessor, PreprocessorSpec
from twinrl.core.model.plan import Plan
from twinrl.core.model.spec import ModelSpec
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import Options, Sizes


class Critic(Options):
    """The `critic` of an algorithm: `encoder` reads the observation, and `hidden` its features and any action."""

    preprocessors: tuple[PreprocessorSpec, ...] | None = None
    """Left out: those of the model."""
    encoder: EncoderSpec | None = None
    hidden: Sizes = (256, 256)
    activation: Activation = "relu"
    layer_norm: bool = False

    def spec(self, head_type: str, **head_options: Any) -> dict[str, Any]:
        """Return the spec of a network with these layers, and a head of the given type."""
        layers = {"hidden": self.hidden, "activation": self.activation, "layer_norm": self.layer_norm}
        spec = {"encoder": self.encoder, "head": {"type": head_type, **layers, **head_options}}
        return spec if self.preprocessors is None else spec | {"preprocessors": self.preprocessors}


def plan_network(main: Plan, spec: ModelSpec | Mapping[str, Any]) -> Plan:
    """Return the plan of a network that an algorithm trains beside its model.

    It reads what the model's encoder reads, and the privileged parts.
    If the spec leaves them out, it gets the model's preprocessors and the
    default encoder. Before a head with `hidden` layers, that encoder has no dense layers of its own.

    Args:
        main: The plan of the model that acts.
        spec: The network's.
    """
    given = ModelSpec.read(spec)
    if given.memory is not None:
        raise SpecError("memory: only the model that acts can have one.")
    bare = given.head is not None and all(getattr(head, "hidden", ()) for head in given.head.branches())
    if "preprocessors" not in given.model_fields_set:
        given = given.replace(preprocessors=main.spec.preprocessors)
    return _plan(main, given, main.critic_view.space, bare)


def plan_features(
    main: Plan, preprocessors: Sequence[Preprocessor], encoder: Encoder | None, for_critic: bool
) -> Plan:
    """Return the plan of a model that gives `features`.

    A critic's sees the privileged parts too, and its default encoder has no dense layers, since its head has them.
    """
    if not for_critic:
        preprocessors = main.forward_pass.less_privileged(preprocessors)
    spec = ModelSpec.read({"preprocessors": preprocessors, "encoder": encoder, "head": None})
    return _plan(main, spec, main.critic_view.space if for_critic else main.encoded.space, bare=for_critic)


def _plan(main: Plan, spec: ModelSpec, space: Space, bare: bool) -> Plan:
    plan = Plan(spec, space, main.action_space)
    if bare and spec.encoder is None and plan.spec.encoder and plan.spec.encoder.type != "cnn":
        plan = Plan(spec.replace(encoder=plan.spec.encoder.replace(hidden=())), space, main.action_space)
    shapes = {field.name: field.shape for field in main.observations.fields}
    for field in plan.observations.fields:
        if shapes.get(field.name) != field.shape:
            raise SpecError(f"encoder: its max_length for {field.name} must be that of the model's encoder.")
    return plan


def vector_space(width: int) -> Space:
    """Return the observation space of a model that reads another's features."""
    return spaces.Box(-np.inf, np.inf, (width,), np.float32)
