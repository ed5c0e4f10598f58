"""Minari datasets: one that is open, or its folder. Nothing is downloaded."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from twinrl.core.errors import FormatError, import_extra
from twinrl.core.files import read_bytes


def is_dataset(source: Any) -> bool:
    return hasattr(source, "iterate_episodes") or _data_folder(source) is not None


def _data_folder(source: Any) -> Path | None:
    """The folder of a dataset given by its path, or by its id if it is among Minari's local ones."""
    if not isinstance(source, str | os.PathLike):
        return None
    home = Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")
    folder = Path(source) if os.path.exists(source) else home / source
    if os.path.isfile(folder / "data" / "metadata.json"):
        return folder / "data"
    stored = os.path.isfile(folder / "main_data.hdf5") or os.path.isdir(folder / "0")
    return folder if stored and os.path.isfile(folder / "metadata.json") else None


def episodes(source: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each episode's name, and its columns."""
    folder = _data_folder(source)
    name = "the Minari dataset" if folder is None else os.fspath(source)
    minari = import_extra("minari", "minari", "Reading a Minari dataset")
    try:
        if folder is not None:
            # Without its spaces Minari would build the environment, from code that the file names.
            if not {"observation_space", "action_space"} <= set(
                json.loads(read_bytes(folder / "metadata.json", 1 << 26))
            ):
                raise ValueError("it does not state its spaces")
            source = minari.MinariDataset(folder)
        for episode in source.iterate_episodes():
            yield f"{name}: episode {episode.id}", _columns(episode)
    except (OSError, ValueError, KeyError, TypeError, AssertionError) as error:
        raise FormatError(f"{name}: not a readable Minari dataset: {error}.") from None


def _columns(episode: Any) -> dict[str, Any]:
    steps = len(episode.rewards)
    columns = {
        "mdp_id": np.full(steps, episode.id),
        "sequence_number": np.arange(steps),
        "state_features": _rows(episode.observations, slice(None, -1)),
        "next_state_features": _rows(episode.observations, slice(1, None)),
        "action": _rows(episode.actions, slice(None)),
        "reward": episode.rewards,
        "terminal": episode.terminations,
        "truncated": episode.truncations,
    }
    masks = (episode.infos or {}).get("action_mask")
    if masks is not None and len(masks) == steps + 1:
        columns |= {"action_mask": masks[:-1].astype(bool), "next_action_mask": masks[1:].astype(bool)}
    return columns


def _rows(values: Any, rows: slice) -> Any:
    if isinstance(values, Mapping | tuple):
        items = values.items() if isinstance(values, Mapping) else enumerate(values)
        return {str(key): _rows(value, rows) for key, value in items}
    return np.asarray(values[rows])
