"""Write twinrl/spec.schema.json, from which editors complete and check spec files. A test keeps it current."""

import inspect
import json
from pathlib import Path

from pydantic import TypeAdapter

from twinrl import ModelSpec
from twinrl.core.encoders.attention import Attention
from twinrl.core.graph.activations import ACTIVATIONS
from twinrl.core.graph.initializers import Initializer
from twinrl.core.graph.layer import LAYERS
from twinrl.core.heads.candidates import Candidates
from twinrl.core.heads.routed import Tag
from twinrl.core.model.registries import REGISTRIES
from twinrl.core.model.spec import ValueTower

FILE = Path(__file__).parents[1] / "twinrl" / "spec.schema.json"


def ref(kind):
    return {"$ref": f"#/definitions/{kind}"}


def optional(schema):
    return {"anyOf": [schema, {"type": "null"}]}


def by_part(schema):
    return {"type": ["object", "array"], "additionalProperties": schema, "items": schema}


def named(known):
    """Offers the built-in names, and allows those of the user's own pieces."""
    return {"anyOf": [{"enum": sorted(known)}, {"type": "string"}]}


# Fields whose validators take more than their annotation shows.
WINDOW = {"type": ["integer", "array", "null"], "items": {"type": "integer"}}
SPECIAL = {
    **dict.fromkeys(("encoder", "element", "candidate_encoder"), optional(ref("encoder"))),
    **dict.fromkeys(("kernel", "stride", "dilation", "hidden", "value_hidden"), WINDOW),
    "input": {"type": ["array", "string", "null"], "items": {"type": ["string", "number"]}},
    **dict.fromkeys(("distribution", "box_distribution", "parts"), optional(ref("distributions"))),
    "filters": {"type": ["array", "null"]},
    "columns": {"type": "array"},
    "memory": optional(ref("memory")),
    "head": optional(ref("head")),
    "routes": by_part(ref("head")),
    "inputs": by_part({"anyOf": [{"const": "ignore"}, ref("encoder")]}),
    "preprocessors": {"type": "array", "items": ref("preprocessor")},
    "activation": named(ACTIVATIONS),
    "tag": ref("tag"),
    **dict.fromkeys(("attention", "candidate_attention"), optional(ref("attention"))),
    "candidates": by_part({"anyOf": [{"type": ["string", "integer", "array"]}, ref("candidates")]}),
    "order": {"type": ["array", "string"]},
    "share": {"type": ["array", "null"], "items": {"type": ["array", "string", "integer"]}},
    "bounds": {"type": ["array", "null"], "minItems": 2, "maxItems": 2},
    "privileged": {"type": ["array", "string", "integer", "null"]},
    "value_tower": {"anyOf": [{"enum": ["shared", "separate"]}, ref("value_tower")]},
    "aux": {"type": ["object", "null"], "additionalProperties": ref("aux_output")},
}


def field_schema(name, field):
    if name in ("layers", "shortcut") and field.annotation is not int:
        return {"type": "array", "items": ref("layer")}
    if field.annotation is Initializer:
        return ref("init")
    schema = SPECIAL.get(name) or TypeAdapter(field.annotation).json_schema()
    return (
        {**schema, "default": field.default}
        if isinstance(field.default, bool | int | float | str)
        else schema
    )


def options(cls, **more):
    fields = {name: field_schema(name, field) for name, field in cls.model_fields.items()}
    required = [name for name, field in cls.model_fields.items() if field.is_required()]
    return {
        "type": "object",
        "properties": fields | more,
        "required": required,
        "additionalProperties": False,
    }


def piece(registry):
    names = named([*registry.builtin, *(ACTIVATIONS if registry is LAYERS else ())])
    cases = []
    for name, cls in sorted(registry.builtin.items()):
        own = options(
            getattr(cls, "Options", cls), type={"description": inspect.cleandoc(cls.__doc__ or name)}
        )
        cases.append({"if": {"properties": {"type": {"const": name}}, "required": ["type"]}, "then": own})
    return {"anyOf": [names, {"type": "object", "properties": {"type": names}, "allOf": cases}]}


def schema():
    init = options(Initializer)
    definitions = {registry.kind.replace(" ", "_"): piece(registry) for registry in REGISTRIES} | {
        "distributions": {"anyOf": [ref("distribution"), by_part(ref("distributions"))]},
        "init": {"anyOf": [init["properties"]["type"], init]},
        "tag": options(Tag),
        "attention": options(Attention),
        "candidates": options(Candidates),
        "value_tower": options(ValueTower),
    }
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "twinrl model spec"}
    return header | options(ModelSpec) | {"definitions": definitions}


if __name__ == "__main__":
    FILE.write_text(json.dumps(schema(), indent=1) + "\n")
