"""Plans for models that only serve a run's learning, such as critics and curiosity's."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import SpecError
from twinrl.core.graph.encoder import Encoder
from twinrl.core.graph.preprocessor import Preprocessor
from twinrl.core.model.plan import Plan
from twinrl.core.spaces.tree import Space


def plan_features(
    main: Plan, preprocessors: Sequence[Preprocessor], encoder: Encoder | None, bare: bool = False
) -> Plan:
    """Return the plan of a model that gives `features` of what the main model's encoder sees.

    Args:
        main: The plan of the model that acts.
        preprocessors: The new model's.
        encoder: The new model's. None is the default for the space.
        bare: Whether it is a critic's. It then sees the privileged parts too, and a default encoder leaves out
            its dense layers, because a head with its own follows.
    """
    space = main.critic_view.space if bare else main.encoded.space
    if not bare:
        preprocessors = main.forward_pass.less_privileged(preprocessors)
    spec = {"preprocessors": preprocessors, "encoder": encoder, "head": None}
    plan = Plan(spec, space, main.action_space)
    if bare and encoder is None and plan.spec.encoder and plan.spec.encoder.type != "cnn":
        plan = Plan({**spec, "encoder": plan.spec.encoder.replace(hidden=())}, space, main.action_space)
    shapes = {field.name: field.shape for field in main.observations.fields}
    for field in plan.observations.fields:
        if shapes.get(field.name) != field.shape:
            raise SpecError(f"encoder: its max_length for {field.name} must be that of the model's encoder.")
    return plan


def vector_space(width: int) -> Space:
    """Return the observation space of a model that reads another's features."""
    return spaces.Box(-np.inf, np.inf, (width,), np.float32)
