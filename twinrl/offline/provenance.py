"""What a model keeps of the run that made it, so that evaluating it needs no settings again."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from twinrl.core.errors import FormatError, SpecError
from twinrl.core.ops import Array
from twinrl.core.specs.options import Count, Fraction, Number, Options, Positive
from twinrl.logs import parts
from twinrl.logs.log import Log
from twinrl.logs.options import LogOptions
from twinrl.migrations.fingerprints import upgrade_fingerprint
from twinrl.offline.observations import Recoding
from twinrl.records.log_schema import LogSchema

METADATA_KEY = "offline_training"
_MIN_EPISODES = 10
_HASHED_STATES = 4096


class Provenance(Options):
    """The settings of an offline run, and the `fingerprint` of the log that it learned from."""

    log: LogOptions
    fingerprint: str
    episodes: Count
    """How many the log had, with those held out. 0 if that is not known."""
    beginning: str
    """What `beginning_of` gave for them, which recognises the log after more episodes were appended."""
    gamma: Fraction
    time_unit: Positive
    temperature: Number
    holdout: Fraction
    seed: Count


def provenance_of(metadata: Mapping[str, Any]) -> Provenance | None:
    """Return the provenance in a model's metadata, or None if the model was not trained from a log."""
    try:
        return Provenance(**metadata[METADATA_KEY]) if METADATA_KEY in metadata else None
    except (SpecError, TypeError) as error:
        raise FormatError(f"the model's record of its training is damaged: {error}") from None


def fingerprint(log: Log) -> str:
    """Return a hash that is the same for the same decisions, in whatever file format."""
    digest = hashlib.sha256()
    decisions = log.decisions
    choices = log.choices
    has_next = decisions.next_state >= 0
    digest.update(repr([str(action) for action in log.actions]).encode())
    steps = (decisions.starts, decisions.reward, decisions.time_diff, decisions.terminal, has_next)
    for array in (*steps, parts.take(choices.taken, decisions.state)):
        for (part,) in parts.split(array):
            digest.update(part.astype(np.float64).tobytes())
    all_states = parts.concatenate([decisions.state, parts.compress(decisions.next_state, has_next)])
    for states in parts.chunks(all_states, _HASHED_STATES):
        for table in (log.features, *log.images.values(), choices.vectors, choices.counts):
            if table is not None:
                values = table.take(states, axis=0)
                digest.update(values.data if np.isfinite(values).all() else np.nan_to_num(values).data)
        if choices.masks is not None:
            digest.update(choices.masks.counts[states].tobytes())
            digest.update(choices.masks.pairs(states)[1].tobytes())
    return digest.hexdigest()


def is_fingerprint_of(log: Log, saved: str, found: str) -> bool:
    """Return whether a run or a model that `saved` a fingerprint learned from `log`, whose own is `found`."""
    return upgrade_fingerprint(saved, log, found) == found


def beginning_of(log: Log, episodes: int, schema: LogSchema) -> str:
    """Return a hash of the log's first `episodes` but the last, which may have gone on since.

    Later rows renumber a log's categories, so a sample of the states is hashed as a model with `schema` reads it.
    """
    decisions = log.decisions
    count = decisions.starts[episodes - 1]
    states = decisions.state[: count : count // _HASHED_STATES + 1]
    digest = hashlib.sha256(decisions.starts[:episodes].data)
    digest.update(decisions.reward[:count].data)
    digest.update(Recoding(log.schema.features, schema.features)(log.features[states]).tobytes())
    if log.actions:
        digest.update(repr([str(log.actions[index]) for index in log.choices.taken[states]]).encode())
    return digest.hexdigest()


def has_grown_from(log: Log, provenance: Provenance, schema: LogSchema) -> bool:
    """Return whether `log` is the one that a model learned from, with more episodes after those."""
    if not _MIN_EPISODES <= provenance.episodes < len(log.lengths):
        return False
    return beginning_of(log, provenance.episodes, schema) == provenance.beginning


def split(episodes: int, holdout: float, seed: int) -> tuple[Array, Array]:
    """Return the sorted indices of the episodes to learn from, and of those held out.

    Args:
        episodes: How many the log has.
        holdout: The share to hold out. That is none of a very small log, and else at least two episodes.
        seed: The run's seed.
    """
    num_held_out = 0
    if holdout and episodes >= _MIN_EPISODES:
        num_held_out = min(max(round(episodes * holdout), 2), episodes - 1)
    is_held_out = np.zeros(episodes, bool)
    is_held_out[parts.permutation(episodes, np.random.default_rng(seed))[:num_held_out]] = True
    return parts.flatnonzero(~is_held_out), parts.flatnonzero(is_held_out)
