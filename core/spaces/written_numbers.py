"""Numbers as spreadsheets show them. A log's reader and a served model read them by the same rules."""

import re

TRUTHS = {
    **dict.fromkeys(("true", "yes", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"), 1.0),
    **dict.fromkeys(("false", "no", "falsch", "faux", "falso", "onwaar"), 0.0),
}
BLANKS = ("na", "n/a", "nan", "null", "none", "#n/a", "<na>", "-")
"""Stand for a missing value among numbers. Among names they are names."""
CURRENCIES = "$€£¥₹"
_SPACES = " \u00a0\u202f'\u2019"
_THOUSANDS = {".": ",", ",": "."}


def _pattern(decimal: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{_THOUSANDS[decimal]}{_SPACES}]\d{{3}})+)"
    money, unit = f"([{CURRENCIES}][{_SPACES}]*)?", f"([{_SPACES}]?[%{CURRENCIES}])?"
    size = rf"{money}({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?{unit}"
    return rf"^{money}([-+{chr(0x2212)}]?{size}|\({size}\)|{size}-)$"


PATTERNS = {decimal: _pattern(decimal) for decimal in _THOUSANDS}
"""For each decimal mark, what a number looks like. Python's and Arrow's expressions read these alike."""


def rewrites(decimal: str) -> list[tuple[str, str]]:
    """The substitutions that turn a match of `PATTERNS[decimal]` into a number as programs write it."""
    return [
        (f"[{_THOUSANDS[decimal]}{_SPACES}{CURRENCIES}]", ""),
        (f"[{decimal}]", "."),
        (rf"^(?:{chr(0x2212)}(.*)|\((.*)\)|(.*)-)$", r"-\1\2\3"),
        ("%", "e-2"),
    ]


def standard(text: str, decimal: str) -> str:
    """`text` as programs write it, if it is a number under that decimal mark; else as it is."""
    if len(text) < 100 and re.match(PATTERNS[decimal], text):
        for pattern, replacement in rewrites(decimal):
            text = re.sub(pattern, replacement, text)
    return text
