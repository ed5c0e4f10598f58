"""The unit in which rows pass from a source to the rest of the reader."""

from dataclasses import dataclass
from typing import Any

from twinrl.logs.columns.cells import Cells, Locate, plain
from twinrl.logs.context import DeclaredSpaces


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one file."""

    table: Any
    """An Arrow table."""
    file: str
    locate: Locate
    typed: bool = True
    """False for CSV, where `3` may be a number or a name."""
    decimal: str = "."
    declared: DeclaredSpaces | None = None

    def cells(self, column: str) -> Cells:
        """Return the cells of `column`, which can name their place in the source for an error."""
        return Cells(plain(self.table[column]), column, self.locate)


def locate_by_row(name: str, first_row: int = 0) -> Locate:
    """Name places by their row number, for a source that has no lines."""
    return lambda row: f"{name}: row {first_row + row + 1}"
