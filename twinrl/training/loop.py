"""The loop of every run, online or offline: advance, log, evaluate, checkpoint, and stop cleanly."""

import contextlib
import dataclasses
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, TypeAlias

import numpy as np
from threadpoolctl import threadpool_limits

from twinrl import backends, models
from twinrl.core.errors import FormatError, InputError, StorageError
from twinrl.core.execution.workers import Workers
from twinrl.training.runs import Checkpoint, Interrupts, Progress, RunFolder


class Trainer(ABC):
    """What the loop drives. With several workers all of them call each method, except where noted."""

    steps = 0
    label, unit = "", "steps"
    shown: tuple[str, ...] = ("return", "eval_return")
    """The metrics on the progress bar."""
    score: str | None = "eval_return"
    """The metric of `evaluate` whose highest value marks the best model."""

    @abstractmethod
    def advance(self) -> None:
        """Do one indivisible piece of work, and add to `steps`."""

    @abstractmethod
    def report(self) -> dict[str, float]:
        """The metrics since the last report."""

    @abstractmethod
    def evaluate(self) -> dict[str, float]:
        """Measure the present model, using none of the run's randomness. Only the first worker does."""

    @abstractmethod
    def model(self) -> Any:
        """The model on the run's backend, with the present weights. It needs no other worker."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """All that the run's future depends on, as arrays and JSON values."""

    @abstractmethod
    def restore(self, state: Mapping[str, Any], note: Callable[[str], None]) -> None:
        """Take up a `state`. `note` tells the user of anything that could not be restored."""


@dataclasses.dataclass(frozen=True)
class Report:
    """What a callback gets with each row of metrics. Inside the callback, `model()` gives a copy to keep."""

    step: int
    metrics: dict[str, float]
    model: Callable[[], Any]


Callback: TypeAlias = Annotated[Callable[[Report], bool | None], "checked"]
"""Returning False ends the run, after a checkpoint."""


@dataclasses.dataclass(frozen=True)
class Timetable:
    """In the trainer's steps. Each thing happens after the piece of work that reaches a multiple."""

    steps: int
    log_every: int
    checkpoint_every: int
    evaluate_every: int | None


class Loop:
    """Runs a trainer to the end of its timetable. With no folder, nothing is written."""

    def __init__(
        self,
        trainer: Trainer,
        timetable: Timetable,
        workers: Workers,
        folder: RunFolder | None,
    ) -> None:
        self._trainer, self._timetable, self._workers = trainer, timetable, workers
        self._folder = folder
        self._best: float | None = None

    def run(
        self,
        checkpoint: Checkpoint | None = None,
        callback: Callback | None = None,
        show_progress: bool = True,
    ) -> None:
        trainer, total, first = self._trainer, self._timetable.steps, self._workers.rank == 0
        done = checkpoint.step if checkpoint else 0
        self._workers.require_same({"the checkpoint": done})
        bar = Progress(total, done, label=trainer.label, unit=trainer.unit, show=show_progress and first)
        # NumPy's idle threads spin after each product, on the cores that the framework's threads then need.
        with Interrupts() as interrupts, bar, threadpool_limits(1, user_api="blas"):
            if checkpoint:
                self._restore(checkpoint, bar)
            self._clock, stop = (time.perf_counter(), trainer.steps), False
            while trainer.steps < total and not stop:
                stop = self._turn(interrupts, bar, callback)
            if stop:
                self._note_stop(bar)

    def _note_stop(self, bar: Progress) -> None:
        if self._folder:
            bar.note(f"Stopped at step {self._trainer.steps:,}, with a checkpoint in {self._folder.path}.")

    def _restore(self, checkpoint: Checkpoint, bar: Progress) -> None:
        try:
            self._best, self._trainer.steps = checkpoint.state["best"], checkpoint.step
            self._trainer.restore(checkpoint.state["trainer"], bar.note)
        except KeyError as error:
            raise FormatError(f"the checkpoint is from another kind of run: it lacks {error}.") from None
        checkpoint.state.clear()  # It holds a second copy of the replay.
        if self._folder:  # A kill may have come between the checkpoint and its model.
            self._folder.save_model(self._trainer.model())

    def _turn(self, interrupts: Interrupts, bar: Progress, callback: Callback | None) -> bool:
        """Advance once, and do what is then due. True if any worker has been asked to stop."""
        before = self._trainer.steps
        self._trainer.advance()
        try:
            stop = not self._record(before, bar, callback) or interrupts.requested
            if self._workers.size > 1:
                stop = bool(self._workers.sum(np.array([stop], np.int64))[0])
            if stop or self._due(before, self._timetable.checkpoint_every):
                self._checkpoint()
        except StorageError as error:
            raise StorageError(f"step {self._trainer.steps:,}: {error}") from None
        return stop

    @contextlib.contextmanager
    def _keeping_progress(self, bar: Progress) -> Iterator[None]:
        """An evaluation or a callback that fails has not spoilt the training. Other workers cannot be told."""
        try:
            yield
        except Exception as error:
            if self._workers.size == 1 and not isinstance(error, StorageError):
                self._checkpoint()
                self._note_stop(bar)
            raise

    def _due(self, before: int, every: int | None) -> bool:
        now = self._trainer.steps
        return every is not None and (now // every > before // every or now >= self._timetable.steps)

    def _record(self, before: int, bar: Progress, callback: Callback | None) -> bool:
        """Log and evaluate, if it is time. False if the callback asks to stop."""
        trainer = self._trainer
        evaluating = self._due(before, self._timetable.evaluate_every)
        if not (evaluating or self._due(before, self._timetable.log_every)):
            bar.update(trainer.steps)
            return True
        metrics = trainer.report()
        with self._keeping_progress(bar):
            return self._workers.rank > 0 or self._publish(metrics, evaluating, bar, callback)

    def _publish(
        self, metrics: dict[str, float], evaluating: bool, bar: Progress, callback: Callback | None
    ) -> bool:
        trainer = self._trainer
        seconds, steps = time.perf_counter() - self._clock[0], trainer.steps - self._clock[1]
        metrics[f"{trainer.unit}_per_second"] = steps / seconds
        try:
            if evaluating:
                metrics |= trainer.evaluate()
                self._keep_if_best(metrics)
        finally:
            if self._folder:
                self._folder.log(trainer.steps, metrics)
        bar.update(trainer.steps, {name: metrics[name] for name in trainer.shown if name in metrics})
        report = Report(trainer.steps, metrics, functools.partial(self._copy_of_model, trainer.steps))
        answer = callback(report) if callback else None
        self._clock = (time.perf_counter(), trainer.steps)
        return answer is None or bool(answer)

    def _copy_of_model(self, step: int) -> Any:
        if step != self._trainer.steps:
            raise InputError(f"the model of step {step:,} is gone. Call report.model() inside the callback.")
        runtime = backends.runtime(model := self._trainer.model())
        return models.convert(model, runtime.name, device=runtime.device)

    def _keep_if_best(self, metrics: Mapping[str, float]) -> None:
        score = metrics.get(self._trainer.score or "")
        if score is not None and (self._best is None or score >= self._best):
            self._best = score
            if self._folder:
                self._folder.save_best(self._trainer.model())

    def _checkpoint(self) -> None:
        if self._folder or self._workers.size > 1:
            state = {"best": self._best, "trainer": self._trainer.state()}
            if self._folder:
                self._folder.save_checkpoint(self._trainer.steps, state, self._trainer.model())
            # No worker may leave, and so make its launcher end the job, while the first is still writing.
            self._workers.sum(np.zeros(1))
