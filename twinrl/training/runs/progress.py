"""A progress bar on standard error."""

import sys
import time
from collections.abc import Mapping
from typing import Any, Self

from twinrl.core.text import printable

_SECONDS_BETWEEN_FRAMES = 0.25


class Progress:
    """Shows the share done, the latest figures, the speed and the time left. No bar is drawn into a pipe.

        with Progress(total=100_000, done=checkpoint_step, label="ppo CartPole-v1") as progress:
            progress.update(step, {"return": 21.5})

    `update` is cheap enough for every step. No thread runs behind it.
    """

    def __init__(self, total: int, done: int = 0, *, label: str = "", unit: str = "steps", show: bool = True):
        self._unit, self._done, self._due = unit, done, 0.0
        self._figures: dict[str, float | None] = {}
        self._bar: Any = _make_bar() if show and sys.stderr is not None and sys.stderr.isatty() else None
        if self._bar is not None:
            self._task = self._bar.add_task(printable(label), total=total, completed=done, figures="")

    def update(self, done: int, figures: Mapping[str, float | None] | None = None) -> None:
        """Each figure stays on show until it is given again."""
        if self._bar is not None:
            self._done = done
            self._figures.update(figures or {})
            if time.monotonic() >= self._due:
                self._draw()

    def note(self, text: str) -> None:
        """Tell the user something, above the bar. This is also written into a pipe."""
        if self._bar is None:
            print(printable(text), file=sys.stderr)
        else:
            self._bar.console.print(printable(text), markup=False, highlight=False, emoji=False)

    def __enter__(self) -> Self:
        if self._bar is not None:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._draw()
            self._bar.stop()

    def _draw(self) -> None:
        self._due = time.monotonic() + _SECONDS_BETWEEN_FRAMES
        self._bar.update(self._task, completed=self._done)
        parts = [f"{name} {value:.4g}" for name, value in self._figures.items() if value is not None]
        if speed := self._bar.tasks[0].speed:
            parts.append(f"{speed:,.0f} {self._unit}/s")
        self._bar.update(self._task, figures=printable("  ".join(parts)), refresh=True)


def _make_bar() -> Any:
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=None),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[figures]}", markup=False),
        progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        console=console.Console(file=sys.stderr),
        auto_refresh=False,
        redirect_stdout=False,
    )
