import io
import signal
import sys
import time

import pytest

from twinrl.training.runs import Interrupts, Progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_the_bar_shows_figures_and_speed_and_keeps_text_as_text(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(sys, "stderr", Terminal())
    with Progress(100, done=10, label="[bold]ppo\x07") as progress:
        progress.update(20, {"return": 21.5, "best": None})
        progress.note("[red]resumed")
        progress.update(50)
    shown = sys.stderr.getvalue()
    assert all(part in shown for part in (r"[bold]ppo\x07", "50%", "return 21.5", "steps/s", "[red]resumed"))


def test_a_pipe_gets_notes_and_no_bar(capsys):
    with Progress(100) as progress:
        progress.update(50, {"return": 1})
        progress.note("resumed")
    assert capsys.readouterr() == ("", "resumed\n")


def progress_over_a_minute(monkeypatch, **options):
    """From step 1,000 to step 7,000 of 10,000, at 100 steps a second."""
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    with Progress(10_000, done=1000, label="ppo\x07", **options) as progress:
        for now in range(1, 61):
            progress.update(1000 + 100 * now, {"return": now / 2, "best": None})


def test_a_pipe_gets_a_line_now_and_then(capsys, monkeypatch):
    progress_over_a_minute(monkeypatch)
    out, error = capsys.readouterr()
    assert out == ""
    assert error.splitlines() == [
        r"ppo\x07  2,000 of 10,000 steps (20%)  return 5  100 steps/s  0:01:20 left",
        r"ppo\x07  5,000 of 10,000 steps (50%)  return 20  100 steps/s  0:00:50 left",
    ]


def test_a_pipe_gets_no_lines_if_progress_is_turned_off(capsys, monkeypatch):
    progress_over_a_minute(monkeypatch, show=False)
    assert capsys.readouterr() == ("", "")


def test_a_note_above_the_bar_keeps_a_long_path_whole(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr(sys, "stderr", Terminal())
    path = "runs/" + "a" * 60
    with Progress(100) as progress:
        progress.note(f"Stopped, with a checkpoint in {path}.")
    assert path in sys.stderr.getvalue()


@pytest.fixture
def default_handlers():
    defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    earlier = {number: signal.signal(number, handler) for number, handler in defaults.items()}
    yield defaults
    for number, handler in earlier.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("signals", "outcome", "saves"),
    [
        ([signal.SIGINT], KeyboardInterrupt, True),
        ([signal.SIGTERM, signal.SIGTERM], SystemExit, True),
        ([signal.SIGINT, signal.SIGINT], KeyboardInterrupt, False),
    ],
)
def test_a_signal_waits_for_the_block_to_end(signals, outcome, saves, default_handlers):
    saved = False
    with pytest.raises(outcome) as stop, Interrupts() as interrupts:
        assert not interrupts.requested
        for number in signals:
            signal.raise_signal(number)
        saved = interrupts.requested
    assert saved == saves
    assert getattr(stop.value, "code", 143) == 143
    assert {number: signal.getsignal(number) for number in default_handlers} == default_handlers


def test_a_programs_own_handler_is_called_afterwards(default_handlers):
    calls = []
    signal.signal(signal.SIGTERM, lambda number, frame: calls.append(number))
    with Interrupts():
        signal.raise_signal(signal.SIGTERM)
        assert calls == []
    assert calls == [signal.SIGTERM]
