"""An agent's spaces: as its file states them, and as the imported model is to have them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import FormatError, InputError, UnsupportedError
from twinrl.core.ops import Shape
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Space
from twinrl.interop.saved_spaces import check_start, have_same_bounds, read_space
from twinrl.interop.sb3.archive import Archive, reading


class AgentSpaces(NamedTuple):
    """An agent's spaces."""

    saved: Space
    """The observations as the agent's network saw them."""
    observations: Space
    """The same for the imported model, whose images may have their channels last."""
    actions: Space


def _read_space(value: object) -> Space:
    space = read_space(value)
    parts = list(space.values()) if isinstance(space, spaces.Dict) else [space]
    if any(isinstance(part, spaces.Dict) for part in parts):
        raise UnsupportedError("a Dict inside a Dict is not a space of Stable-Baselines3.")
    if any(isinstance(part, spaces.Tuple) for part in parts):
        raise FormatError("the space Tuple is not one that Stable-Baselines3 handles.")
    return space


def is_pixels(space: Space) -> bool:
    """Return whether Stable-Baselines3 takes `space` for an image, which it transposes and divides by 255."""
    if not (isinstance(space, spaces.Box) and len(space.shape) == 3 and space.dtype == np.uint8):
        return False
    return bool(np.all(space.low == 0) and np.all(space.high == 255))


def _map_images(space: Space, change: Callable[[Shape], Shape]) -> Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _map_images(part, change)) for key, part in space.spaces.items()])
    return spaces.Box(0, 255, change(space.shape or ()), np.uint8) if is_pixels(space) else space


def with_channels_last(space: Space) -> Space:
    """Return `space` with its images' channels last. As in Stable-Baselines3, those are an image's smallest side."""
    return _map_images(space, lambda shape: (*shape[1:], shape[0]) if shape[0] == min(shape) else shape)


def _with_channels_first(space: Space) -> Space:
    return _map_images(space, lambda shape: shape if shape[0] == min(shape) else (shape[2], *shape[:2]))


def _outline(space: Space, with_pixels: bool) -> object:
    """Return what a network depends on: each part's kind, shape and choices, and whether it holds pixels."""
    if isinstance(space, spaces.Dict):
        return {key: _outline(part, with_pixels) for key, part in space.spaces.items()}
    choices = [np.ravel(getattr(space, key, 0)).tolist() for key in ("n", "nvec", "start")]
    return type(space).__name__, space.shape, choices, with_pixels and is_pixels(space)


def _check_fit(saved: Space, actions: Space, env_spaces: tuple[Space, Space], normalised: bool) -> None:
    """Raise `InputError` unless the agent can act in an environment that has `env_spaces`."""
    env_observations, env_actions = env_spaces
    # VecNormalize declares the images that it normalises to be floats.
    with_pixels = not normalised or any(is_pixels(part) for _, part in tree.leaves(saved))
    either_layout = (env_observations, _with_channels_first(env_observations))
    observations_fit = _outline(saved, with_pixels) in [
        _outline(space, with_pixels) for space in either_layout
    ]
    actions_fit = _outline(actions, False) == _outline(env_actions, False)
    if not (observations_fit and actions_fit and have_same_bounds(actions, env_actions)):
        raise InputError(
            f"the agent takes {saved!s:.200} and acts in {actions!s:.200}, but the environment has "
            f"{env_observations!s:.200} and {env_actions!s:.200}. Wrap it as in training, or leave --env out."
        )


def _saved_space(archive: Archive, key: str, fallback: Space | None) -> Space:
    """Return the space in the setting `key`, or `fallback` if that cannot be read."""
    try:
        with reading(key):
            space = _read_space(archive.setting(key))
    except FormatError as error:
        if fallback is None:
            raise FormatError(f"{error} Pass --env to supply the spaces.") from None
        space = fallback
    for _, leaf in tree.leaves(space):
        check_start(key, leaf, "Stable-Baselines3")
    return space


def agent_spaces(
    archive: Archive, env_spaces: tuple[Space, Space] | None, channels_last: bool, normalised: bool
) -> AgentSpaces:
    """Return the agent's spaces, and the observation space of the model that is imported from it.

    Args:
        archive: The agent's file.
        env_spaces: An environment's observation and action spaces. They must fit the agent, and stand in for
            any that its file does not state readably.
        channels_last: Whether the model is to take images with their channels last.
        normalised: Whether the agent comes with a `VecNormalize`.
    """
    saved = _saved_space(archive, "observation_space", env_spaces and _with_channels_first(env_spaces[0]))
    actions = _saved_space(archive, "action_space", env_spaces and env_spaces[1])
    if env_spaces is None:
        return AgentSpaces(saved, with_channels_last(saved) if channels_last else saved, actions)
    _check_fit(saved, actions, env_spaces, normalised)
    if channels_last and with_channels_last(env_spaces[0]) != env_spaces[0]:
        raise InputError(
            f"--channels-last was given, but the environment has them first: {env_spaces[0]!s:.200}. Leave one out."
        )
    return AgentSpaces(saved, env_spaces[0], actions)


def as_predicted(actions: Space, maskable: bool) -> tuple[Space, list[str]]:
    """Return the space of what Stable-Baselines3's `predict` gives, and a note if that is not `actions`."""
    if isinstance(actions, spaces.Box) and not np.issubdtype(actions.dtype, np.floating):
        floats = spaces.Box(actions.low.astype(np.float32), actions.high.astype(np.float32))
        return floats, ["Actions are floats, since Stable-Baselines3 does not round a Box of whole numbers."]
    if maskable and isinstance(actions, spaces.MultiBinary):
        pairs = spaces.MultiDiscrete(np.full(actions.shape, 2))
        return pairs, ["Actions are a MultiDiscrete of 0 and 1, so that a mask has two flags for each."]
    return actions, []
