"""Show what was understood of a log."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from twinrl.core.ops import Array
from twinrl.core.specs.log_schema import MISSING, Feature
from twinrl.core.text import printable, table
from twinrl.offline.logs.log import Log
from twinrl.offline.logs.reading import read_log
from twinrl.offline.scaling import MAX_CATEGORIES, describe, infer_columns

_SHOWN = 40


@dataclass(frozen=True)
class Inspection:
    rows: int
    episodes: int
    decisions: int
    reward_sum: float
    mean_return: float
    """Per episode, not discounted."""
    ended: int
    cut: int
    lengths: dict[str, float]
    propensities: dict[str, float] | None
    time_diffs: dict[str, float]
    fields: dict[str, str]
    features: list[dict[str, Any]]
    images: list[dict[str, Any]]
    actions: list[dict[str, Any]]
    """Each discrete action, and how often it was taken."""
    action_features: list[dict[str, Any]]
    possible_actions: dict[str, float] | None
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [
            f"{self.rows:,} rows, {self.decisions:,} decisions, {self.episodes:,} episodes "
            f"({self.ended:,} ended, {self.cut:,} cut off)",
            f"reward sum {self.reward_sum:,.10g}; {self.mean_return:.6g} an episode",
            f"decisions an episode: {_span(self.lengths)}",
            f"possible actions: {_span(self.possible_actions) or 'not listed'}",
            f"propensities: {_span(self.propensities) or 'none'}",
            f"time_diff: {_span(self.time_diffs)}",
        ]
        fields = [{"field": field, "column": column} for field, column in self.fields.items()]
        tables = [("", fields), ("feature", self.features), ("image", self.images), ("action", self.actions)]
        parts = [
            _table(title, rows) for title, rows in (*tables, ("action feature", self.action_features)) if rows
        ]
        return printable("\n\n".join(filter(None, ["\n".join(lines), *parts, "\n".join(self.notes)])))


def inspect(log: Any, **options: Any) -> Inspection:
    """Read a log, as `read_log` does, and summarise it."""
    read: Log = read_log(log, **options)
    decisions, choices, schema = read.decisions, read.choices, read.schema
    taken, counts = choices.taken[decisions.state], choices.counts
    if choices.masks is not None:
        counts = choices.masks.sum(axis=1)
    ended, notes = int(decisions.terminal.sum()), list(read.notes)
    notes += [
        f"A model tells apart only the {MAX_CATEGORIES} commonest categories of {feature.name}."
        for feature in (*schema.features, *schema.action_features)
        if len(feature.categories or ()) > MAX_CATEGORIES
    ]
    uses = np.bincount(taken, minlength=len(read.actions))
    vectors = None if choices.vectors is None else choices.vectors[decisions.state]
    return Inspection(
        rows=read.rows,
        episodes=read.episodes,
        decisions=len(taken),
        reward_sum=read.reward_sum,
        mean_return=read.reward_sum / len(read.lengths),
        ended=ended,
        cut=len(read.lengths) - ended,
        lengths=_range(read.lengths),
        propensities=None if decisions.propensity is None else _range(decisions.propensity),
        time_diffs=_range(decisions.time_diff),
        fields=read.fields,
        features=_features(schema.features, read.features[: read.rows]),
        images=[image.to_dict() for image in schema.images],
        actions=[
            {"name": name, "taken": int(count)} for name, count in zip(read.actions, uses, strict=False)
        ],
        action_features=[] if vectors is None else _features(schema.action_features, vectors),
        possible_actions=None if counts is None else _range(counts[decisions.state]),
        notes=notes,
    )


def _range(values: Array) -> dict[str, float]:
    return {
        "min": float(values.min()),
        "mean": float(values.mean(dtype=np.float64)),
        "max": float(values.max()),
    }


def _span(summary: dict[str, float] | None) -> str:
    if summary is None or summary["min"] == summary["max"]:
        return "" if summary is None else f"{summary['min']:.6g}"
    return "{min:.6g} to {max:.6g}, mean {mean:.6g}".format(**summary)


def _features(features: tuple[Feature, ...], matrix: Array) -> list[dict[str, Any]]:
    rows = []
    for feature, column, values in zip(features, infer_columns(features, matrix), matrix.T, strict=True):
        present = values[values > MISSING]
        numeric = feature.categories is None and len(present)
        summary = _range(present) if numeric else dict.fromkeys(("min", "mean", "max"))
        kind = describe(feature, column, present)
        rows.append({"name": feature.name, "kind": kind, "missing": len(values) - len(present), **summary})
    return rows


def _table(title: str, rows: list[dict[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        return f"{value:.6g}" if isinstance(value, float) else "" if value is None else value

    header = [title if key == "name" else key for key in rows[0]]
    more = f"\nand {len(rows) - _SHOWN:,} more; --json lists all" if len(rows) > _SHOWN else ""
    return table(header, [list(map(cell, row.values())) for row in rows[:_SHOWN]]) + more
