"""See past the wrappers that clip: to an environment's own reward, and to the real bounds of its actions."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from twinrl.core.spaces.tree import Space

OWN_REWARD = "twinrl/own_reward"
"""The key of `info` for a step's reward before a wrapper clipped it. It is absent if none does."""

_CHANGE_REWARDS = (gym.RewardWrapper, gym.vector.VectorRewardWrapper)
_CLIP_ACTIONS = (gym.wrappers.ClipAction, gym.wrappers.vector.ClipAction)


def layers(env: Any) -> list[Any]:
    """Return a plain or a vector environment and whatever it wraps, from the outside in."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper) else [env]


def clips_rewards(layer: Any) -> bool:
    """Return whether `layer` is a reward wrapper that clips, going by its name or by what its function calls.

    Any other change of the reward is a part of the task.
    """
    if not isinstance(layer, _CHANGE_REWARDS):
        return False
    method = "reward" if isinstance(layer, gym.RewardWrapper) else "rewards"
    function = getattr(layer, "func", None) or getattr(layer, method)
    function = getattr(function, "func", function)  # Inside a `functools.partial`.
    called = getattr(getattr(function, "__code__", None), "co_names", ())
    names = {type(layer).__name__, getattr(function, "__name__", ""), *called}
    has_both_limits = names >= {"min", "max"} or names >= {"minimum", "maximum"}
    return has_both_limits or any("clip" in name.lower() or name == "sign" for name in names)


class RewardTap:
    """Adds up the rewards that pass through it."""

    _total: Any = 0.0

    def take(self) -> Any:
        """Return the sum since the last call or reset. A wrapper further out may repeat each action."""
        total, self._total = self._total, 0.0
        return total


class _PlainTap(RewardTap, gym.Wrapper[Any, Any, Any, Any]):
    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._total += float(result[1])
        return result


class _VectorTap(RewardTap, gym.vector.VectorWrapper):
    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self._total = self._total + np.asarray(result[1], np.float64)
        return result

    def close(self, **keywords: Any) -> None:
        self.env.close(**keywords)


@contextlib.contextmanager
def reward_tap(env: Any) -> Iterator[RewardTap | None]:
    """For the block, put a tap under the innermost wrapper of `env` that clips rewards. Yield None if none does."""
    clipper = next(filter(clips_rewards, reversed(layers(env))), None)
    if clipper is None:
        yield None
        return
    inner = clipper.env
    clipper.env = (
        _PlainTap(inner) if isinstance(inner, gym.Env) and isinstance(clipper, gym.Env) else _VectorTap(inner)
    )
    try:
        yield clipper.env
    finally:
        clipper.env = inner


def real_action_space(env: Any) -> Space:
    """Return the space of one copy's actions, with the bounds that a `ClipAction` hides."""
    name = "single_action_space" if isinstance(env, gym.vector.VectorEnv) else "action_space"
    space: Space = getattr(env, name)
    for layer in layers(env):
        if isinstance(layer, _CLIP_ACTIONS) and getattr(layer, name) == space:
            space = getattr(layer.env, name)
    return space


def is_without_bounds(space: Space, bounded: Space) -> bool:
    """Return whether `space` is the `Box` that a `ClipAction` shows in the place of `bounded`."""
    if not (isinstance(space, gym.spaces.Box) and isinstance(bounded, gym.spaces.Box)):
        return False
    return space.shape == bounded.shape and not (space.bounded_below | space.bounded_above).any()
