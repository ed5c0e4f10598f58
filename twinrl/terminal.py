"""Print text for a person, so that a terminal does not cut it in the middle of a word."""

import textwrap
from typing import TextIO

from twinrl.core.text import printable


def for_stream(text: str, stream: TextIO | None) -> str:
    """Return `text` with control characters spelled out and, if `stream` is a terminal, wrapped between words.

    Lines stay whole in a pipe or a file, where they are searched and parsed.
    """
    text = printable(text)
    if stream is None or not stream.isatty():
        return text
    from rich.console import Console

    width = Console(file=stream).width
    return "\n".join(_wrap(line, width) for line in text.split("\n"))


def _wrap(line: str, width: int) -> str:
    """Continue a long line under its own text. A path or a flag is never split, so that it can be copied."""
    if len(line) <= width:
        return line
    text = line.lstrip().removeprefix("- ")
    indent = " " * (len(line) - len(text))
    return textwrap.fill(
        line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
