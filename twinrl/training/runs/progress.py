"""A run's progress on standard error: a bar in a terminal, and a line now and then in a pipe or a file."""

import contextlib
import datetime
import sys
import time
from collections.abc import Mapping
from typing import Self

from twinrl.core.text import printable
from twinrl.terminal import for_stream

_SECONDS_BETWEEN_FRAMES = 0.25
_SECONDS_BEFORE_FIRST_LINE = 10.0
_SECONDS_BETWEEN_LINES = 30.0


class Progress:
    """Shows the share done, the latest figures, the speed and the time left.

        with Progress(total=100_000, done=checkpoint_step, label="ppo CartPole-v1") as progress:
            progress.update(step, {"return": 21.5})

    `update` is cheap enough for every step. No thread runs behind it.

    Args:
        total: How many units the run has in all.
        done: How many are done already, as on resuming.
        label: Shown before the bar.
        unit: What is counted, in the plural.
        show: If false, only notes are written.
    """

    def __init__(self, total: int, done: int = 0, *, label: str = "", unit: str = "steps", show: bool = True):
        self._done = done
        self._figures: dict[str, float | None] = {}
        self._display = _Display()
        if show and sys.stderr is not None:
            kind = _Bar if sys.stderr.isatty() else _Lines
            self._display = kind(total, done, printable(label), unit)

    def update(self, done: int, figures: Mapping[str, float | None] | None = None) -> None:
        """Record that `done` units are done in all. Each figure stays on show until it is given again."""
        self._done = done
        self._figures.update(figures or {})
        if time.monotonic() >= self._display.due:
            self._display.draw(done, self._described_figures())

    def note(self, text: str) -> None:
        """Tell the user something, above the bar if there is one."""
        self._display.write(for_stream(text, sys.stderr))

    def __enter__(self) -> Self:
        self._display.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._display.stop(self._done, self._described_figures())

    def _described_figures(self) -> list[str]:
        return [
            printable(f"{name} {value:.4g}") for name, value in self._figures.items() if value is not None
        ]


class _Display:
    """Writes notes and shows no progress. Subclasses draw it."""

    due = float("inf")
    """When `draw` is next wanted, on the clock of `time.monotonic`."""

    def start(self) -> None:
        pass

    def draw(self, done: int, figures: list[str]) -> None:
        pass

    def stop(self, done: int, figures: list[str]) -> None:
        pass

    def write(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)


class _Lines(_Display):
    """Plain lines for a log file. A run that ends before the first is due writes none."""

    def __init__(self, total: int, done: int, label: str, unit: str) -> None:
        self._total = total
        self._label = label
        self._unit = unit
        self._last_done = done
        self._last_time = time.monotonic()
        self.due = self._last_time + _SECONDS_BEFORE_FIRST_LINE

    def draw(self, done: int, figures: list[str]) -> None:
        now = time.monotonic()
        speed = (done - self._last_done) / (now - self._last_time)
        self._last_done = done
        self._last_time = now
        self.due = now + _SECONDS_BETWEEN_LINES

        percent = 100 * done // max(self._total, done, 1)
        parts = [self._label, f"{done:,} of {self._total:,} {self._unit} ({percent}%)", *figures]
        if speed > 0:
            time_left = datetime.timedelta(seconds=round(max(self._total - done, 0) / speed))
            parts += [_describe_speed(speed, self._unit), f"{time_left} left"]
        with contextlib.suppress(OSError):  # A reader that has closed the pipe must not end the run.
            self.write("  ".join(filter(None, parts)))


class _Bar(_Display):
    """A bar that is redrawn in place, for a terminal."""

    def __init__(self, total: int, done: int, label: str, unit: str) -> None:
        from rich import console, progress

        self._unit = unit
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=None),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.fields[figures]}", markup=False),
            progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
            console=console.Console(file=sys.stderr),
            auto_refresh=False,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(label, total=total, completed=done, figures="")
        self.due = 0.0

    def start(self) -> None:
        self._bar.start()

    def draw(self, done: int, figures: list[str]) -> None:
        self.due = time.monotonic() + _SECONDS_BETWEEN_FRAMES
        self._bar.update(self._task, completed=done)
        if speed := self._bar.tasks[0].speed:
            figures = [*figures, _describe_speed(speed, self._unit)]
        self._bar.update(self._task, figures="  ".join(figures), refresh=True)

    def stop(self, done: int, figures: list[str]) -> None:
        self.draw(done, figures)
        self._bar.stop()

    def write(self, text: str) -> None:
        # Without soft_wrap, rich would split a long path over two lines.
        self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _describe_speed(speed: float, unit: str) -> str:
    return f"{speed:,.0f} {unit}/s"
