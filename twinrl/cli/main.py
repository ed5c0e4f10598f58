"""The `twinrl` command. Exit status: 0 done, 1 a check failed, 2 bad input.

Command modules import their work inside each command, so that `--help` stays fast.
"""

import contextlib
import os
import sys
import warnings
from collections.abc import Sequence

import typer

from twinrl.cli import console, interop, models, offline, runs, training
from twinrl.core.errors import TwinRLError
from twinrl.core.text import printable

app = typer.Typer(
    help="One model spec; equal native models in PyTorch, TensorFlow and NumPy.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (models, training, runs, offline, interop):
    app.add_typer(commands.app)


def run(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit status."""
    try:
        with contextlib.nullcontext() if "--help" in arguments else console.reports_only():
            app(list(arguments), prog_name="twinrl")
    except TwinRLError as error:
        print(printable(f"twinrl: {error}"), file=sys.stderr)
        return 2
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    # A diverging run is reported in one message, without NumPy's warnings on the way there.
    warnings.filterwarnings("ignore", "(overflow|invalid value) encountered", RuntimeWarning, r"twinrl\.")
    sys.exit(run(sys.argv[1:]))
