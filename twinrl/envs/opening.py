"""Open the environments in which a run trains, and choose the one in which it evaluates."""

import contextlib

from twinrl.core.errors import SpecError
from twinrl.envs.config import EnvConfig
from twinrl.envs.copies import Environments
from twinrl.envs.making import env_maker, refuse_running_statistics
from twinrl.envs.stepping import BatchOfEnvs
from twinrl.envs.vector import VectorEnvironments
from twinrl.envs.vector_forms import Lent, VectorAsEnv


def open_environments(config: EnvConfig, count: int, seed: int, first: int = 0) -> BatchOfEnvs:
    """Return the environments of `config`, whose spaces are known. The caller must `start` and close them.

    Args:
        config: What to make.
        count: How many copies. A vector environment that is lent, or that a factory makes, keeps its own number.
        seed: The run's.
        first: The first copy's number among all workers' copies.
    """
    if config.processes:
        return Environments(config, count, seed, first, start=False)
    env = env_maker(config, copies=count)()  # Only its result shows what a factory makes.
    if isinstance(env, VectorAsEnv):
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(env.close)
            refuse_running_statistics(env)
            envs = VectorEnvironments(env.vector, config, seed, first)
            on_failure.pop_all()
        return envs
    return Environments(config, count, seed, first, start=False, first_copy=env)


def evaluation_env(config: EnvConfig) -> EnvConfig:
    """Return the environment in which a run evaluates: if it can be, one apart from those that it trains in."""
    factory = config.factory.like_it() if isinstance(config.factory, Lent) else None
    return config if factory is None else config.replace(factory=factory)


def evaluates_apart(config: EnvConfig) -> bool:
    """Return whether an evaluation leaves the training episodes alone."""
    return not isinstance(evaluation_env(config).factory, Lent)


def refuse_one_object(envs: BatchOfEnvs) -> None:
    """Refuse a factory that returns the same environment each time, which evaluation would reset in mid-episode."""
    config = envs.config
    if config.factory is None or isinstance(config.factory, Lent):
        return
    if isinstance(envs, VectorEnvironments):
        with env_maker(config)() as second:
            if isinstance(second, VectorAsEnv) and envs.steps_through(second.vector):
                raise SpecError(
                    f"env: {config.name} returns the same object each time. Make a fresh one in it, or give the "
                    "vector environment itself as the `env`."
                )
    elif envs.count == 1:  # Several copies have shown it already.
        Environments(config.replace(processes=0, masks=False), 2, seed=0).close()
