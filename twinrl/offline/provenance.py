"""What a model keeps of the run that made it, so that evaluating it needs no settings again."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from twinrl.core.errors import FormatError, SpecError
from twinrl.core.ops import Array
from twinrl.core.specs.options import Count, Fraction, Number, Options
from twinrl.offline.logs.log import Log
from twinrl.offline.logs.options import LogOptions

METADATA_KEY = "offline_training"
_MIN_EPISODES = 10


class Provenance(Options):
    log: LogOptions
    fingerprint: str
    gamma: Fraction
    temperature: Number
    holdout: Fraction
    seed: Count


def provenance_of(metadata: Mapping[str, Any]) -> Provenance | None:
    try:
        return Provenance(**metadata[METADATA_KEY]) if METADATA_KEY in metadata else None
    except (SpecError, TypeError) as error:
        raise FormatError(f"the model's record of its training is damaged: {error}") from None


def fingerprint(log: Log) -> str:
    """The same for the same decisions, in whatever file format."""
    digest, decisions = hashlib.sha256(), log.decisions
    choices, ongoing = log.choices, decisions.next_state >= 0
    digest.update(repr([str(action) for action in log.actions]).encode())
    steps = (decisions.starts, decisions.reward, decisions.time_diff, decisions.terminal, ongoing)
    for array in (*steps, choices.taken[decisions.state]):
        digest.update(array.astype(np.float64).tobytes())
    tables = (log.features, *log.images.values(), choices.masks, choices.vectors, choices.counts)
    read = np.concatenate([decisions.state, decisions.next_state[ongoing]])
    for states in np.array_split(read, len(read) // 4096 + 1):
        for table in tables:
            digest.update(b"" if table is None else np.nan_to_num(table[states]).tobytes())
    return digest.hexdigest()


def split(episodes: int, holdout: float, seed: int) -> tuple[Array, Array]:
    """The episodes to learn from, and those held out: none of a very small log, else at least two."""
    held = (
        min(max(round(episodes * holdout), 2), episodes - 1) if holdout and episodes >= _MIN_EPISODES else 0
    )
    order = np.random.default_rng(seed).permutation(episodes)
    return np.sort(order[held:]), np.sort(order[:held])
