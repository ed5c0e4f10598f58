"""Numbers as spreadsheets show them. A log's reader and a served model read them by the same rules."""

import re
from collections.abc import Container
from decimal import Decimal

TRUTHS = {
    **dict.fromkeys(("true", "yes", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"), 1.0),
    **dict.fromkeys(("false", "no", "falsch", "faux", "falso", "onwaar"), 0.0),
}
BLANKS = ("na", "n/a", "nan", "null", "none", "#n/a", "<na>", "-")
"""In a column of numbers these stand for a missing value. In a column of names they are names."""
CURRENCIES = "$€£¥₹"
DURATION = r"^(?:(-?\d{1,9}) days?,? \+?)?(\d{1,9}):(\d\d):(\d\d(?:\.\d+)?)$"
"""A duration as pandas or Python prints it: `2 days 01:30:00`, `1:30:00`."""
_WHOLE_FLOAT = re.compile(r"-?(0|[1-9]\d{0,30})\.\d{0,40}([eE][-+]?\d\d?)?")
_SPACES = " \u00a0\u202f'\u2019"
_MINUS_SIGN = "\u2212"
_THOUSANDS = {".": ",", ",": "."}


def _pattern(decimal: str) -> str:
    """Return the expression for a number that may have groups of thousands, a currency or a percent sign."""
    whole = rf"(\d+|[1-9]\d{{0,2}}([{_THOUSANDS[decimal]}{_SPACES}]\d{{3}})+)"
    digits = rf"({whole}([{decimal}]\d*)?|[{decimal}]\d+)"
    exponent = r"([eE][-+]?\d+)?"
    prefix = f"([{CURRENCIES}][{_SPACES}]*)?"
    suffix = f"([{_SPACES}]?[%{CURRENCIES}])?"
    unsigned = f"{prefix}{digits}{exponent}{suffix}"
    # Accountants write a negative number in brackets, or with the sign after it.
    return rf"^{prefix}([-+{_MINUS_SIGN}]?{unsigned}|\({unsigned}\)|{unsigned}-)$"


PATTERNS = {decimal: _pattern(decimal) for decimal in _THOUSANDS}
"""For each decimal mark, what a number looks like. Python's and Arrow's expressions read these alike."""


def rewrites(decimal: str) -> list[tuple[str, str]]:
    """Return the `(pattern, replacement)` pairs that turn a match of `PATTERNS[decimal]` into what `float` reads."""
    return [
        (f"[{_THOUSANDS[decimal]}{_SPACES}{CURRENCIES}]", ""),
        (f"[{decimal}]", "."),
        (rf"^(?:{_MINUS_SIGN}(.*)|\((.*)\)|(.*)-)$", r"-\1\2\3"),
        ("%", "e-2"),
    ]


def standard(text: str, decimal: str) -> str:
    """Return `text` as `float` reads it, if it is a number under that decimal mark. Other text stays as it is."""
    if len(text) < 100 and re.match(PATTERNS[decimal], text):
        for pattern, replacement in rewrites(decimal):
            text = re.sub(pattern, replacement, text)
    return text


def whole_number_label(text: str) -> str:
    """Return `1` for a whole number that was printed as a float: `1.00`, `1.000e+00`. Other text stays."""
    if _WHOLE_FLOAT.fullmatch(text) and (number := Decimal(text)) == int(number):
        return str(int(number))
    return text


def known_spelling(label: str, known: Container[str], decimal: str) -> str:
    """Return `label` as a model knows it: as written if possible, or else as a number in standard form."""
    standardised = standard(label, decimal)
    spellings = (label, whole_number_label(standardised), standardised)
    return next((spelling for spelling in spellings if spelling in known), label)


def duration_seconds(text: str) -> float | None:
    """Return the seconds of a printed duration, or None if `text` does not match `DURATION`."""
    match = re.match(DURATION, text)
    if match is None:
        return None
    days, hours, minutes, seconds = (float(part or 0) for part in match.groups())
    return days * 86_400 + hours * 3_600 + minutes * 60 + seconds
