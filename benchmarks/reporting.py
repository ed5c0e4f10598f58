"""What a benchmark ran on, and the Markdown in which it reports."""

import contextlib
import importlib.metadata
import os
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path

from twinrl.core.files import replacing


def describe_machine(*packages: str) -> str:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t :")
    names = ("torch", "tensorflow", "numpy", "gymnasium", *packages)
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)
    return f"{processor}, {os.cpu_count()} cores; Python {platform.python_version()}, {versions}"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text + "\n", encoding="utf-8")


def write_page(path: Path, title: str, blocks: Iterable[str]) -> None:
    """Write one of the manual's pages of results."""
    write_text(path, "\n\n".join([f"# {title}", *blocks]))


def report_misses(misses: Sequence[str]) -> int:
    """Print each figure that misses its target, and return the script's exit status."""
    for miss in misses:
        print(f"missed: {miss}")
    return 1 if misses else 0
