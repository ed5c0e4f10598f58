import io
import signal
import sys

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
