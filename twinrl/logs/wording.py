"""Counts, lists and the order of names, as people write them."""

import re
from collections.abc import Iterable
from typing import Any

_LISTED = 10


def counted(count: int, noun: str) -> str:
    """`1 episode`, `2,000 episodes`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def natural_key(name: str) -> list[Any]:
    """A sort key that puts `x2` before `x10`."""
    parts = re.split(r"(\d+)", name)  # Text and digits take turns.
    return [(len(part), part) if index % 2 else part for index, part in enumerate(parts)]


def listed(names: Iterable[str]) -> str:
    """`a, b, c`. A long list ends in `and 12 more`."""
    names = list(names)
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more
