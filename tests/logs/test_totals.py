"""A spreadsheet's row of totals is no decision."""

import pandas as pd
import pytest

from twinrl.core.errors import FormatError
from twinrl.offline import read_log

HEADER = "action,age,reward\n"
ROWS = "mail,30,4\ncall,40,6\n"


@pytest.mark.parametrize(
    ("body", "line"),
    [
        (ROWS + "Total,,10\n", 4),
        (ROWS + "Grand Total,70,10\n", 4),
        (ROWS + "Summe:,,10\n,,\n", 4),
        (ROWS + "Average,,5\n", 4),
        ("Total,,10\n" + ROWS, 2),
    ],
)
def test_a_row_of_totals_is_refused(tmp_path, body, line):
    (tmp_path / "log.csv").write_text(HEADER + body)
    for source, place in ((tmp_path / "log.csv", f"line {line}"), (pd.read_csv(tmp_path / "log.csv"), "row")):
        with pytest.raises(FormatError, match=f"{place}.* marks a row of totals"):
            read_log(source)


@pytest.mark.parametrize("body", [ROWS + "total,50,3\n", "total,20,0\n" + ROWS + "total,,10\n"])
def test_an_action_may_be_called_total(tmp_path, body):
    (tmp_path / "log.csv").write_text(HEADER + body)
    assert "total" in read_log(tmp_path / "log.csv").actions
