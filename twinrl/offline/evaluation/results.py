"""What an evaluation found: as a mapping, a table, JSON values and a plot."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, astuple, dataclass, field
from typing import Any, Literal

from twinrl.core.specs.arguments import PathName, checked
from twinrl.core.text import printable, table
from twinrl.logs.wording import counted
from twinrl.offline.evaluation.plot import draw

TITLES = {
    "logged": "the logging policy itself",
    "is": "per-decision importance sampling",
    "wis": "weighted importance sampling",
    "dm": "direct method",
    "dr": "doubly robust",
    "wdr": "weighted doubly robust",
    "magic": "MAGIC",
    "fqe": "fitted Q evaluation",
}
Verdict = Literal["better", "worse", "unclear", "unsupported"]
_AXIS_SPAN = 10
"""A plot's axis reaches at most this many times as far as the steadiest estimates do."""


@dataclass(frozen=True)
class Estimate:
    """A discounted return per episode, and its bootstrap interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Estimates(Mapping[str, Estimate]):
    """Each estimator's result by its name, and how far the log supports them."""

    _estimates: dict[str, Estimate]
    missing: dict[str, str]
    """The estimators that this log does not allow, and why."""
    effective_sample_size: float | None
    """How many equally weighted episodes would be as informative. None without importance weights."""
    improvement: Estimate | None
    """`wdr` minus `logged`, on the same resamples. None if the log allows no `wdr`."""
    verdict: Verdict
    """How the target compares with the logging policy, by the interval of `improvement`."""
    warnings: tuple[str, ...]
    """Reasons to doubt the estimates."""
    episodes: int
    """How many episodes they rest on."""
    gamma: float
    """The discount of the returns."""
    time_unit: float
    """The `time_diff` that `gamma` applies to."""
    confidence: float
    """The level of the intervals."""
    clipped: dict[str, float] = field(default_factory=dict)
    """The estimates that were cut back to what the rewards allow, each with the value that its model gave."""
    held_out: bool = False
    """Whether the episodes are those that the model's training left out of its log."""

    def __getitem__(self, name: str) -> Estimate:
        return self._estimates[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._estimates)

    def __len__(self) -> int:
        return len(self._estimates)

    def to_dict(self) -> dict[str, Any]:
        """Return every field as JSON values, as `--json` prints them."""
        return {name.lstrip("_"): value for name, value in asdict(self).items()}

    def __str__(self) -> str:
        rows = [
            (
                name,
                TITLES[name] + (" (clipped)" if name in self.clipped else ""),
                *(f"{number:.6g}" for number in asdict(estimate).values()),
            )
            for name, estimate in self.items()
        ]
        unit = "" if self.time_unit == 1 else f" for a time_diff of {self.time_unit:g}"
        episodes = counted(self.episodes, "held-out episode" if self.held_out else "episode")
        lines = [
            f"Discounted return per episode at gamma {self.gamma:g}{unit}, "
            f"with {self.confidence * 100:g}% intervals, from {episodes}.\n",
            table(("name", "estimator", "value", "low", "high"), rows) + "\n",
        ]
        if self.effective_sample_size is not None:
            lines.append(f"Effective sample size: {self.effective_sample_size:,.1f} episodes.")
        for reason in dict.fromkeys(self.missing.values()):
            names = [name for name, why in self.missing.items() if why == reason]
            lines.append(f"No {', '.join(names)}: {reason}")
        lines += [f"Warning: {text}" for text in self.warnings]
        lines.append(conclusion(self))
        return printable("\n".join(lines))

    @checked
    def plot(self, path: PathName) -> None:
        """Draw the estimates and their intervals to a PNG, SVG or PDF file."""
        # One estimator with a huge interval would otherwise flatten all the others.
        steady = [abs(self[name].value) for name in ("logged", "wis", "fqe") if name in self]
        draw(
            {TITLES[name]: astuple(estimate) for name, estimate in self.items()},
            limit=_AXIS_SPAN * max(*steady, 1e-9),
            title=conclusion(self),
            axis_label=f"discounted return per episode, with {self.confidence * 100:g}% intervals",
            path=path,
        )


def conclusion(estimates: Estimates) -> str:
    """Return the verdict as a sentence."""
    verdict = estimates.verdict
    gain = estimates.improvement
    if verdict == "unsupported" or gain is None:
        return "This log cannot say whether the target is better than the logging policy."
    start = "No clear difference from" if verdict == "unclear" else f"The target is {verdict} than"
    return f"{start} the logging policy: {gain.value:+.4g} an episode ({gain.low:+.4g} to {gain.high:+.4g})."
