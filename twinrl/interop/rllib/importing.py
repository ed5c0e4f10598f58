"""`twinrl.import_rllib`."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from twinrl.core.errors import FormatError, InputError
from twinrl.core.execution.runtime import BackendName, BuiltModel
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.arguments import Flag, PathName, Text, checked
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
    path: PathName,
    env: Any = None,
    policy: Text | None = None,
    backend: BackendName | None = None,
    *,
    assume_defaults: Flag = False,
) -> tuple[BuiltModel, list[str]]:
    """Import a policy from an RLlib checkpoint. It needs no Ray, and no pickle's code is run.

    Args:
        path: A checkpoint, a policy's folder, or a Tune trial, whose last checkpoint is read.
        env: An id, a factory or a run config's `env`. It supplies the spaces that an early checkpoint lacks,
            and the order of a `Dict` observation's parts.
        policy: Which policy, if there are several.
        backend: The backend to build on.
        assume_defaults: Take RLlib's defaults for what the checkpoint does not say. Otherwise that is refused.

    Returns:
        The model, and notes on what was assumed or not carried over.
    """
    saved = read_policy(Path(path), policy)
    env_spaces, metadata = describe_environment(env)
    with reading(path):
        saved.config.refuse_custom_parts()
        observation_space, as_trained, action_space = _spaces(saved, env_spaces)
        if not saved.pipeline.is_known:
            _check_bare_module(saved, env_spaces and env_spaces[0])
        has_preprocessor = saved.pipeline.has_preprocessor
        if has_preprocessor and not saved.shows_preprocessor:
            observations.refuse_atari_shapes(as_trained)
    example = _first_observation(env) if env is not None and tree.children(as_trained) else None
    with reading(path):
        columns = observations.flat_columns(as_trained, has_preprocessor, example)
        try:
            plan, weights = _translate(saved, saved.config, observation_space, columns, action_space)
        except FormatError as error:
            if not isinstance(saved.weights, list):
                raise
            # Nothing but their shapes shows whether unnamed weights have a value tower, and configs mislead.
            flipped = saved.config.with_model({"vf_share_layers": not saved.config.model("vf_share_layers")})
            try:
                plan, weights = _translate(saved, flipped, observation_space, columns, action_space)
            except FormatError:
                raise error from None
    assumptions = saved.config.assumptions
    if assumptions and not assume_defaults:
        raise InputError(
            f"{path}: the checkpoint does not show how the policy acts. The import would have to assume that "
            f"{'; and that '.join(assumptions)}. Give the whole checkpoint, with the run's params.json beside it. "
            "If the assumption is right, pass --assume-defaults (in Python, assume_defaults=True)."
        )
    notes = [*(f"Assumed that {each}." for each in assumptions), *saved.config.notes, NO_OPTIMISER]
    return build_imported(plan, weights, backend, notes, metadata), notes


def _check_bare_module(saved: SavedPolicy, of_env: Space | None) -> None:
    """A module that was saved alone has lost its connectors. Only its space can show that it had a filter."""
    own = observations.unwrap_space(saved.observation_space)
    are_the_envs = of_env is not None and observations.has_a_filters_bounds(of_env)
    if own is not None and observations.has_a_filters_bounds(own) and not are_the_envs:
        saved.config.assume("the module had no MeanStdFilter before it, though its bounds are those of one")
    else:
        saved.config.note("A module holds no connectors, so the model takes observations as the module did.")


def _first_observation(env: Any) -> object:
    """Return an observation just as the environment gives it, in its own kinds of dict."""
    from twinrl.envs import EnvConfig
    from twinrl.envs.making import env_maker

    with contextlib.closing(env_maker(EnvConfig.of(env))()) as environment:
        return environment.reset(seed=0)[0]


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
    saved: SavedPolicy,
    config: Config,
    observation_space: Space,
    columns: dict[tree.Path, Array],
    action_space: Space,
) -> tuple[Plan, dict[str, Array]]:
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
