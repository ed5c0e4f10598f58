"""What a model keeps of the run that made it, so that evaluating it needs no settings again."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from twinrl.core.errors import FormatError, SpecError
from twinrl.core.ops import Array
from twinrl.core.specs.options import Count, Fraction, Number, Options, Positive
from twinrl.logs.log import Log
from twinrl.logs.options import LogOptions
from twinrl.migrations.fingerprints import upgrade_fingerprint

METADATA_KEY = "offline_training"
_MIN_EPISODES = 10
_HASHED_STATES = 4096


class Provenance(Options):
    """The settings of an offline run, and the `fingerprint` of the log that it learned from."""

    log: LogOptions
    fingerprint: str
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
    for array in (*steps, choices.taken[decisions.state]):
        digest.update(array.astype(np.float64).tobytes())
    all_states = np.concatenate([decisions.state, decisions.next_state[has_next]])
    for states in np.array_split(all_states, len(all_states) // _HASHED_STATES + 1):
        for table in (log.features, *log.images.values(), choices.vectors, choices.counts):
            if table is not None:
                digest.update(np.nan_to_num(table[states]).tobytes())
        if choices.masks is not None:
            digest.update(choices.masks.counts[states].tobytes())
            digest.update(choices.masks.pairs(states)[1].tobytes())
    return digest.hexdigest()


def is_fingerprint_of(log: Log, saved: str) -> bool:
    """Return whether a run or a model that saved this fingerprint learned from the decisions of `log`."""
    found = fingerprint(log)
    return upgrade_fingerprint(saved, log, found) == found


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
    order = np.random.default_rng(seed).permutation(episodes)
    return np.sort(order[num_held_out:]), np.sort(order[:num_held_out])
