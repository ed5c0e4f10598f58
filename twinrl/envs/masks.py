"""Where action masks come from: `info["action_mask"]`, or the method `action_masks()` of sb3-contrib."""

import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from twinrl.core.errors import InputError, SpecError
from twinrl.core.execution.runtime import TAKES_MASK, Runtime
from twinrl.core.graph.masks import MaskRule
from twinrl.core.model.observations import check_mask
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array
from twinrl.core.spaces import tree
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Path, Space
from twinrl.envs import batches
from twinrl.envs.config import FROM_METHOD, MaskSource
from twinrl.envs.isolation import Isolated, copy_value

MASK_KEY = "action_mask"
MASK_METHOD = "action_masks"

# These match a key in lower case, with nothing but its letters.
_ALLOWED = "(legal|valid|avail|available|allowed|possible)"
_ACTIONS = "(action|move|act)s?"
_CALLED_A_MASK = re.compile(f"{_ALLOWED}?{_ACTIONS}masks?|{_ALLOWED}masks?")
_USUAL_NAME = re.compile(f"{_CALLED_A_MASK.pattern}|{_ALLOWED}{_ACTIONS}|masks?|legal")
_HINT_OF_A_MASK = re.compile(f"mask|legal|{_ALLOWED}.*{_ACTIONS}")
_IF_NO_MASK = "If it is no action mask, give the model mask_key: null."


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


def mask_key_of(observation_space: Space, action_space: Space) -> str | None:
    """Return the `mask_key` of the part of the observation that is the action mask, or None if no part is.

    Raises:
        SpecError: If a part is called a mask but does not fit the actions, or if it is unclear which part is one.
    """
    rule = MaskRule.over(Layout(action_space, "action").fields)
    masks = []
    doubts = []
    for path, part in _named_parts(observation_space):
        name = re.sub("[^a-z]", "", path[-1].lower())
        if not _HINT_OF_A_MASK.search(name):
            continue
        key = ".".join(map(str, path))
        misfit = _misfit(part, rule)
        if _USUAL_NAME.fullmatch(name) and not misfit:
            masks.append(key)
        elif misfit and (
            _CALLED_A_MASK.fullmatch(name) or (_USUAL_NAME.fullmatch(name) and _is_flags(part, rule))
        ):
            doubts.append(f"the observation's part {key} is named as an action mask, but {misfit}")
        elif not misfit and _is_flags(part, rule):
            doubts.append(
                f"the observation's part {key} may be an action mask. If it has 1 for each allowed action, give "
                f"the model mask_key: {key}"
            )
    if len(masks) > 1:
        raise SpecError(
            f"the observation has several parts that may be the action mask: {', '.join(masks)}. "
            "Name one as the model's mask_key, or give it mask_key: null."
        )
    if doubts and not masks:
        raise SpecError(f"{doubts[0]}. {_IF_NO_MASK}")
    return masks[0] if masks else None


def _named_parts(space: Space, path: Path = ()) -> Iterator[tuple[Path, Space]]:
    """Yield each part whose key is text, at any depth. A part under a mask's usual name is not looked into."""
    for key, part in tree.children(space) or ():
        if isinstance(key, str):
            yield (*path, key), part
        if not _CALLED_A_MASK.fullmatch(re.sub("[^a-z]", "", str(key).lower())):
            yield from _named_parts(part, (*path, key))


def _misfit(part: Space, rule: MaskRule) -> str:
    """Return why `part` cannot be a mask of this form, as the end of a sentence. It is empty if it can."""
    if rule.refusal:
        return rule.refusal
    try:
        layout = Layout(spaces.Tuple([part]))
        check_mask(layout, 0, layout.fields, rule)
    except SpecError:
        return f"is {part!s:.120}, and a mask for these actions has {rule.describe()}"
    return ""


def _is_flags(part: Space, rule: MaskRule) -> bool:
    """Return whether `part` is one row of zeros and ones, beside actions that can be masked."""
    if rule.refusal or len(part.shape or ()) != 1:
        return False
    if isinstance(part, spaces.Box):
        return bool((part.low == 0).all() and (part.high == 1).all())
    return isinstance(part, spaces.MultiBinary)


def _find_method(env: gym.Env[Any, Any]) -> Callable[[], Any] | None:
    """Return `action_masks` of the outermost wrapper that has it, or of the environment."""
    method = env.get_wrapper_attr(MASK_METHOD) if env.has_wrapper_attr(MASK_METHOD) else None
    return method if callable(method) else None


def _count_choices(action_space: spaces.Space[Any]) -> int:
    """Return the number of flags in a mask for these actions."""
    total = 0
    for _, leaf in tree.leaves(action_space):
        if isinstance(leaf, spaces.Discrete):
            total += int(leaf.n)
        elif isinstance(leaf, spaces.MultiDiscrete):
            total += int(leaf.nvec.sum())
    return total
