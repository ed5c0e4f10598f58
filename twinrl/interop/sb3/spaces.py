"""An agent's spaces: as its file states them, and as the imported model is to have them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import FormatError, InputError, UnsupportedError
from twinrl.core.ops import Shape
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Space
from twinrl.interop import pickles
from twinrl.interop.pickles import Record
from twinrl.interop.sb3.archive import Archive, reading

MAX_VALUES = 10_000_000


class Spaces(NamedTuple):
    """`saved` is the observation as the network saw it; `taken` is the same as the model is to take it."""

    saved: Space
    taken: Space
    actions: Space


def read_space(value: Any) -> Space:
    """A space pickled by `gym` or by `gymnasium`."""
    if not isinstance(value, Record) or not value.name.startswith(("gym.spaces.", "gymnasium.spaces.")):
        raise pickles.not_allowed(value, "a space")
    state, kind = pickles.mapping(value.state), value.name.rpartition(".")[2]
    if kind != "Dict":
        leaf = _read_leaf(kind, state)
        _check_size(spaces.flatdim(leaf))
        return leaf
    parts, total = [], 0
    for key, part in pickles.mapping(state["spaces"]).items():
        if isinstance(part, Record) and part.name.endswith(".Dict"):
            raise UnsupportedError("a Dict inside a Dict is not a space of Stable-Baselines3.")
        parts.append((key, read_space(part)))
        _check_size(total := total + spaces.flatdim(parts[-1][1]))
    return spaces.Dict(parts)


def _read_leaf(kind: str, state: dict[str, Any]) -> Space:
    match kind:
        case "Box":
            low, high = pickles.array(state["low"]), pickles.array(state["high"])
            return spaces.Box(low, high, dtype=pickles.dtype(state["dtype"]).type)
        case "MultiBinary":
            return spaces.MultiBinary(pickles.array(state["n"]).tolist())
        case "Discrete":
            count, start = (int(pickles.array(x)) for x in (state["n"], state.get("start", 0)))
            return spaces.Discrete(count, start=start)
        case "MultiDiscrete":
            counts = pickles.array(state["nvec"])
            return spaces.MultiDiscrete(counts, start=pickles.array(state.get("start", 0)) + 0 * counts)
    raise FormatError(f"the space {kind:.80} is not one that Stable-Baselines3 handles.")


def _check_size(values: int) -> None:
    if not 0 < values <= MAX_VALUES:
        raise UnsupportedError(f"the space holds {values:,} values, and the limit is {MAX_VALUES:,}.")


def is_pixels(space: Space) -> bool:
    """What Stable-Baselines3 transposes to channels-first, and divides by 255."""
    if not (isinstance(space, spaces.Box) and len(space.shape) == 3 and space.dtype == np.uint8):
        return False
    return bool(np.all(space.low == 0) and np.all(space.high == 255))


def _map_images(space: Space, change: Callable[[Shape], Shape]) -> Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _map_images(part, change)) for key, part in space.spaces.items()])
    return spaces.Box(0, 255, change(space.shape or ()), np.uint8) if is_pixels(space) else space


def with_channels_last(space: Space) -> Space:
    """Stable-Baselines3 takes an image's smallest side for its channels."""
    return _map_images(space, lambda shape: (*shape[1:], shape[0]) if shape[0] == min(shape) else shape)


def _with_channels_first(space: Space) -> Space:
    return _map_images(space, lambda shape: shape if shape[0] == min(shape) else (shape[2], *shape[:2]))


def _outline(space: Space, pixels: bool) -> Any:
    """What a network depends on: kinds, shapes, choices and, with `pixels`, whether 255 divides a leaf."""
    if isinstance(space, spaces.Dict):
        return {key: _outline(part, pixels) for key, part in space.spaces.items()}
    choices = [np.ravel(getattr(space, key, 0)).tolist() for key in ("n", "nvec", "start")]
    return type(space).__name__, space.shape, choices, pixels and is_pixels(space)


def _check_fit(saved: Space, actions: Any, given: tuple[Space, Any], normalised: bool) -> None:
    # VecNormalize declares the images that it normalises to be floats.
    pixels = not normalised or any(is_pixels(leaf) for _, leaf in tree.leaves(saved))
    views = [_outline(view, pixels) for view in (given[0], _with_channels_first(given[0]))]
    fits = _outline(saved, pixels) in views and _outline(actions, False) == _outline(given[1], False)
    if fits and isinstance(actions, spaces.Box):
        fits = np.allclose(actions.low, given[1].low) and np.allclose(actions.high, given[1].high)
    if not fits:
        raise InputError(
            f"the agent takes {saved!s:.200} and acts in {actions!s:.200}, but the environment has "
            f"{given[0]!s:.200} and {given[1]!s:.200}. Wrap it as in training, or leave --env out."
        )


def _stated(archive: Archive, key: str, fallback: Space | None) -> Space:
    try:
        with reading(key):
            space = read_space(archive.setting(key))
    except FormatError as error:
        if fallback is None:
            raise FormatError(f"{error} Pass --env to supply the spaces.") from None
        space = fallback
    for _, leaf in tree.leaves(space):
        if np.any(getattr(leaf, "start", 0)):
            raise UnsupportedError(
                f"{key}: {leaf!s:.200} does not start at 0. Stable-Baselines3 ignores `start` and twinrl "
                "does not, so the model would act differently."
            )
    return space


def agent_spaces(
    archive: Archive, given: tuple[Space, Space] | None, channels_last: bool, normalised: bool
) -> Spaces:
    """`given` are an environment's spaces. They stand in for what the file does not state readably."""
    saved = _stated(archive, "observation_space", given and _with_channels_first(given[0]))
    actions = _stated(archive, "action_space", given and given[1])
    if given is None:
        return Spaces(saved, with_channels_last(saved) if channels_last else saved, actions)
    _check_fit(saved, actions, given, normalised)
    if channels_last and with_channels_last(given[0]) != given[0]:
        raise InputError(
            f"--channels-last was given, but the environment has them first: {given[0]!s:.200}. Leave one out."
        )
    return Spaces(saved, given[0], actions)


def as_predicted(actions: Space, maskable: bool) -> tuple[Space, list[str]]:
    """The space of what Stable-Baselines3's `predict` gives, and a note if that is not the declared one."""
    if isinstance(actions, spaces.Box) and not np.issubdtype(actions.dtype, np.floating):
        floats = spaces.Box(actions.low.astype(np.float32), actions.high.astype(np.float32))
        return floats, ["Actions are floats, since Stable-Baselines3 does not round a Box of whole numbers."]
    if maskable and isinstance(actions, spaces.MultiBinary):
        pairs = spaces.MultiDiscrete(np.full(actions.shape, 2))
        return pairs, ["Actions are a MultiDiscrete of 0 and 1, so that a mask has two flags for each."]
    return actions, []
