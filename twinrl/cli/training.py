"""The `train` command."""

import os
from pathlib import Path
from typing import Annotated

import typer

from twinrl.cli import console
from twinrl.core.errors import InputError, MissingFileError, suggest

app = typer.Typer()


@app.command()
def train(
    config: Annotated[
        str | None,
        typer.Argument(metavar="ALGORITHM|CONFIG", help="An algorithm, such as ppo, or a run config's file."),
    ] = None,
    env: console.Env = None,
    steps: Annotated[
        str | None, typer.Option(metavar="N", help="Environment steps in all, such as 1e5.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="One seed gives the same run on any backend.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="RUN", help="A new folder for the run.")] = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Continue this run from its checkpoint.")
    ] = None,
    backend: console.Backend = None,
    device: console.Device = None,
    imports: console.Imports = None,
    as_json: console.Json = False,
) -> None:
    """Train a model in an environment, or resume a run."""
    from twinrl.training.config import read_config
    from twinrl.training.resuming import read_saved_config
    from twinrl.training.runs import RunFolder
    from twinrl.training.session import session
    from twinrl.training.starting import training_backend

    # What is wrong is reported before what is missing, and both before a framework takes seconds to load.
    if resume is None:
        source = _source(config, imports)
    elif config is not None or env is not None or seed is not None:
        raise InputError("--resume keeps the run's own config, environment and seed. Leave those out.")
    else:
        RunFolder.read_config(resume)
    backend = training_backend(backend, resume)
    if resume is None:
        if isinstance(source, dict):
            console.require(env, "--env", "it names the environment to train in, such as CartPole-v1.")
        console.require(str(out) if out else None, "--out", "it names the folder that the run is written to.")
    console.prepare(imports, [backend])
    total = {} if steps is None else {"steps": steps.replace("_", "")}
    changes = {**total, "device": device, "imports": imports}
    if resume is None:
        settings = read_config(source, env=env and console.env_settings(env), seed=seed, **changes)
    else:
        from twinrl.cli.offline import carry_out
        from twinrl.offline.training import is_offline_run, read_request

        if is_offline_run(resume):
            return carry_out(
                read_request(
                    None, None, total | ({"imports": imports} if imports else {}), out, resume, backend
                ),
                device,
                imports,
                as_json,
            )
        settings = read_saved_config(resume, **changes)
    with session(settings, backend, out, resume) as started:
        started.run()
        if started.trainer.workers.rank == 0:
            _report(Path(resume or out or ""), backend, started.trainer.steps, as_json)
    return None


def _source(config: str | None, imports: list[str] | None) -> dict[str, str] | str:
    """The config that an algorithm's name stands for, or the path of a config file that can be read."""
    from twinrl.core.specs.documents import read_mapping
    from twinrl.core.specs.registry import loose
    from twinrl.training.algorithm import algorithm_names

    console.prepare(imports)  # They may register algorithms.
    online = algorithm_names(online_only=True)
    if config is None:
        raise InputError(f"name an algorithm ({', '.join(online)}) or a config file, or give --resume RUN.")
    if loose(config) in map(loose, algorithm_names()) and not os.path.isfile(config):
        return {"algorithm": config}
    if not os.path.exists(config):
        raise MissingFileError(
            f"{config}: neither a file nor an algorithm. {suggest(config.lower(), online)}"
        )
    read_mapping(config)
    return config


def _report(run: Path, backend: str, steps: int, as_json: bool) -> None:
    from twinrl.training.runs import read_metrics

    metrics = read_metrics(run)
    figures: dict[str, float] = {
        name: float(metrics[name][1][-1]) for name in ("return", "eval_return") if name in metrics
    }
    if "eval_return" in metrics:
        figures["best_eval_return"] = float(metrics["eval_return"][1].max())
    if as_json:
        console.say_json({"run": run, "backend": backend, "steps": steps, **figures})
    else:
        console.say(f"Trained for {steps:,} steps on {backend}. The model is in {run}.")
        if figures:
            console.say(", ".join(f"{name} {value:.5g}" for name, value in figures.items()))
        if "updates" in metrics and not metrics["updates"][1][-1]:
            console.say("It has learned nothing yet: the run ended before its learning_starts.")
