"""`twinrl.train`: from a config, or from a run's folder, to a trained model."""

import contextlib
import functools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from twinrl import backends
from twinrl.core.errors import InputError, SpecError
from twinrl.core.execution.runtime import TAKES_MASK, BackendName, BuiltModel
from twinrl.core.execution.workers import Workers
from twinrl.core.model.plan import Plan
from twinrl.core.specs.arguments import Flag, PathName, checked
from twinrl.core.specs.places import at
from twinrl.envs import with_exact_id
from twinrl.envs.agent_rows import open_environments
from twinrl.envs.opening import (
    action_space_of,
    evaluates_apart,
    refuse_hidden_mask,
    refuse_one_object,
    start_episodes,
)
from twinrl.envs.saved import describe_training_env, env_for_init
from twinrl.envs.stepping import Environments
from twinrl.terminal import for_stream
from twinrl.training.algorithm import LogAlgorithm
from twinrl.training.config.assignments import Assignment
from twinrl.training.config.online import RunConfig
from twinrl.training.config.reading import ConfigSource, validated_spec
from twinrl.training.config.resuming import Folder, has_started, require_same, resumed_config, saved_model
from twinrl.training.loop import Callback, Timetable
from twinrl.training.runs import RunFolder
from twinrl.training.setup.agents import settle_self_play
from twinrl.training.setup.completing import default_spec, plan_model, settled
from twinrl.training.setup.composing import compose_config
from twinrl.training.setup.footprint import check_memory
from twinrl.training.setup.hindsight import settle_hindsight
from twinrl.training.setup.inheriting import inherited_keys, settled_init
from twinrl.training.setup.pointing import settle_candidates
from twinrl.training.starting import Prepared, Session, Setting, first_model, open_session, training_backend
from twinrl.training.task import Task
from twinrl.training.trainers.off_policy import ReplayTrainer
from twinrl.training.trainers.on_policy import RolloutTrainer
from twinrl.training.trainers.online import OnlineTrainer
from twinrl.training.verdict.judging import Verdict, judge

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
    trust: Flag = False,
    steps: int | None = None,
    device: Any = None,
    callback: Callback | None = None,
    progress: Flag = True,
) -> BuiltModel:
    """Train a model in environments.

    Args:
        config: An algorithm's name, a mapping, or the path of a YAML or JSON file. A resumed run needs it only if
            it held a function.
        backend: `torch`, `tf` or `jax`. A resumed run keeps the one that it last used, unless another is named.
        out: A new folder for the run. With none, nothing is written.
        env: The environment, in place of the config's.
        resume: The folder of a run to continue.
        trust: Run the code that this run names, though you did not start it here.
        steps: The total of environment steps, in place of the config's.
        device: `cpu`, `gpu`, `gpu:N` or `auto`, in place of the config's.
        callback: `callback(report)` gets each row of metrics, and ends the run by returning False.
        progress: Whether to show progress on standard error, and at the end how the run compares with random play.

    Returns:
        The trained model, on `backend`.
    """
    backend = training_backend(backend, resume)
    settings = run_config(
        config, resume, trust=trust, env=env, steps=steps, device=None if device is None else str(device)
    )
    with session(settings, backend, out, resume) as started:
        started.run(callback, progress)
        if progress and sys.stderr is not None and (verdict := verdict_of(started)):
            with contextlib.suppress(OSError):  # A reader that has closed the pipe must not cost the model.
                print(for_stream(verdict.text, sys.stderr), file=sys.stderr)
        return started.trainer.state.model()


def run_config(
    source: ConfigSource | None,
    resume: Folder | None,
    assignments: Sequence[Assignment] = (),
    trust: bool = False,
    **flags: Any,
) -> RunConfig:
    """Return the config of a new run, or of a resumed one, which needs no `source`; see `compose_config`."""
    with RunFolder.saved_names(resume):
        given = None if source is None else compose_config(source, assignments, **flags)
    if resume is not None:
        return resumed_config(RunConfig, resume, given, flags, assignments, trust)
    if given is None:
        raise InputError("train needs a config, or the folder of a run to resume.")
    return given


def session(
    config: RunConfig, backend: str, out: Folder | None, resume: Folder | None
) -> contextlib.AbstractContextManager[Session]:
    """Open a run that is ready to go. Its workers, environments and folder stay open until the block ends."""
    setting = Setting(backend, config.device, config.worker_timeout, out, resume)
    return open_session(setting, functools.partial(_prepare, config, setting))


def verdict_of(finished: Session) -> Verdict | None:
    """Return how the run of an open `session` has done; see `judge`."""
    assert isinstance(finished.trainer, OnlineTrainer)
    return judge(finished.trainer)


def _prepare(config: RunConfig, setting: Setting, workers: Workers, stack: contextlib.ExitStack) -> Prepared:
    resume = setting.resume
    if isinstance(config.algorithm, LogAlgorithm):
        name = config.algorithm.type
        raise SpecError(f"{name} learns from a log. Use twinrl offline train LOG --algorithm {name}.")
    config = config.replace(env=with_exact_id(config.env))
    if config.init is not None and resume is None:
        config = config.replace(env=env_for_init(config.init.source, config.env))

    num_envs = config.algorithm.num_envs
    if "num_envs" not in config.algorithm.model_fields_set:
        num_envs = math.ceil(num_envs / workers.size) * workers.size
    own = workers.share(num_envs, "algorithm.num_envs")
    envs = open_environments(config.env, own.stop - own.start, config.seed, own.start)
    stack.enter_context(envs)
    if envs.agents and workers.size > 1:
        raise SpecError(
            f"{config.env.name} has several agents, which train in one process and not on several workers."
        )
    config = _with_num_envs(config, envs.copies.count * workers.size)
    plan, model_notes = _plan(config, resume, envs)
    if config.init is not None and resume is None:
        config = config.replace(init=settled_init(config.init, plan))
    algorithm, notes = settle_hindsight(config.algorithm, envs, plan, is_new=not has_started(resume))
    config, more_notes = settle_self_play(config.replace(algorithm=algorithm), envs, plan)
    plays_itself = bool(config.algorithm.self_play)
    task = Task(plan, config.steps, swaps_goals=envs.goals is not None, plays_itself=plays_itself)
    config = config.replace(algorithm=settled(config.algorithm, config.init, task))
    _check_evaluation(config, plan)
    check_memory(config, plan, workers.size)
    config = config.replace(model=plan.spec.to_dict())

    start_episodes(envs, saved_model(resume))
    if resume is None and plan.spec.mask_key is None:
        refuse_hidden_mask(envs)
    if config.evaluation:
        refuse_one_object(envs)

    model = first_model(plan, config, setting, workers)
    backends.runtime(model).metadata.update(
        describe_training_env(envs), **{TAKES_MASK: envs.masks is not None}
    )

    trainer = _TRAINERS[config.algorithm.experience](config, envs, model, workers)
    trainer.notes += model_notes + notes + more_notes
    return Prepared(trainer, _timetable(config), config.to_save())


def _plan(config: RunConfig, resume: Folder | None, envs: Environments) -> tuple[Plan, list[str]]:
    """Return the plan of the model, and lines for the user.

    What the config leaves out is as the run began, or else as `init` has it.
    """
    algorithm = config.algorithm
    observation_space, action_space = envs.observation_space, action_space_of(envs, saved_model(resume))
    if resume is None:
        inherited = inherited_keys(algorithm, config.init)
    else:
        inherited = dict(validated_spec(RunFolder.read_config(resume)["model"]))
    written: Mapping[str, Any] | None = config.model
    if written is None:
        written = default_spec(algorithm, inherited, observation_space, action_space)
    if not config.env.masks:
        written = {"mask_key": inherited.get("mask_key"), **written}
    plan = plan_model(written, algorithm, observation_space, action_space, inherited, config.steps)
    if resume is not None:
        begun = plan_model({}, algorithm, observation_space, action_space, inherited)
        require_same({"model": plan.spec.to_dict()}, {"model": begun.spec.to_dict()}, resume)
    if inherited:
        return plan, []
    settled, notes = settle_candidates(written, config, envs, plan)
    if settled != written:
        plan = plan_model(settled, algorithm, observation_space, action_space, steps=config.steps)
    return plan, notes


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
