"""Open a run's environments: begin their episodes, and choose one for evaluation that leaves them alone."""

import contextlib
import itertools

import gymnasium as gym

from twinrl.core.errors import SpecError
from twinrl.core.execution.runtime import TAKES_MASK
from twinrl.core.spaces.tree import Space
from twinrl.envs.clipping import is_without_bounds, layers
from twinrl.envs.config import EnvConfig
from twinrl.envs.making import env_maker
from twinrl.envs.masks import mask_key_of, rule_of
from twinrl.envs.saved import plain_copy
from twinrl.envs.stepping import Environments
from twinrl.envs.vector import VectorCopies
from twinrl.envs.vector_forms import Lent, VectorAsEnv, VectorEnv, innermost
from twinrl.storage import Saved


def evaluation_env(config: EnvConfig) -> EnvConfig:
    """Return the environment in which a run evaluates: if it can be, one apart from those that it trains in."""
    factory = config.factory.like_it if isinstance(config.factory, Lent) else None
    return config if factory is None else config.replace(factory=factory)


def evaluates_apart(config: EnvConfig) -> bool:
    """Return whether an evaluation leaves the training episodes alone."""
    return not isinstance(evaluation_env(config).factory, Lent)


def refuse_one_object(envs: Environments) -> None:
    """Refuse a factory that returns the same environment each time, which evaluation would reset in mid-episode."""
    config = envs.config
    if config.factory is None or isinstance(config.factory, Lent):
        return
    if isinstance(envs.copies, VectorCopies):
        with env_maker(config)() as second:
            if isinstance(second, VectorAsEnv) and _objects(second.vector) & _objects(envs.copies.env):
                raise SpecError(
                    f"env: {config.name} returns the same object each time, or the same copies in it. Make fresh "
                    "ones in it, or give the vector environment itself as the `env`."
                )
    elif envs.copies.count == 1:  # Several copies have shown it already.
        Environments(config.replace(processes=0, masks=False), 2, seed=0).close()


def _objects(env: VectorEnv) -> set[int]:
    """Return the identities of a vector environment, and of the copies that it holds in this process."""
    inner = innermost(env)
    copies = inner.envs if isinstance(inner, gym.vector.SyncVectorEnv) else []
    return {id(inner), *(id(copy.unwrapped) for copy in copies)}


def refuse_hidden_mask(envs: Environments) -> None:
    """Refuse a wrapper that flattens or drops the part of the observation which is the only mask."""
    config = envs.config
    if not config.masks or envs.masks is not None or not (config.wrappers or config.factory):
        return
    if rule_of(envs.action_space).refusal or _mask_key(envs.observation_space, envs.action_space):
        return
    with plain_copy(envs) as env:
        for outer, inner in itertools.pairwise(layers(env)):
            if key := _mask_key(inner.observation_space, envs.action_space):
                raise SpecError(
                    f"env: the wrapper {type(outer).__name__} hides the action mask, which is the observation's "
                    f"part {key}. Take the wrapper away, since a model reads a Dict as it is; or set masks: false."
                )


def _mask_key(observation_space: Space, action_space: Space) -> str | None:
    with contextlib.suppress(SpecError):
        return mask_key_of(observation_space, action_space)
    return None


def action_space_of(envs: Environments, resumed: Saved | None) -> Space:
    """Return the space in which a run acts. A `resumed` model that has learned without the bounds keeps its own."""
    if resumed is not None and is_without_bounds(resumed.plan.action_space, envs.action_space):
        return resumed.plan.action_space
    return envs.action_space


def start_episodes(envs: Environments, resumed: Saved | None) -> None:
    """Begin the first episodes. A `resumed` model goes on with masks, or without the method's, as it has learned."""
    takes_mask = None if resumed is None else bool(resumed.metadata.get(TAKES_MASK))
    envs.start(mask_size=0 if takes_mask is False else None)
    if takes_mask and envs.masks is None:
        raise SpecError("env: this run was trained with action masks, but the environment gives none.")
