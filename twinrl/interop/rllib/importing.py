"""`twinrl.import_rllib`."""

from pathlib import Path
from typing import Any

import numpy as np

from twinrl.core.errors import FormatError, InputError
from twinrl.core.execution.runtime import BackendName, BuiltModel
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.arguments import PathName, Text, checked
from twinrl.interop.imported import NO_OPTIMISER, build_imported, describe_environment, plan_imported
from twinrl.interop.parts import under
from twinrl.interop.rllib import actions, observations
from twinrl.interop.rllib.checkpoints import SavedPolicy, read_policy
from twinrl.interop.rllib.config import Config
from twinrl.interop.rllib.files import reading
from twinrl.interop.rllib.keras_models import KerasModels
from twinrl.interop.rllib.keras_weights import ListedWeights, NamedWeights
from twinrl.interop.rllib.new_stack import ModuleImporter, is_new_stack
from twinrl.interop.rllib.old_models import OldModels
from twinrl.interop.rllib.old_stack import PolicyImporter
from twinrl.interop.rllib.torch_models import TorchModels


@checked
def import_rllib(
    path: PathName, env: Any = None, policy: Text | None = None, backend: BackendName | None = None
) -> tuple[BuiltModel, list[str]]:
    """Import a policy from an RLlib checkpoint. It needs no Ray, and no pickle's code is run.

    Args:
        path: A checkpoint, a policy's folder, or a Tune trial, whose last checkpoint is read.
        env: An id, a factory or a run config's `env`. It supplies the spaces that an early checkpoint lacks.
        policy: Which policy, if there are several.
        backend: The backend to build on.

    Returns:
        The model, and notes on what was assumed or not carried over.
    """
    saved = read_policy(Path(path), policy)
    env_spaces, metadata = describe_environment(env)
    with reading(path):
        saved.config.refuse_custom_parts()
        spaces = _spaces(saved, env_spaces)
        try:
            plan, weights = _translate(saved, saved.config, *spaces)
        except FormatError as error:
            if not isinstance(saved.weights, list):
                raise
            # Nothing but their shapes shows whether unnamed weights have a value tower, and configs mislead.
            flipped = saved.config.with_model({"vf_share_layers": not saved.config.model("vf_share_layers")})
            try:
                plan, weights = _translate(saved, flipped, *spaces)
            except FormatError:
                raise error from None
    notes = [*saved.config.notes, NO_OPTIMISER]
    return build_imported(plan, weights, backend, notes, metadata), notes


def _spaces(saved: SavedPolicy, env_spaces: tuple[Space, Space] | None) -> tuple[Space, Space, Space]:
    """Return the model's observation space, the one whose order RLlib flattened by, and the action space."""
    observation_space = observations.unwrap_space(saved.observation_space)
    action_space = observations.unwrap_space(saved.action_space)
    if env_spaces is None:
        if observation_space is None or action_space is None:
            raise InputError("the checkpoint does not hold its spaces. Pass --env to supply them.")
        return observation_space, observation_space, action_space

    env_observations, env_actions = env_spaces
    if action_space is not None:
        actions.check_fit(action_space, env_actions)
    if observation_space is not None:
        observations.check_fit(observation_space, env_observations)
        if observations.outline(observation_space) == observations.outline(env_observations):
            return env_observations, observation_space, env_actions
    return env_observations, env_observations, env_actions


def _translate(
    saved: SavedPolicy, config: Config, observation_space: Space, as_trained: Space, action_space: Space
) -> tuple[Plan, dict[str, Array]]:
    columns = observations.flat_columns(as_trained, saved.pipeline.keeps_dict_order)
    order = np.concatenate(list(columns.values()))
    acting = actions.Actions(action_space, config, saved.pipeline.normalizes_actions_by_default)
    if isinstance(saved.weights, dict) and is_new_stack(saved.weights):
        spec, weights = ModuleImporter(saved.weights, config, observation_space, order, acting).model()
    else:
        spec, weights = PolicyImporter(
            _old_models(saved.weights), config, observation_space, order, acting
        ).model()

    if saved.pipeline.filter and (
        normalizer := observations.import_filter(saved.pipeline.filter, observation_space, columns, config)
    ):
        spec["preprocessors"] = [normalizer.spec]
        weights |= under("preprocessors", normalizer.weights)
    spec["mask_key"] = None  # A default model reads a part called `action_mask` as it does any other.
    try:
        return plan_imported(spec, weights, observation_space, acting.space)
    except InputError as error:
        raise FormatError(f"the weights do not fit the spaces and the config: {error}") from None


def _old_models(weights: dict[str, Array] | list[Array]) -> OldModels:
    if isinstance(weights, list):
        return KerasModels(ListedWeights(weights))
    is_tensorflow = any("/" in name for name in weights)
    return KerasModels(NamedWeights(weights)) if is_tensorflow else TorchModels(weights)
