"""`twinrl.offline.train`: from a log, or from a run's folder, to a trained model."""

import contextlib
import functools
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from twinrl import backends, storage
from twinrl.core.errors import InputError, SpecError
from twinrl.core.execution.runtime import BackendName, BuiltModel
from twinrl.core.execution.workers import Workers
from twinrl.core.specs.arguments import Flag, PathName, checked
from twinrl.core.text import printable
from twinrl.logs.log import Log
from twinrl.logs.reading import as_log
from twinrl.logs.wording import counted
from twinrl.offline import provenance
from twinrl.offline.config import ConfigSource, OfflineConfig, read_config
from twinrl.offline.duration import choose_steps, may_overfit
from twinrl.offline.evaluation.evaluating import evaluate
from twinrl.offline.evaluation.results import Estimates
from twinrl.offline.inheriting import inherit, inherits_head
from twinrl.offline.modelling import model_schema, model_spec, policy_schema
from twinrl.offline.trainer import LogTrainer
from twinrl.records import log_schema
from twinrl.training.assignments import Assignment
from twinrl.training.building import plan_for, start_from
from twinrl.training.config_files import with_released_start
from twinrl.training.loop import Callback, Timetable
from twinrl.training.resuming import with_present_imports
from twinrl.training.runs import RunFolder
from twinrl.training.runs.folder import MODEL_NAME
from twinrl.training.starting import Folder, Prepared, Setting, open_session, training_backend
from twinrl.training.warm_start import is_warm_start

_SOURCE = "offline_source"
"""The entry of a run's saved config that says which log it learns from."""
_LARGE_REWARDS = 100
_SHORTENED = (
    "Training for {:,} updates: in a trial, more fitted the noise in the rewards. `steps` overrides this."
)


@dataclass(frozen=True)
class Request:
    """A run whose settings have been checked, before any slow work."""

    source: Any
    config: OfflineConfig
    backend: BackendName
    folder: Folder | None
    fingerprint: str | None
    """That of the log so far, if the run is resumed."""
    force: bool = False
    """Whether to resume although the log reads differently."""

    def saved_names(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which a resumed run's names mean what they did when it began."""
        return RunFolder.saved_names(None if self.fingerprint is None else self.folder)


@dataclass(frozen=True)
class TrainingResult:
    model: BuiltModel
    folder: Folder | None
    steps: int
    held_out: Log | None
    first_worker: bool

    def _estimates(self) -> Estimates | None:
        return None if self.held_out is None else evaluate(self.held_out, self.model)

    def to_dict(self) -> dict[str, Any]:
        found = self._estimates()
        return {"out": self.folder, "steps": self.steps, "held_out": found and found.to_dict()}

    def __str__(self) -> str:
        found = self._estimates()
        done = f"Trained for {counted(self.steps, 'update')}. The run is in {self.folder}."
        return done if found is None else f"{done}\n\nOn the held-out episodes:\n{found}"


@checked
def train(
    log: Any = None,
    config: ConfigSource | None = None,
    backend: BackendName | None = None,
    out: PathName | None = None,
    *,
    resume: PathName | None = None,
    force: Flag = False,
    steps: int | None = None,
    device: Any = None,
    callback: Callback | None = None,
    progress: Flag = True,
) -> BuiltModel:
    """Learn a policy from logged decisions.

    Args:
        log: A path, a table, or anything else that `read_log` takes or returns. A resumed run needs it only if it
            was not a path, or has moved.
        config: An algorithm's name, a mapping, or the path of a YAML or JSON file.
        backend: `torch` or `tf`. A resumed run keeps the one that it last used, unless another is named.
        out: A new folder for the run. With none, nothing is written.
        resume: The folder of a run to continue.
        force: Resume even though the log has changed, or reads differently.
        steps: The total of minibatch updates, in place of the config's.
        device: `cpu` (the default), `gpu`, `gpu:N` or `auto`.
        callback: `callback(report)` gets each row of metrics, and ends the run by returning False.
        progress: Whether to show notes and progress on standard error.

    Returns:
        The trained model, on `backend`.
    """
    request = read_request(
        log, config, {} if steps is None else {"steps": steps}, out, resume, backend, force=force
    )
    return run(request, device, callback, progress).model


def is_offline_run(path: Folder) -> bool:
    """Whether the run in this folder learns from a log."""
    return isinstance(RunFolder.read_config(path).get(_SOURCE), dict)


def read_request(
    log: Any,
    config: ConfigSource | None,
    changes: Mapping[str, Any],
    out: Folder | None,
    resume: Folder | None,
    backend: str | None,
    assignments: Sequence[Assignment] = (),
    force: bool = False,
) -> Request:
    if resume is None:
        if log is None:
            raise InputError("train needs a log, or the folder of a run to resume.")
        return Request(
            log, read_config(config, changes, assignments), training_backend(backend, None), out, None
        )
    if (
        config is not None
        or {*changes, *(each.words[0] for each in assignments)} - {"steps", "imports"}
        or (out and os.path.realpath(out) != os.path.realpath(resume))
    ):
        raise InputError("a resumed run keeps its settings and its folder. Only steps may change.")
    if not is_offline_run(resume):
        raise InputError(
            f"{os.fspath(resume)}: this run did not learn from a log. Use twinrl train --resume."
        )
    saved = with_present_imports(with_released_start(RunFolder.read_config(resume)), resume)
    origin = saved.pop(_SOURCE)
    if log is None and not origin.get("path"):
        raise InputError(f"{os.fspath(resume)}: its log was not one file or folder. Pass that log again.")
    source = origin["path"] if log is None else log
    with RunFolder.saved_names(resume):
        settings = read_config(saved, changes, assignments)
    fingerprint = str(origin.get("fingerprint"))
    return Request(source, settings, training_backend(backend, resume), resume, fingerprint, force)


def run(
    request: Request, device: Any = None, callback: Callback | None = None, progress: bool = True
) -> TrainingResult:
    """Carry a request out. The other arguments are those of `train`."""
    out, resume = (request.folder, None) if request.fingerprint is None else (None, request.folder)
    setting = Setting(
        request.backend, "cpu" if device is None else str(device), request.config.worker_timeout, out, resume
    )
    notes: list[str] = []
    with open_session(
        setting, lambda workers, _: _prepare(request, setting.device, workers, notes)
    ) as session:
        trainer = session.trainer
        assert isinstance(trainer, LogTrainer)
        is_first_worker = trainer.workers.rank == 0
        if progress and is_first_worker:
            for note in notes:
                print(printable(note), file=sys.stderr)
        session.run(callback, progress)
        return TrainingResult(
            trainer.state.model(), request.folder, trainer.steps, trainer.held_out, is_first_worker
        )


def _prepare(request: Request, device: str, workers: Workers, notes: list[str]) -> Prepared:
    """Read and split the log, and build the trainer. What the user should be told is added to `notes`."""
    log = _read_log(request)
    config = request.config.replace(log=log.options)
    fingerprint = provenance.fingerprint(log)
    if (
        request.fingerprint
        and not request.force
        and not provenance.is_fingerprint_of(log, request.fingerprint)
    ):
        raise InputError(
            f"{log.name}: this is not the log that the run started with, or it now reads differently. "
            "To go on with it all the same, give --force (in Python, force=True)."
        )
    notes += log.notes

    learned, held = provenance.split(len(log.lengths), config.holdout, config.seed)
    learning, held_out = (log.select(learned), log.select(held)) if len(held) else (log, None)
    make_trainer = functools.partial(_make_trainer, fingerprint, request, workers.device(device), workers)
    if may_overfit(learning, config):
        steps = choose_steps(learning, config, functools.partial(make_trainer, config), workers)
        if steps < config.steps:
            notes.append(_SHORTENED.format(steps))
        config = config.replace(steps=steps)
    trainer = make_trainer(config, learning, held_out)
    notes += _notes_on(learning, trainer, config)

    evaluate_every = None if held_out is None else config.evaluate_every
    at_start = bool(evaluate_every and config.init and config.init.warm_start)
    timetable = Timetable(config.steps, config.log_every, config.checkpoint_every, evaluate_every, at_start)
    with request.saved_names():
        saved = config.to_save(trainer.algorithm)
    return Prepared(trainer, timetable, saved | {_SOURCE: _origin(request, log, fingerprint)})


def _origin(request: Request, log: Log, fingerprint: str) -> dict[str, Any]:
    """Return what a run saves in order to find its log again, and to read it in the same way."""
    path = None
    if isinstance(request.source, str | os.PathLike):  # Text that is not a path is a Minari dataset's id.
        path = os.path.abspath(request.source) if os.path.exists(request.source) else log.name
    return {"path": path, "fingerprint": fingerprint}


def _has_started(request: Request) -> bool:
    return request.fingerprint is not None and RunFolder.has_checkpoint(request.folder or "")


def _own_model(request: Request) -> storage.Saved | None:
    """Return the model that a resumed run has saved. It holds the run's spec and schema."""
    path = os.path.join(request.folder or "", MODEL_NAME)
    return storage.describe(path) if _has_started(request) and os.path.exists(path) else None


def _read_log(request: Request) -> Log:
    """Read the run's log. What the run takes from a saved model keeps the meaning that it had there."""
    init, schema = request.config.init, None
    if own := _own_model(request):
        schema = log_schema.schema_of(own.metadata)
    elif init is not None:
        schema = log_schema.schema_of(storage.describe(init.source).metadata)
        if schema is not None and not inherits_head(init.only):
            schema = log_schema.LogSchema(features=schema.features, decimal=schema.decimal)
    return as_log(request.source, request.config.log, model=schema)


def _new_schema(log: Log, config: OfflineConfig) -> log_schema.LogSchema:
    schema = model_schema(log, config.max_candidates)
    if log.continuous and config.algorithm.head_kind() != "q":
        return policy_schema(log, schema, config.action_bounds)
    if config.action_bounds:
        raise SpecError(
            "action_bounds: applies to a policy over continuous actions, as bc and iql learn one."
        )
    return schema


def _make_trainer(
    fingerprint: str,
    request: Request,
    device: str,
    workers: Workers,
    config: OfflineConfig,
    learning: Log,
    held_out: Log | None = None,
) -> LogTrainer:
    algorithm = config.full_algorithm()
    own = _own_model(request)
    schema = (own and log_schema.schema_of(own.metadata)) or _new_schema(learning, config)
    algorithm.check_spaces(schema.observation_space(), schema.action_space())
    if is_warm_start(config.init):
        algorithm = algorithm.for_warm_start()
    algorithm = algorithm.for_actions(schema.action_space())

    if own:
        spec = own.plan.spec
    else:
        given = config.model
        with request.saved_names():
            if config.init is not None:
                given, schema = inherit(given, schema, storage.describe(config.init.source), config.init.only)
            spec = model_spec(given, learning, schema, algorithm)
    plan = plan_for(algorithm, spec, schema.observation_space(), schema.action_space())
    if schema.chooses_candidates and algorithm.networks(plan):
        raise SpecError(
            f"{learning.name}: lists candidates for each decision, which the further networks of {algorithm.type} "
            "cannot see. Use cql or bc."
        )
    model = backends.load(request.backend).new_model(plan, config.seed, config.dtype, device)
    settings = {name: getattr(config, name) for name in ("log", "temperature", "holdout", "seed")}
    settings["gamma"] = algorithm.gamma
    backends.runtime(model).metadata.update(
        {
            log_schema.METADATA_KEY: schema.to_dict(),
            provenance.METADATA_KEY: provenance.Provenance(fingerprint=fingerprint, **settings).to_dict(),
        }
    )
    if config.init is not None and not _has_started(request):
        start_from(model, config.init)
    return LogTrainer(config, algorithm, learning, held_out, schema, model, workers)


def _notes_on(learning: Log, trainer: LogTrainer, config: OfflineConfig) -> list[str]:
    notes = []
    if trainer.batches.unusable:
        notes.append(
            f"In {counted(trainer.batches.unusable, 'episode')}, the last decision gives no update: "
            "what followed it is not logged."
        )
    if (spread := float(learning.decisions.reward.std()) * config.reward_scale) > _LARGE_REWARDS:
        notes.append(
            f"Rewards have a standard deviation of {spread:,.0f}, which is slow to learn. "
            f"Try reward_scale: {config.reward_scale / spread:.1g} in a config."
        )
    if learning.continuous and trainer.algorithm.head_kind() == "q":
        notes.append(
            "The actions are continuous, so this model only picks among some logged ones. "
            "For a policy that can take any action, use the algorithm iql."
        )
    if config.holdout and trainer.held_out is None:
        notes.append("The log has too few episodes to hold any out, so no estimates are reported.")
    return notes
