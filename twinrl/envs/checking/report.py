"""What a check of an environment has found."""

import dataclasses
from typing import Any, Literal, TypeAlias

from twinrl.core.text import table

Kind: TypeAlias = Literal[
    "error",
    "interface",
    "not_finite",
    "outside_space",
    "never_changes",
    "reward_ignores_actions",
    "never_ends",
    "time_limit_as_end",
    "seed_ignored",
    "empty_mask",
]


@dataclasses.dataclass(frozen=True)
class Finding:
    """A fault of an environment."""

    kind: Kind
    part: str
    """What it concerns, such as `observation.stock[2]`, `reward` or `seed`."""
    message: str
    """What was seen, and what to change."""


class Stuck(Exception):
    """The environment cannot be played any further. The one argument is the `Finding` that says why."""


@dataclasses.dataclass
class EnvReport:
    """The result of `check_env`. Printing it gives what `twinrl check` prints."""

    env: str
    """The environment's name."""
    findings: list[Finding] = dataclasses.field(default_factory=list)
    baselines: dict[str, float] = dataclasses.field(default_factory=dict)
    """The mean return of `random` actions, and of constant ones such as `constant 0`. It lacks any that failed."""
    notes: list[str] = dataclasses.field(default_factory=list)
    """What is no fault but is worth knowing, and what the check could not judge."""

    @property
    def ok(self) -> bool:
        """Whether there is no finding."""
        return not self.findings

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and `ok`, as `twinrl check --json` prints them."""
        return {"ok": self.ok, **dataclasses.asdict(self)}

    def __str__(self) -> str:
        count = len(self.findings)
        lines = [f"{self.env}: {count or 'no'} {'faults' if count > 1 else 'fault'} found."]
        lines += [f"- {each.part} ({each.kind}): {each.message}" for each in self.findings]
        if self.baselines:
            rows = [(name, f"{value:.5g}") for name, value in self.baselines.items()]
            lines += ["", table(["actions", "mean return"], rows)]
        return "\n".join([*lines, "", *self.notes]).rstrip()
