"""Dates as a spreadsheet shows them, which is rarely the ISO form that was typed or loaded."""

import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from twinrl.core.ops import Array
from twinrl.offline.logs.cells import Cells, to_mask

_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4}|[A-Za-z]{3,9} \d\d?, \d{4})([T ,].*)?$"
)
_DAYS = ("%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y", "%d %b %Y", "%b %d, %Y")
_YEAR_FIRST = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d")
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


def holds_dates(cells: Cells) -> bool:
    sample = cells.values.drop_null()[:100]
    return bool((pc.mean(pc.match_substring_regex(sample, _DATE).cast(pa.int8())).as_py() or 0) > 0.9)


def seconds(cells: Cells) -> Array | None:
    """Each cell's time, if one way of writing dates fits the first. Every cell must hold text."""
    text = cells.text()
    first = text[0].as_py()
    year = "%Y" if re.search(r"\d{4}", first) else "%y"
    days = _YEAR_FIRST if re.match(r"\d{4}", first) else [day.replace("%Y", year) for day in _DAYS]
    readings = [_read(text, day) for day in days if not _read(text[:1], day).null_count]
    if not readings:
        return None
    best, *others = sorted(readings, key=lambda times: times.null_count)
    cells.refuse(to_mask(best.is_null()), f"expected a date written like {first}, got {{}}.")
    for other in others:
        if not other.null_count:
            cells.refuse(
                to_mask(pc.not_equal(best, other)),
                "{} reads two ways, day first or month first. Write the dates like 2024-01-31.",
            )
    times: Array = best.cast(pa.int64()).to_numpy()
    return times


def _read(text: Any, day: str) -> Any:
    return pc.coalesce(*(pc.strptime(text, day + clock, "s", error_is_null=True) for clock in _CLOCKS))
