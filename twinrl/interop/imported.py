"""The steps that every importer of a file shares."""

from collections.abc import Mapping
from typing import Any

from twinrl import backends
from twinrl.core.execution.runtime import BackendName, BuiltModel
from twinrl.core.model.plan import Plan
from twinrl.core.model.registries import only_built_ins
from twinrl.core.ops import Array
from twinrl.core.spaces.tree import Space
from twinrl.models import checked_weights

NOTES = "import_notes"
"""The key of an imported model's metadata that lists what was assumed or not carried over."""
NO_OPTIMISER = "The optimiser and the training settings are not carried over."
NO_TARGET = "The target network and epsilon-greedy exploration are not carried over."
NO_CRITICS = "The critics and the temperature are not carried over."


def describe_environment(env: Any) -> tuple[tuple[Space, Space] | None, dict[str, Any]]:
    """Return the observation and action spaces of `env`, if it is given, and the metadata that records it."""
    if env is None:
        return None, {}
    from twinrl.envs import EnvConfig, describe_env, make_env

    with make_env(env) as environment:
        env_spaces = environment.observation_space, environment.action_space
    return env_spaces, describe_env(EnvConfig.of(env))


def plan_imported(
    spec: Mapping[str, Any], weights: Mapping[str, Array], observation_space: Space, action_space: Space
) -> tuple[Plan, dict[str, Array]]:
    """Return the plan of `spec`, and `weights` in float32, once their names and shapes are seen to fit it."""
    with only_built_ins():
        plan = Plan(spec, observation_space, action_space)
    shapes = {name: parameter.shape for name, parameter in plan.parameters.items()}
    return plan, checked_weights(shapes, weights, "float32")


def build_imported(
    plan: Plan,
    weights: dict[str, Array],
    backend: BackendName | None,
    notes: list[str],
    metadata: dict[str, Any],
) -> BuiltModel:
    """Return the model, with `notes` among its `metadata`."""
    model = backends.load(backend).from_plan(plan, weights)
    backends.runtime(model).metadata.update(metadata, **{NOTES: list(notes)})
    return model
