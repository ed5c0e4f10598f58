"""The forms in which a vector environment is given: an object that the user lends, a factory's result, or an id."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import cloudpickle  # type: ignore[import-untyped]
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space, iterate

from twinrl.core.errors import InputError
from twinrl.envs import batches
from twinrl.envs.clipping import OWN_REWARD, layers
from twinrl.envs.isolation import Isolated
from twinrl.envs.vector_infos import FINAL_INFO, FINAL_OBS, only_entry

VectorEnv: TypeAlias = gym.vector.VectorEnv[Any, Any, Any]


def innermost(env: VectorEnv) -> VectorEnv:
    inner: VectorEnv = layers(env)[-1]
    return inner


def declared_mode(env: VectorEnv) -> AutoresetMode | None:
    """Return how `env` begins a new episode, or None if it does not say."""
    # The attribute comes first: `metadata` may be one dict that all environments of a class share and overwrite.
    mode = getattr(innermost(env), "autoreset_mode", None)
    if mode is None and env.metadata is not gym.vector.VectorEnv.metadata:
        mode = env.metadata.get("autoreset_mode")
    try:
        return None if mode is None else AutoresetMode(mode)
    except ValueError:
        raise InputError(f"the autoreset mode {mode!r:.80} is not one of Gymnasium's three modes.") from None


def holds_one_task(env: VectorEnv) -> bool:
    """Return whether the copies are known to be alike: they come from an id, or from equal functions."""
    inner = innermost(env)
    if not isinstance(inner, SyncVectorEnv | AsyncVectorEnv) or inner.spec is not None:
        return True
    if isinstance(inner, SyncVectorEnv) and len({type(each.unwrapped).__name__ for each in inner.envs}) > 1:
        return False
    functions = {id(function): function for function in inner.env_fns}.values()
    with contextlib.suppress(Exception):
        return len(functions) == 1 or len({cloudpickle.dumps(function) for function in functions}) == 1
    return False


class Lent:
    """The factory for a vector environment that the user has handed over. twinrl never closes that."""

    def __init__(self, env: VectorEnv) -> None:
        self.env = env
        self.__module__ = type(env).__module__
        self.__qualname__ = f"<{type(env).__name__}>"

    def __call__(self) -> VectorEnv:
        return _KeptOpen(self.env)

    def __deepcopy__(self, memo: object) -> "Lent":
        return self

    @functools.cached_property
    def like_it(self) -> Callable[[], Any] | None:
        """A function that makes a separate environment of the same tasks; or None, if there is no telling how."""
        env = self.env
        if isinstance(env, SyncVectorEnv | AsyncVectorEnv):
            makers = list(env.env_fns)[: 1 if holds_one_task(env) else None]  # A generator is spent by now.
            try:
                if isinstance(env, SyncVectorEnv) and not (
                    makers and all(_makes_fresh(make, env) for make in makers)
                ):
                    # They are copied now, since they may hold more by the time of an evaluation.
                    twins = [copy.deepcopy(_as_given(each)) for each in env.envs]
                    makers = [functools.partial(copy.deepcopy, twin) for twin in twins]
            except Exception:  # Not every environment can be copied.
                return None
            return makers[0] if len(makers) == 1 else functools.partial(SyncVectorEnv, makers)
        # A wrapper's spec is that of what it wraps.
        if isinstance(env.spec, EnvSpec) and not isinstance(env, gym.vector.VectorWrapper):
            return functools.partial(gym.make_vec, env.spec)
        return None


def _makes_fresh(make: Callable[[], Any], env: SyncVectorEnv) -> bool:
    """Return whether one of the functions of `env` makes a new environment, and not one of its copies."""
    try:
        made = make()
    except Exception:  # It may take its environment out of a list.
        return False
    if any(made.unwrapped is each.unwrapped for each in env.envs):
        return False
    made.close()
    return True


def _as_given(env: Any) -> Any:
    """Return a copy of a `SyncVectorEnv` without the wrapper that a run puts around it."""
    return env.env if isinstance(env, Isolated) else env


class _KeptOpen(gym.vector.VectorWrapper):
    def close(self, **_: Any) -> None:
        pass


class VectorAsEnv(gym.Env[Any, Any]):
    """A vector environment with a plain one's spaces. With one copy it can also be stepped as a plain one.

    Attributes:
        vector: The vector environment, inside its `VectorAdapter`.
    """

    def __init__(self, vector: VectorEnv) -> None:
        self.vector = vector
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        self.metadata = dict(vector.metadata)
        self.render_mode = vector.render_mode
        if isinstance(vector.spec, EnvSpec):
            self.spec = vector.spec
        self._batched_space = batch_space(self.observation_space, 1)
        self._stack_actions = batches.Stacker(self.action_space, "action")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if self.vector.num_envs != 1:
            raise InputError(
                f"this needs a single environment, and got a vector environment of {self.vector.num_envs} copies."
            )
        obs, info = self.vector.reset(seed=seed, options=options)
        return self._only(obs), only_entry(info)

    def step(self, action: Any) -> Any:
        obs, rewards, terminated, truncated, info = self.vector.step(self._stack_actions([action]))
        own_obs, own_info = self._only(obs), only_entry(info)
        if (terminated[0] or truncated[0]) and FINAL_OBS in info:
            own_obs, own_info = info[FINAL_OBS][0], own_info.get(FINAL_INFO, {})
        if OWN_REWARD in info:
            own_info[OWN_REWARD] = float(info[OWN_REWARD][0])
        return own_obs, float(rewards[0]), bool(terminated[0]), bool(truncated[0]), own_info

    def set_generators(self, seed: int) -> None:
        """Give the copy the generator that `reset(seed=seed)` would."""
        self.vector.set_generators(seed)  # type: ignore[attr-defined]

    def render(self) -> Any:
        frames = self.vector.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self.vector.close()

    def _only(self, obs: Any) -> Any:
        return next(iter(iterate(self._batched_space, obs)))
