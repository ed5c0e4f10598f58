"""Where action masks come from: `info["action_mask"]`, or the method `action_masks()` of sb3-contrib."""

import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from twinrl.core.errors import InputError
from twinrl.core.execution.runtime import TAKES_MASK, Runtime
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array
from twinrl.core.spaces import tree
from twinrl.envs import batches
from twinrl.envs.config import FROM_METHOD, MaskSource
from twinrl.envs.isolation import Isolated, copy_value

MASK_KEY = "action_mask"
MASK_METHOD = "action_masks"


class MaskedEnv(Isolated):
    """An isolated environment whose `info["action_mask"]` is a copy of its mask, from either source.

    With `masks: true` the source is chosen at the first reset: `info` if it holds a mask, or else the method,
    if that gives `mask_size` flags.

    Attributes:
        mask_size: How many flags a mask from the method must have. Set it before the first reset; with 0 the
            method is left alone, unless the config says `masks: method`.
    """

    def __init__(self, env: gym.Env[Any, Any], source: MaskSource) -> None:
        super().__init__(env)
        self._method = _find_method(env)
        if source == FROM_METHOD and self._method is None:
            raise InputError(f"masks: {FROM_METHOD} needs an environment with the method {MASK_METHOD}().")
        self.mask_size = _count_choices(env.action_space)
        self._uses_method: bool | None = None if source is True else source == FROM_METHOD

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        obs, info = super().reset(seed=seed, options=options)
        if self._uses_method is None:
            self._uses_method = info.get(MASK_KEY) is None and self._method_fits()
        return obs, self._with_mask(info, terminated=False)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward, terminated, truncated, self._with_mask(info, terminated)

    def fit_masks_to(self, model: Runtime) -> None:
        """Use `action_masks()` as the model's training did. Call this before the first reset."""
        trained_with_masks = model.metadata.get(TAKES_MASK)
        if trained_with_masks is False:
            self.mask_size = 0
        elif trained_with_masks or model.plan.action_space == self.action_space:
            self.mask_size = mask_size_of(model.plan)

    def method_mask(self) -> Array | None:
        """Return what `action_masks()` gives, as one flat array, or None if there is no such method."""
        mask = None if self._method is None else self._method()
        return None if mask is None else np.concatenate([*batches.leaves(mask)], axis=None)

    def _with_mask(self, info: dict[str, Any], terminated: bool) -> dict[str, Any]:
        if self._uses_method:
            # sb3-contrib never asks for the mask of a terminal state, so the method may not expect that.
            return {**info, MASK_KEY: None if terminated else self.method_mask()}
        mask = info.get(MASK_KEY)
        return info if mask is None else {**info, MASK_KEY: copy_value(mask)}

    def _method_fits(self) -> bool:
        mask = self.method_mask() if self.mask_size else None
        if mask is None:
            return False
        if mask.size != self.mask_size:
            warnings.warn(
                f"{MASK_METHOD}() gives {mask.size} flags for {self.mask_size} choices, so its masks are not "
                "used. Give one flag for each choice, or set masks: false.",
                stacklevel=1,
            )
        return mask.size == self.mask_size


def mask_size_of(plan: Plan) -> int:
    """Return how many flags a model's mask has, or 0 if it takes none."""
    rule = plan.acting_head().mask
    return 0 if rule.refusal else rule.size


def _find_method(env: gym.Env[Any, Any]) -> Callable[[], Any] | None:
    """Return `action_masks` of the outermost wrapper that has it, or of the environment."""
    method = env.get_wrapper_attr(MASK_METHOD) if env.has_wrapper_attr(MASK_METHOD) else None
    return method if callable(method) else None


def _count_choices(action_space: spaces.Space[Any]) -> int:
    """Return the number of choices in all `Discrete` and `MultiDiscrete` parts together."""
    total = 0
    for _, leaf in tree.leaves(action_space):
        if isinstance(leaf, spaces.Discrete):
            total += int(leaf.n)
        elif isinstance(leaf, spaces.MultiDiscrete):
            total += int(leaf.nvec.sum())
    return total
