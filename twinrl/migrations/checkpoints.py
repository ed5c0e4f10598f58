"""Checkpoints of format 1, which releases 1.0 and 1.1 wrote.

`upgrade` rewrites one as it is read. A checkpoint does not say what lies where in its flat vectors, so whatever
depends on that waits for `fit_to_networks`, which a run calls once it has built its networks.
"""

from collections.abc import Mapping
from typing import Any

from twinrl.core.execution.network import Network, Trainable

_NOT_YET_FITTED = "from_format_1"


def upgrade(content: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the `content` of a checkpoint of this format `version`, in today's format."""
    if version > 1:
        return content
    trainer = content["state"]["trainer"]
    _write_out_what_release_1_0_left_out(trainer, content["step"])
    # There was one table for each updater, in which the networks of the others stayed at 0.
    tables = trainer["optimizer_steps"]
    trainer["optimizer_steps"] = {name: max(table[name] for table in tables) for name in tables[0]}
    trainer[_NOT_YET_FITTED] = True
    return content


def _write_out_what_release_1_0_left_out(trainer: dict[str, Any], step: int) -> None:
    # Each update was one step of a run on a log, and stepped every network.
    updates = trainer.setdefault("updates", step)
    networks = [name for name in trainer["vectors"] if "." not in name]
    trainer.setdefault("optimizer_steps", [dict.fromkeys(networks, updates)])
    # Only the rounded statistics were kept, among the vectors.
    trainer.setdefault("statistics", [])
    trainer["tally"].setdefault("recent_metrics", [])
    if "collector" in trainer:
        trainer["collector"].setdefault("calls", "[]")
    if "replay" in trainer:
        trainer.setdefault("explorer", {})


def fit_to_networks(trainer: Mapping[str, Any], networks: Mapping[str, Trainable]) -> Mapping[str, Any]:
    """Finish what `upgrade` began. A checkpoint of today's format is returned as it is.

    Args:
        trainer: The trainer's part of the checkpoint.
        networks: Those of the run that takes it up, by name.
    """
    if _NOT_YET_FITTED not in trainer:
        return trainer
    names = [name for name, each in networks.items() if isinstance(each, Network) and each.observing_parts]
    statistics: dict[str, Any] = {name: {} for name in names}
    statistics |= zip(names, trainer["statistics"], strict=False)
    return {**trainer, "statistics": statistics}
