"""The table and the curves of `learning.py`."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np
from learning_rows import ROWS, Row
from reporting import markdown_table, write_text

from twinrl.training.runs.curves import Panel, draw_curves

_HEADER = ["task", "steps", "backend", "return of each seed", "median", "target", "seconds a run"]
_METHOD = (
    "A return is the mean over episodes that the run's last model plays with its best actions, on seeds from "
    "2,000,000. Where two are given, one for each task, the lower counts. Each run has one thread."
)


def report(results: list[dict[str, Any]], out: Path) -> bool:
    """Write and print the table, and draw the curves. True if every target is met."""
    lines, panels, all_met = [], [], True
    for row in ROWS.values():
        groups = {}
        for backend in ("torch", "tf"):
            if runs := [each for each in results if (each["row"], each["backend"]) == (row.name, backend)]:
                line, met = _line(row, runs)
                lines.append(line)
                all_met &= met
                groups[backend] = [tuple(np.array(run["curve"])) for run in runs]
        if groups:
            panels.append(
                Panel(row.title, "return while training", groups, None if row.control else row.target)
            )
    machines = dict.fromkeys(f"{result['machine']}." for result in results)
    text = "\n\n".join([*machines, _METHOD, markdown_table(_HEADER, lines)])
    write_text(out / "learning.md", text)
    draw_curves(panels, out / "learning.png")
    print(text)
    return all_met


def _line(row: Row, runs: list[dict[str, Any]]) -> tuple[list[str], bool]:
    median = statistics.median(min(run["returns"]) for run in runs)
    met = median <= row.target if row.control else median >= row.target
    target, outcome = f"{'at most' if row.control else 'at least'} {row.target:g}", f"{median:.4g}"
    if row.masked:
        illegal = sum(run["illegal_actions"] for run in runs)
        met &= illegal == 0
        target, outcome = f"{target}, no illegal action", f"{outcome}, {illegal} illegal actions"
    seeds = ", ".join(" and ".join(f"{value:.4g}" for value in run["returns"]) for run in runs)
    seconds = [run["seconds"] for run in runs if run["seconds"] is not None]
    cells = [row.title, f"{runs[0]['steps']:,}", runs[0]["backend"], seeds, outcome]
    verdict = f"{target}: {'met' if met else '**missed**'}"
    return [*cells, verdict, f"{statistics.median(seconds):.0f}" if seconds else ""], met
