"""Run a model for whole episodes."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from twinrl.backends import runtime
from twinrl.core.errors import InputError, RunError, TwinRLError
from twinrl.core.execution.runtime import TAKES_MASK, Runtime
from twinrl.core.specs.arguments import Flag, PathName, checked
from twinrl.core.specs.options import Count, NonNegative, Size
from twinrl.envs.batches import flat_mask
from twinrl.envs.config import EnvConfig
from twinrl.envs.making import make_env
from twinrl.envs.masks import MASK_KEY, MaskedEnv, mask_size_of
from twinrl.envs.saved import saved_env
from twinrl.envs.video import recording
from twinrl.policy import Policy
from twinrl.records.translating import translator

MAX_STEPS = 30_000


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The environment's own return and the length of each episode."""

    returns: tuple[float, ...]
    lengths: tuple[int, ...]
    illegal_actions: int
    """How many Discrete actions went against the environment's mask."""
    unfinished: int
    """How many episodes were stopped at `max_steps`."""

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    def to_dict(self) -> dict[str, Any]:
        return {
            "mean_return": self.mean_return,
            "std_return": float(np.std(self.returns)),
            "median_return": float(np.median(self.returns)),
            "mean_length": float(np.mean(self.lengths)),
            "episodes": len(self.returns),
            **dataclasses.asdict(self),
        }


class _Episode(NamedTuple):
    total: float
    length: int
    illegal: int
    finished: bool
    had_masks: bool


@checked
def evaluate(
    model: Any,
    env: Any = None,
    *,
    episodes: Size = 10,
    seed: Count = 0,
    deterministic: Flag | None = None,
    temperature: NonNegative | None = None,
    max_steps: Size | None = None,
    video: PathName | None = None,
) -> Evaluation:
    """Run `episodes` episodes, seeded `seed`, `seed + 1`, ..., in an environment of their own.

    An id or a factory is prepared as in the model's training. The model takes its best action, unless
    `deterministic` is false or a Q head gets a `temperature`. An environment that is registered with no time
    limit is stopped after 30,000 steps, unless `max_steps` says otherwise.
    """
    deterministic = _is_deterministic(runtime(model), deterministic, temperature)
    config = saved_env(runtime(model).metadata, env)
    policy = Policy(model, seed=seed, temperature=temperature)
    with contextlib.ExitStack() as stack:
        made = stack.enter_context(make_env(config, "rgb_array" if video else None))
        _check_actions(runtime(model), made.action_space, config)
        trained_with_masks = runtime(model).metadata.get(TAKES_MASK)
        if trained_with_masks is False:
            made.mask_size = 0  # It is scored as it was trained, without the masks of `action_masks()`.
        elif runtime(model).plan.action_space == made.action_space or trained_with_masks:
            made.mask_size = mask_size_of(runtime(model).plan)
        add_frame = stack.enter_context(recording(made, video)) if video else lambda: None
        limit = max_steps or max(MAX_STEPS, (made.spec and made.spec.max_episode_steps) or 0)
        played = [
            _play(policy, made, config, seed + episode, deterministic, limit, add_frame)
            for episode in range(episodes)
        ]
    returns, lengths, illegal, finished, had_masks = zip(*played, strict=True)
    if trained_with_masks and not any(had_masks):
        cause = "masks are turned off"
        if config.masks:
            cause = f"{config.name} gives none, in info['action_mask'] or from action_masks()"
        warnings.warn(
            f"this model was trained with action masks, but {cause}. It may have taken illegal actions.",
            stacklevel=1,
        )
    return Evaluation(returns, lengths, sum(illegal), episodes - sum(finished))


def _is_deterministic(model: Runtime, asked: bool | None, temperature: float | None) -> bool:
    if asked and temperature:
        raise InputError("a temperature draws actions, so it cannot be deterministic. Leave one of them out.")
    if asked is False and not temperature and model.plan.acting_head().are_q_values:
        raise InputError(
            "a Q head has no distribution of its own. To draw actions, give a temperature above 0."
        )
    return not temperature if asked is None else asked


def _check_actions(model: Runtime, space: spaces.Space[Any], config: EnvConfig) -> None:
    own = model.plan.action_space
    if not _same_actions(own, space) and not translator(model).answers_in(space):
        raise InputError(f"the model acts in {own}, but {config.name} takes actions in {space}.")


def _same_actions(own: spaces.Space[Any], theirs: spaces.Space[Any]) -> bool:
    """Return whether two action spaces hold the same actions, whatever number types they declare."""
    if isinstance(own, spaces.Dict) and isinstance(theirs, spaces.Dict):
        return own.keys() == theirs.keys() and all(_same_actions(own[key], theirs[key]) for key in own.keys())  # noqa: SIM118
    if isinstance(own, spaces.Tuple) and isinstance(theirs, spaces.Tuple):
        return len(own) == len(theirs) and all(map(_same_actions, own, theirs))
    if own.shape != theirs.shape:
        return False
    if isinstance(own, spaces.Box) and isinstance(theirs, spaces.Box):
        return np.allclose(own.low, theirs.low) and np.allclose(own.high, theirs.high)
    choices = _choices(own)
    return choices is not None and choices == _choices(theirs)


def _choices(space: spaces.Space[Any]) -> tuple[Any, Any] | None:
    """Return each component's first choice and its number of choices, or None if `space` is not discrete."""
    if isinstance(space, spaces.Discrete):
        return int(space.start), int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.tolist(), space.nvec.tolist()
    if isinstance(space, spaces.MultiBinary):
        return np.full(space.shape, 0).tolist(), np.full(space.shape, 2).tolist()
    return None


def _is_illegal(action: Any, env: MaskedEnv, mask: Any) -> bool:
    """Return whether a Discrete action goes against the environment's mask, used or not."""
    space = env.action_space
    if not isinstance(space, spaces.Discrete):
        return False
    # A mask that is not in use may be anything, and the method behind it may not even work.
    with contextlib.suppress(Exception):
        mask = env.method_mask() if mask is None else mask
        if mask is not None:
            flags = flat_mask(mask).ravel()
            return bool(flags.size == space.n and not flags[action - space.start])
    return False


def _play(
    policy: Any,
    env: MaskedEnv,
    config: EnvConfig,
    seed: int,
    deterministic: bool,
    limit: int,
    add_frame: Callable[[], None],
) -> _Episode:
    had_masks = False
    total, length, illegal, ended, reward = 0.0, 0, 0, False, 0.0
    clip = config.reward_clip or math.inf
    policy.reset()
    try:
        observation, info = env.reset(seed=seed)
        add_frame()
        while not ended and length < limit:
            mask = info.get(MASK_KEY)
            use_mask = bool(config.masks) and mask is not None
            had_masks |= use_mask
            action = policy.act(
                observation,
                deterministic=deterministic,
                action_mask=flat_mask(mask) if use_mask else None,
                reward=min(max(reward, -clip), clip),
            )
            illegal += _is_illegal(action, env, mask)
            observation, given, terminated, truncated, info = env.step(action)
            reward, length, ended = float(given), length + 1, bool(terminated or truncated)
            if not math.isfinite(reward):
                raise RunError(f"the reward is {reward}.".replace("nan", "NaN"))
            total += reward
            add_frame()
    except Exception as error:
        where = f"evaluation in {config.name}, seed {seed}, step {length}"
        if isinstance(error, TwinRLError):
            raise type(error)(f"{where}: {error}") from None
        raise RunError(f"{where}: {type(error).__name__}: {error}") from error
    return _Episode(total, length, illegal, ended, had_masks)
