"""Draw each estimate and its interval against the logging policy's own value."""

import os

from twinrl.core.files import replacing
from twinrl.offline.evaluation.results import TITLES, Estimates, conclusion
from twinrl.plots import prepare_plot

_SPAN = 10


def draw(estimates: Estimates, path: str | os.PathLike[str]) -> None:
    prepare_plot(path)
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.6 + 0.4 * len(estimates)), dpi=110, layout="constrained")
    axes, logged = figure.add_subplot(), estimates["logged"]
    axes.axvline(logged.value, color="0.5", linestyle=":", linewidth=1)
    # One estimator with a huge interval would otherwise flatten all the others.
    reach = _SPAN * max(
        abs(logged.value), *(abs(estimates[n].value) for n in ("wis", "fqe") if n in estimates), 1e-9
    )
    for row, (name, each) in enumerate(estimates.items()):
        low, value, high = (min(max(x, -reach), reach) for x in (each.low, each.value, each.high))
        colour = "0.3" if name == "logged" else "C0"
        axes.plot([low, high], [row, row], color=colour, linewidth=2)
        axes.plot(value, row, "o", color=colour)
        for end, true, marker in ((low, each.low, "<"), (high, each.high, ">")):
            if end != true:
                axes.plot(end, row, marker, color=colour)
        axes.annotate(
            f"{each.value:.4g}", (value, row), (0, 5), textcoords="offset points", ha="center", size=8
        )
    axes.set_yticks(range(len(estimates)), [TITLES[name] for name in estimates])
    axes.set_ylim(len(estimates) - 0.5, -0.7)
    axes.set_xlabel(f"discounted return per episode, with {estimates.confidence * 100:g}% intervals")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(conclusion(estimates), size="medium")
    with replacing(path) as draft:
        figure.savefig(draft)
