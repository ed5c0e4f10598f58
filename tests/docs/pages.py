"""The manual's pages, and the blocks of code in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]

FENCED_BLOCK = re.compile(r"^ *```(\S*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
NAMES_A_FILE = re.compile(r"(?:#|/\*) (\w+\.\w+)(?: \*/)?\n")
LOOP_OR_LINE = re.compile(r"^for (?s:.*?)^done.*|^.*\S.*", re.MULTILINE)


class Block(NamedTuple):
    language: str
    text: str

    @property
    def file(self):
        """The file that a comment on the first line names, which the reader is to save the block as."""
        named = NAMES_A_FILE.match(self.text)
        return named and named[1]

    @property
    def commands(self):
        lines = LOOP_OR_LINE.findall(self.text.replace("\\\n", " ")) if self.language == "sh" else []
        return [line.strip() for line in lines if not line.startswith("#")]


def blocks(text):
    return [Block(*found) for found in FENCED_BLOCK.findall(text)]


def name(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")
