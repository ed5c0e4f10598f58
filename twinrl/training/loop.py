"""The loop of every run, online or offline: advance, log, evaluate, checkpoint, and stop cleanly."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, TypeAlias

import numpy as np
from threadpoolctl import threadpool_limits

from twinrl import backends, models
from twinrl.core.errors import FormatError, InputError, StorageError
from twinrl.core.execution.runtime import BuiltModel
from twinrl.envs.episode_metrics import as_number
from twinrl.envs.stepping import EnvError
from twinrl.migrations.checkpoints import fit_to_networks
from twinrl.training.runs import Checkpoint, Interrupts, Progress, RunFolder
from twinrl.training.trainers.trainer import Trainer


def _no_environments(*_: Any, **__: Any) -> list[Any]:
    raise InputError("call: this report is not from a run.")


@dataclasses.dataclass(frozen=True)
class Report:
    """What a callback gets with each row of metrics.

    Attributes:
        step: How far the run is, in environment steps; for a log, in updates.
        metrics: The row, by name, as it goes into `metrics.csv`. Numbers that the callback adds go there too.
        model: Inside the callback, `model()` returns a copy of the present model, to keep.
        call: Inside the callback, `call(name, *arguments, **keywords)` calls a method of every training
            environment, and returns their results.
    """

    step: int
    metrics: dict[str, float]
    model: Callable[[], BuiltModel]
    call: Callable[..., list[Any]] = _no_environments


Callback: TypeAlias = Annotated[Callable[[Report], bool | None], "checked"]
"""Returning False ends the run, after a checkpoint."""


@dataclasses.dataclass(frozen=True)
class Timetable:
    """In the trainer's steps. Each thing happens after the piece of work that reaches a multiple."""

    steps: int
    log_every: int
    checkpoint_every: int
    evaluate_every: int | None
    evaluate_at_start: bool = False
    """Whether the first model is a candidate for the best, as one that was trained before is."""


class Loop:
    """Runs a trainer to the end of its timetable. With no folder, nothing is written."""

    def __init__(self, trainer: Trainer, timetable: Timetable, folder: RunFolder | None) -> None:
        self._trainer = trainer
        self._timetable = timetable
        self._workers = trainer.workers
        self._folder = folder
        self._best: float | None = None
        self._saved_steps = 0
        self._has_told_of_cuts = False

    def run(
        self,
        checkpoint: Checkpoint | None = None,
        callback: Callback | None = None,
        show_progress: bool = True,
    ) -> None:
        trainer = self._trainer
        total = self._timetable.steps
        self._saved_steps = done = checkpoint.step if checkpoint else 0
        self._workers.require_same({"the checkpoint": done})
        show = show_progress and self._workers.rank == 0
        bar = Progress(total, done, label=trainer.label, unit=trainer.unit, show=show)
        # NumPy's idle threads spin after each product, on the cores that the framework's threads then need.
        with Interrupts() as interrupts, bar, threadpool_limits(1, user_api="blas"):
            for hint in trainer.hints() if show and not checkpoint else ():
                bar.note(hint)
            if checkpoint:
                self._restore(checkpoint, bar)
            elif self._timetable.evaluate_at_start and self._workers.rank == 0:
                self._evaluate_start(bar)
            if not checkpoint:
                trainer.begin()
            self._start_clock()
            while trainer.steps < total:
                must_stop = self._turn(interrupts, bar, callback)
                if must_stop:
                    self._note_stop(bar)
                    break
            if self._folder and not trainer.trusts_score():
                bar.note(
                    "The log does not support an estimate of this policy's value, so no model was chosen by one: "
                    f"{self._folder.path / 'best'} holds the last model that was evaluated."
                )

    def _evaluate_start(self, bar: Progress) -> None:
        """The row goes to the metrics, but not to the callback, which expects rows of training."""
        metrics = self._evaluate(bar)
        if self._folder:
            self._folder.log(0, metrics)

    def _evaluate(self, bar: Progress) -> dict[str, float]:
        metrics = self._trainer.evaluate()
        self._keep_if_best(metrics)
        if metrics.get("eval_unfinished") and not self._has_told_of_cuts:
            self._has_told_of_cuts = True
            bar.note(
                f"{metrics['eval_unfinished']:.0f} of the evaluation's episodes did not end, and were stopped at "
                "its limit of steps. eval_unfinished counts them, and evaluation.max_steps sets the limit."
            )
        return metrics

    def _start_clock(self) -> None:
        """Speed is measured from here, so that evaluations and callbacks do not count."""
        self._clock_time = time.perf_counter()
        self._clock_steps = self._trainer.steps

    def _note_stop(self, bar: Progress) -> None:
        if self._folder:
            bar.note(
                f"Stopped at step {self._trainer.steps:,}, with a checkpoint in {self._folder.path}. "
                "To go on, use --resume."
            )

    def _restore(self, checkpoint: Checkpoint, bar: Progress) -> None:
        try:
            self._best = checkpoint.state["best"]
            self._trainer.steps = checkpoint.step
            snapshot = fit_to_networks(checkpoint.state["trainer"], self._trainer.state.networks)
            self._trainer.restore(snapshot, bar.note)
        except KeyError as error:
            raise FormatError(f"the checkpoint is from another kind of run: it lacks {error}.") from None
        checkpoint.state.clear()  # It holds a second copy of the replay.
        if self._folder:  # A kill may have come between the checkpoint and its model.
            self._folder.save_model(self._trainer.state.model())

    def _turn(self, interrupts: Interrupts, bar: Progress, callback: Callback | None) -> bool:
        """Advance once, and do what is then due. True if any worker has been asked to stop."""
        before = self._trainer.steps
        try:  # Not `_keeping_progress` at once, which would cost time on every turn.
            self._trainer.advance()
        except EnvError:
            with self._keeping_progress(bar):
                raise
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
        """An environment, an evaluation or a callback that fails has not spoilt what was learned.

        Other workers cannot be told.
        """
        try:
            yield
        except Exception as error:
            if self._workers.size == 1 and self._trainer.steps and not isinstance(error, StorageError):
                if self._trainer.steps > self._saved_steps:
                    self._checkpoint()
                self._note_stop(bar)
            raise

    def _due(self, before: int, every: int | None) -> bool:
        """Return whether the work since the step `before` has reached a multiple of `every`, or the run's end."""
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
            goes_on = self._workers.rank > 0 or self._publish(metrics, evaluating, bar, callback)
        trainer.share_calls()
        return goes_on

    def _publish(
        self, metrics: dict[str, float], evaluating: bool, bar: Progress, callback: Callback | None
    ) -> bool:
        trainer = self._trainer
        seconds = time.perf_counter() - self._clock_time
        metrics[f"{trainer.unit}_per_second"] = (trainer.steps - self._clock_steps) / seconds
        try:
            if evaluating:
                metrics |= self._evaluate(bar)
        finally:
            if self._folder:
                self._folder.log(trainer.steps, metrics)
        bar.update(trainer.steps, {name: metrics[name] for name in trainer.shown if name in metrics})
        answer = self._call_back(callback, metrics) if callback else None
        self._start_clock()
        return answer is None or bool(answer)

    def _call_back(self, callback: Callback, metrics: dict[str, float]) -> bool | None:
        """Return the callback's answer, and log what it has added to the row."""
        step = self._trainer.steps
        own_names = set(metrics)
        answer = callback(
            Report(
                step,
                metrics,
                functools.partial(self._copy_of_model, step),
                functools.partial(self._call_envs, step),
            )
        )
        added = {}
        for name in [name for name in metrics if name not in own_names]:
            number = as_number(metrics[name])
            if not isinstance(name, str) or (
                number is None and not isinstance(metrics[name], float | np.floating)
            ):
                raise InputError(
                    f"the callback's metric {name!r:.80} needs text as its name and one number as its value, "
                    f"but is {metrics[name]!r:.80}."
                )
            if number is not None:  # A NaN, such as the mean of nothing, leaves the cell empty.
                added[name] = number
        if added and self._folder:
            self._folder.add_to_last_row(added)
        return answer

    def _call_envs(self, step: int, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        if step != self._trainer.steps:
            raise InputError(
                f"the run has moved on from step {step:,}. Call report.call() inside the callback."
            )
        return self._trainer.call_envs(name, *arguments, **keywords)

    def _copy_of_model(self, step: int) -> BuiltModel:
        if step != self._trainer.steps:
            raise InputError(f"the model of step {step:,} is gone. Call report.model() inside the callback.")
        model = self._trainer.state.model()
        runtime = backends.runtime(model)
        return models.convert(model, runtime.name, device=runtime.device)

    def _keep_if_best(self, metrics: Mapping[str, float]) -> None:
        score = metrics.get(self._trainer.score or "")
        if score is None:
            return
        if not self._trainer.trusts_score():
            self._best = None
        elif self._best is None or score >= self._best:
            self._best = score
        else:
            return
        if self._folder:
            self._folder.save_best(self._trainer.state.model())

    def _checkpoint(self) -> None:
        if self._folder or self._workers.size > 1:
            state = {"best": self._best, "trainer": self._trainer.snapshot()}
            if self._folder:
                self._folder.save_checkpoint(self._trainer.steps, state, self._trainer.state.model())
            self._saved_steps = self._trainer.steps
            # No worker may leave, and so make its launcher end the job, while the first is still writing.
            self._workers.sum(np.zeros(1))
