"""What is public stays, and the schema for editors describes it."""

import json
from pathlib import Path

import jsonschema
import pytest

from ci import spec_schema, surface
from tests.parity.catalogue import ENTRIES
from twinrl.core.model.plan import Plan
from twinrl.core.specs.documents import read_document

SPECS = sorted((Path(__file__).parents[1] / "examples" / "specs").glob("*.yaml"))


def test_nothing_public_has_gone_and_nothing_is_public_by_accident():
    promised, present = set(surface.FILE.read_text().splitlines()), surface.surface()
    assert not promised - present, "programs rely on these; put them back, or see 'Keep the two promises'"
    assert not present - promised, "if these are meant to be public, run: python -m ci.surface"


def test_the_schema_is_current():
    assert json.loads(spec_schema.FILE.read_text()) == spec_schema.schema(), "run: python -m ci.spec_schema"


@pytest.mark.slow
def test_the_schema_accepts_specs_as_written_and_as_resolved():
    written = [*map(read_document, SPECS), *(entry[0] for entry in ENTRIES.values())]
    validator = jsonschema.Draft7Validator(spec_schema.schema())
    for spec in (*written, *(Plan(*entry).spec.to_dict() for entry in ENTRIES.values())):
        validator.validate(json.loads(json.dumps(spec)))


@pytest.mark.parametrize(
    "spec",
    [
        {"head": {"type": "q", "duelling": True}},
        {"encoder": {"type": "stack", "layers": [{"type": "dense"}]}},
        {"value_tower": "both"},
    ],
)
def test_the_schema_marks_mistakes(spec):
    assert not jsonschema.Draft7Validator(spec_schema.schema()).is_valid(spec)
