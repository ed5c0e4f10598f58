"""What a model keeps of its environment, as plain data in its metadata."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym

from twinrl.backends import runtime
from twinrl.core.errors import FormatError, InputError, SpecError
from twinrl.envs.config import EnvConfig, WrapperConfig
from twinrl.envs.making import Env, env_maker, find_spec, split_name
from twinrl.envs.wrappers import named_functions

KEY = "environment"

# These write files or open windows, which a saved model has no business asking for.
_RECORDERS = (gym.wrappers.RecordVideo, gym.wrappers.HumanRendering, gym.wrappers.RenderCollection)
# These only return a frame when asked, which the model may need as its observation.
_OFFSCREEN_RENDER_MODES = ("rgb_array", "depth_array")


def describe_env(config: EnvConfig) -> dict[str, Any]:
    """Entries for a trained model's metadata: `runtime(model).metadata.update(describe_env(config))`."""
    described = config.to_dict()
    del described["processes"]
    described["masks"] = bool(config.masks)  # Another environment may give its masks in the other way.
    return {KEY: described}


def saved_env(metadata: Mapping[str, Any], env: Any = None) -> EnvConfig:
    """The environment in which to run a model, prepared as in its training.

    `env` is an id or a factory; left out, it is the one that the model was trained in. A mapping or an
    `EnvConfig` is taken as it stands. No module that the metadata names is imported.
    """
    if isinstance(env, EnvConfig | Mapping):
        return EnvConfig.of(env)
    saved = metadata.get(KEY) or {}
    if not isinstance(saved, Mapping):
        raise FormatError(f"the model's record of its environment is damaged: {saved!r:.80}.")
    saved_id, factory = str(saved.get("id") or "").rpartition(":")[2], str(saved.get("factory") or "")
    given = EnvConfig.of((saved_id or _imported_factory(factory)) if env is None else env)
    if given.id is None:
        same = "<" not in factory and split_name(factory)[1] == split_name(given.name)[1]
    else:
        same = _is_registered_as(saved_id, find_spec(given.id).id)
    try:
        config = EnvConfig.read({**saved, "id": given.id, "factory": given.factory, "processes": 0})
    except SpecError as error:
        raise FormatError(f"the model's record of its environment is damaged: {error}") from None
    wrappers = [loaded for wrapper in config.wrappers if (loaded := _already_imported(wrapper, given))]
    options = dict(config.options) if same else {}
    if options.get("render_mode") not in _OFFSCREEN_RENDER_MODES:
        options.pop("render_mode", None)
    return config.replace(wrappers=wrappers, options=options)


def model_env(model: Any, env: Any = None) -> Env:
    """The model's environment, or `env` (an id or a factory), wrapped as in its training. Close it after use."""
    return env_maker(saved_env(runtime(model).metadata, env))()


def _imported_factory(name: str) -> Any:
    """A saved name could be that of any function, so only an environment's class is called unasked."""
    source, attribute = split_name(name)
    found = _loaded(source, attribute, gym.Env)
    if found is None:
        made = f"was trained in the factory {name:.200}" if name else "does not record an environment"
        raise InputError(
            f"this model {made}. Name its environment with --env: an id, or a YAML file with a run config's "
            "`env`. For a class, --import of its module will do."
        )
    return found


def _loaded(module: str, name: str, base: type) -> Any:
    """A subclass of `base` that the user's own imports have loaded, or None."""
    found = vars(sys.modules[module]).get(name) if sys.modules.get(module) else None
    return found if isinstance(found, type) and issubclass(found, base) else None


def _is_registered_as(saved_id: str, env_id: str) -> bool:
    return saved_id.lower() in (env_id.lower(), env_id.lower().rpartition("-v")[0])


def _already_imported(wrapper: WrapperConfig, env: EnvConfig) -> WrapperConfig | None:
    """The wrapper, if it is a `gymnasium.Wrapper` that the user's own imports have loaded."""
    source, name = split_name(wrapper.type)
    module = Path(source).stem if source.endswith(".py") else source or "gymnasium.wrappers"
    if (found := _loaded(module, name, gym.Wrapper)) is None:
        raise InputError(
            f"the model was trained with the wrapper {wrapper.type} around {env.name}, and no such wrapper "
            f"class is loaded. If you trust that module, import it first (--import {source or 'MODULE'})."
        )
    if issubclass(found, _RECORDERS):
        return None
    for function in named_functions(found, wrapper.options).values():
        raise InputError(
            f"the model was trained with the wrapper {wrapper.type}, which calls {function:.200}. A function "
            "that a saved model names is never called unasked. If you trust it, give --env a YAML file with "
            "the run config's `env`."
        )
    return wrapper.replace(type=f"{module}:{name}")
