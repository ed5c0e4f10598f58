"""Write twinrl/specs.pyi, from which editors and mypy know the typed parts. A test keeps it current.

A field's annotation says what it holds, such as a tuple. The stub says what it takes, such as a list or one number.
"""

import inspect
import re
import subprocess
import sys
import types
import typing
from pathlib import Path

from pydantic import BeforeValidator

import twinrl
from twinrl import specs
from twinrl.core.distributions.choice import TypedChoice
from twinrl.core.graph.activations import ACTIVATIONS, Activation
from twinrl.core.graph.initializers import Initializer, Scheme
from twinrl.core.specs.registry import Piece

FILE = Path(__file__).parents[1] / "twinrl" / "specs.pyi"
MAPPING = "Mapping[str, Any]"


def literal(words):
    return f"Literal[{', '.join(map(repr, words))}]"


def full_name(cls):
    return f"{cls.__module__}.{cls.__name__}"


def any_of(*choices):
    return " | ".join(dict.fromkeys(choice for group in choices for choice in group))


def accepted(annotation, converts=False):
    """The types that a field takes. `converts` is whether a validator first widens it."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        if typing.get_args(Activation)[1] in arguments[1:]:
            return ["_Activation"]
        return accepted(arguments[0], any(isinstance(each, BeforeValidator) for each in arguments[1:]))
    if origin in (typing.Union, types.UnionType):
        return [choice for argument in arguments for choice in accepted(argument)]
    if origin is typing.Literal:
        return ["_Scheme" if annotation == Scheme else literal(arguments)]
    if origin is tuple:
        item = any_of(*(accepted(argument) for argument in arguments if argument is not ...))
        return ["int", "Sequence[int]"] if converts and item == "int" else [f"Sequence[{item}]"]
    if origin is dict:
        item = any_of(accepted(arguments[1]))
        return [f"Mapping[Any, {item}]", *([f"Sequence[{item}]"] if converts else [])]
    if issubclass(annotation, Piece):
        return [f"Written[{full_name(annotation)}]"]
    if issubclass(annotation, twinrl.Options):
        return [full_name(annotation), *(["_Scheme"] if annotation is Initializer else []), MAPPING]
    return ["None" if annotation is types.NoneType else annotation.__name__]


def parameter(name, field):
    is_plain = field.default is None or isinstance(field.default, bool | int | float | str)
    default = "" if field.is_required() else f" = {field.default!r}" if is_plain else " = ..."
    return f"{name}: {any_of(accepted(field.rebuild_annotation()))}{default}"


def bases_of(cls):
    if not issubclass(cls, TypedChoice):
        return [cls]
    return [base for base in cls.__bases__ if base is not twinrl.Options]


def class_stub(name, cls):
    parameters = [parameter(key, field) for key, field in cls.model_fields.items()]
    signature = ", ".join(["self", *(["*"] if parameters else []), *parameters])
    purpose = inspect.getdoc(cls).splitlines()[0]
    bases = ", ".join(map(full_name, bases_of(cls)))
    return f'class {name}({bases}):\n    """{purpose}"""\n\n    def __init__({signature}) -> None: ...\n'


def stub():
    classes = "\n".join(class_stub(name, getattr(specs, name)) for name in specs.__all__)
    modules = sorted(set(re.findall(r"(twinrl\.core[a-z_.]+)\.[A-Z]", classes)))
    lines = [
        "# Written by `python -m ci.spec_stubs`.",
        "from collections.abc import Mapping, Sequence",
        "from typing import Any, Literal, TypeAlias",
        "",
        *(f"import {module}" for module in modules),
        "from twinrl.core.specs.registry import Written",
        "",
        f"_Activation: TypeAlias = {literal([*ACTIVATIONS, 'swish'])}",
        f"_Scheme: TypeAlias = {literal(typing.get_args(Scheme))}",
        classes,
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    FILE.write_text(stub())
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", FILE], check=True)
