"""Sort a model's wrappers: a file holds some, some change nothing that it sees or does, and the rest are refused."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.utils.env_checker import data_equivalence

from twinrl import backends
from twinrl.core.errors import TwinRLError, UnsupportedError
from twinrl.core.execution.runtime import BuiltModel
from twinrl.core.model.wrapping import Wrappers
from twinrl.envs.clipping import layers
from twinrl.envs.config import EnvConfig, WrapperConfig
from twinrl.envs.episodes import EpisodeRunner, Timestep
from twinrl.envs.evaluation import evaluate
from twinrl.envs.frames import FrameStack
from twinrl.envs.isolation import copy_value
from twinrl.envs.making import Env, find_wrapper, make_env
from twinrl.envs.masks import MaskedEnv
from twinrl.envs.saved import recorded_wrappers, saved_env, saved_reward_clip, without_reward_wrappers
from twinrl.envs.wrappers import only_watches
from twinrl.interop.export.held import clip_rewards, hold_frame_stack, holder_of
from twinrl.policy import Policy
from twinrl.records.log_schema import schema_of

_WATCHED_EPISODES = 3
_WATCHED_STEPS = 200
_LEAVE_THEM = (
    "To apply all the wrappers yourself, around the file, give --no-wrappers (in Python, wrappers=False)."
)


class Unwrapped(NamedTuple):
    """What a file holds, and where it can be tried.

    Attributes:
        wrappers: Those that it holds. None if there are none.
        wrapped: The model's environment, if that has been needed or named.
        bare: The file's: the same, without the wrappers that it holds.
    """

    wrappers: Wrappers | None = None
    wrapped: EnvConfig | None = None
    bare: EnvConfig | None = None


class Tap(gym.Wrapper[Any, Any, Any, Any]):
    """Notes what passes between two wrappers."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.exchanged: list[Any] = []
        self.rewards: list[float] = []

    def __getattr__(self, name: str) -> Any:
        """A wrapper may read the attributes of the environment directly inside it."""
        if name == "env" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, **arguments: Any) -> Any:
        obs, info = self.env.reset(**arguments)
        self.exchanged.append(copy_value(obs))
        return obs, info

    def step(self, action: Any) -> Any:
        self.exchanged.append(copy_value(action))
        obs, reward, *rest = self.env.step(action)
        self.exchanged.append(copy_value(obs))
        self.rewards.append(float(reward))
        return obs, reward, *rest


def playable_env(model: BuiltModel, env: Any) -> EnvConfig:
    """Return the config of `env`, or with None of the model's own. Raise unless the model can act there."""
    runtime = backends.runtime(model)
    metadata: Mapping[str, Any] = runtime.metadata
    if env is None and not runtime.plan.prev_rewards:
        metadata = without_reward_wrappers(metadata)
    config = saved_env(metadata, env)
    evaluate(model, config, episodes=1, max_steps=1)
    return config


def unwrap(model: BuiltModel, env: Any) -> Unwrapped:
    """Return what a file of the model must hold. The environment is made only if it is named, or has wrappers.

    Args:
        model: A built model.
        env: As `evaluate` takes it.

    Raises:
        UnsupportedError: If a wrapper changes observations or actions, and a file cannot hold it.
    """
    runtime = backends.runtime(model)
    plan = runtime.plan
    names = recorded_wrappers(
        runtime.metadata if plan.prev_rewards else without_reward_wrappers(runtime.metadata)
    )
    try:
        config = playable_env(model, env) if names or env is not None else None
    except TwinRLError as error:
        if env is not None:
            raise
        raise type(error)(f"the file must hold {', '.join(names)}, but {error} {_LEAVE_THEM}") from None

    unwrapped = Unwrapped(None, config, config)
    if config is not None and (config.wrappers or config.atari or config.frame_stack > 1):
        unwrapped = _sort(model, config)
    limit = saved_reward_clip(runtime.metadata)
    wrappers = unwrapped.wrappers or Wrappers.none(plan.observations.space, plan.action_space)
    if plan.prev_rewards:
        return unwrapped._replace(wrappers=clip_rewards(wrappers, -limit, limit))
    return unwrapped


def _sort(model: BuiltModel, config: EnvConfig) -> Unwrapped:
    if config.atari:
        raise _refusal("atari", "it skips and resizes frames")
    runtime = backends.runtime(model)
    sees_rewards = bool(runtime.plan.prev_rewards)
    tap = WrapperConfig(type=f"{__name__}:{Tap.__name__}")
    tapped = config.replace(wrappers=[tap, *(each for wrapper in config.wrappers for each in (wrapper, tap))])
    with make_env(tapped) as environment:
        taps = [layer for layer in layers(environment) if isinstance(layer, Tap)][::-1]
        held = Wrappers.none(taps[0].observation_space, taps[0].action_space)
        kept, unknown = [], []
        for named, inside, outside in zip(config.wrappers, taps, taps[1:], strict=False):
            kind = find_wrapper(named.type)
            made = next((layer for layer in layers(outside) if type(layer) is kind), outside.env)
            is_for_rewards = isinstance(made, gym.RewardWrapper)
            hold = holder_of(kind)
            if hold is None or is_for_rewards:
                kept.append(named)
            try:
                if hold is not None:
                    held = hold(held, made, named.options)
                elif isinstance(made, gym.ObservationWrapper | gym.ActionWrapper):
                    raise UnsupportedError(f"it changes {_changed_by(made)}")
                elif is_for_rewards and sees_rewards:
                    raise UnsupportedError("it changes the rewards that the model's memory reads")
                elif not is_for_rewards and not only_watches(kind):
                    unknown.append((named, inside, outside))
            except UnsupportedError as cause:
                raise _refusal(named.type, str(cause)) from None
        if config.frame_stack > 1:
            held = hold_frame_stack(held, next(x for x in layers(environment) if isinstance(x, FrameStack)))
        if unknown:
            _play(model, environment, config)

    for named, inside, outside in unknown:
        if not data_equivalence(inside.exchanged, outside.exchanged, exact=True):
            raise _refusal(named.type, "it changes observations or actions")
        if sees_rewards and inside.rewards != outside.rewards:
            raise _refusal(named.type, "it changes the rewards that the model's memory reads")
    bare = config.replace(wrappers=kept, frame_stack=1)
    if len(kept) == len(config.wrappers) and config.frame_stack == 1 and not sees_rewards:
        return Unwrapped(None, config, config)
    if schema_of(runtime.metadata) is not None:
        raise UnsupportedError(f"a model from a log takes features, and no wrappers. {_LEAVE_THEM}")
    return Unwrapped(held, config, bare)


def _changed_by(wrapper: Env) -> str:
    return "observations" if isinstance(wrapper, gym.ObservationWrapper) else "actions"


def _refusal(name: str, cause: str) -> UnsupportedError:
    return UnsupportedError(f"a file cannot hold the model's wrapper {name}, and {cause}. {_LEAVE_THEM}")


def _play(model: BuiltModel, environment: MaskedEnv, config: EnvConfig) -> None:
    """Let the model play a little, so that the taps show what each wrapper does."""
    environment.fit_masks_to(backends.runtime(model))
    runner = EpisodeRunner(environment, config)
    policy = Policy(model, masks=False)

    def act(timestep: Timestep) -> Any:
        return policy.act(timestep.obs, True, timestep.mask, timestep.clipped_reward)

    for seed in range(_WATCHED_EPISODES):
        policy.reset()
        with runner.locating_errors(f"the model, in the episode with seed {seed}"):
            for _ in runner.run(act, seed, _WATCHED_STEPS):
                pass
