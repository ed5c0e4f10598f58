"""Find a CSV's decimal mark, and write its numbers as programs do."""

import pyarrow as pa
import pyarrow.compute as pc

from twinrl.core.ops import Array
from twinrl.logs.columns.cells import Cells, is_text, to_mask
from twinrl.logs.columns.names import LABEL_FIELDS, FieldNames
from twinrl.logs.context import ReadContext
from twinrl.records.text_values import CURRENCIES, SHOWN_NUMBER, shown_to_plain

Matches = dict[str, Array]
"""For each decimal mark, the cells that are numbers under it."""

_SAMPLE_ROWS = 1000


def standardise_numbers(
    columns: list[Cells], separator: str, context: ReadContext
) -> tuple[list[Cells], str]:
    """Rewrite numbers such as `1.200,50 €` and `(3)`, in the columns that mostly hold numbers.

    Args:
        columns: every column of one CSV file.
        separator: the file's separator. A semicolon goes with decimal commas, so there `1.200` is in doubt.

    Returns:
        The columns, and the file's decimal mark.
    """
    given_mark = context.options.decimal
    candidates = _without_labels(columns, context)
    points_in_doubt = given_mark == "," or separator == ";"
    matches = {
        index: _matches(cells)
        for index, cells in candidates.items()
        if points_in_doubt or not cells.are_plain_numbers()
    }
    if given_mark:
        file_marks = {str(given_mark)}
    else:
        file_marks = {mark for match in matches.values() for mark in _proven_marks(match)}
        if plain := [cells for index, cells in candidates.items() if index not in matches]:
            samples = pa.concat_arrays([cells.values[:_SAMPLE_ROWS] for cells in plain])
            file_marks |= _proven_marks(_matches(plain[0].having(samples)))
    # A model that never met a decimal comma may not have learned from a spreadsheet, so it cannot speak for one.
    if not file_marks and context.model and (context.model.decimal == "," or separator != ";"):
        file_marks = {context.model.decimal}

    result = list(columns)
    used_marks = set()
    for index, match in matches.items():
        cells = candidates[index]
        filled = len(cells.values) - cells.values.null_count
        if (match["."] | match[","]).sum() * 2 > filled:
            marks = file_marks if len(file_marks) == 1 else _proven_marks(match)
            mark = _choose_mark(cells, match, marks, separator)
            result[index] = cells.having(pc.coalesce(_rewrite(cells, mark, match), columns[index].values))
            used_marks.add(mark)
    return result, "," if "," in used_marks else "."


def _without_labels(columns: list[Cells], context: ReadContext) -> dict[int, Cells]:
    """The columns that may hold numbers, by position. Cells that are known labels are null in them."""
    field_names = FieldNames(context)
    candidates = {}
    for index, cells in enumerate(columns):
        if not is_text(cells.values.type):
            continue
        field = field_names.field_of(cells.name)
        holds_labels = field in LABEL_FIELDS or context.is_categorical(cells.name)
        if holds_labels and _containing(cells, f"[%{CURRENCIES}]").any():
            continue  # Here `10%` is a name.
        if labels := _known_labels(cells.name, field, context):
            cells = cells.having(pc.if_else(pc.is_in(cells.values, pa.array(labels)), None, cells.values))
        candidates[index] = cells
    return candidates


def _known_labels(name: str, field: str | None, context: ReadContext) -> list[str]:
    if field in ("action", "next_action"):
        return list(map(str, context.known_actions))
    feature = context.model_features.get(name)
    return list(feature.categories or ()) if feature else []


def _containing(cells: Cells, pattern: str) -> Array:
    return to_mask(pc.match_substring_regex(cells.values, pattern))


def _matches(cells: Cells) -> Matches:
    return {mark: _containing(cells, pattern) for mark, pattern in SHOWN_NUMBER.items()}


def _proven_marks(match: Matches) -> set[str]:
    """The marks under which some cell is a number, though under the other mark it is not."""
    return {mark for mark, other in ((".", ","), (",", ".")) if (match[mark] & ~match[other]).any()}


def _choose_mark(cells: Cells, match: Matches, marks: set[str], separator: str) -> str:
    """Return the one of `marks`; or else the mark that fits most cells, if no cell depends on the choice."""
    if len(marks) == 1:
        return next(iter(marks))
    doubtful_mark = "[.,]" if separator == ";" or marks else ","
    ambiguous = match["."] & match[","] & _containing(cells, doubtful_mark)
    cells.refuse(ambiguous, "{} reads two ways. Give the decimal mark: --decimal . or --decimal ,")
    return "," if match[","].sum() > match["."].sum() else "."


def _rewrite(cells: Cells, mark: str, match: Matches) -> object:
    """Return the standard text of the cells that are numbers under `mark`, and null for the others."""
    if _containing(cells, f"[{CURRENCIES}]").any():
        by_currency = sorted(
            (_containing(cells, f"[{sign}]") for sign in CURRENCIES), key=lambda rows: rows.sum()
        )
        second_commonest = by_currency[-2]
        cells.refuse(second_commonest, "{} is in another currency than other rows. Convert it.")
    if mark == ",":
        cells.refuse(~match[","] & match["."], "{} has a decimal point, but this file uses commas.")
    numbers = cells.having(pc.if_else(match[mark], cells.values, None))
    return numbers.rewritten(lambda number: shown_to_plain(number, mark)).values
