"""The vector environments of ALE and EnvPool, where they depart from Gymnasium's interface."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import data_equivalence

from twinrl.core.errors import SpecError
from twinrl.envs.isolation import copy_value
from twinrl.envs.vector_forms import VectorEnv, innermost

Remake: TypeAlias = Callable[[int], VectorEnv]
"""Makes a vector environment anew from a seed, and returns it with no wrappers."""
_SEED_LIMIT = 2**31 - 2**20
"""EnvPool adds a copy's number to the seed, and the sum has 31 bits."""


def is_ale(spec: object) -> bool:
    """Return whether this is the spec of one of ALE's games, or of its vector form."""
    if not isinstance(spec, EnvSpec):
        return False
    return any(str(point).startswith("ale_py") for point in (spec.entry_point, spec.vector_entry_point))


def make_ale(spec: EnvSpec, copies: int, options: Mapping[str, Any]) -> VectorEnv:
    """Make ALE's vector form with its clipping in a wrapper, under which the game's score can be seen."""
    options = dict(options)
    render_mode = options.pop("render_mode", None)
    clips = options.pop("reward_clipping", True)
    env = gym.make_vec(
        spec, copies, vectorization_mode="vector_entry_point", reward_clipping=False, **options
    )
    if clips:
        env = gym.wrappers.vector.TransformReward(env, lambda rewards: np.clip(rewards, -1, 1))
    return _ShowsObservations(env) if render_mode else env


def refuse_ale_settings(env: VectorEnv) -> None:
    """Refuse an ALE vector environment whose steps or rewards would be misread."""
    inner = innermost(env)
    if not (type(inner).__module__.startswith("ale_py") and inner.spec):
        return
    if inner.spec.kwargs.get("life_loss_info"):
        raise SpecError(
            "env: with life_loss_info, ALE signals an episode's end without a reset, which no autoreset mode "
            "allows. Leave it out, or use episodic_life."
        )
    if inner.spec.kwargs.get("reward_clipping", True):
        raise SpecError(
            "env: this ALE vector environment clips its rewards, and so hides the game's score. Give its id with "
            "vector: native; or make it with reward_clipping=False, and wrap it in "
            "gymnasium.wrappers.vector.ClipReward(env, -1, 1)."
        )


class _ShowsObservations(gym.vector.VectorWrapper):
    """Renders the newest frame of each observation, since ALE's vector form gives no other picture."""

    render_mode = "rgb_array"

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self.metadata = {**env.metadata, "render_modes": ["rgb_array"], "render_fps": 15}

    def reset(self, **arguments: Any) -> Any:
        self._obs, info = self.env.reset(**arguments)
        return self._obs, info

    def step(self, actions: Any) -> Any:
        self._obs, *rest = self.env.step(actions)
        return self._obs, *rest

    def render(self) -> Any:
        frames = self._obs[:, -1]
        return tuple(frames if frames.ndim == 4 else np.repeat(frames[..., None], 3, axis=-1))


def remaker(env: VectorEnv, factory: Callable[..., Any], options: Mapping[str, Any]) -> Remake | None:
    """Return how to seed an environment that takes a seed only as it is made. None if `reset` seeds it.

    Args:
        env: What `factory(**options)` returned.
    """
    inner = innermost(env)
    if any(base.__module__.startswith("envpool") for base in type(inner).__mro__) and hasattr(
        inner.spec, "config"
    ):
        return functools.partial(_remade_pool, inner)
    if hasattr(inner, "env_fns") or not _takes_seed(factory) or not _ignores_seed(env):
        return None

    def make(seed: int) -> VectorEnv:
        return innermost(factory(**{**options, "seed": _mixed(options.get("seed"), seed)}))

    try:
        make(0).close()
    except TypeError:  # It passes its keywords on to something that takes no seed.
        return None
    return make


def _remade_pool(pool: Any, seed: int) -> VectorEnv:
    config = pool.spec.config
    seeds = {"seed": _mixed(config.seed, seed)}
    if getattr(config, "env_seed", None):
        seeds["env_seed"] = [_mixed(own, seed) for own in config.env_seed]  # type: ignore[assignment]
    remade: VectorEnv = type(pool)(type(pool.spec)(config._replace(**seeds)))
    vars(remade).update({name: x for name, x in vars(pool).items() if name.startswith("_render")})
    return remade


def _mixed(own: object, seed: int) -> int:
    """Return a seed that depends on the user's `own` too."""
    return ((own if isinstance(own, int) else 0) + seed) % _SEED_LIMIT


def _takes_seed(factory: Callable[..., Any]) -> bool:
    parameters = inspect.signature(factory).parameters.values()
    return any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in parameters)


def _ignores_seed(env: VectorEnv) -> bool:
    with warnings.catch_warnings(action="ignore"):
        first = copy_value(env.reset(seed=0)[0])
        return not data_equivalence(first, env.reset(seed=0)[0], exact=True)
