"""A cell's text has one value, in a log's column and in a row that is served."""

import csv
import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from twinrl.core.errors import FormatError, InputError
from twinrl.core.preprocessors.scale_features import MISSING
from twinrl.logs.options import LogOptions
from twinrl.logs.reading import as_log
from twinrl.offline.observations import LogObservations
from twinrl.records.log_schema import UNSEEN, Feature, LogSchema
from twinrl.records.raw_features import RecordReader
from twinrl.records.translating import _NamedActions

NUMBERS = [
    *[(".", text, 1200.5) for text in ("1200.5", " +1.2005E3 ", "1,200.50", "$1,200.5", "1'200.5")],
    *[(",", text, 1200.5) for text in ("1200,5", "1.200,50", "1\u00a0200,5 €")],
    *[(".", text, -3) for text in ("-3", "(3)", "3-", "\u22123", "-$3", "$(3.)", "-300%")],
    (",", "1.200", 1200),
    (",", "12,5 %", 0.125),
    *[(".", text, 1) for text in ("TRUE", "yes", "Wahr", "tensor(1.)", "np.float32(1.0)", "0:00:01")],
    (".", "1 days 01:00:00", 90_000),
]
BLANKS = ["", " ", "NA", "n/a", "NaN", "-nan", "null", "None", "#N/A", "-"]
NO_NUMBERS = ["high", "1_000", "0x10", "1.2.3", "12,34.5", "\u0663", "inf", "1e999", "--1", "1e"]


@pytest.fixture(params=["csv", "jsonl"])
def write(request, tmp_path):
    """Write rows of text as a log, with an action and a reward where they have none."""

    def write(*cells):
        rows = [{"action": "a", "reward": "1"} | row for row in cells]
        path = tmp_path / f"log.{request.param}"
        with path.open("w", newline="", encoding="utf-8") as file:
            if request.param == "jsonl":
                file.writelines(json.dumps(row) + "\n" for row in rows)
            else:
                csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        return path

    return write


def schema_with(feature, **more):
    return LogSchema(features=(feature,), actions=("a",), **more)


def in_a_column(path, schema):
    log = as_log(path, LogOptions(decimal=schema.decimal), schema)
    return LogObservations(log, schema)(np.array([0]))[0, 0]


def in_a_row(text, schema):
    return RecordReader(schema, schema.features).read({"x": text}, "obs")[0][0]


@pytest.mark.parametrize(("decimal", "text", "number"), NUMBERS)
def test_numbers(write, decimal, text, number):
    schema = schema_with(Feature(name="x"), decimal=decimal)
    assert in_a_column(write({"x": text}), schema) == in_a_row(text, schema) == number


@pytest.mark.parametrize("text", BLANKS)
@pytest.mark.parametrize("neighbour", ["1", "true"])
def test_blanks(write, text, neighbour):
    schema = schema_with(Feature(name="x"))
    missing = np.float32(MISSING)
    assert in_a_column(write({"x": text}, {"x": neighbour}), schema) == in_a_row(text, schema) == missing


@pytest.mark.parametrize("text", NO_NUMBERS)
def test_text_that_is_no_number(write, text):
    schema = schema_with(Feature(name="x"))
    with pytest.raises(FormatError, match=r"line \d: x: "):
        in_a_column(write({"x": text}), schema)
    with pytest.raises(InputError, match="x: expected a finite number"):
        in_a_row(text, schema)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        *[("3", 0), (" 3 ", 0), ("3,00", 0), ("042", 1), ("42", UNSEEN), ("1,5", 2), ("TRUE", 3)],
        *[("Ko\u0308ln", 4), ("Cologne", 4), ("köln", 4), ("Koln", UNSEEN), ("NA", 5), ("10%", 6)],
    ],
)
def test_categories(write, text, code):
    feature = Feature(name="x", categories=("3", "042", "1.5", "true", "Köln", "NA", "10%"))
    schema = schema_with(feature, decimal=",", aliases={"Cologne": "Köln"})
    assert in_a_column(write({"x": text}), schema) == in_a_row(text, schema) == code


@pytest.mark.parametrize("write", ["csv"], indirect=True)
@pytest.mark.parametrize(
    ("text", "as_mask"),
    [
        *[(text, False) for text in ('["a", "c"]', "['a' 'c']", "('a', 'c')", "a|c", "a; c", "a c")],
        *[(text, True) for text in ("[1, 0, 1]", "[ True False  True]", "1|0|1", '["yes", "no", "yes"]')],
    ],
)
def test_possible_actions(write, text, as_mask):
    schema = LogSchema(actions=("a", "b", "c"), possible_as_mask=as_mask)
    row = {"possible_actions": text}
    log = as_log(write(row), LogOptions(actions=schema.actions), schema)
    assert_array_equal(log.choices.masks[0], [True, False, True])
    assert_array_equal(_NamedActions(schema).one(row, None)[1], [True, False, True])
