"""`twinrl.train`: from a config, or from a run's folder, to a trained model."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from twinrl import backends
from twinrl.core.errors import InputError
from twinrl.core.execution.runtime import TAKES_MASK
from twinrl.core.execution.workers import Workers
from twinrl.core.model.plan import Plan
from twinrl.core.specs.arguments import Flag, PathName, checked
from twinrl.envs import Environments, describe_env, with_exact_id
from twinrl.envs.config import FROM_METHOD
from twinrl.envs.masks import mask_size_of
from twinrl.training.building import plan_model, start_from
from twinrl.training.config import ConfigSource, RunConfig, read_config
from twinrl.training.default_model import warn_of_unsuited_spaces
from twinrl.training.dqn import DqnTrainer
from twinrl.training.footprint import check_memory
from twinrl.training.loop import Callback, Loop, Timetable
from twinrl.training.online import OnlineTrainer
from twinrl.training.ppo import PpoTrainer
from twinrl.training.resuming import (
    began_with_mask_method,
    began_with_model,
    check_unchanged,
    read_saved_config,
)
from twinrl.training.runs import Checkpoint, RunFolder
from twinrl.training.sac import SacTrainer
from twinrl.training.starting import join_workers, run_folder, training_backend

Folder = str | os.PathLike[str]
_TRAINERS: dict[str, type[OnlineTrainer]] = {"ppo": PpoTrainer, "dqn": DqnTrainer, "sac": SacTrainer}


@checked
def train(
    config: ConfigSource | None = None,
    backend: str | None = None,
    out: PathName | None = None,
    *,
    resume: PathName | None = None,
    steps: int | None = None,
    device: Any = None,
    callback: Callback | None = None,
    progress: Flag = True,
) -> Any:
    """Train a model, and return it. The run is written to the folder `out`; with none, nothing is written.

    `resume` continues the run in that folder, on the backend that it last used unless `backend` names another.
    It needs the `config` again only if that held a function. `steps` and `device` override the config's.
    `callback(report)` gets each row of metrics, and ends the run by returning False.
    """
    if config is None and resume is None:
        raise InputError("train needs a config, or the folder of a run to resume.")
    backend = training_backend(backend, resume)
    changes = {"steps": steps, "device": None if device is None else str(device)}
    settings = (
        read_saved_config(resume or "", **changes) if config is None else read_config(config, **changes)
    )
    with session(settings, backend, out, resume) as run:
        run.loop.run(run.checkpoint, callback, progress)
        return run.trainer.model()


class Session(NamedTuple):
    trainer: OnlineTrainer
    loop: Loop
    checkpoint: Checkpoint | None


@contextlib.contextmanager
def session(config: RunConfig, backend: str, out: Folder | None, resume: Folder | None) -> Iterator[Session]:
    """A run that is ready to go. Its workers, environments and folder are open until the block ends."""
    if resume is not None and out is not None and os.path.realpath(out) != os.path.realpath(resume):
        raise InputError("a resumed run goes on in its own folder, so it takes no other `out`.")
    with contextlib.ExitStack() as stack:
        workers = join_workers(backend, config.worker_timeout, config.device)
        stack.callback(workers.close)
        if out is not None and resume is None and workers.rank == 0:
            RunFolder.check_free(out)
        trainer = _prepare(config, backend, workers, resume, stack)
        path, saved = out if resume is None else resume, trainer.config.to_dict()
        folder, checkpoint = stack.enter_context(
            run_folder(path, saved, backend, workers, resume is not None)
        )
        yield Session(trainer, Loop(trainer, _timetable(config), workers, folder), checkpoint)


def _prepare(
    config: RunConfig, backend: str, workers: Workers, resume: Folder | None, stack: contextlib.ExitStack
) -> OnlineTrainer:
    """Do all that can refuse a config, before anything is written."""
    config = config.replace(env=with_exact_id(config.env))
    share = workers.share(config.algorithm.num_envs, "algorithm.num_envs")
    if resume is not None and config.env.masks and began_with_mask_method(resume):
        config = _with_mask_method(config)
    count = share.stop - share.start
    envs = stack.enter_context(Environments(config.env, count, config.seed, share.start, start=False))
    plan = _plan(config, envs, resume)
    check_memory(config, plan, workers.size)
    # A resumed run keeps the masks that it began with, so only a new one looks for `action_masks()`.
    envs.start(mask_size_of(plan) if resume is None else 0)
    if envs.uses_mask_method:
        config = _with_mask_method(config)
    if config.env.factory is not None and config.evaluation and envs.count == 1:
        # Two copies show a factory that returns one object, which evaluation would reset in mid-episode.
        Environments(config.env.replace(processes=0, masks=False), 2, config.seed).close()
    config = config.replace(model=plan.spec)
    if resume is not None:
        check_unchanged(config, resume)
    weights = plan.initial_weights(config.seed, config.dtype)
    model = backends.load(backend).from_plan(plan, weights, config.dtype, workers.device(config.device))
    backends.runtime(model).metadata.update(describe_env(config.env), **{TAKES_MASK: envs.masks is not None})
    if config.init and not (resume is not None and RunFolder.has_checkpoint(resume)):
        start_from(model, config.init)
    trainer = _TRAINERS[config.algorithm.type](config, envs, model, workers)
    if resume is None and workers.rank == 0:
        warn_of_unsuited_spaces(plan)
    return trainer


def _plan(config: RunConfig, envs: Environments, resume: Folder | None) -> Plan:
    """Return the model's plan. A resumed run whose config names no model keeps the default that it began with."""
    if resume is not None and config.model is None:
        plain = plan_model(config, envs.observation_space, envs.action_space, fit_to_spaces=False)
        if began_with_model(resume, plain.spec):
            return plain
    return plan_model(config, envs.observation_space, envs.action_space)


def _with_mask_method(config: RunConfig) -> RunConfig:
    return config.replace(env=config.env.replace(masks=FROM_METHOD))


def _timetable(config: RunConfig) -> Timetable:
    evaluate_every = (
        (config.evaluation.every or config.algorithm.evaluate_every) if config.evaluation else None
    )
    return Timetable(config.steps, config.log_every, config.checkpoint_every, evaluate_every)
