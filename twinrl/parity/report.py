"""The result of a parity check."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from twinrl.core.text import printable, table

# The quantities that are compared, as a report names them.
OUTPUTS = "outputs"
ACTIONS = "actions"
PROBABILITIES = "probabilities"
LOG_PROBS = "log-probabilities"
GRADIENTS = "gradients"
STATISTICS = "statistics"


@dataclass(frozen=True)
class Comparison:
    """The worst error of one quantity between two models."""

    pair: str
    """Such as `torch vs tf`."""
    weights: str
    """Which weights the models had: their own, or random ones."""
    mode: str
    """`evaluation` or `training`."""
    quantity: str
    error: float
    tolerance: float
    ok: bool
    float64_error: float | None = None
    """After a miss in float32, the error of the same comparison in float64."""
    where: str = ""
    """The first layer that differs: going forward for values, going backward for gradients."""
    cause: str = ""
    """Why it differs, if that is known."""


@dataclass(frozen=True)
class ParityReport:
    """What `check_parity` found. It is true if `ok` is."""

    comparisons: tuple[Comparison, ...]
    notes: tuple[str, ...] = ()
    """What was assumed, and each part of the model that the check did not reach."""

    @property
    def ok(self) -> bool:
        """Whether something was compared, and every comparison is within its tolerance."""
        return bool(self.comparisons) and all(comparison.ok for comparison in self.comparisons)

    @property
    def first_difference(self) -> str | None:
        """The first layer that differs, or None."""
        failure = self._first_failure()
        return None if failure is None else failure.where

    def _first_failure(self) -> Comparison | None:
        failed = [comparison for comparison in self.comparisons if not comparison.ok]
        # A wrong value also spoils the gradients of the layers around it, so values say more.
        in_values = [comparison for comparison in failed if comparison.quantity != GRADIENTS]
        return (in_values or failed)[0] if failed else None

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """Return `ok`, `first_difference`, every comparison and any notes, as plain values."""
        comparisons = [dataclasses.asdict(comparison) for comparison in self.comparisons]
        result = {"ok": self.ok, "first_difference": self.first_difference, "comparisons": comparisons}
        return result | {"notes": list(self.notes)} if self.notes else result

    def __str__(self) -> str:
        """One line for the worst case of each quantity, and one for every miss."""
        groups: dict[tuple[str, str], list[Comparison]] = {}
        for comparison in self.comparisons:
            groups.setdefault((comparison.pair, comparison.quantity), []).append(comparison)
        rows = []
        for group in groups.values():
            missed = [
                comparison
                for comparison in group
                if not comparison.ok or comparison.float64_error is not None
            ]
            rows += [
                _row(comparison, f"{comparison.mode}, {comparison.weights} weights") for comparison in missed
            ]
            if not missed:
                rows.append(
                    _row(max(group, key=lambda comparison: comparison.error), f"worst of {len(group)}")
                )
        text = table(("backends", "quantity", "case", "error", "tolerance", "result"), rows)
        lines = [text, *self.notes]
        if failure := self._first_failure():
            lines += [f"Parity FAILS. {_describe(failure.where)}", failure.cause]
        else:
            lines.append("Parity holds." if self.ok else "Parity FAILS. Nothing could be compared.")
        return printable("\n".join(line for line in lines if line))


def _describe(where: str) -> str:
    """A file's layers cannot be seen, and a gradient has none of its own."""
    is_layer = not where.startswith(("the output", "the gradient"))
    return f"The first layer that differs: {where}" if is_layer else f"They differ in {where}."


def _row(comparison: Comparison, case: str) -> tuple[str, ...]:
    in_float64 = "" if comparison.float64_error is None else f" ({comparison.float64_error:.1e} in float64)"
    result = "ok" if comparison.ok else f"FAILS at {comparison.where}"
    return (
        comparison.pair,
        comparison.quantity,
        case,
        f"{comparison.error:.1e}{in_float64}",
        f"{comparison.tolerance:.0e}",
        result,
    )
