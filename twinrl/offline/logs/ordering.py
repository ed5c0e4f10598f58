"""Put rows into episodes, and each episode in order of time."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from twinrl.core.ops import Array
from twinrl.offline.logs import dates
from twinrl.offline.logs.cells import Cells, is_text


@dataclass(frozen=True)
class Timeline:
    rows: Array
    """The log's rows, episode after episode."""
    last: Array
    """Whether each of `rows` is its episode's last."""
    times: Array | None = None
    """Each of `rows`' sequence number; seconds, if that is a date."""


def by_episode_id(fields: Mapping[str, Cells]) -> Timeline:
    """Episodes are ranked by their ids, so the result does not depend on the order of the rows."""
    episodes = _ranks(fields["mdp_id"])
    if "sequence_number" not in fields:
        rows = np.argsort(episodes, kind="stable")
        return Timeline(rows, np.append(np.diff(episodes[rows]) != 0, True))
    cells = fields["sequence_number"]
    times, unit = _times(cells)
    rows = _sort(episodes, times)
    last, times = np.append(np.diff(episodes[rows]) != 0, True), times[rows]
    if (repeated := ~last[:-1] & (np.diff(times) == 0)).any():
        first, second = sorted(rows[repeated.argmax() :][:2])
        raise cells.error(
            second,
            f"duplicate: episode {fields['mdp_id'].values[first].as_py()!r:.60} already has the sequence "
            f"number {cells.values[first].as_py()}, at {cells.locate(first)}.",
        )
    return Timeline(rows, last, (times - times.min()) * unit)


def _sort(episodes: Array, times: Array) -> Array:
    span = int(times.max()) - int(times.min()) + 1
    if times.dtype.kind == "i" and span * (int(episodes.max()) + 1) < 2**62:
        return np.argsort(episodes * span + (times - times.min()))
    return np.lexsort((times, episodes))


def _ranks(cells: Cells) -> Array:
    cells.refuse(~cells.present(), "every row needs its episode, got {}.")
    if pa.types.is_floating(cells.values.type):
        cells.refuse(np.abs(cells.numbers()) > 2**53, "{} is too large to be exact. Write ids as text.")
    encoded = (cells.values if pa.types.is_integer(cells.values.type) else cells.text()).dictionary_encode()
    ids = encoded.dictionary
    if is_text(ids.type):
        # Ids are the same episodes, in the same order, whether a file holds them as numbers or as text.
        ids = pc.utf8_lpad(pc.replace_substring_regex(ids, r"^(\d+)\.0$", r"\1"), 20, " ")
    return np.asarray(
        pc.rank(ids, tiebreaker="dense").to_numpy().astype(np.int64)[encoded.indices.to_numpy()]
    )


def _times(cells: Cells) -> tuple[Array, float]:
    """Sequence numbers, as exact integers where they are whole, and the size of their unit."""
    cells.refuse(~cells.present(), "every row needs its place in the episode, got {}.")
    values = cells.text() if is_text(cells.values.type) else cells.values
    kinds = [(pa.timestamp("ns"), 1e-9), (pa.timestamp("ns", "UTC"), 1e-9)]
    if pa.types.is_integer(values.type) or is_text(values.type):
        kinds = [(pa.int64(), 1.0), *kinds]
    elif not pa.types.is_temporal(values.type):
        kinds = []
    for kind, unit in kinds:
        try:
            return values.cast(kind).cast(pa.int64()).to_numpy(), unit
        except pa.ArrowException:
            continue
    numbers, other = cells.parse()
    if other.any() and is_text(values.type):
        if (seconds := dates.seconds(cells)) is not None:
            return seconds, 1.0
        iso = pc.match_substring_regex(values, r"^\d{4}-\d\d-\d\d").to_numpy(zero_copy_only=False)
        other = other & ~iso if (other & ~iso).any() else other
    cells.refuse(
        other | ~np.isfinite(numbers), "expected a number, or a time like 2024-01-31 12:00:00, got {}."
    )
    return numbers, 1.0
