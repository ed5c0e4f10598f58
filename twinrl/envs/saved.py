"""What a model keeps of its environment, as plain data in its metadata."""

import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym

from twinrl.backends import runtime
from twinrl.core.errors import FormatError, InputError, SpecError
from twinrl.core.execution.runtime import BuiltModel
from twinrl.envs.config import EnvConfig, WrapperConfig
from twinrl.envs.making import Env, env_maker, find_spec, split_name, without_version
from twinrl.envs.wrappers import named_functions

KEY = "environment"

# These write files or open windows, which a saved model has no business asking for.
_RECORDERS = (gym.wrappers.RecordVideo, gym.wrappers.HumanRendering, gym.wrappers.RenderCollection)
# These only return a frame when asked, which the model may need as its observation.
_OFFSCREEN_RENDER_MODES = ("rgb_array", "depth_array")


def describe_env(config: EnvConfig) -> dict[str, Any]:
    """Return the entries by which a trained model's metadata records its environment."""
    described = config.to_dict()
    del described["processes"]
    described["masks"] = bool(config.masks)  # Another environment may give its masks in the other way.
    return {KEY: described}


def saved_env(metadata: Mapping[str, Any], env: Any = None) -> EnvConfig:
    """Return the config of the environment in which to run a model. No module that `metadata` names is imported.

    Args:
        metadata: The model's metadata.
        env: An id or a factory, which gets the wrappers of the model's training. Left out, it is the environment
            that the model was trained in. A vector environment, a mapping or an `EnvConfig` is taken as it stands.
    """
    if isinstance(env, EnvConfig | Mapping | gym.vector.VectorEnv):
        return EnvConfig.of(env)
    saved = metadata.get(KEY) or {}
    if not isinstance(saved, Mapping):
        raise FormatError(f"the model's record of its environment is damaged: {saved!r:.80}.")
    saved_id = str(saved.get("id") or "").rpartition(":")[2]  # Without the module that it may name.
    factory = str(saved.get("factory") or "")
    if env is None:
        env = saved_id or _imported_factory(factory)
    given = EnvConfig.of(env)
    if given.id is None:
        is_same_env = "<" not in factory and split_name(factory)[1] == split_name(given.name)[1]
    else:
        is_same_env = _is_registered_as(saved_id, find_spec(given.id).id)
    own = {"id": given.id, "factory": given.factory, "processes": 0}
    if given.id is None or find_spec(given.id).vector_entry_point is None:
        own["vector"] = None
    try:
        config = EnvConfig.read({**saved, **own})
    except SpecError as error:
        raise FormatError(f"the model's record of its environment is damaged: {error}") from None
    loaded = [_already_imported(wrapper, given) for wrapper in config.wrappers]
    wrappers = [wrapper for wrapper in loaded if wrapper is not None]
    options = dict(config.options) if is_same_env else {}
    if options.get("render_mode") not in _OFFSCREEN_RENDER_MODES:
        options.pop("render_mode", None)
    return config.replace(wrappers=wrappers, options=options)


def model_env(model: BuiltModel, env: Any = None) -> Env:
    """Make an environment that is wrapped as in the model's training. Close it after use.

    Args:
        model: A model on any backend.
        env: An id or a factory. Left out, it is the environment that the model was trained in.
    """
    return env_maker(saved_env(runtime(model).metadata, env))()


def _imported_factory(name: str) -> type:
    """Return the environment class called `name`. A saved name could be any function's, so no other is called."""
    source, attribute = split_name(name)
    found = _loaded(source, attribute, gym.Env)
    if found is None:
        made = f"was trained in the factory {name:.200}" if name else "does not record an environment"
        raise InputError(
            f"this model {made}. Name its environment with --env. That takes the run's config, as in "
            "--env RUN/config.json, or a Gymnasium id. If the environment is a class, --import of its module is enough."
        )
    return found


def _loaded(module: str, name: str, base: type) -> type | None:
    """Return `module.name` if the user has already imported it and it is a subclass of `base`, or else None."""
    found = vars(sys.modules[module]).get(name) if sys.modules.get(module) else None
    return found if isinstance(found, type) and issubclass(found, base) else None


def _is_registered_as(saved_id: str, env_id: str) -> bool:
    return saved_id.lower() in (env_id.lower(), without_version(env_id))


def _already_imported(wrapper: WrapperConfig, env: EnvConfig) -> WrapperConfig | None:
    """Return the wrapper's config, or None for a recorder. Refuse one that the user has not imported."""
    source, name = split_name(wrapper.type)
    module = Path(source).stem if source.endswith(".py") else source or "gymnasium.wrappers"
    found = _loaded(module, name, gym.Wrapper)
    if found is None:
        raise InputError(
            f"the model was trained with the wrapper {wrapper.type} around {env.name}, and no such wrapper "
            f"class is loaded. If you trust that module, import it first (--import {source or 'MODULE'})."
        )
    if issubclass(found, _RECORDERS):
        return None
    for function in named_functions(found, wrapper.options).values():
        raise InputError(
            f"the model was trained with the wrapper {wrapper.type}, which calls {function:.200}. A function "
            "that a saved model names is never called without your consent. If you trust it, give --env the "
            "run's config file, such as RUN/config.json."
        )
    return wrapper.replace(type=f"{module}:{name}")


def saved_reward_clip(metadata: Mapping[str, Any]) -> float:
    """Return the limit to which the model saw its rewards clipped in training. It is infinite if they were not."""
    saved = metadata.get(KEY)
    return float(saved.get("reward_clip") or math.inf) if isinstance(saved, Mapping) else math.inf
