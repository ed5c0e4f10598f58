"""Put rows into episodes, and each episode in order of time."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from twinrl.core.ops import Array
from twinrl.logs.columns import dates
from twinrl.logs.columns.cells import Cells, is_text, to_mask

_ID_WIDTH = 20


@dataclass(frozen=True)
class EpisodeOrder:
    """A log's rows, episode after episode, each in order of time."""

    rows: Array
    """`[rows]`: positions in the log."""
    is_last: Array
    """`[rows]`: whether each of `rows` is its episode's last."""
    times: Array | None = None
    """`[rows]`: the sequence number of each of `rows`; seconds, if that is a date."""

    def to_log_order(self, flags: Array) -> Array:
        """Rearrange booleans that follow `rows` into the order in which the log has its rows."""
        result = np.zeros(len(self.rows), bool)
        result[self.rows[flags]] = True
        return result


def order_by_episode_id(fields: Mapping[str, Cells]) -> EpisodeOrder:
    """Order by `mdp_id`, and then by `sequence_number`, so that the order of the rows does not count."""
    episodes = _episode_ranks(fields["mdp_id"])
    if "sequence_number" not in fields:
        rows = np.argsort(episodes, kind="stable")
        return EpisodeOrder(rows, _is_last(episodes[rows]))

    sequence = fields["sequence_number"]
    times, unit = _times(sequence)
    rows = _argsort(episodes, times)
    is_last = _is_last(episodes[rows])
    times = times[rows]
    repeated = ~is_last[:-1] & (np.diff(times) == 0)
    if repeated.any():
        first, second = sorted(rows[repeated.argmax() :][:2])
        raise sequence.error(
            second,
            f"duplicate: episode {fields['mdp_id'].values[first].as_py()!r:.60} already has the sequence "
            f"number {sequence.values[first].as_py()}, at {sequence.locate(first)}.",
        )
    return EpisodeOrder(rows, is_last, (times - times.min()) * unit)


def _is_last(sorted_episodes: Array) -> Array:
    return np.append(np.diff(sorted_episodes) != 0, True)


def _argsort(episodes: Array, times: Array) -> Array:
    """Sort by episode and then by time: with one integer key if that fits, which is faster."""
    span = int(times.max()) - int(times.min()) + 1
    if times.dtype.kind == "i" and span * (int(episodes.max()) + 1) < 2**62:
        return np.argsort(episodes * span + (times - times.min()))
    return np.lexsort((times, episodes))


def _episode_ranks(cells: Cells) -> Array:
    """Return `[rows]` integers: the rank of each row's episode id."""
    kind = cells.values.type
    cells.refuse(~cells.present(), "every row needs its episode, got {}.")
    if pa.types.is_floating(kind):
        cells.refuse(np.abs(cells.numbers()) > 2**53, "{} is too large to be exact. Write ids as text.")
    encoded = (cells.values if pa.types.is_integer(kind) else cells.text()).dictionary_encode()
    ids = encoded.dictionary
    if is_text(ids.type):
        # Ids are the same episodes, in the same order, whether a file holds them as numbers or as text.
        ids = pc.utf8_lpad(pc.replace_substring_regex(ids, r"^(\d+)\.0$", r"\1"), _ID_WIDTH, " ")
    ranks = pc.rank(ids, tiebreaker="dense").to_numpy().astype(np.int64)
    return np.asarray(ranks[encoded.indices.to_numpy()])


def _times(cells: Cells) -> tuple[Array, float]:
    """Return the sequence numbers, as exact integers where they are whole, and the size of their unit."""
    cells.refuse(~cells.present(), "every row needs its place in the episode, got {}.")
    kind = cells.values.type
    values = cells.text() if is_text(kind) else cells.values
    exact_types = []
    if pa.types.is_integer(kind) or is_text(kind):
        exact_types.append((pa.int64(), 1.0))
    if pa.types.is_temporal(kind) or is_text(kind):
        exact_types += [(pa.timestamp("ns"), 1e-9), (pa.timestamp("ns", "UTC"), 1e-9)]
    for exact_type, unit in exact_types:
        try:
            return values.cast(exact_type).cast(pa.int64()).to_numpy(), unit
        except pa.ArrowException:
            continue

    numbers, invalid = cells.parse()
    if invalid.any() and is_text(kind):
        if (seconds := dates.seconds(cells)) is not None:
            return seconds, 1.0
        # Among ISO times, blame the cell that is not one.
        not_iso = invalid & ~to_mask(pc.match_substring_regex(values, r"^\d{4}-\d\d-\d\d"))
        invalid = not_iso if not_iso.any() else invalid
    cells.refuse(
        invalid | ~np.isfinite(numbers), "expected a number, or a time like 2024-01-31 12:00:00, got {}."
    )
    return numbers, 1.0
