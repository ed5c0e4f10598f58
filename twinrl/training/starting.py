"""How every run starts or resumes, whether it learns from environments or from a log."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from twinrl import backends, storage
from twinrl.core.errors import InputError
from twinrl.core.execution.runtime import BackendName, BuiltModel
from twinrl.core.execution.workers import Workers
from twinrl.core.model.plan import Plan
from twinrl.training.config.reading import TrainingConfig
from twinrl.training.config.resuming import Folder, has_started
from twinrl.training.config.trusting import trust_config
from twinrl.training.loop import Callback, Loop, Timetable
from twinrl.training.runs import Checkpoint, RunFolder
from twinrl.training.setup.inheriting import start_from
from twinrl.training.trainers.trainer import Trainer

_SAME_FOR_ALL_WORKERS = (
    "seed",
    "steps",
    "algorithm",
    "model",
    "dtype",
    "compile",
    "log_every",
    "checkpoint_every",
)


class Setting(NamedTuple):
    """Where a run takes place."""

    backend: str
    device: str
    worker_timeout: float
    out: Folder | None
    """The folder for a new run. With none, nothing is written."""
    resume: Folder | None
    """The folder of the run to continue."""


class Prepared(NamedTuple):
    """A run that nothing can refuse any more."""

    trainer: Trainer
    timetable: Timetable
    saved_config: Mapping[str, Any]


class Session(NamedTuple):
    """A run that is ready to go."""

    trainer: Trainer
    loop: Loop
    checkpoint: Checkpoint | None

    def run(self, callback: Callback | None = None, show_progress: bool = True) -> None:
        """Restore the checkpoint, if there is one, and train to the end."""
        self.loop.run(self.checkpoint, callback, show_progress)


@contextlib.contextmanager
def open_session(
    setting: Setting, prepare: Callable[[Workers, contextlib.ExitStack], Prepared]
) -> Iterator[Session]:
    """Join the workers, prepare the run, and only then touch its folder. All stay open until the block ends.

    Args:
        setting: Where the run takes place.
        prepare: Builds the trainer, and does all that can refuse a config. It leaves what must be closed on the stack.
            The names of pieces then mean what they did when the run began.
    """
    out, resume = setting.out, setting.resume
    if resume is not None and out is not None and os.path.realpath(out) != os.path.realpath(resume):
        raise InputError("a resumed run goes on in its own folder, so it takes no other `out`.")
    with contextlib.ExitStack() as stack:
        workers = backends.load(setting.backend).join_workers(setting.worker_timeout, setting.device)
        stack.callback(workers.close)
        if out is not None and resume is None and workers.rank == 0:
            RunFolder.check_free(out)
        with RunFolder.saved_names(resume):
            trainer, timetable, config = prepare(workers, stack)
        workers.require_same({name: config.get(name) for name in _SAME_FOR_ALL_WORKERS})
        compilation = trainer.state.engine.compilation
        settled = {"compile": compilation.native_code, "threads": compilation.threads}
        config = {**config, **{name: x for name, x in settled.items() if config[name] == "auto"}}

        if out is not None or resume is not None:
            storage.refuse_secrets(config)
            trust_config(config)

        folder, checkpoint = None, None
        if workers.rank > 0:  # Only the first worker writes.
            checkpoint = None if resume is None else RunFolder.read_checkpoint(resume)
        elif resume is not None:
            folder = stack.enter_context(RunFolder.open(resume, setting.backend))
            checkpoint = folder.resume()
            _check_total(resume, config["steps"], checkpoint)
            folder.write_config(config)
        elif out is not None:
            folder = stack.enter_context(RunFolder.create(out, config, setting.backend))
            checkpoint = folder.resume()
        yield Session(trainer, Loop(trainer, timetable, folder), checkpoint)


def first_model(plan: Plan, config: TrainingConfig, setting: Setting, workers: Workers) -> BuiltModel:
    """Return the model that a run begins with. A checkpoint replaces its weights, so `init` may be gone by then."""
    device = workers.device(setting.device)
    model = backends.load(setting.backend).new_model(plan, config.seed, config.dtype, device)
    if config.init is not None and not has_started(setting.resume):
        start_from(model, config.init)
    return model


def _check_total(run: Folder, steps: int, checkpoint: Checkpoint | None) -> None:
    # A finished run is past its `steps` by the rest of a rollout, so only a new total can be too low.
    if checkpoint and steps < checkpoint.step and steps != RunFolder.read_config(run).get("steps"):
        raise InputError(
            f"{os.fspath(run)}: is already at step {checkpoint.step:,}. "
            f"steps is the new total, so {steps:,} is too few."
        )


def training_backend(name: str | None, resume: Folder | None = None) -> BackendName:
    """Return the backend to train on. A resumed run keeps its last one, if that is installed and none is named."""
    if name is None and resume is not None:
        used = RunFolder.read_backends(resume)
        if used and used[-1] in backends.installed():
            name = used[-1]
    backend = backends.resolve(name)
    if backend == backends.REFERENCE_BACKEND:
        raise InputError(_why_numpy_cannot_train(named=name is not None))
    return backend


def _why_numpy_cannot_train(named: bool) -> str:
    """Return the refusal, with the remedy that fits what is installed. `named` is whether the caller chose numpy."""
    cause = "the numpy backend has no gradients, so it cannot train."
    frameworks = [name for name in backends.installed() if name != backends.REFERENCE_BACKEND]
    if not frameworks:
        return (
            f"{cause} Training needs torch, tf or jax, and none is installed. "
            "In a clone of twinrl, run: pip install '.[torch]'"
        )
    chosen_by = "" if named else "TWINRL_BACKEND is numpy, but "
    return f"{chosen_by}{cause} Choose the backend {' or '.join(frameworks)}."
