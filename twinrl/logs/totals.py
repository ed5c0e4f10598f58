"""Refuse the row of totals that a spreadsheet puts below or above its data."""

import re

import numpy as np
import pyarrow.compute as pc

from twinrl.logs.cells import Cells, is_text
from twinrl.logs.chunks import Chunk

_LABEL = re.compile(
    r"(?i)(.* )?((sub)?tota(l|ls|le|al)|sum|summe|gesamt\w*|somme|suma|average|mean|mittelwert)( .*|:)?"
)
_LAST_ROWS = 3


def refuse_totals(chunk: Chunk, reward_column: str) -> None:
    """Refuse a first or last row that is labelled like a total, and that looks like one.

    The label alone proves nothing, since `total` may be a category or an action. So it must stand in no other
    row, and the row must hold the sum of the other rewards, or leave empty a column that all others fill.
    """
    rows = chunk.table.num_rows
    candidates = sorted({0, *range(max(rows - _LAST_ROWS, 0), rows)})
    for name, column in zip(chunk.table.column_names, chunk.table.columns, strict=True):
        if rows < 3 or not is_text(column.type):
            continue
        for row in candidates:
            label = column[row].as_py()
            if not (label and len(label) < 50 and _LABEL.fullmatch(label.strip())):
                continue
            is_unique = pc.sum(pc.equal(column, label)).as_py() == 1
            if is_unique and (_sums_the_rest(chunk.cells(reward_column), row) or _has_lone_blank(chunk, row)):
                raise chunk.cells(name).error(
                    row, f"{label!r} marks a row of totals, not a decision. Remove it, and any subtotals."
                )


def _sums_the_rest(rewards: Cells, row: int) -> bool:
    values = rewards.parse().numbers
    return bool(values[row] != 0 and np.isclose(values[row], np.nansum(np.delete(values, row)), rtol=1e-3))


def _has_lone_blank(chunk: Chunk, row: int) -> bool:
    blank_rows = (np.flatnonzero(~chunk.cells(name).present()) for name in chunk.table.column_names)
    return any(rows.tolist() == [row] for rows in blank_rows)
