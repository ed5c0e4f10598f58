"""The rules from a cell's text to its value. A log's columns and a served model's rows both follow them.

They work on one cell, and need no Arrow. A log's reader applies them once to each distinct cell. Only plain
numbers and `WORDS` does it convert in bulk. Python and Arrow read the expressions here alike.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable
from decimal import Decimal
from typing import Any

from twinrl.records.log_schema import LogSchema, category_text
from twinrl.records.printed_values import ARRAY_CALL, PRINTED_VALUE, parse_printed

BLANKS = ("na", "n/a", "nan", "-nan", "null", "none", "#n/a", "<na>", "-")
"""In a column of numbers these stand for a missing value. In a column of names they are names."""
WORDS = {
    **dict.fromkeys(("true", "yes", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"), 1.0),
    **dict.fromkeys(("false", "no", "falsch", "faux", "falso", "onwaar"), 0.0),
    **dict.fromkeys(BLANKS, math.nan),
}
"""The number that each word stands for, in any letter case."""
PLAIN_NUMBER = r"(?i)^[-+]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity)$"
"""A number as programs write it."""
DURATION = r"^(?:(-?\d{1,9}) days?,? \+?)?(\d{1,9}):(\d\d):(\d\d(?:\.\d+)?)$"
"""A duration as pandas or Python prints it: `2 days 01:30:00`, `1:30:00`."""
CURRENCIES = "$€£¥₹"
_WHOLE_FLOAT = re.compile(r"-?(0|[1-9]\d{0,30})\.\d{0,40}([eE][-+]?\d\d?)?")
_SPACES = " \u00a0\u202f'\u2019"
_MINUS_SIGN = "\u2212"
_THOUSANDS = {".": ",", ",": "."}


def _shown_number(decimal: str) -> str:
    """Return the expression for a number that may have groups of thousands, a currency or a percent sign."""
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{_THOUSANDS[decimal]}{_SPACES}]\d{{3}})+)"
    digits = rf"(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)"
    exponent = r"(?:[eE][-+]?\d+)?"
    prefix = f"(?:[{CURRENCIES}][{_SPACES}]*)?"
    suffix = f"(?:[{_SPACES}]?[%{CURRENCIES}])?"
    unsigned = f"{prefix}{digits}{exponent}{suffix}"
    # Accountants write a negative number in brackets, or with the sign after it.
    return rf"^{prefix}(?:[-+{_MINUS_SIGN}]?{unsigned}|\({unsigned}\)|{unsigned}-)$"


SHOWN_NUMBER = {decimal: _shown_number(decimal) for decimal in _THOUSANDS}
"""For each decimal mark, a number as a spreadsheet shows it."""
_TO_PLAIN = {
    decimal: str.maketrans(
        dict.fromkeys(f"{thousands}{_SPACES}{CURRENCIES})")
        | {decimal: ".", "%": "e-2", "(": "-", _MINUS_SIGN: "-"}
    )
    for decimal, thousands in _THOUSANDS.items()
}


def read_number(text: str, decimal: str) -> float | None:
    """Return the number in a cell that is known to hold one: NaN for a blank, and None for any other text.

    Args:
        text: a number as programs or spreadsheets write it, one of `WORDS`, a duration, or `tensor(0.5)`.
        decimal: the decimal mark.
    """
    text = text.strip()
    if (number := plain_number(standard(text, decimal))) is not None:
        return number
    if not re.match(ARRAY_CALL, text):
        return duration_seconds(text)
    try:
        value = parse_printed(text)
    except ValueError:
        return None
    return math.nan if value is None else plain_number(str(value))


def plain_number(text: str) -> float | None:
    """Return the value of a `PLAIN_NUMBER` or of one of `WORDS`, and None for any other text."""
    return float(text) if re.match(PLAIN_NUMBER, text) else WORDS.get(text.lower())


def standard(text: str, decimal: str) -> str:
    """Return a `SHOWN_NUMBER` as programs write it. Other text stays as it is."""
    return shown_to_plain(text, decimal) if re.match(SHOWN_NUMBER[decimal], text) else text


def shown_to_plain(number: str, decimal: str) -> str:
    """Rewrite text that is known to be a `SHOWN_NUMBER`: `(1.200,50 €)` becomes `-1200.50`."""
    plain = number.translate(_TO_PLAIN[decimal])
    return f"-{plain[:-1]}" if plain[-1] == "-" else plain


def duration_seconds(text: str) -> float | None:
    """Return the seconds of a `DURATION`: NaN for pandas' blank one, and None for any other text."""
    match = re.match(DURATION, text)
    if match is None:
        return math.nan if text == "NaT" else None
    days, hours, minutes, seconds = (float(part or 0) for part in match.groups())
    return days * 86_400 + hours * 3_600 + minutes * 60 + seconds


def read_label(value: object, known: Container[str], schema: LogSchema) -> str:
    """Return a category or an action as a model spells it: as written, by its alias, or as a plain number.

    Args:
        value: one cell.
        known: the labels that the model has for this column.
        schema: the model's schema.
    """
    label = category_text(value)
    if label in known:
        return label
    number = standard(label, schema.decimal)
    spellings = (schema.aliases.get(label, label), whole_number_label(number), category_text(number))
    return next((spelling for spelling in spellings if spelling in known), label)


class KnownLabels:
    """The categories of one of a model's features, or its actions.

    Attributes:
        codes: The position of each label.
    """

    def __init__(self, labels: Iterable[str]) -> None:
        self.codes = {label: code for code, label in enumerate(labels)}
        self._are_digits = all(label.isdecimal() for label in self.codes)
        self._by_loose_spelling = by_unique_key(self.codes, self._loosely)

    def match(self, label: str) -> str:
        """Return the only known label that differs from `label` just in letter case. Failing that, `label` itself."""
        return self._by_loose_spelling.get(self._loosely(label), label)

    def _loosely(self, label: str) -> str:
        """Programs drop the leading zeros from a column of digits, so those do not count there."""
        return label.lstrip("0") if self._are_digits else label.casefold()


def by_unique_key(labels: Collection[str], key: Callable[[str], str]) -> dict[str, str]:
    """Return each label by its `key`, but for those that share one."""
    counts = Counter(map(key, labels))
    return {key(label): label for label in labels if counts[key(label)] == 1}


def whole_number_label(text: str) -> str:
    """Return `1` for a whole number that was printed as a float: `1.00`, `1.000e+00`. Other text stays."""
    if _WHOLE_FLOAT.fullmatch(text) and (number := Decimal(text)) == int(number):
        return str(int(number))
    return text


def read_list(text: str) -> Any:
    """Return the entries of a cell of possible actions: a printed list, or names as in `a|b` or `a b`.

    Raises:
        ValueError: if `text` starts as a printed list, but is none.
    """
    if text[0] in "[{" or re.match(PRINTED_VALUE, text):
        return parse_printed(text)
    separator = r"[,;|]" if re.search(r"[,;|]", text) else r"\s+"
    return [item.strip() for item in re.split(separator, text)]
