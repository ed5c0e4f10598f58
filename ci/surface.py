"""Add to tests/surface.txt, the list of what is public. A test fails when a line of it no longer holds."""

import dataclasses
import inspect
from pathlib import Path

import typer

import twinrl
from ci.spec_schema import REGISTRIES
from twinrl import numpy_backend, tf_backend, torch_backend
from twinrl.cli.main import app
from twinrl.core.distributions.product import Product
from twinrl.core.networks.activations import ACTIVATIONS
from twinrl.interop.export import Export
from twinrl.offline.config import OfflineConfig
from twinrl.offline.evaluation.results import Estimates
from twinrl.parity.report import ParityReport
from twinrl.policy import Decision
from twinrl.training.config import RunConfig
from twinrl.training.environments import Evaluation
from twinrl.training.loop import Report

FILE = Path(__file__).parents[1] / "tests" / "surface.txt"

# Of these classes, only what the manual names is public.
MEMBERS = {
    "Call": "",
    "Distribution": "parameters noise networks draw draw_and_log_prob mode log_prob entropy kl total space",
    "Encoder": "build",
    "Layer": "build",
    "ModelSpec": "read to_dict replace from_rllib",
    "Options": "",
    "Preprocessor": "build",
    "Product": "sample sample_and_log_prob mode log_prob entropy kl",
    "Scope": "weight dense mlp stack encoder noise native",
}


def signature(name, function):
    """A line for each argument, with its position and its default."""
    yield name
    for index, argument in enumerate(inspect.signature(function).parameters.values()):
        place = argument.kind.name.lower() if argument.kind > argument.POSITIONAL_OR_KEYWORD else index
        default = "" if argument.default is argument.empty else f"={argument.default!r}"
        if argument.name != "self":
            yield f"{name}({place}: {argument.name}{default})"


def public(name, value):
    if not inspect.isclass(value):
        yield from signature(name, value) if callable(value) else [name]
        return
    yield name
    if value is twinrl.Policy:
        yield from signature(name, value)
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    own = " ".join(member for member in [*vars(value), *fields] if not member.startswith("_"))
    for member in MEMBERS.get(value.__name__, own).split():
        yield from public(f"{name}.{member}", getattr(value, member, None))


def options_in(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, twinrl.Options):
        yield annotation
    for inner in getattr(annotation, "__args__", ()):
        yield from options_in(inner)


def keys(name, cls):
    """Each key of a spec or config. Pieces are listed by their registries."""
    yield name
    for key, field in cls.model_fields.items():
        here = f"{name}.{field.alias or key}"
        yield here
        for inner in options_in(field.annotation):
            if not hasattr(inner, "registry") and inner is not twinrl.ModelSpec:
                tag = inner.model_fields.get("type")
                yield from keys(
                    f"{here}[{tag.default}]" if tag and isinstance(tag.default, str) else here, inner
                )


def flags(name, command):
    yield name
    yield from (
        f"{name} {flag}" for parameter in command.params for flag in parameter.opts if flag.startswith("-")
    )
    for inner, each in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {inner}", each)


def surface():
    lines = [f"activation {name}" for name in ACTIVATIONS]
    for module in (twinrl, twinrl.offline, torch_backend, tf_backend, numpy_backend):
        for name in module.__all__:
            lines += public(f"{module.__name__}.{name}", getattr(module, name))
    for returned in (Decision, Estimates, Evaluation, Export, ParityReport, Product, Report):
        lines += public(f"returned {returned.__name__}", returned)
    lines += [
        *keys("spec", twinrl.ModelSpec),
        *keys("config", RunConfig),
        *keys("offline config", OfflineConfig),
    ]
    for registry in REGISTRIES:
        for name, cls in registry.builtin.items():
            lines += keys(f"{registry.kind} {name}", getattr(cls, "Options", cls))
    return {*lines, *flags("command twinrl", typer.main.get_command(app))}


if __name__ == "__main__":
    promised = set(FILE.read_text().splitlines()) if FILE.exists() else set()
    FILE.write_text("".join(f"{line}\n" for line in sorted(promised | surface())))
