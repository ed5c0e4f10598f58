"""The table and the curves of `learning.py`."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np
from learning_rows import ROWS, Row
from reporting import markdown_table, write_page

from twinrl.training.runs.curves import Panel, draw_curves

_HEADER = ["task", "steps", "backend", "return of each seed", "median", "seconds a run"]
_METHOD = (
    "A return is the mean over episodes that the run's last model plays with its best actions, on seeds from "
    "2,000,000. Where two are given, one for each task, the lower counts. Each run has one thread."
)


def report(results: list[dict[str, Any]], out: Path) -> list[str]:
    """Write the table and draw the curves. Return the figures that miss their targets."""
    lines, panels, misses = [], [], []
    for row in ROWS.values():
        groups = {}
        for backend in ("torch", "tf"):
            if runs := [each for each in results if (each["row"], each["backend"]) == (row.name, backend)]:
                lines.append(_line(row, runs))
                if not _meets_target(row, runs):
                    misses.append(f"{row.title}, {backend}: {_outcome(row, runs)}, against {row.target:g}")
                groups[backend] = [tuple(np.array(run["curve"])) for run in runs]
        if groups:
            panels.append(Panel(row.title, "return while training", groups))
    machines = dict.fromkeys(f"{result['machine']}." for result in results)
    write_page(out / "learning.md", "Learning", [*machines, _METHOD, markdown_table(_HEADER, lines)])
    (out / "learning.png").unlink(missing_ok=True)
    draw_curves(panels, out / "learning.png")
    return misses


def _median(runs: list[dict[str, Any]]) -> float:
    return statistics.median(min(run["returns"]) for run in runs)


def _illegal_actions(runs: list[dict[str, Any]]) -> int:
    return sum(run["illegal_actions"] for run in runs)


def _meets_target(row: Row, runs: list[dict[str, Any]]) -> bool:
    if row.masked and _illegal_actions(runs):
        return False
    return _median(runs) <= row.target if row.control else _median(runs) >= row.target


def _outcome(row: Row, runs: list[dict[str, Any]]) -> str:
    median = f"{_median(runs):.4g}"
    return f"{median}, {_illegal_actions(runs)} illegal actions" if row.masked else median


def _line(row: Row, runs: list[dict[str, Any]]) -> list[str]:
    seeds = ", ".join(" and ".join(f"{value:.4g}" for value in run["returns"]) for run in runs)
    seconds = [run["seconds"] for run in runs if run["seconds"] is not None]
    duration = f"{statistics.median(seconds):.0f}" if seconds else ""
    return [row.title, f"{runs[0]['steps']:,}", runs[0]["backend"], seeds, _outcome(row, runs), duration]
