"""The forms in which a vector environment is given: an object that the user lends, a factory's result, or an id."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, iterate

from twinrl.core.errors import InputError
from twinrl.envs import batches

VectorEnv: TypeAlias = gym.vector.VectorEnv[Any, Any, Any]


def layers(env: VectorEnv) -> list[VectorEnv]:
    """Return `env` and whatever it wraps, from the outside in."""
    return [env, *layers(env.env)] if isinstance(env, gym.vector.VectorWrapper) else [env]


def innermost(env: VectorEnv) -> VectorEnv:
    return layers(env)[-1]


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    """Return how `env` begins a new episode. One that does not say has Gymnasium's default, `NEXT_STEP`."""
    # The attribute comes first: `metadata` may be one dict that all environments of a class share and overwrite.
    mode = getattr(innermost(env), "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode or AutoresetMode.NEXT_STEP)
    except ValueError:
        raise InputError(f"the autoreset mode {mode!r:.80} is not one of Gymnasium's three modes.") from None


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

    def like_it(self) -> Callable[[], Any] | None:
        """Return a function that makes a separate environment of the same task; or None, if there is no telling how."""
        env = self.env
        if isinstance(env, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
            return env.env_fns[0]
        # A wrapper's spec is that of what it wraps.
        if isinstance(env.spec, EnvSpec) and not isinstance(env, gym.vector.VectorWrapper):
            return functools.partial(gym.make_vec, env.spec)
        return None


class _KeptOpen(gym.vector.VectorWrapper):
    def close(self, **_: Any) -> None:
        pass


class VectorAsEnv(gym.Env[Any, Any]):
    """A vector environment with a plain one's spaces. With one copy it can also be stepped as a plain one.

    Attributes:
        vector: The vector environment.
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
        return self._only(obs), _only_entry(info)

    def step(self, action: Any) -> Any:
        obs, rewards, terminated, truncated, info = self.vector.step(self._stack_actions([action]))
        own_obs, own_info = self._only(obs), _only_entry(info)
        if (terminated[0] or truncated[0]) and "final_obs" in info:
            own_obs, own_info = info["final_obs"][0], own_info.get("final_info", {})
        return own_obs, float(rewards[0]), bool(terminated[0]), bool(truncated[0]), own_info

    def render(self) -> Any:
        frames = self.vector.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self.vector.close()

    def _only(self, obs: Any) -> Any:
        return next(iter(iterate(self._batched_space, obs)))


def _only_entry(info: dict[str, Any]) -> dict[str, Any]:
    """Return a one-copy vector environment's `info` as a plain environment gives it."""
    own = {}
    for key, value in info.items():
        if isinstance(value, dict):
            own[key] = _only_entry(value)
        elif not (key.startswith("_") and key[1:] in info):
            own[key] = value[0] if getattr(value, "shape", ())[:1] == (1,) else value
    return own
