"""Apply a wrapper that a config names, with its arguments in the types that it expects.

A config holds JSON values, but Gymnasium's wrappers insist on tuples, arrays, spaces and functions. Their
annotations say which. Any other wrapper gets its arguments as they were written.
"""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from twinrl.core.errors import SpecError
from twinrl.envs.isolation import Isolated

# These keep earlier observations or actions without copying them.
_KEEP_REFERENCES = ("FrameStackObservation", "DelayObservation", "StickyAction")
_NEED_FRAMES = (
    "AddRenderObservation",
    "AddWhiteNoise",
    "HumanRendering",
    "ObstructView",
    "RecordVideo",
    "RenderCollection",
)
# These change no observation, action or reward.
_ONLY_WATCH = (
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
)
_SPACES = ("Box", "Discrete", "MultiBinary", "MultiDiscrete")


def apply_wrapper(
    wrapper: Callable[..., gym.Env[Any, Any]], options: Mapping[str, Any], env: gym.Env[Any, Any]
) -> gym.Env[Any, Any]:
    """Return `wrapper(env, **options)`, with a copy of the options that is the wrapper's to change."""
    annotations = _annotations(wrapper)
    arguments = {
        name: value if callable(value) else _convert(name, annotations.get(name, ""), value, env)
        for name, value in options.items()
    }
    if _is_one_of(wrapper, _KEEP_REFERENCES):
        env = Isolated(env)
    return wrapper(env, **arguments)


def needs_frames(wrapper: object) -> bool:
    """Return whether the wrapper works only around an environment that has a `render_mode`."""
    return _is_one_of(wrapper, _NEED_FRAMES)


def only_watches(wrapper: object) -> bool:
    """Return whether this is one of Gymnasium's wrappers that pass observations, actions and rewards on as they are."""
    return any(wrapper is getattr(gym.wrappers, name) for name in _ONLY_WATCH)


def named_functions(wrapper: object, options: Mapping[str, Any]) -> dict[str, str]:
    """Return the options that stand for a function, each with its `module:function`."""
    annotations = _annotations(wrapper)
    return {
        name: value
        for name, value in options.items()
        if isinstance(value, str) and "Callable" in annotations.get(name, "")
    }


def _is_one_of(wrapper: Any, names: tuple[str, ...]) -> bool:
    """Return whether `wrapper` is, or inherits its constructor from, one of these wrappers of Gymnasium's."""
    return _has_gymnasium_constructor(wrapper) and any(base.__name__ in names for base in wrapper.__mro__)


def _has_gymnasium_constructor(wrapper: Any) -> bool:
    return inspect.isclass(wrapper) and getattr(wrapper.__init__, "__module__", "").startswith("gymnasium.")


def _annotations(wrapper: Any) -> dict[str, str]:
    """Return each argument's annotation as text, if the constructor is Gymnasium's."""
    if not _has_gymnasium_constructor(wrapper):
        return {}
    parameters = inspect.signature(wrapper.__init__).parameters
    return {name: str(parameter.annotation) for name, parameter in parameters.items()}


def _convert(name: str, annotation: str, value: Any, env: gym.Env[Any, Any]) -> Any:
    if annotation and name == "dtype":
        return np.dtype(value).type
    if isinstance(value, list) and "tuple" in annotation.lower():
        return tuple(value)
    if isinstance(value, list) and "ndarray" in annotation:
        space = env.action_space if name.endswith("_action") else env.observation_space
        return np.array(value, np.float32 if space.dtype == np.float32 else np.float64)
    if isinstance(value, list) and "ObsType" in annotation:
        return np.array(value, env.observation_space.dtype)
    if isinstance(value, Mapping) and "Space" in annotation:
        return _make_space(name, value)
    return copy.deepcopy(value)


def _make_space(name: str, settings: Mapping[str, Any]) -> Any:
    """Return the space that a mapping such as `{type: Box, low: 0, high: 1, shape: [4]}` describes."""
    arguments = dict(settings)
    kind = arguments.pop("type", None)
    if kind not in _SPACES:
        raise SpecError(f"{name}: a space needs a `type`, one of {', '.join(_SPACES)}; got {kind!r:.80}.")
    for bound in ("low", "high"):
        if isinstance(arguments.get(bound), list):
            arguments[bound] = np.array(arguments[bound], arguments.get("dtype", np.float32))
    return getattr(gym.spaces, kind)(**arguments)
