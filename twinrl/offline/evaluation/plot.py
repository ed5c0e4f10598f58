"""Draw each estimate and its interval against the logging policy's own value."""

import os
from collections.abc import Mapping

from twinrl.core.seals import replacing_picture
from twinrl.plots import prepare_plot


def draw(
    rows: Mapping[str, tuple[float, float, float]],
    limit: float,
    title: str,
    axis_label: str,
    path: str | os.PathLike[str],
) -> None:
    """Write a PNG, SVG or PDF with one row for each estimate. An arrow marks an interval that leaves the axis.

    Args:
        rows: each estimate's `(value, low, high)`, by its caption. The first is the logging policy's own.
        limit: how far from zero the axis may reach.
    """
    prepare_plot(path)
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.6 + 0.4 * len(rows)), dpi=110, layout="constrained")
    axes = figure.add_subplot()
    for row, (value, low, high) in enumerate(rows.values()):
        point, left, right = (min(max(x, -limit), limit) for x in (value, low, high))
        if row == 0:
            axes.axvline(point, color="0.5", linestyle=":", linewidth=1)
        colour = "C0" if row else "0.3"
        axes.plot([left, right], [row, row], color=colour, linewidth=2)
        axes.plot(point, row, "o", color=colour)
        if left != low:
            axes.plot(left, row, "<", color=colour)
        if right != high:
            axes.plot(right, row, ">", color=colour)
        axes.annotate(f"{value:.4g}", (point, row), (0, 5), textcoords="offset points", ha="center", size=8)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.5, -0.7)
    axes.set_xlabel(axis_label)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, size="medium")
    with replacing_picture(path, "plot") as draft:
        figure.savefig(draft)
