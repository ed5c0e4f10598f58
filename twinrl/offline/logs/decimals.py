"""Numbers as spreadsheets show them: decimal commas, thousands separators, other minus signs."""

import pyarrow as pa
import pyarrow.compute as pc

from twinrl.core.ops import Array
from twinrl.offline.logs.cells import Cells, is_text, to_mask

_SPACES = " \u00a0\u202f'\u2019"


def _pattern(decimal: str, thousands: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}{_SPACES}]\d{{3}})+)"
    size = rf"({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?"
    return rf"^([-+{chr(0x2212)}]?{size}|\({size}\)|{size}-)$"


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def standardise_numbers(columns: list[Cells], separator: str, decimal: str | None) -> list[Cells]:
    """The same columns, with each number written as programs write it."""
    texts = [index for index, cells in enumerate(columns) if is_text(cells.values.type)]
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
    result = list(columns)
    for index, fit in fits.items():
        if (fit["."] | fit[","]).sum() * 2 > len(fit["."]) - columns[index].values.null_count:
            mark = _choose(columns[index], fit, marks if len(marks) == 1 else _evidence(fit), separator)
            result[index] = _rewrite(columns[index], mark, fit[mark])
    return result


def _is_standard(cells: Cells) -> bool:
    try:
        cells.values.cast(pa.float64())
    except pa.ArrowInvalid:
        return False
    return True


def _fits(cells: Cells, rows: int | None = None) -> dict[str, Array]:
    """For each decimal mark, the cells that are numbers under it."""
    return {mark: to_mask(pc.match_substring_regex(cells.values[:rows], p)) for mark, p in _PATTERNS.items()}


def _evidence(fit: dict[str, Array]) -> set[str]:
    return {mark for mark, other in ((".", ","), (",", ".")) if (fit[mark] & ~fit[other]).any()}


def _choose(cells: Cells, fit: dict[str, Array], marks: set[str], separator: str) -> str:
    if len(marks) == 1:
        return next(iter(marks))
    either = "[.,]" if separator == ";" or marks else ","
    unclear = fit["."] & fit[","] & to_mask(pc.match_substring_regex(cells.values, either))
    cells.refuse(unclear, "{} reads two ways. Give the decimal mark: --decimal . or --decimal ,")
    return "," if fit[","].sum() > fit["."].sum() else "."


def _rewrite(cells: Cells, mark: str, numeric: Array) -> Cells:
    text = pc.replace_substring_regex(cells.values, f"[{'.' if mark == ',' else ','}{_SPACES}]", "")
    text = pc.replace_substring(text, mark, ".")
    text = pc.replace_substring_regex(text, rf"^(?:{chr(0x2212)}(.*)|\((.*)\)|(.*)-)$", r"-\1\2\3")
    if mark == ",":
        cells.refuse(~numeric & _fits(cells)["."], "{} has a decimal point, but this file uses commas.")
    return cells.having(pc.if_else(numeric, text, cells.values))
