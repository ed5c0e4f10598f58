"""Draw learning curves: for each group of runs, their median inside the band from lowest to highest."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from twinrl.core.ops import Array
from twinrl.core.seals import replacing_picture
from twinrl.core.text import printable
from twinrl.plots import prepare_plot

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Curve = tuple[Array, Array]
"""Steps `[N]`, and the values `[N]` at them."""

_COLUMNS = 3


class Panel(NamedTuple):
    """One chart. `groups` holds the runs' curves under each label."""

    title: str
    metric: str
    groups: Mapping[str, Sequence[Curve]]


def summarise(curves: Sequence[Curve]) -> tuple[Array, Array, Array, Array]:
    """Return steps `[N]`, and at each the lowest, median and highest value among the curves that reach it."""
    thinned = [thin(steps, values) for steps, values in curves]
    grid = np.unique(np.concatenate([steps for steps, _ in thinned]))
    rows = np.array([np.interp(grid, *curve, left=np.nan, right=np.nan) for curve in thinned])
    return grid, np.nanmin(rows, axis=0), np.nanmedian(rows, axis=0), np.nanmax(rows, axis=0)


def thin(steps: Array, values: Array, points: int = 200) -> Curve:
    """Return a curve of at most `points` points. A longer one becomes the means of equal stretches."""
    if len(steps) <= points:
        return steps, values
    stretches = np.array_split(np.stack([steps, values], axis=1), points)
    means = np.array([stretch.mean(axis=0) for stretch in stretches])
    return means[:, 0], means[:, 1]


def draw_curves(panels: Sequence[Panel], out: str | os.PathLike[str]) -> None:
    """Draw `panels` to `out`, a PNG, SVG or PDF file. A label has the same colour in every panel."""
    matplotlib = prepare_plot(out)
    from matplotlib.figure import Figure

    labels = list(dict.fromkeys(label for panel in panels for label in panel.groups))
    columns = min(len(panels), _COLUMNS)
    rows = math.ceil(len(panels) / columns)
    scale = 1.6 if len(panels) == 1 else 1
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(4.4 * columns * scale, 3 * rows * scale), dpi=110, layout="constrained")
        for index, panel in enumerate(panels, start=1):
            _draw_panel(figure.add_subplot(rows, columns, index), panel, labels)
        with replacing_picture(out, "plot") as draft:
            figure.savefig(draft)


def _draw_panel(axes: "Axes", panel: Panel, labels: list[str]) -> None:
    from matplotlib.ticker import EngFormatter

    lines = []
    names = []
    for label, curves in panel.groups.items():
        steps, low, median, high = summarise(curves)
        index = labels.index(label)
        colour = f"C{index % 10}"
        style = "--" if index % 2 else "-"  # The same run on two backends gives curves that cover each other.
        lines += axes.plot(steps, median, style, color=colour, marker="o" if len(steps) == 1 else None)
        axes.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
        names.append(printable(label) + (f", {len(curves)} runs" if len(curves) > 1 else ""))
    axes.set(title=printable(panel.title), xlabel="step", ylabel=printable(panel.metric))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(lines, names, fontsize="small", frameon=False)
