"""`twinrl export`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from twinrl.cli import console
from twinrl.core.errors import InputError

app = typer.Typer()

_FORMAT_BY_SUFFIX = {".onnx": "onnx", ".tflite": "litert", ".pt2": "torch"}


@app.command()
def export(
    model: Annotated[Path, typer.Argument(help="A saved model, a run, or RUN/best.")],
    out: Annotated[Path, typer.Option(help="The file, or for savedmodel the folder, to write.")],
    format: Annotated[
        str | None,
        typer.Option(help="onnx, litert, savedmodel or torch. Default: from --out (.onnx, .tflite or .pt2)."),
    ] = None,
    action_mask: Annotated[
        bool | None,
        typer.Option(help="Add an action_mask input. Default: if it was trained with such masks."),
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(help="Make a Q head's probabilities a softmax.")
    ] = None,
    backend: Annotated[
        str | None, typer.Option(help="The backend to check against. Default: the format's own.")
    ] = None,
    imports: console.Imports = None,
    json: console.Json = False,
) -> None:
    """Write the whole policy as one deployable file, and check it in its real runtime."""
    from twinrl.backends import resolve
    from twinrl.interop.export import exporting
    from twinrl.storage import describe, load

    console.prepare(imports)
    describe(model)  # A wrong path is reported before a framework takes seconds to load.
    format = exporting.format_name(_format_of(out) if format is None else format)
    writer = exporting.FORMATS[format]
    console.prepare(backends=[writer, backend or writer], device="cpu")
    try:
        with console.quiet():
            source = load(model, resolve(backend or writer))
            done = exporting.export(source, out, format, action_mask=action_mask, temperature=temperature)
    except exporting.ExportCheckError as error:
        if json:
            console.say_json({"ok": False, "message": str(error)})
        else:
            console.say(error)
        raise typer.Exit(1) from None
    if json:
        console.say_json({"ok": True, **dataclasses.asdict(done)})
        return
    ports = [("input", done.inputs), ("output", done.outputs)]
    rows = [
        (side, name, dtype, f"[{', '.join(['batch', *map(str, shape)])}]")
        for side, named in ports
        for name, (dtype, shape) in named.items()
    ]
    console.say_table(("", "name", "dtype", "shape"), rows)
    console.say(f"\nwrote {out}; its largest error against the model is {done.error:.1e}")


def _format_of(out: Path) -> str:
    """The export format that a path leaves no doubt about: by its suffix, or as an earlier SavedModel."""
    if format := _FORMAT_BY_SUFFIX.get(out.suffix.lower()):
        return format
    if (out / "saved_model.pb").is_file():
        return "savedmodel"
    raise InputError(
        f"--format is needed, since {out} does not end in one of {', '.join(_FORMAT_BY_SUFFIX)}. "
        "Choose from: onnx, litert, savedmodel, torch."
    )
