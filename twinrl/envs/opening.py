"""Choose the environment in which a run evaluates, and see that it leaves the training ones alone."""

import gymnasium as gym

from twinrl.core.errors import SpecError
from twinrl.envs.config import EnvConfig
from twinrl.envs.making import env_maker
from twinrl.envs.stepping import Environments
from twinrl.envs.vector import VectorCopies
from twinrl.envs.vector_forms import Lent, VectorAsEnv, VectorEnv, innermost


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
    elif envs.count == 1:  # Several copies have shown it already.
        Environments(config.replace(processes=0, masks=False), 2, seed=0).close()


def _objects(env: VectorEnv) -> set[int]:
    """Return the identities of a vector environment, and of the copies that it holds in this process."""
    inner = innermost(env)
    copies = inner.envs if isinstance(inner, gym.vector.SyncVectorEnv) else []
    return {id(inner), *(id(copy.unwrapped) for copy in copies)}
