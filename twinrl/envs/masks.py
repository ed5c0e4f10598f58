"""Where action masks come from: `info["action_mask"]`, sb3-contrib's method `action_masks()`, or the observation."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from twinrl.core.errors import InputError, SpecError
from twinrl.core.execution.runtime import TAKES_MASK, Runtime
from twinrl.core.graph.masks import MaskRule
from twinrl.core.graph.observed_mask import ObservedMask
from twinrl.core.model.observations import check_mask
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array
from twinrl.core.spaces import tree
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Path, Space
from twinrl.envs import batches
from twinrl.envs.clipping import OWN_REWARD, reward_tap
from twinrl.envs.config import FROM_METHOD, MaskSource
from twinrl.envs.isolation import Isolated, copy_value
from twinrl.envs.vector_forms import VectorAsEnv
from twinrl.numpy_backend.ops import NUMPY_OPS

MASK_KEY = "action_mask"
MASK_METHOD = "action_masks"
NO_METHOD = f"masks: {FROM_METHOD} needs an environment with the method {MASK_METHOD}()."
NO_MASKS = (
    "this model was trained with action masks, but the environment gives none, in info['action_mask'] or from "
    "action_masks(). To act without them, set masks: false."
)

# These match a key in lower case, with nothing but its letters.
_ALLOWED = "(legal|valid|avail|available|allowed|possible)"
_ACTIONS = "(action|move|act)s?"
_CALLED_A_MASK = re.compile(f"{_ALLOWED}?{_ACTIONS}masks?|{_ALLOWED}masks?")
_USUAL_NAME = re.compile(f"{_CALLED_A_MASK.pattern}|{_ALLOWED}{_ACTIONS}|masks?|legal")
_HINT_OF_A_MASK = re.compile(f"mask|legal|{_ALLOWED}.*{_ACTIONS}")
_IF_NO_MASK = "If it is no action mask, give the model mask_key: null."


class MaskedEnv(Isolated):
    """An isolated environment whose `info` holds a copy of its mask, from either source, and its unclipped reward.

    With `masks: true` the source is chosen at the first reset: `info` if it holds a mask, or else the method.

    Attributes:
        mask_size: How many flags a mask has. Set it to 0 before the first reset to leave the method alone, unless
            the config says `masks: method`.
        clips_rewards: Whether a wrapper does. `info[OWN_REWARD]` then has each step's reward from before that.
    """

    def __init__(self, env: gym.Env[Any, Any], source: MaskSource) -> None:
        super().__init__(env)
        self._method = _find_method(env)
        if source == FROM_METHOD and self._method is None:
            if not isinstance(env, VectorAsEnv):
                raise InputError(NO_METHOD)
            source = True  # Its adapter calls the method.
        self.mask_size = flag_count(env.action_space)
        self._source = source
        self._uses_method: bool | None = None if source is True else source == FROM_METHOD
        self._needs_masks = False
        self._undo = contextlib.ExitStack()
        self._tap = self._undo.enter_context(reward_tap(env))
        self.clips_rewards = self._tap is not None
        self._own_reward = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        obs, info = super().reset(seed=seed, options=options)
        if self._tap:
            self._tap.take()
        if self._uses_method is None:
            may_use_method = info.get(MASK_KEY) is None and self.mask_size > 0
            self._uses_method = may_use_method and self.method_mask() is not None
        info = self._with_mask(info, terminated=False)
        if self._needs_masks and info.get(MASK_KEY) is None:
            raise InputError(NO_MASKS)
        return obs, info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = super().step(action)
        self._own_reward = reward
        if self._tap:
            self._own_reward = self._tap.take()
            info = {**info, OWN_REWARD: self._own_reward}
        return obs, reward, terminated, truncated, self._with_mask(info, terminated)

    def take_own_reward(self) -> float:
        """Return the unclipped reward of the last step, once. A vector environment may reset in place of a step."""
        reward, self._own_reward = self._own_reward, 0.0
        return reward

    def set_generators(self, seed: int) -> None:
        """Give the environment the `np_random` that `reset(seed=seed)` would, and change nothing else."""
        base = self.unwrapped
        if isinstance(base, VectorAsEnv):
            base.set_generators(seed)
        else:
            base.np_random = np.random.default_rng(seed)

    def release(self) -> None:
        """Leave the environment as it was given, and open."""
        self._undo.close()

    def fit_masks_to(self, model: Runtime) -> None:
        """Use masks as the model's training did, and insist on them if it had any. Call this before the first reset."""
        self._needs_masks = bool(self._source and model.metadata.get(TAKES_MASK))
        if model.metadata.get(TAKES_MASK) is False:
            self.mask_size = 0

    def method_mask(self) -> Array | None:
        """Return what `action_masks()` gives, as one flat array, or None if there is no such method."""
        return None if self._method is None else method_flags(self._method(), self._episode_action_space)

    def _with_mask(self, info: dict[str, Any], terminated: bool) -> dict[str, Any]:
        if not self._uses_method:
            mask = info.get(MASK_KEY)
            return info if mask is None else {**info, MASK_KEY: copy_value(mask)}
        if terminated:
            # sb3-contrib never asks for the mask of a terminal state, so the method may not expect that.
            return {key: value for key, value in info.items() if key != MASK_KEY}
        return {**info, MASK_KEY: self.method_mask()}


def method_flags(mask: Any, action_space: Space) -> Array | None:
    """Return a result of `action_masks()` as one flat array, and refuse one of a wrong size. None stays None."""
    if mask is None:
        return None
    flags: Array = np.concatenate([*batches.leaves(mask)], axis=None)
    if flags.size != flag_count(action_space):
        rule = rule_of(action_space)
        if flags.size not in rule.sizes:
            raise InputError(
                f"{MASK_METHOD}() gives {flags.size} flags, and a mask for these actions has {rule.describe()}. "
                "Give one flag for each choice, or set masks: false."
            )
    return flags


def mask_size_of(plan: Plan) -> int:
    """Return how many flags a mask for the model's actions has."""
    return flag_count(plan.action_space)


def rule_of(action_space: Space) -> MaskRule:
    """Return the form of a mask for these actions."""
    return MaskRule.over(Layout(action_space, "action").fields)


def goes_against(mask: Array, rule: MaskRule, layout: Layout, actions: Sequence[Array]) -> Array:
    """Return booleans `[B]`: true where the action is masked.

    Args:
        mask: `[B, flags]`, in the form that `rule` gives.
        actions: Each field of `layout`, `[B, ...]`.
    """
    rows = np.arange(len(mask))
    choices = {
        field.path: (x - field.low).reshape(len(mask), -1).astype(np.int64)
        for field, x in zip(layout.fields, actions, strict=True)
        if field.path in rule.leaves
    }
    is_masked = np.zeros(len(mask), bool)
    for path, flags in rule.by_leaf(NUMPY_OPS, rule.gather(NUMPY_OPS, mask, (len(mask),))).items():
        if path in rule.depends_on:
            flags = flags[rows, choices[rule.depends_on[path]][:, 0]]
        first_columns = np.cumsum([0, *rule.leaves[path][: choices[path].shape[1] - 1]])
        is_masked |= ~np.take_along_axis(flags, choices[path] + first_columns, axis=1).all(axis=1)
    return is_masked


def mask_key_of(observation_space: Space, action_space: Space) -> str | None:
    """Return the `mask_key` of the part of the observation that is the action mask, or None if no part is.

    Raises:
        SpecError: If a part is called a mask but does not fit the actions, or if it is unclear which part is one.
    """
    actions = Layout(action_space, "action")
    rule = MaskRule.over(actions.fields)
    masks = []
    doubts = []
    for path, part in _named_parts(observation_space):
        name = re.sub("[^a-z]", "", path[-1].lower())
        if not _HINT_OF_A_MASK.search(name):
            continue
        key = ".".join(map(str, path))
        misfit = _misfit(part, actions)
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


def _misfit(part: Space, actions: Layout) -> str:
    """Return why `part` cannot be a mask for these actions, as the end of a sentence. It is empty if it can."""
    space = spaces.Tuple([part])
    try:
        rule = ObservedMask.at(space, 0, actions)
    except SpecError as error:
        return str(error).rstrip(".")
    if rule.refusal:
        return rule.refusal
    try:
        layout = Layout(space)
        check_mask(layout, 0, layout.fields, rule)
    except SpecError:
        if rule.depends_on:
            return (
                f"is {part!s:.120}, and a mask with a table needs flags for each discrete part of the action"
            )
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


def flag_count(action_space: Space) -> int:
    """Return the number of flags in a mask for these actions."""
    if isinstance(action_space, spaces.Discrete):
        return int(action_space.n)
    if isinstance(action_space, spaces.MultiDiscrete):
        return int(action_space.nvec.sum())
    if isinstance(action_space, spaces.MultiBinary):
        return 2 * math.prod(action_space.shape)
    return sum(flag_count(part) for _, part in tree.children(action_space) or ())
