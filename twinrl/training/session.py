"""`twinrl.train`: from a config, or from a run's folder, to a trained model."""

import contextlib
import functools
from typing import Any

from twinrl import backends
from twinrl.core.errors import InputError, SpecError
from twinrl.core.execution.runtime import TAKES_MASK, BackendName, BuiltModel
from twinrl.core.execution.workers import Workers
from twinrl.core.model.plan import Plan
from twinrl.core.specs.arguments import Flag, PathName, checked
from twinrl.core.specs.places import at
from twinrl.envs import describe_env, with_exact_id
from twinrl.envs.config import FROM_METHOD
from twinrl.envs.masks import mask_size_of
from twinrl.envs.opening import evaluates_apart, open_environments, refuse_one_object
from twinrl.training.algorithm import LogAlgorithm
from twinrl.training.building import plan_model, start_from
from twinrl.training.composing import compose_config
from twinrl.training.config import ConfigSource, RunConfig
from twinrl.training.default_model import warn_of_unsuited_spaces
from twinrl.training.footprint import check_memory
from twinrl.training.loop import Callback, Timetable
from twinrl.training.off_policy import ReplayTrainer
from twinrl.training.on_policy import RolloutTrainer
from twinrl.training.resuming import as_it_began, check_same_course, read_saved_config
from twinrl.training.runs import RunFolder
from twinrl.training.starting import Folder, Prepared, Session, Setting, open_session, training_backend
from twinrl.training.warm_start import is_warm_start

_LEAST_TUNED_EVALUATIONS = 10
_TRAINERS = {"rollout": RolloutTrainer, "replay": ReplayTrainer}


@checked
def train(
    config: ConfigSource | None = None,
    backend: BackendName | None = None,
    out: PathName | None = None,
    *,
    env: Any = None,
    resume: PathName | None = None,
    steps: int | None = None,
    device: Any = None,
    callback: Callback | None = None,
    progress: Flag = True,
) -> BuiltModel:
    """Train a model in environments.

    Args:
        config: An algorithm's name, a mapping, or the path of a YAML or JSON file. A resumed run needs it only if
            it held a function.
        backend: `torch` or `tf`. A resumed run keeps the one that it last used, unless another is named.
        out: A new folder for the run. With none, nothing is written.
        env: The environment, in place of the config's.
        resume: The folder of a run to continue.
        steps: The total of environment steps, in place of the config's.
        device: `cpu`, `gpu`, `gpu:N` or `auto`, in place of the config's.
        callback: `callback(report)` gets each row of metrics, and ends the run by returning False.
        progress: Whether to show progress on standard error.

    Returns:
        The trained model, on `backend`.
    """
    if config is None and resume is None:
        raise InputError("train needs a config, or the folder of a run to resume.")
    backend = training_backend(backend, resume)
    overrides = {"env": env, "steps": steps, "device": None if device is None else str(device)}
    settings = (
        read_saved_config(resume or "", **overrides)
        if config is None
        else compose_config(config, **overrides)
    )
    with session(settings, backend, out, resume) as started:
        started.run(callback, progress)
        return started.trainer.state.model()


def session(
    config: RunConfig, backend: str, out: Folder | None, resume: Folder | None
) -> contextlib.AbstractContextManager[Session]:
    """Open a run that is ready to go. Its workers, environments and folder stay open until the block ends."""
    setting = Setting(backend, config.device, config.worker_timeout, out, resume)
    return open_session(setting, functools.partial(_prepare, config, setting))


def _prepare(config: RunConfig, setting: Setting, workers: Workers, stack: contextlib.ExitStack) -> Prepared:
    resume = setting.resume
    if isinstance(config.algorithm, LogAlgorithm):
        name = config.algorithm.type
        raise SpecError(f"{name} learns from a log. Use twinrl offline train LOG --algorithm {name}.")
    config = config.replace(env=with_exact_id(config.env))
    if resume is not None:
        config = as_it_began(config, resume)

    own = workers.share(config.algorithm.num_envs, "algorithm.num_envs")
    envs = stack.enter_context(open_environments(config.env, own.stop - own.start, config.seed, own.start))
    config = _with_num_envs(config, envs.count * workers.size)
    algorithm = config.algorithm.for_warm_start() if is_warm_start(config.init) else config.algorithm
    config = config.replace(algorithm=algorithm.for_actions(envs.action_space))
    plan = plan_model(config, envs.observation_space, envs.action_space)
    _check_evaluation(config, plan)
    check_memory(config, plan, workers.size)
    config = config.replace(model=plan.spec)
    if resume is not None:
        check_same_course(config, resume)

    # A resumed run keeps the masks that it began with, so only a new one looks for `action_masks()`.
    envs.start(mask_size_of(plan) if resume is None else 0)
    if envs.uses_mask_method:
        config = config.replace(env=config.env.replace(masks=FROM_METHOD))
    if config.evaluation:
        refuse_one_object(envs)

    model = backends.load(setting.backend).new_model(
        plan, config.seed, config.dtype, workers.device(config.device)
    )
    backends.runtime(model).metadata.update(describe_env(config.env), **{TAKES_MASK: envs.masks is not None})
    if config.init and not (resume is not None and RunFolder.has_checkpoint(resume)):
        start_from(model, config.init)

    trainer = _TRAINERS[config.algorithm.experience](config, envs, model, workers)
    if resume is None and workers.rank == 0:
        warn_of_unsuited_spaces(plan)
    with RunFolder.saved_names(resume):
        return Prepared(trainer, _timetable(config), config.to_dict())


def _with_num_envs(config: RunConfig, count: int) -> RunConfig:
    """Return the config for `count` environments, which a vector environment may have decided."""
    algorithm = config.algorithm
    if algorithm.num_envs == count:
        return config
    if "num_envs" in algorithm.model_fields_set:
        raise SpecError(
            f"algorithm.num_envs: is {algorithm.num_envs}, but the vector environment has {count} copies. "
            "Leave it out."
        )
    with at("algorithm"):
        return config.replace(algorithm=algorithm.replace(num_envs=count))


def _check_evaluation(config: RunConfig, plan: Plan) -> None:
    if config.evaluation and config.evaluation.every and not evaluates_apart(config.env):
        raise SpecError(
            "evaluation.every: evaluating in this vector environment would cut its training episodes short. As the "
            "`env`, give a function that returns a fresh one; or leave this out, to evaluate at the end only."
        )
    if config.evaluation and not config.evaluation.deterministic and plan.acting_head().are_q_values:
        raise SpecError("evaluation.deterministic: a Q head has no distribution to draw from. Leave it out.")


def _timetable(config: RunConfig) -> Timetable:
    evaluate_every = None
    at_start = False
    if config.evaluation and evaluates_apart(config.env):
        default = config.algorithm.evaluate_every
        if config.tuned:
            default = min(default, max(config.steps // _LEAST_TUNED_EVALUATIONS, 1))
        evaluate_every = config.evaluation.every or default
        at_start = bool(config.init and config.init.warm_start)
    elif config.evaluation:
        evaluate_every = config.steps
    return Timetable(config.steps, config.log_every, config.checkpoint_every, evaluate_every, at_start)
