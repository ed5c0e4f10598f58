"""The schema of the log that a model learned from, as releases 1.0 and 1.1 saved it.

Release 1.0 spelled some labels in ways of its own. Its models keep those labels, and go on answering with them.
The spellings that the same cells have today become their aliases.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\d) (\d\d:\d\d:\d\d)")
_UNDEFINED_IN_WINDOWS_1252 = "\x81\x8d\x8f\x90\x9d"
_MOST_LOST_BYTES = 4
"""Each lost byte makes five times as many spellings."""


def upgrade_log_schema(document: dict[str, Any]) -> dict[str, Any]:
    """Return a saved schema in today's format. What is damaged stays so, for its reader to refuse."""
    if not isinstance(document, dict) or "aliases" in document:
        return document
    upgraded = dict(document)
    aliases: dict[str, str] = {}
    if upgraded.pop("version", 1) == 1:
        for label in _labels(document):
            spellings = (*_as_iso_times(label), *_as_latin_1(label))
            aliases |= {spelling: label for spelling in spellings if spelling != label}
    return upgraded | {"aliases": aliases}


def _labels(document: dict[str, Any]) -> list[str]:
    """Return the actions and categories that are text."""
    try:
        features = (*document.get("features", ()), *document.get("action_features", ()))
        categories = (text for feature in features for text in feature.get("categories") or ())
        return [label for label in (*document.get("actions", ()), *categories) if isinstance(label, str)]
    except (TypeError, AttributeError):
        return []


def _as_iso_times(label: str) -> list[str]:
    """In JSON Lines, release 1.0 took `2024-01-31` or `2024-01-31T00:00Z` for `2024-01-31 00:00:00`."""
    match = _TIMESTAMP.fullmatch(label)
    if match is None:
        return []
    date, time = match.groups()
    times = (time, time.removesuffix(":00"))
    spellings = ["".join(parts) for parts in itertools.product([date], " T", times, ("", "Z", "+00:00"))]
    return [date, *spellings] if time == "00:00:00" else spellings


def _as_latin_1(label: str) -> Iterator[str]:
    """A file that is neither UTF-8 nor Windows-1252 is Latin-1 today.

    Release 1.0 read it as Windows-1252, with U+FFFD for each byte that is undefined there.
    """
    if label.count("\ufffd") > _MOST_LOST_BYTES:
        return
    try:
        choices = [
            _UNDEFINED_IN_WINDOWS_1252 if each == "\ufffd" else each.encode("windows-1252").decode("latin-1")
            for each in label
        ]
    except UnicodeEncodeError:  # So the file was UTF-8.
        return
    for characters in itertools.product(*choices):
        yield "".join(characters).strip()
