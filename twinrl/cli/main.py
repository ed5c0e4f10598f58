"""The `twinrl` command. Exit status: 0 done, 1 a check failed, 2 bad input.

Command modules import their work inside each command, so that `--help` stays fast.
"""

import contextlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import twinrl
from twinrl.cli import checking, console, exporting, importing, models, offline, runs, training
from twinrl.core.errors import TwinRLError
from twinrl.terminal import for_stream

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (models, checking, training, runs, offline, exporting, importing):
    app.add_typer(commands.app)


def _show_version(asked: bool) -> None:
    if asked:
        console.say(f"twinrl {twinrl.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Describe a reinforcement-learning model once, then build, check, train and export it in PyTorch, Keras or JAX.

    Run `twinrl COMMAND --help` for a command's options.
    """


def run(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit status."""
    try:
        with contextlib.nullcontext() if "--help" in arguments else console.reports_only():
            app(list(arguments), prog_name="twinrl")
    except (TwinRLError, OSError, MemoryError) as error:
        cause = f"out of memory. {error}" if isinstance(error, MemoryError) else error
        print(for_stream(f"twinrl: {cause}", sys.stderr), file=sys.stderr)
        return 2
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0


def main() -> None:
    """Run the process's own command line, and exit with its status."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    # A diverging run is reported in one message, without NumPy's warnings on the way there.
    warnings.filterwarnings("ignore", "(overflow|invalid value) encountered", RuntimeWarning, r"twinrl\.")
    warnings.formatwarning = lambda message, *_, **__: for_stream(f"twinrl: warning: {message}\n", sys.stderr)
    console.reserve_standard_output()
    status = run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # It is reported already, and Python would try again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)
