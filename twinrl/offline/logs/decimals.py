"""Find a CSV's decimal mark, and write its numbers as programs do."""

import pyarrow as pa
import pyarrow.compute as pc

from twinrl.core.ops import Array
from twinrl.core.spaces.written_numbers import CURRENCIES, PATTERNS, rewrites
from twinrl.offline.logs.cells import Cells, is_text, to_mask


def standardise_numbers(
    columns: list[Cells], labels: set[str], separator: str, decimal: str | None
) -> tuple[list[Cells], str]:
    """The columns with their numbers rewritten, and the decimal mark. In `labels`, `10%` is a name."""
    texts = [
        index
        for index, cells in enumerate(columns)
        if is_text(cells.values.type)
        and not (cells.name in labels and _holding(cells, f"[%{CURRENCIES}]").any())
    ]
    if decimal == "," or separator == ";":
        unclear = texts
    else:
        unclear = [index for index in texts if not _is_standard(columns[index])]
    fits = {index: _fits(columns[index]) for index in unclear}
    if decimal is None and len(unclear) < len(texts):
        # A column that is standard as it stands counts only if a point in it cannot be a thousands separator.
        votes = [*fits.values(), *(_fits(columns[i], 1000) for i in texts if i not in fits)]
    else:
        votes = list(fits.values())
    marks = {decimal} if decimal else {mark for fit in votes for mark in _evidence(fit)}
    result, used = list(columns), set()
    for index, fit in fits.items():
        if (fit["."] | fit[","]).sum() * 2 > len(fit["."]) - columns[index].values.null_count:
            mark = _choose(columns[index], fit, marks if len(marks) == 1 else _evidence(fit), separator)
            result[index] = _rewrite(columns[index], mark, fit[mark])
            used.add(mark)
    return result, "," if "," in used else "."


def _holding(cells: Cells, pattern: str) -> Array:
    return to_mask(pc.match_substring_regex(cells.values, pattern))


def _is_standard(cells: Cells) -> bool:
    try:
        cells.values.cast(pa.float64())
    except pa.ArrowInvalid:
        return False
    return True


def _fits(cells: Cells, rows: int | None = None) -> dict[str, Array]:
    """For each decimal mark, the cells that are numbers under it."""
    return {mark: to_mask(pc.match_substring_regex(cells.values[:rows], p)) for mark, p in PATTERNS.items()}


def _evidence(fit: dict[str, Array]) -> set[str]:
    return {mark for mark, other in ((".", ","), (",", ".")) if (fit[mark] & ~fit[other]).any()}


def _choose(cells: Cells, fit: dict[str, Array], marks: set[str], separator: str) -> str:
    if len(marks) == 1:
        return next(iter(marks))
    either = "[.,]" if separator == ";" or marks else ","
    unclear = fit["."] & fit[","] & _holding(cells, either)
    cells.refuse(unclear, "{} reads two ways. Give the decimal mark: --decimal . or --decimal ,")
    return "," if fit[","].sum() > fit["."].sum() else "."


def _rewrite(cells: Cells, mark: str, numeric: Array) -> Cells:
    text = cells.values
    for pattern, replacement in rewrites(mark):
        text = pc.replace_substring_regex(text, pattern, replacement)
    if _holding(cells, f"[{CURRENCIES}]").any():
        priced = sorted((_holding(cells, f"[{sign}]") for sign in CURRENCIES), key=lambda rows: rows.sum())
        cells.refuse(priced[-2], "{} is in another currency than other rows. Convert it.")
    if mark == ",":
        cells.refuse(~numeric & _fits(cells)["."], "{} has a decimal point, but this file uses commas.")
    return cells.having(pc.if_else(numeric, text, cells.values))
