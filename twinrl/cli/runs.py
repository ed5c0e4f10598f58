"""`twinrl evaluate` and `twinrl plot`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from twinrl.cli import console

app = typer.Typer()


@app.command()
def evaluate(
    model: Annotated[Path, typer.Argument(help="A saved model, a run, or RUN/best.")],
    env: console.Env = None,
    episodes: Annotated[int, typer.Option(help="How many episodes to play.")] = 10,
    seed: Annotated[int, typer.Option(help="The first episode's seed; the rest count on from it.")] = 0,
    sample: Annotated[
        bool,
        typer.Option(
            "--sample", help="Draw actions, rather than take the best. A Q head needs --temperature."
        ),
    ] = False,
    temperature: Annotated[float | None, typer.Option(help="Draw from a softmax over Q-values.")] = None,
    max_steps: Annotated[int | None, typer.Option(help="Stop an episode after this many steps.")] = None,
    video: Annotated[Path | None, typer.Option(help="Record to this .mp4, .webm or .gif file.")] = None,
    backend: console.Backend = None,
    device: console.Device = None,
    imports: console.Imports = None,
    json: console.Json = False,
) -> None:
    """Play episodes with a model and report its return. By default, in the environment that it trained in."""
    import twinrl
    from twinrl import backends
    from twinrl import envs as environments
    from twinrl.storage import find_model

    find_model(model)  # A wrong path is reported before a framework takes seconds to load.
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # Frames are drawn in memory; no display is needed.
    console.prepare(imports, [backend], device)
    result = environments.evaluate(
        twinrl.load(model, backend=backends.resolve(backend), device=device),
        console.env_settings(env) if env else env,
        episodes=episodes,
        seed=seed,
        deterministic=False if sample else None,
        temperature=temperature,
        max_steps=max_steps,
        video=video,
    )
    report = result.to_dict()
    if json:
        console.say_json(report | {"seed": seed, "video": video})
        return
    console.say(
        f"mean return {result.mean_return:.6g} (standard deviation {report['std_return']:.3g}) "
        f"over {episodes} {'episodes' if episodes > 1 else 'episode'}\n"
        f"lowest {min(result.returns):.6g}, median {report['median_return']:.6g}, "
        f"highest {max(result.returns):.6g}; mean length {report['mean_length']:.6g}"
    )
    if result.illegal_actions:
        console.say(f"{result.illegal_actions:,} actions went against the environment's mask")
    if result.unfinished:
        console.say(f"{result.unfinished} did not end, and were stopped at {max(result.lengths):,} steps")
    if video:
        console.say(f"wrote {video}")


@app.command()
def plot(
    runs: Annotated[list[Path], typer.Argument(help="Runs, or folders of runs.")],
    out: Annotated[Path, typer.Option(help="The .png, .svg or .pdf file to write.")],
    metric: Annotated[
        list[str] | None, typer.Option(help="A column of metrics.csv; may be repeated. Default: return.")
    ] = None,
    json: console.Json = False,
) -> None:
    """Draw learning curves: the median and range over seeds, for each config and backend."""
    from twinrl.training.runs.plots import plot_runs

    panels = plot_runs(runs, out, metric or ())
    curves = [
        {"env": panel.title, "metric": panel.metric, "label": label, "runs": len(group)}
        for panel in panels
        for label, group in panel.groups.items()
    ]
    if json:
        console.say_json({"out": out, "curves": curves})
    else:
        console.say_table(list(curves[0]), [list(curve.values()) for curve in curves])
        console.say(f"wrote {out}")
