"""The result of a parity check."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from twinrl.core.text import table


@dataclass(frozen=True)
class Comparison:
    """The worst error of one quantity between two models."""

    pair: str
    weights: str
    mode: str
    quantity: str
    error: float
    tolerance: float
    ok: bool
    float64_error: float | None = None
    """After a miss in float32, the error of the same comparison in float64."""
    where: str = ""
    """The first layer that differs: going forward for values, going backward for gradients."""


@dataclass(frozen=True)
class ParityReport:
    comparisons: tuple[Comparison, ...]

    @property
    def ok(self) -> bool:
        return all(comparison.ok for comparison in self.comparisons)

    @property
    def first_difference(self) -> str | None:
        """The first layer that differs, or None."""
        failed = [comparison for comparison in self.comparisons if not comparison.ok]
        return (
            min(failed, key=lambda comparison: comparison.quantity == "gradients").where if failed else None
        )

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        comparisons = [dataclasses.asdict(comparison) for comparison in self.comparisons]
        return {"ok": self.ok, "first_difference": self.first_difference, "comparisons": comparisons}

    def __str__(self) -> str:
        """One line for the worst case of each quantity, and one for every miss."""
        groups: dict[tuple[str, str], list[Comparison]] = {}
        for comparison in self.comparisons:
            groups.setdefault((comparison.pair, comparison.quantity), []).append(comparison)
        rows = []
        for group in groups.values():
            missed = [c for c in group if not c.ok or c.float64_error is not None]
            rows += [_row(c, f"{c.mode}, {c.weights} weights") for c in missed]
            if not missed:
                rows.append(_row(max(group, key=lambda c: c.error), f"worst of {len(group)}"))
        verdict = (
            "Parity holds."
            if self.ok
            else f"Parity FAILS. The first layer that differs: {self.first_difference}"
        )
        return f"{table(('backends', 'quantity', 'case', 'error', 'tolerance', 'result'), rows)}\n{verdict}"


def _row(c: Comparison, case: str) -> tuple[str, ...]:
    again = "" if c.float64_error is None else f" ({c.float64_error:.1e} in float64)"
    result = "ok" if c.ok else f"FAILS at {c.where}"
    return c.pair, c.quantity, case, f"{c.error:.1e}{again}", f"{c.tolerance:.0e}", result
