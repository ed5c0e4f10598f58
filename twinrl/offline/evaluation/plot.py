"""Draw each estimate and its interval against the logging policy's own value."""

import os

from twinrl.core.files import replacing
from twinrl.offline.evaluation.results import TITLES, Estimates, conclusion
from twinrl.plots import prepare_plot

_AXIS_SPAN = 10
"""The axis reaches at most this many times as far as the steadiest estimates do."""


def draw(estimates: Estimates, path: str | os.PathLike[str]) -> None:
    """Write a PNG, SVG or PDF with one row for each estimate. An arrow marks an interval that leaves the axis."""
    prepare_plot(path)
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.6 + 0.4 * len(estimates)), dpi=110, layout="constrained")
    axes = figure.add_subplot()
    axes.axvline(estimates["logged"].value, color="0.5", linestyle=":", linewidth=1)
    # One estimator with a huge interval would otherwise flatten all the others.
    steady = [abs(estimates[name].value) for name in ("logged", "wis", "fqe") if name in estimates]
    limit = _AXIS_SPAN * max(*steady, 1e-9)
    for row, (name, estimate) in enumerate(estimates.items()):
        low, value, high = (min(max(x, -limit), limit) for x in (estimate.low, estimate.value, estimate.high))
        colour = "0.3" if name == "logged" else "C0"
        axes.plot([low, high], [row, row], color=colour, linewidth=2)
        axes.plot(value, row, "o", color=colour)
        if low != estimate.low:
            axes.plot(low, row, "<", color=colour)
        if high != estimate.high:
            axes.plot(high, row, ">", color=colour)
        label = f"{estimate.value:.4g}"
        axes.annotate(label, (value, row), (0, 5), textcoords="offset points", ha="center", size=8)
    axes.set_yticks(range(len(estimates)), [TITLES[name] for name in estimates])
    axes.set_ylim(len(estimates) - 0.5, -0.7)
    axes.set_xlabel(f"discounted return per episode, with {estimates.confidence * 100:g}% intervals")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(conclusion(estimates), size="medium")
    with replacing(path) as draft:
        figure.savefig(draft)
