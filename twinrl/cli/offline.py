"""`twinrl offline`: inspect, train from, evaluate on and record logs of decisions."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from twinrl.cli import console
from twinrl.core.errors import InputError

if TYPE_CHECKING:
    from twinrl.offline.training import Request
    from twinrl.training.config.assignments import Assignment

app = typer.Typer()
offline = typer.Typer(help="Learn from logged decisions, and evaluate on them.", no_args_is_help=True)
app.add_typer(offline, name="offline")

_LOG = "A JSON Lines, JSON, CSV or Parquet file, a folder of them, or a Minari dataset."
_Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A YAML or JSON config. Flags override it.")
]
_Field = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FIELD=COLUMN",
        help="Name the column that holds a field, as in reward=click. May be repeated.",
    ),
]
_Features = Annotated[
    list[str] | None, typer.Option(metavar="A,B", help="Use only these columns as the state.")
]
_Ignore = Annotated[
    list[str] | None, typer.Option(metavar="A,B", help="Leave out these columns or features.")
]
_Categorical = Annotated[
    list[str] | None,
    typer.Option(metavar="A,B", help="Read these features as categories, even if they are numbers."),
]
_Actions = Annotated[
    list[str] | None, typer.Option(metavar="A,B", help="The names of all the actions, in order.")
]
_TimeLimit = Annotated[
    int | None,
    typer.Option(metavar="N", help="Treat an episode of this many decisions as cut off by a time limit."),
]
_LastRow = Annotated[
    str | None,
    typer.Option(metavar="ended|cut", help="How an episode stopped, if its last row does not say."),
]
_TimeDiff = Annotated[
    str | None,
    typer.Option(
        metavar="log|sequence|one",
        help="Where the time between decisions comes from: the log's time_diff field (the default), the "
        "gap between sequence numbers, or always one.",
    ),
]
_Decimal = Annotated[
    str | None, typer.Option(metavar=".|,", help="A CSV file's decimal mark, if the file leaves it unclear.")
]
_Runner = Annotated[
    str | None, typer.Option(metavar="NAME", help="Run the model on torch, tf, jax or numpy (the default).")
]
_Gamma = Annotated[
    float | None,
    typer.Option(
        metavar="X", help="The discount for a time_diff of 1. Default: 0.99 for the log's usual gap."
    ),
]


def _assignments(context: typer.Context, *names: str) -> list["Assignment"]:
    """Return what a command's flags change in a config: those for reading the log, and those `names`."""
    from twinrl.training.config.assignments import Assignment

    flags = context.params
    values: dict[tuple[str, ...], Any] = {(name,): flags.get(name) for name in names}
    for name in ("time_limit", "last_row", "time_diff", "decimal"):
        values["log", name] = flags[name]
    for name in ("features", "ignore", "categorical", "actions"):
        values["log", name] = [
            item.strip() for given in flags[name] or () for item in given.split(",")
        ] or None
    for given in flags["field"] or ():
        field, sign, column = given.partition("=")
        if not sign:
            raise InputError(f"--field takes FIELD=COLUMN, as in --field reward=click, but got {field!r}.")
        values["log", "fields", field] = column
    return [Assignment(path, value) for path, value in values.items() if value is not None]


def _settings(context: typer.Context, config: Path | None, *names: str) -> dict[str, Any]:
    """Return the `log` settings and those `names`, as far as the flags or a config give them."""
    from twinrl.core.specs.options import written_values
    from twinrl.offline.config import read_config

    read = read_config(config, {}, _assignments(context, *names))
    written = written_values(read.algorithm) | written_values(read)
    return read.log.model_dump(exclude_unset=True) | {
        name: written[name] for name in names if name in written
    }


def _report(result: Any, json: bool) -> None:
    if json:
        console.say_json(result.to_dict())
    else:
        console.say(result)


@offline.command()
def inspect(
    context: typer.Context,
    log: Annotated[Path, typer.Argument(metavar="LOG", help=_LOG)],
    config: _Config = None,
    field: _Field = None,
    features: _Features = None,
    ignore: _Ignore = None,
    categorical: _Categorical = None,
    actions: _Actions = None,
    time_limit: _TimeLimit = None,
    last_row: _LastRow = None,
    time_diff: _TimeDiff = None,
    decimal: _Decimal = None,
    json: console.Json = False,
) -> None:
    """Show how a log is read, and what is assumed."""
    import twinrl.offline

    _report(twinrl.offline.inspect(log, **_settings(context, config)), json)


@offline.command()
def train(
    context: typer.Context,
    log: Annotated[Path | None, typer.Argument(metavar="LOG", help=_LOG)] = None,
    config: _Config = None,
    out: Annotated[Path | None, typer.Option(metavar="RUN", help="A new folder for the run.")] = None,
    resume: Annotated[Path | None, typer.Option(metavar="RUN", help="Continue this run.")] = None,
    trust: console.Trust = False,
    force: console.Force = False,
    algorithm: Annotated[
        str | None, typer.Option(metavar="NAME", help="cql (the default), bc, iql, or any replay algorithm.")
    ] = None,
    steps: Annotated[
        str | None, typer.Option(metavar="N", help="The total number of minibatch updates.")
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="The seed of the weights, the batches and the choice of held-out episodes."
        ),
    ] = None,
    gamma: _Gamma = None,
    settings: console.Set = None,
    field: _Field = None,
    features: _Features = None,
    ignore: _Ignore = None,
    categorical: _Categorical = None,
    actions: _Actions = None,
    time_limit: _TimeLimit = None,
    last_row: _LastRow = None,
    time_diff: _TimeDiff = None,
    decimal: _Decimal = None,
    backend: console.Framework = None,
    device: console.Device = None,
    imports: console.Imports = None,
    json: console.Json = False,
) -> None:
    """Learn a policy from a log."""
    from twinrl.offline.training import read_request
    from twinrl.training.config.assignments import Assignment, parse_assignments

    assignments = _assignments(context, "gamma")
    if algorithm is not None:
        assignments.append(Assignment(("algorithm", "type"), algorithm))
    flags = {"steps": steps, "seed": seed, "imports": imports or None}
    assignments += parse_assignments(settings, flags | {each.key: each.value for each in assignments})
    if resume is None:
        console.require(log, "LOG", "it names the log to learn from.")
        console.require(out, "--out", "it names the folder that the run is written to.")
    console.prepare(imports)
    request = read_request(log, config, resume, force, flags, assignments, trust)
    carry_out(request, backend, out, resume, device, json)


def carry_out(
    request: "Request",
    backend: str | None,
    out: Path | None,
    resume: Path | None,
    device: str | None,
    json: bool,
) -> None:
    """Train from a log, and report the result."""
    from twinrl.offline.training import run
    from twinrl.training.starting import training_backend

    backend = training_backend(backend, resume)
    console.prepare(backends=[backend])
    outcome = run(request, backend, out, resume, device)
    if outcome.first_worker:
        _report(outcome, json)


@offline.command()
def evaluate(
    context: typer.Context,
    log: Annotated[Path, typer.Argument(metavar="LOG", help=_LOG)],
    model: Annotated[
        str,
        typer.Option(
            metavar="PATH", help="A saved model, a run or RUN/best; or the word uniform, for random actions."
        ),
    ],
    gamma: _Gamma = None,
    temperature: console.Temperature = None,
    held_out: Annotated[
        bool | None,
        typer.Option(
            "--held-out/--all-episodes",
            help="Which episodes of the model's own log to use. Default: those that its training left out.",
        ),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the estimates to a .png, .svg or .pdf file.")
    ] = None,
    seed: Annotated[
        int, typer.Option(metavar="N", help="The seed of the value models and the bootstrap.")
    ] = 0,
    config: _Config = None,
    field: _Field = None,
    features: _Features = None,
    ignore: _Ignore = None,
    categorical: _Categorical = None,
    actions: _Actions = None,
    time_limit: _TimeLimit = None,
    last_row: _LastRow = None,
    time_diff: _TimeDiff = None,
    decimal: _Decimal = None,
    backend: _Runner = None,
    imports: console.Imports = None,
    json: console.Json = False,
) -> None:
    """Estimate a model's return from a log.

    The report compares the estimates with what the logging policy earned, and gives a verdict.
    """
    import twinrl.offline
    from twinrl.backends import REFERENCE_BACKEND, resolve
    from twinrl.offline.evaluation.evaluating import UNIFORM
    from twinrl.plots import prepare_plot

    if plot is not None:
        prepare_plot(plot)
    console.prepare(imports, [backend or REFERENCE_BACKEND])
    target = model if model == UNIFORM else twinrl.load(model, backend=resolve(backend or REFERENCE_BACKEND))
    settings = _settings(context, config, "gamma", "time_unit", "temperature")
    if model == UNIFORM:  # A config's temperature is that of the model that it trains.
        settings["temperature"] = temperature
    estimates = twinrl.offline.evaluate(log, target, held_out=held_out, seed=seed, **settings)
    if plot is not None:
        estimates.plot(plot)
    _report(estimates, json)


@offline.command()
def record(
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The .jsonl, .jsonl.gz or .parquet file to write.")
    ],
    env: console.Env = None,
    model: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A saved model or a run. Default: random actions.")
    ] = None,
    episodes: console.Episodes = 100,
    seed: console.FirstSeed = 0,
    temperature: console.Temperature = None,
    backend: _Runner = None,
    imports: console.Imports = None,
    json: console.Json = False,
) -> None:
    """Play episodes, and write them as a log.

    The log holds each action's propensity. Without --env, the model plays in the environment that it was trained in.
    """
    import twinrl.offline
    from twinrl.backends import REFERENCE_BACKEND, resolve
    from twinrl.logs.wording import counted

    if model is None:
        console.require(env, "--env", "it names the environment to act in.")
    console.prepare(imports, [backend or REFERENCE_BACKEND])
    policy = None if model is None else twinrl.load(model, backend=resolve(backend or REFERENCE_BACKEND))
    twinrl.offline.record(
        policy,
        env and console.env_settings(env, imports),
        out,
        episodes=episodes,
        seed=seed,
        temperature=temperature,
    )
    if json:
        console.say_json({"out": out, "episodes": episodes})
    else:
        console.say(f"Wrote {counted(episodes, 'episode')} to {out}.")
