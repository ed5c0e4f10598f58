"""Show what was understood of a log."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinrl.core.ops import Array
from twinrl.core.preprocessors.scale_features import MISSING
from twinrl.core.specs.arguments import checked
from twinrl.core.text import printable, table
from twinrl.logs.log import Log
from twinrl.logs.reading import read_log
from twinrl.logs.wording import counted
from twinrl.offline.scaling import MAX_CATEGORIES, describe, infer_columns
from twinrl.records.log_schema import Feature

_SHOWN = 40
_LISTED = ("feature", "image", "action", "action feature")


@dataclass(frozen=True, repr=False)
class Inspection:
    """What was understood of a log. Print it, or take `to_dict`."""

    _found: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return copy.deepcopy(self._found)

    def __repr__(self) -> str:
        found = self._found
        sizes = ", ".join(counted(found[f"{noun}s"], noun) for noun in ("row", "decision", "episode"))
        lines = [
            f"{sizes} ({found['ended']:,} ended, {found['cut']:,} cut off)",
            f"reward sum {found['reward_sum']:,.10g}; {found['mean_return']:.6g} an episode",
            f"decisions an episode: {_span(found['lengths'])}",
            f"possible actions: {_span(found['possible_actions']) or 'not listed'}",
            f"propensities: {_span(found['propensities']) or 'none'}",
            f"time_diff: {_span(found['time_diffs'])}",
        ]
        tables = {"": [{"field": field, "column": column} for field, column in found["fields"].items()]}
        tables |= {noun: found[f"{noun}s".replace(" ", "_")] for noun in _LISTED}
        parts = [_table(title, rows) for title, rows in tables.items() if rows]
        return printable("\n\n".join(filter(None, ["\n".join(lines), *parts, "\n".join(found["notes"])])))


@checked
def inspect(log: Any, **options: Any) -> Inspection:
    """Read a log, as `read_log` does, and summarise it."""
    read: Log = read_log(log, **options)
    decisions, choices, schema = read.decisions, read.choices, read.schema
    taken, counts = choices.taken[decisions.state], choices.possible_counts
    ended, notes = int(decisions.terminal.sum()), list(read.notes)
    notes += [
        f"A model tells apart only the {MAX_CATEGORIES} commonest categories of {feature.name}."
        for feature in (*schema.features, *schema.action_features)
        if len(feature.categories or ()) > MAX_CATEGORIES
    ]
    uses = np.bincount(taken, minlength=len(read.actions))
    vectors = None if choices.vectors is None else choices.vectors[decisions.state]
    found = {
        "rows": read.rows,
        "episodes": read.episodes,
        "decisions": len(taken),
        "reward_sum": read.reward_sum,
        "mean_return": read.reward_sum / len(read.lengths),
        "ended": ended,
        "cut": len(read.lengths) - ended,
        "lengths": _range(read.lengths),
        "propensities": None if decisions.propensity is None else _range(decisions.propensity),
        "time_diffs": _range(decisions.time_diff),
        "fields": dict(read.fields),
        "features": _features(schema.features, read.features[: read.rows]),
        "images": [image.to_dict() for image in schema.images],
        "actions": [{"name": name, "taken": int(n)} for name, n in zip(read.actions, uses, strict=False)],
        "action_features": [] if vectors is None else _features(schema.action_features, vectors),
        "possible_actions": None if counts is None else _range(counts[decisions.state]),
        "notes": notes,
    }
    return Inspection(found)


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
