"""The log schemas of earlier releases become today's."""

import pytest

from twinrl.core.errors import FormatError
from twinrl.migrations.log_schemas import upgrade_log_schema
from twinrl.records.log_schema import METADATA_KEY, LogSchema, schema_of

DAY = "2024-01-31 00:00:00"


@pytest.mark.parametrize("version", [{}, {"version": 1}])
def test_labels_of_release_1_0_stay_and_gain_aliases(version):
    features = [{"name": "city", "categories": ["Köln", "東京", "\u2018\ufffd"]}, {"name": "x"}]
    document = {"actions": [DAY, "2024-01-31 12:30:00", 7], "features": features, **version}
    schema = schema_of({METADATA_KEY: document})
    assert schema.actions == (DAY, "2024-01-31 12:30:00", 7)
    assert schema.aliases["2024-01-31"] == DAY
    assert schema.aliases["2024-01-31T12:30:00Z"] == "2024-01-31 12:30:00"
    assert schema.aliases["\x91\x8d"] == "\u2018\ufffd"
    assert {"Köln", "東京"}.isdisjoint(schema.aliases.values())
    assert "aliases" not in document


def test_labels_of_release_1_1_need_no_aliases():
    assert upgrade_log_schema({"version": 2, "actions": [DAY]}) == {"actions": [DAY], "aliases": {}}


def test_a_schema_of_today_is_read_as_it_was_saved():
    schema = LogSchema(actions=(DAY,))
    assert schema_of({METADATA_KEY: schema.to_dict()}) == schema


@pytest.mark.parametrize("document", [3, [], {"features": 3}, {"features": [3]}, {"actions": None}])
def test_a_damaged_schema_is_refused(document):
    with pytest.raises(FormatError, match="damaged"):
        schema_of({METADATA_KEY: document})
